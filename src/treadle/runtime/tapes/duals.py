"""The dual of a kernel: one that also takes a tangent for some of its arrays, and computes with both.

A dual is launched, planned and recorded like any kernel. Its adjoint is the dual of the kernel's adjoint, in which the
`grad` of a tangent is the tangent of the `grad`. That is forward mode over reverse mode.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from treadle.autodiff.forward import Slots, refuse_second_order, tangent_program
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.autodiff.stored_arrays import match_stored_arrays
from treadle.backends.cpu.pool import ARGUMENTS
from treadle.frontend.functions import parameter_tree
from treadle.frontend.objects import Tree
from treadle.ir.core import Program, Value
from treadle.passes.dependences import Pass
from treadle.passes.finite_checks import add_finite_checks
from treadle.runtime.kernels.compiled import Activity, Compiled, Derivative, compiling, remembered
from treadle.runtime.launches.arguments import ArrayParameter, Arrays, Signature
from treadle.runtime.launches.effects import MemoryEffects
from treadle.runtime.launches.planner import Planner
from treadle.types.arrays import ArrayType
from treadle.types.scalars import int64, pointer


def dual_of(base: Compiled, active: tuple[bool, ...], propagates: bool) -> Any:
    """Return what `launch` takes for a kernel."""
    return remembered(
        _made_from(base), (active, propagates), lambda: SimpleNamespace(only=Dual(base, active, propagates))
    )


def taking_stored_arrays(base: Compiled, types: tuple[ArrayType, ...]) -> Compiled:
    """Return the kernel with more arrays: some of those that it finds in memory. Only its duals can be launched."""

    def make() -> Compiled:
        made = copy.copy(base)
        added = Signature(base.name, ["stored"] * len(types), [parameter_tree("stored", each) for each in types]).arrays
        own, stored = ({p.data: p.grad for p in parameters} for parameters in (base.signature.arrays, added))
        made.signature = _LongerSignature(base.signature, added)
        made.primal = match_stored_arrays(base.primal, own, stored)
        made.effects, made._derivatives = MemoryEffects(made.primal, made.signature), {}
        vars(made)["_duals"] = {}
        return made

    made: Compiled = remembered(_made_from(base), types, make)
    return made


def _made_from(base: Compiled) -> dict[Any, Any]:
    """These refer to `base`, so they are kept in it: all then go together."""
    return vars(base).setdefault("_duals", {})  # type: ignore[no-any-return]


class Dual(Compiled):
    """Launch it with the bytes of the kernel's other arguments, the kernel's arrays, and then their tangents."""

    def __init__(self, base: Compiled, active: Sequence[bool], propagates: bool) -> None:
        """`active` says which arrays have a tangent. Without `propagates`, all that the kernel writes is constant."""
        vars(self).update(vars(base))
        self.base, self.propagates, self.has_backward = base, propagates, True
        self.pairs = [(own, _tangent_of(own)) for own, varies in zip(base.signature.arrays, active) if varies]
        self.signature = _LongerSignature(base.signature, [tangent for _, tangent in self.pairs])
        self.primal = self.with_tangents(base.primal, {})
        self.effects = MemoryEffects(self.primal, self.signature)
        # Threads that meet at an element keep to one order, as on a tape, so that a tangent stays with its value.
        self.plain = Planner(self.effects, Pass.RECORDED, lambda variant: self.code(variant, Log()))
        self.recorded = Planner(
            self.effects,
            Pass.RECORDED,
            lambda v: self.code(v, self.derivative(v.read_write).log),
            base.recorded.is_serial,
        )
        self._codes, self._derivatives = {}, {}

    def with_tangents(self, program: Program, slots: Slots, is_adjoint: bool = False) -> Program:
        seeds = {own.data: tangent.data for own, tangent in self.pairs}
        seeds |= {own.grad: tangent.grad for own, tangent in self.pairs if is_adjoint}
        return tangent_program(program, seeds, slots, self.propagates)

    def forward(self, log: Log) -> Program:
        program = log.program if isinstance(log, _DualLog) else self.primal
        return add_finite_checks(program) if self.checks_finite else program

    def derivative(self, read_write: frozenset[Value]) -> Derivative:
        return remembered(self._derivatives, read_write, lambda: _DualDerivative(self, read_write))


class _DualLog(Log):
    """What a kernel logs, and the tangents of that."""

    def __init__(self, dual: Dual, base: Log) -> None:
        super().__init__(base.values)
        self.base, self.tangent_slots = base, Slots()
        self.program = dual.with_tangents(forward_program(dual.base.primal, base, keeps_rules=True), self.tangent_slots)
        self.slots = base.slots | {Value(slot.type): slot for slot in self.tangent_slots.values()}


class _DualDerivative(Derivative):
    """Exactly the arrays that have a tangent have a gradient, so there is only one adjoint."""

    def __init__(self, dual: Dual, read_write: frozenset[Value]) -> None:
        if dual.propagates:
            refuse_second_order(dual.base.primal, [own.data for own, _ in dual.pairs])
        self.compiled = self._dual = dual
        self.log = self._log = _DualLog(dual, dual.base.derivative(read_write & set(dual.base.effects.roots)).log)
        self._planners = {}

    @cached_property
    def all_active(self) -> MemoryEffects:
        dual, log = self._dual, self._log
        inactive = {own.grad for own in dual.base.signature.arrays} - {own.grad for own, _ in dual.pairs}
        with compiling():
            adjoint = adjoint_program(
                dual.base.primal, log.base, inactive, propagates=dual.propagates, keeps_rules=True
            )
            return MemoryEffects(dual.with_tangents(adjoint, dict(log.tangent_slots), is_adjoint=True), dual.signature)

    def program(self, activity: Activity, log: Log) -> Program:
        return self.all_active.program


class _LongerSignature(Signature):
    """Its `pack` takes the bytes of the arguments that are not arrays, and then the arrays, with `more` at the end."""

    def __init__(self, base: Signature, more: Sequence[ArrayParameter]) -> None:
        parameters = [*base.arrays, *more]
        trees = [Tree(p.type, [p.data, p.grad, Value(int64), *p.shape, *p.strides]) for p in parameters]
        super().__init__(base.name, [p.name for p in parameters], trees)
        added, pack_arrays = self.values_start - base.values_start, self.pack
        self.size = base.size + added
        self.offsets |= {p.retained: self.size + 8 * k for k, p in enumerate(self.arrays)}
        self.offsets |= {v: at + added * (at >= ARGUMENTS + base.values_start) for v, at in base.offsets.items()}

        def pack(dim: Any, args: Sequence[Any]) -> tuple[Any, Arrays, bytes]:
            key, given, packed = pack_arrays(dim, args[1:])
            return key, given, packed + args[0]

        self.pack = pack


def _tangent_of(own: ArrayParameter) -> ArrayParameter:
    """It has the array's own shape and strides, so the analyses see that both are reached by the same indices."""
    name = f"{own.name}.tangent"
    return own._replace(name=name, data=Value(pointer, name), grad=Value(pointer, f"{name}.grad"))
