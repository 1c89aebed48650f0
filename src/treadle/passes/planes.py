"""From arrays of structures to structures of arrays: give each scalar of a tile's elements an allocation of its own.

A vector of lanes then moves each with one access and no shuffle, and those that nothing reads disappear.
"""

from __future__ import annotations

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import NULL, Inst, Program, Value, const
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import storage_of
from treadle.types.scalars import int64

MAX_PLANES = 16
MIN_LENGTH = 4

_LINEAR = (ops.ADD, ops.SUB, ops.MUL, ops.CAST)


def split_into_planes(program: Program) -> Program:
    """A tile stays whole if lanes fetch its elements from anywhere, or choose a part of one at run time."""
    insts = list(program.block.walk())
    tiles = {inst for inst in insts if inst.op is ops.SHARED and _has_planes(inst.storage)}
    if not tiles:
        return program
    irregular = _irregular_values(insts)
    for access in insts:
        if (allocation := storage_of(access)) and (tile := allocation.inst) in tiles:
            fields = zip(access.field_offsets, (x.type for x in access.results or access.operands[3:]))
            is_regular = _counts_elements(access.operands[2], tile.storage.pitch, irregular)
            if not is_regular or not set(fields) <= set(tile.storage.fields):
                tiles.remove(tile)
    return _Splitter(tiles).run(program) if tiles else program


def _has_planes(storage: ops.Storage) -> bool:
    return 1 < len(storage.fields) <= MAX_PLANES and storage.length >= MIN_LENGTH


def _irregular_values(insts: list[Inst]) -> set[Value]:
    """Those that a `foreach` computes in other ways than by sums and products of its indices."""
    found: set[Value] = set()
    for inner in (inner for inst in insts if inst.op is ops.FOREACH for inner in inst.blocks[0].walk()):
        if inner.op not in _LINEAR or not found.isdisjoint(inner.operands):
            found.update(inner.results)
    return found


def _counts_elements(offset: Value, pitch: int, irregular: set[Value]) -> bool:
    """Whether each term of an offset is a constant multiple of the pitch, times a regular index."""
    if offset.constant is not None:
        return bool(offset.constant % pitch == 0)
    if addition := offset.made_by(ops.ADD):
        return all(_counts_elements(term, pitch, irregular) for term in addition.operands)
    if product := offset.made_by(ops.MUL):
        index, *terms = product.operands
    elif indexing := offset.made_by(ops.INDEX):
        start, index, _, stride = indexing.operands
        terms = [start, stride]
    else:
        return False
    return index not in irregular and all(_counts_elements(term, pitch, irregular) for term in terms)


class _Splitter(Rewriter):
    def __init__(self, tiles: set[Inst]) -> None:
        super().__init__()
        self.tiles = tiles
        self.planes: dict[tuple[Value, int], Value] = {}
        """For a tile's `data` or `grad`, and the offset of a scalar."""

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst in self.tiles:
            for at, dtype in inst.storage.fields:
                plane = self.builder.shared(ops.Storage(inst.storage.length, dtype._size_, ((0, dtype),)))
                self.planes.update(zip([(whole, at) for whole in inst.results], plane))
            return ()
        if not (allocation := storage_of(inst)) or (tile := allocation.inst) not in self.tiles:
            return super().rewrite(inst, operands)
        results: list[Value] = []
        for k, at in enumerate(inst.field_offsets):
            values = operands[3 + k :: len(inst.field_offsets)]
            types = [result.type for result in inst.results[k : k + 1]]
            size = (types[0] if types else values[0].type)._size_
            pointers = [self.planes.get((whole, at), NULL) for whole in inst.operands[:2]]
            offset = self.scaled(inst.operands[2], size, tile.storage.pitch)
            results += self.builder.effect(inst.op, (*pointers, offset, *values), (0,), types)
        return results

    def scaled(self, offset: Value, size: int, pitch: int) -> Value:
        """The offset of the same element, where each takes `size` bytes."""
        if offset.inst is None:
            return const(int64, offset.constant // pitch * size)
        inst = offset.inst
        terms = {ops.ADD: (0, 1), ops.MUL: (1,), ops.INDEX: (0, 3)}[inst.op]
        operands = self.current(inst.operands)
        for k in terms:
            operands[k] = self.scaled(inst.operands[k], size, pitch)
        return self.builder.apply(inst.op, *operands, attr=inst.attr)
