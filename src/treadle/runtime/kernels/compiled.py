"""A kernel for definite argument types: its IR, and the forward and adjoint code that launches have asked for."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from treadle import config
from treadle.autodiff.gradients import expand_gradients
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.backends.cpu.kernel import Variant
from treadle.errors import CompileError, Position
from treadle.frontend.objects import Tree
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.passes.dependences import Pass
from treadle.passes.finite_checks import add_finite_checks
from treadle.passes.pipeline import optimise
from treadle.runtime.kernels.code import Code
from treadle.runtime.launches.arguments import Signature
from treadle.runtime.launches.effects import MemoryEffects
from treadle.runtime.launches.planner import Planner

_compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _reset = _compiler_lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_compiler_lock.acquire, after_in_parent=_compiler_lock.release, after_in_child=_reset)

Result = TypeVar("Result")


@contextmanager
def compiling() -> Iterator[None]:
    """One thread compiles at a time, with room on the stack for deeply nested code."""
    with _compiler_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, 4000))
        was_collecting = gc.isenabled()
        gc.disable()  # It would scan the growing IR again and again, and find nothing.
        try:
            yield
        except RecursionError:
            raise CompileError("this kernel nests branches, loops and calls too deeply") from None
        finally:
            sys.setrecursionlimit(limit)
            if was_collecting:
                gc.enable()


def remembered(table: dict[Any, Result], key: Any, make: Callable[[], Result]) -> Result:
    if key not in table:
        with compiling():
            if key not in table:
                table[key] = make()
    return table[key]


class Activity(NamedTuple):
    """Which arrays of a launch have a gradient, and which of those retain it."""

    active: tuple[bool, ...]
    retained: tuple[bool, ...]


class Compiled:
    cooperates = False
    """Whether this only stands in for a kernel with tiles, which is compiled for the blocks of each launch."""
    blocks: Any = None
    """Those blocks, if this is such a kernel compiled for them."""

    def __init__(
        self, lowered: Program, parameters: Mapping[str, Tree], where: Position, has_backward: bool, is_debug: bool
    ) -> None:
        self.name, self.where, self.has_backward = lowered.name, where, has_backward
        self.checks_finite = is_debug or config.verify_fp
        self.signature = Signature(self.name, list(parameters), list(parameters.values()))
        self.lowered = lowered
        self.primal = expand_gradients(optimise(lowered))
        self.primal.block.params = [*lowered.block.params, *(parameter.retained for parameter in self.signature.arrays)]
        self.effects = MemoryEffects(self.primal, self.signature)
        self.plain = Planner(self.effects, Pass.PLAIN, lambda variant: self.code(variant, Log()))
        # A hand-written gradient that assigns to an array may count on having its threads run one at a time.
        rules = [inst.blocks[2] for inst in self.primal.block.walk() if inst.op is ops.CUSTOM]
        is_serial = any(inst.op is ops.STORE for rule in rules for inst in rule.walk())
        self.recorded = Planner(
            self.effects, Pass.RECORDED, lambda v: self.code(v, self.derivative(v.read_write).log), is_serial
        )
        self._codes: dict[Any, Code] = {}
        self._derivatives: dict[frozenset[Value], Derivative] = {}

    def forward(self, log: Log) -> Program:
        program = forward_program(self.primal, log)
        return add_finite_checks(program) if self.checks_finite else program

    def code(self, variant: Variant, log: Log) -> Code:
        slots = tuple(log.slots.values())
        return remembered(
            self._codes, (variant, slots), lambda: Code(self.forward(log), variant, self.signature.offsets, slots)
        )

    def derivative(self, read_write: frozenset[Value]) -> Derivative:
        return remembered(self._derivatives, read_write, lambda: Derivative(self, read_write))


class Derivative:
    """The adjoints of the launches that overwrite, themselves, what they load from the `read_write` roots."""

    def __init__(self, compiled: Compiled, read_write: frozenset[Value]) -> None:
        self.compiled = compiled
        accesses = [a for a in compiled.effects.accesses if a.inst.op in ops.ATOMICS or a.root in read_write]
        accesses += compiled.effects.local_accesses
        kept = [inst for inst in compiled.primal.block.walk() if inst.op is ops.KEEP]
        self.log = Log(result for inst in [*(access.inst for access in accesses), *kept] for result in inst.results)
        if self.log.values:
            self.log.keep_only_those_read_by(self.all_active.program)
        self._planners: dict[Any, Planner] = {}
        self.checked_by_hand: set[Activity] = set()

    @cached_property
    def all_active(self) -> MemoryEffects:
        """The adjoint with every array active. Gradients can be attached after recording, so plan for this."""
        with compiling():
            compiled = self.compiled
            return MemoryEffects(
                adjoint_program(compiled.primal, self.log, propagates=compiled.has_backward), compiled.signature
            )

    def planner(self, activity: Activity, has_log: bool = True) -> Planner:
        return remembered(
            self._planners, (activity, has_log), lambda: self._planner(activity, self.log if has_log else Log())
        )

    def program(self, activity: Activity, log: Log) -> Program:
        compiled, arrays = self.compiled, self.compiled.signature.arrays
        inactive = {parameter.grad for parameter, active in zip(arrays, activity.active) if not active}
        retained = {parameter.grad: parameter.retained for parameter, kept in zip(arrays, activity.retained) if kept}
        return adjoint_program(compiled.primal, log, inactive, retained, compiled.checks_finite, compiled.has_backward)

    def _planner(self, activity: Activity, log: Log) -> Planner:
        signature, slots, codes = self.compiled.signature, tuple(log.slots.values()), dict[Variant, Code]()
        program = self.program(activity, log)

        def code_for(variant: Variant) -> Code:
            return remembered(codes, variant, lambda: Code(program, variant, signature.offsets, slots))

        return Planner(MemoryEffects(program, signature), Pass.ADJOINT, code_for)
