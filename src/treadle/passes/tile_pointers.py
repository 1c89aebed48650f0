"""Make every access to a tile name its memory directly.

A tile that a branch chooses, or that a loop carries, is copied into memory of its own. Every later pass can then tell
which accesses overlap, and a loop may reuse the memory of the tiles that it makes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial as bind

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import NULL, Inst, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import links, reachable
from treadle.passes.storage import clear
from treadle.types.scalars import pointer


def resolve_tile_pointers(program: Program) -> Program:
    return _Resolver(program).run(program)


class _Resolver(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        for inst in program.block.walk():
            if inst.op is ops.SELECT and inst.results[0].type is pointer:
                self.sources[inst.results[0]] += inst.operands[1:]
            elif inst.op is ops.IF or inst.op is ops.LOOP:
                for source, target in links(inst):
                    self.sources[target].append(source)

    def origins(self, value: Value) -> list[Value]:
        """All that a value may be a copy of."""
        return [source for source in reachable([value], self.sources) if source not in self.sources]

    def layouts(self, value: Value) -> list[ops.Storage]:
        """Those of the tiles that a value may point to."""
        origins = self.origins(value) if value.type is pointer else []
        return [tile.storage for origin in origins if (tile := origin.made_by(ops.SHARED))]

    def new_destination(self, result: Value) -> Value | None:
        """New memory for a result that may be any of several tiles."""
        if not (layouts := self.layouts(result)) or len(self.origins(result)) == 1:
            return None
        data, _ = self.builder.shared(largest := max(layouts, key=lambda layout: layout.length))
        if len(set(layouts)) > 1:  # It may be copied in turn, and debug mode looks at all that is loaded.
            clear(self.builder, data, largest)
        return data

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.GRAD_OF:
            tile = operands[0].made_by(ops.SHARED)
            return [tile.results[1] if tile and tile.results[0] is operands[0] else NULL]
        if inst.op is ops.LOOP:
            return self.loop(inst, operands)
        if inst.op is ops.CUSTOM and not inst.rules.gradient and any(map(self.layouts, inst.blocks[0].yields)):
            return self.inline(inst.blocks[0])  # Its tiles can be computed again without a replay.
        if inst.op is ops.IF:
            return self.branch(inst, operands[0], [bind(self.inline, arm) for arm in inst.blocks])
        if inst.op is ops.SELECT and inst.results[0].type is pointer:
            return self.branch(inst, operands[0], [lambda: operands[1:2], lambda: operands[2:]])
        return super().rewrite(inst, operands)

    def branch(self, inst: Inst, condition: Value, arms: list[Callable[[], Values]]) -> Values:
        destinations = [self.new_destination(result) for result in inst.results]
        then, otherwise = (bind(lambda arm: self.moved(arm(), destinations), arm) for arm in arms)
        return self.builder.branch(condition, then, otherwise, inst.hint)

    def loop(self, inst: Inst, operands: Values) -> Values:
        """What every iteration leaves as it is, such as a tile's strides, is no longer carried."""
        [block] = inst.blocks
        destinations = [None, *map(self.new_destination, inst.results[1:])]
        initial = self.moved(operands, destinations)
        changing = [k for k in range(1, len(destinations)) if not destinations[k] and self.origins(block.params[k])[1:]]

        def merged(values: Values) -> list[Value]:
            new = dict(zip([0, *changing], values))
            return [new.get(k, value) for k, value in enumerate(initial)]

        def body(*params: Value) -> Values:
            yields = self.moved(self.inline(block, merged(params)), destinations)
            return [yields[k] for k in (0, *changing)]

        return merged(self.builder.loop(operands[0], [initial[k] for k in changing], body, inst.descending))

    def moved(self, values: Values, destinations: list[Value | None]) -> list[Value]:
        """Copy the tiles to their destinations, as a parallel move, and return the values with those substituted."""
        moves = [
            (value, destination)
            for value, destination in zip(values, destinations)
            if destination and value not in (destination, NULL)
        ]
        moves = [
            (self.copy_tile(value) if value in destinations else value, destination) for value, destination in moves
        ]
        for value, destination in moves:
            self.copy_tile(value, destination)
        return [destination or value for value, destination in zip(values, destinations)]

    def copy_tile(self, source: Value, target: Value | None = None) -> Value:
        builder = self.builder
        original = source.inst
        assert original is not None
        target = target or builder.shared(original.storage)[0]
        assert target.inst is not None
        target_pointers = target.inst.results
        offsets, types = zip(*original.storage.fields)
        source_pointers = (source, original.results[1] if source is original.results[0] else NULL)

        def body(_: Value, position: Value) -> Values:
            offset = (Expr(builder, position) * original.storage.pitch).value
            values = builder.effect(ops.LOAD, (*source_pointers, offset), offsets, types)
            return builder.effect(ops.STORE, (*target_pointers, offset, *values), offsets)

        builder.foreach(ops.IterationSpace((min(original.storage.length, target.inst.storage.length),)), body)
        return target
