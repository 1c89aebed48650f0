"""Settle the checks and the comparisons that the shapes of fields and the bounds of loops decide."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import FALSE, TRUE, Block, Inst, Program, Value
from treadle.passes.footprints import Footprints, IndexSlice
from treadle.taichi.forwarding import Forwarder
from treadle.taichi.storage import KernelCompilation

_ANY_EXTENT = 2**31 - 1


class Settler(Forwarder):
    """Copies the instructions of `code`, which runs in a launch of these extents."""

    def __init__(self, compilation: KernelCompilation, code: Sequence[Inst], extents: Sequence[Value]) -> None:
        super().__init__(compilation)
        sizes = [_ANY_EXTENT if extent.constant is None else max(extent.constant, 1) for extent in extents]
        self.footprints = Footprints(IndexSlice(Program("", Block(body=list(code))), ()), sizes, {})

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.INDEX and (size := operands[2].constant) is not None:
            low, high = self._bounds(inst.operands[1])
            if low >= 0 and high < size:
                return [self.builder.apply(ops.INDEX, *operands, attr=ops.PROVED)]
        elif inst.op in (ops.LT, ops.LE) and operands[0].type.kind in "iu":
            (a, b), (c, d) = map(self._bounds, inst.operands)
            assert inst.op.fold is not None
            if inst.op.fold(b, c) == inst.op.fold(a, d):
                return [TRUE if inst.op.fold(b, c) else FALSE]
        return super().rewrite(inst, operands)

    def _bounds(self, value: Value) -> tuple[int, int]:
        return self.footprints.interval(self.footprints.form(value))
