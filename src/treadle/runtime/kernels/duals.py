"""The dual of a kernel: one that also takes a tangent for some of its arrays, and computes with both.

A dual is launched, recorded and differentiated like any kernel. Its adjoint is the dual of the kernel's adjoint, with
the gradient of each tangent in the place of a gradient, and the gradient of each value as the tangent of that.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from treadle.autodiff.forward import Slots, tangent_program
from treadle.autodiff.log import Log
from treadle.autodiff.spectral.rules import without_markers
from treadle.autodiff.stored_arrays import match_stored_arrays
from treadle.errors import CompileError
from treadle.frontend.functions import parameter_tree
from treadle.ir.core import Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.passes.dependences import Pass
from treadle.runtime.kernels.compiled import Activity, Compiled, Derivative
from treadle.runtime.kernels.compiling import remembered
from treadle.runtime.kernels.signatures import ArrayParameter, Signature
from treadle.runtime.memory.layout import holds_floats
from treadle.types.arrays import ArrayType
from treadle.types.scalars import pointer


def dual_of(base: Compiled, active: tuple[bool, ...], propagates: bool) -> Compiled:
    return remembered(base.derived, (active, propagates), lambda: Dual(base, active, propagates))


def taking_stored_arrays(base: Compiled, types: tuple[ArrayType, ...]) -> Compiled:
    """Return the kernel with more arrays: some of those that it finds in memory. Only its duals can be launched."""

    def make() -> Compiled:
        added = Signature(base.name, ["stored"] * len(types), [parameter_tree("stored", t) for t in types]).arrays
        own, stored = ({p.data: p.grad for p in parameters} for parameters in (base.signature.arrays, added))
        made = copy.copy(base)
        vars(made).pop("fingerprint", None)
        made.set_program(match_stored_arrays(base.primal, own, stored), base.signature.extended(added), Pass.PLAIN)
        return made

    return remembered(base.derived, types, make)


class _DualLog(Log):
    """What a kernel logs, and the tangents of that."""

    def __init__(self, dual: Dual, base: Log) -> None:
        super().__init__(base.values)
        self.base = base
        self.tangent_slots = Slots()
        program = dual.base.logging(base, keeps_rules=True)
        self.program = tangent_program(program, dual.seeds, self.tangent_slots, dual.propagates)
        self.slots = base.slots | {Value(slot.type): slot for slot in self.tangent_slots.values()}


class Dual(Compiled):
    """Its arrays are the kernel's, and then their tangents."""

    def __init__(self, base: Compiled, active: Sequence[bool], propagates: bool) -> None:
        """`active` says which arrays have a tangent. Without `propagates`, all that the kernel writes is constant."""
        if isinstance(base, Dual) and any(inst.rules.gradient and not inst.rules.is_exact for inst in base.rules):
            fact = f"forward mode cannot be applied twice to kernel `{base.name}`, which has a custom gradient"
            raise CompileError(fact, "Use `hvp` for second derivatives.", [base.where])
        vars(self).update(vars(base))
        vars(self).pop("fingerprint", None)
        self.unsplit = base
        self.propagates = propagates
        positions = [position for position, is_active in enumerate(active) if is_active]
        self.partners = {position: len(active) + k for k, position in enumerate(positions)}
        """The position of each array that has a tangent, and that of the tangent."""
        self.pairs = [(own, _tangent_of(own)) for own, is_active in zip(base.signature.arrays, active) if is_active]
        self.seeds = {own.data: tangent.data for own, tangent in self.pairs}
        self.signature = base.signature.extended([tangent for _, tangent in self.pairs])
        self._derive(base.for_order(1))
        self.decomposes = base.decomposes

    def _derive(self, base: Compiled) -> None:
        self.base = base
        primal = tangent_program(base.primal, self.seeds, {}, self.propagates)
        primal.block.params = [*primal.block.params, *(tangent.grad for _, tangent in self.pairs)]
        # Threads that conflict keep to one order, as on a tape, so that a tangent stays with its value.
        self.set_program(primal, self.signature, Pass.RECORDED)

    def _split(self, order: int) -> Compiled:
        made = copy.copy(self)
        made._derive(self.unsplit.for_order(order + 1))
        return made

    def logging(self, log: Log, keeps_rules: bool = False) -> Program:
        return log.program if isinstance(log, _DualLog) else self.primal

    def _differentiate(self, read_write: frozenset[Value]) -> Derivative:
        return Derivative(self, _DualLog(self, self.base.derivative(read_write & set(self.base.effects.roots)).log))

    @property
    def full_activity(self) -> Activity:
        own = [position in self.partners for position in range(len(self.base.signature.arrays))]
        return Activity((*own, *[True] * len(self.pairs)))

    def adjoint(self, activity: Activity, log: Log, propagates: bool = True, keeps_rules: bool = False) -> Program:
        if self.decomposes:
            return self.for_order(1).adjoint(activity, log, propagates, keeps_rules)
        arrays = self.signature.arrays
        kept = activity.retained or (False,) * len(arrays)
        partners = self.partners
        positions = range(len(self.base.signature.arrays))
        active, retained = (
            tuple(k in partners and flags[partners[k]] for k in positions) for flags in (activity.active, kept)
        )
        if any(activity.active[k] and not active[k] and holds_floats(arrays[k].type.dtype) for k in positions):
            raise RuntimeError(f"an array of kernel `{self.name}` got its gradient after forward mode had launched it")
        base_log, slots = (log.base, dict(log.tangent_slots)) if isinstance(log, _DualLog) else (log, {})
        propagates &= self.propagates
        program = self.base.adjoint(Activity(active, retained), base_log, propagates, keeps_rules=True)
        moved: dict[Value, Value] = {}
        seeds = dict(self.seeds)
        for k, partner in partners.items():
            own = self.base.signature.arrays[k]
            moved |= {own.grad: arrays[partner].grad, own.retained: arrays[partner].retained}
            seeds |= {arrays[partner].grad: own.grad} if activity.active[k] else {}
            seeds |= {arrays[partner].retained: arrays[k].retained} if kept[k] else {}
        program = Rewriter(copies=moved).run(program)
        program.block.params = self.primal.block.params
        program = tangent_program(program, seeds, slots, propagates or any(retained))
        return program if keeps_rules else without_markers(program)


def _tangent_of(own: ArrayParameter) -> ArrayParameter:
    """It has the array's own shape and strides, so the analyses see that both are reached by the same indices."""
    name = f"{own.name}.tangent"
    return own._replace(name=name, data=Value(pointer, name), grad=Value(pointer, f"{name}.grad"))
