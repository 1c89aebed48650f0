"""Spare a thread the loads of what it has just loaded or stored.

Taichi programs name one element many times, as in `v[t, i] = ...; x[t, i] = x[t - 1, i] + dt * v[t, i]`. Fields never
share memory, so a write to one keeps what is known of the others. An adjoint then has fewer adds, and no log.
"""

from __future__ import annotations

from typing import Any

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Block, Inst, Value
from treadle.ir.rewriter import Rewriter
from treadle.taichi.storage import KernelCompilation


class Forwarder(Rewriter):
    def __init__(self, compilation: KernelCompilation) -> None:
        super().__init__()
        self.fields = {tree.leaves[0]: field.array for field, (tree, _) in compilation.fields.items()}
        self.known: dict[tuple[Any, ...], Value] = {}
        """By the root, the offset of the element, and the offset within it."""

    def inline(self, block: Block, arguments: Values = ()) -> Values:
        outer = self.known
        self.known = dict(outer)
        yields = super().inline(block, arguments)
        self.known = outer
        return yields

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.LOOP:
            self._forget_written(inst)
        if inst.op not in ops.MEMORY or operands[0] not in self.fields:
            results = super().rewrite(inst, operands)
            if inst.blocks:
                self._forget_written(inst)
            return results
        keys = [(operands[0], operands[2], at) for at in inst.field_offsets]
        if inst.op is ops.LOAD:
            if not all(key in self.known for key in keys):
                for key, value in zip(keys, super().rewrite(inst, operands)):
                    self.known.setdefault(key, value)
            return [self.known[key] for key in keys]
        root, _, offset, *values = operands
        self.known = {
            key: value
            for key, value in self.known.items()
            if key[0] is not root or (key[1] is offset and key not in keys)
        }
        # A field of floats that has no gradient stops one, even on its way from a store to a load.
        if inst.op is ops.STORE and (values[0].type.kind != "f" or self.fields[root].requires_grad):
            self.known.update(zip(keys, values))
        return super().rewrite(inst, operands)

    def _forget_written(self, region: Inst) -> None:
        inside = (inst for block in region.blocks for inst in block.walk())
        if written := {inst.operands[0] for inst in inside if inst.op in ops.MEMORY and inst.op is not ops.LOAD}:
            self.known = {key: value for key, value in self.known.items() if key[0] not in written}
