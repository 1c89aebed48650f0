"""A kernel for definite argument types: its IR, and the planners of its launches and of their adjoints."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from treadle import config
from treadle.autodiff.gradients import expand_gradients
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.autodiff.spectral.rules import without_markers
from treadle.autodiff.spectral.splitting import decomposes, split_close_values
from treadle.errors import Position
from treadle.frontend.objects import Tree
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.ir.encoding import LazyProgram, Unencodable, decode, digest_of, encode_program, params_of
from treadle.ir.printer import show
from treadle.passes.blocks import Blocks
from treadle.passes.dependences import Pass
from treadle.passes.finite_checks import add_finite_checks
from treadle.passes.pipeline import optimise
from treadle.runtime.kernels import cache
from treadle.runtime.kernels.compiling import compiling, remembered
from treadle.runtime.kernels.effects import MemoryEffects
from treadle.runtime.kernels.half_sums import SummingPlanner
from treadle.runtime.kernels.plans import Planner
from treadle.runtime.kernels.signatures import Signature


class Activity(NamedTuple):
    """Which arrays of a launch have a gradient, and which of those retain it."""

    active: tuple[bool, ...]
    retained: tuple[bool, ...] = ()


class Compiled:
    blocks: Blocks | None = None
    """Those of its launches, if it is a kernel with tiles."""
    _digest: bytes | None
    """Stands for the primal program in keys of the disk cache, which is quicker than to encode that."""

    def __init__(
        self, lowered: Program, parameters: Mapping[str, Tree], where: Position, has_backward: bool, is_debug: bool
    ) -> None:
        self.name = lowered.name
        self.where = where
        self.cooperates = False
        """Whether this only stands in for a kernel with tiles, which is compiled for the blocks of each launch."""
        self.has_backward = has_backward
        self.may_set_inputs = not has_backward or self.name in ("copy_elements", "fill_elements")
        """Whether its launches may count as writes of constants. It only spares a backward pass from asking."""
        self.checks_finite = is_debug or config.verify_fp
        self.lowered = lowered
        signature = Signature(self.name, list(parameters), list(parameters.values()))
        primal, digest = _optimised(lowered)
        self.rules = [inst for inst in primal.block.walk() if inst.op is ops.CUSTOM]
        self.set_program(primal, signature, Pass.PLAIN)
        self._digest = self.plain.digest = self.recorded.digest = digest

    def set_program(self, primal: Program, signature: Signature, unrecorded: Pass) -> None:
        primal.block.params = [*primal.block.params, *(parameter.retained for parameter in signature.arrays)]
        self.primal = primal
        self._digest = None
        self.decomposes = decomposes(primal.block)
        self.signature = signature
        self.effects = MemoryEffects(primal, signature)
        codes: dict[Hashable, object] = {}
        self.plain: Planner = SummingPlanner(self.effects, unrecorded, self.forward, codes=codes)
        # A hand-written gradient that assigns to an array may count on having its threads run one at a time.
        is_serial = any(inst.op is ops.STORE for rule in self.rules for inst in rule.blocks[2].walk())
        self.recorded: Planner
        self.recorded = SummingPlanner(self.effects, Pass.RECORDED, self.forward, self._log_for, codes, is_serial)
        self.derived: dict[Hashable, Compiled] = {}
        """Kernels that are made from this one. They refer to it, and so go with it."""
        self._derivatives: dict[frozenset[Value], Derivative] = {}

    @cached_property
    def fingerprint(self) -> bytes:
        """It is equal for kernels that compute the same, such as those that a factory makes from equal constants."""
        with compiling():
            return hashlib.sha256(f"{self.has_backward} {show(self.primal)}".encode()).digest()

    def for_order(self, order: int) -> Compiled:
        """The kernel from which to take so many derivatives. It is another only if it has decompositions."""
        return remembered(self.derived, order, lambda: self._split(order)) if self.decomposes else self

    def _split(self, order: int) -> Compiled:
        made = copy.copy(self)
        made.set_program(split_close_values(self.primal, order), self.signature, Pass.PLAIN)
        made.primal.block.params = self.primal.block.params
        return made

    def logging(self, log: Log, keeps_rules: bool = False) -> Program:
        """The primal program, leaving some values in a log."""
        return forward_program(self.primal, log, keeps_rules)

    def forward(self, log: Log) -> Program:
        if log.values or self._digest is None:
            return self._forward(log)
        digest = self._digest + f"forward {self.checks_finite}".encode()
        return LazyProgram(self.name, self.primal.block.params, digest, lambda: self._forward(log).block)

    def _forward(self, log: Log) -> Program:
        program = without_markers((self.for_order(1) if log.values else self).logging(log))
        return add_finite_checks(program) if self.checks_finite else program

    def derivative(self, read_write: frozenset[Value]) -> Derivative:
        return remembered(self._derivatives, read_write, lambda: self.for_order(1)._differentiate(read_write))

    def _differentiate(self, read_write: frozenset[Value]) -> Derivative:
        accesses = [a for a in self.effects.accesses if a.inst.op in ops.ATOMICS or a.root in read_write]
        logged = [access.inst for access in (*accesses, *self.effects.local_accesses)]
        logged += [inst for inst in self.primal.block.walk() if inst.op is ops.KEEP]
        # A backward pass may give a stored array another gradient, so the adjoint must load those addresses anew.
        values = {result for inst in logged for result in inst.results} - self.effects.unchanged_pointers
        derivative = Derivative(self, Log(values))
        if derivative.log.values:
            derivative.log.keep_only_those_read_by(derivative.all_active.program)
        return derivative

    def _log_for(self, read_write: frozenset[Value]) -> Log:
        return self.derivative(read_write).log

    def adjoint(self, activity: Activity, log: Log, propagates: bool = True, keeps_rules: bool = False) -> Program:
        """Without `propagates`, stores take their gradients and nothing receives them."""
        arrays = self.signature.arrays
        inactive = {parameter.grad for parameter, is_active in zip(arrays, activity.active) if not is_active}
        retained = {parameter.grad: parameter.retained for parameter, kept in zip(arrays, activity.retained) if kept}
        checks_finite = self.checks_finite and not keeps_rules
        propagates &= self.has_backward
        primal = self.for_order(1).primal
        program = adjoint_program(primal, log, inactive, retained, checks_finite, propagates, keeps_rules)
        return program if keeps_rules else without_markers(program, keep_checks=False)

    @property
    def full_activity(self) -> Activity:
        return Activity((True,) * len(self.signature.arrays))


def _optimised(lowered: Program) -> tuple[Program, bytes | None]:
    """Return the primal program, and a hash of it if it can be kept on disk."""
    key = None
    with suppress(Unencodable):
        key = cache.key_for("passes", digest_of(lowered))
    params = params_of(lowered)
    if key and (stored := cache.read(key)):
        return Program(lowered.name, decode(stored, params)), hashlib.sha256(stored).digest()
    primal = expand_gradients(optimise(lowered))
    primal.block.params = params
    if key:
        with suppress(Unencodable):
            cache.write(key, stored := encode_program(primal))
            return primal, hashlib.sha256(stored).digest()
    return primal, None


class Derivative:
    """The adjoints of the launches that leave one kind of log."""

    def __init__(self, compiled: Compiled, log: Log) -> None:
        self.compiled = compiled
        self.log = log
        self.checked_without_log: set[Activity] = set()
        self._planners: dict[tuple[Activity, bool], Planner] = {}

    @cached_property
    def all_active(self) -> MemoryEffects:
        """The adjoint with every array active. Gradients can be attached after recording, so tapes save for this."""
        with compiling():
            compiled = self.compiled
            return MemoryEffects(compiled.adjoint(compiled.full_activity, self.log), compiled.signature)

    def planner(self, activity: Activity, has_log: bool = True) -> Planner:
        def make() -> Planner:
            log = self.log if has_log else Log()
            program = self.compiled.adjoint(activity, log)
            return SummingPlanner(
                MemoryEffects(program, self.compiled.signature), Pass.ADJOINT, lambda _: program, lambda _: log
            )

        return remembered(self._planners, (activity, has_log), make)
