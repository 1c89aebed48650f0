"""Forward mode: a level at which launches, copies and backward passes carry tangents beside their values.

Each allocation that gets a tangent gets a shadow, a second block of memory with the same layout. Every view of the
allocation therefore has a tangent. A launch that writes to one is replaced by a launch of the kernel's `Dual`.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial

from treadle.errors import warn_of_gradient
from treadle.ir import ops
from treadle.passes.accesses import INDIRECT
from treadle.runtime.commands.command import (
    Assign,
    Command,
    Copy,
    Custom,
    Fill,
    Move,
    NewGradient,
    RecordedFunction,
    Reset,
)
from treadle.runtime.commands.handlers import Control, Level, OnTop, Pause, active, push, remove, stack, submit
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Call, Repeat
from treadle.runtime.kernels.duals import Dual, dual_of, taking_stored_arrays
from treadle.runtime.kernels.utility_kernels import copy_elements, fill_elements
from treadle.runtime.memory.access_sets import AccessSet, View
from treadle.runtime.memory.buffers import Buffer, Self, real_buffers
from treadle.runtime.memory.layout import holds_arrays, holds_floats
from treadle.runtime.memory.regions import Allocation, Region, overlap
from treadle.runtime.memory.shadows import Shadows
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.host_reads import Numbers, describe_cut
from treadle.runtime.transforms.host_writes import Mirrors, refresh_mirrors
from treadle.runtime.transforms.recorder import PRIVATE, Recorder, is_store
from treadle.runtime.transforms.replays import refuse_other_arrays
from treadle.types.values import describe

MAX_STORED_ARRAYS = 16
"""Each access to a stored array compares its address with that of each of these."""

NO_FUNCTIONS = "`record_func` cannot be used inside forward mode, which would not follow it"
_LATE_GRADIENT = "an array of {} got its gradient after forward mode had launched it"


class Tangents(Level):
    """Differentiates in forward mode the commands of this Python thread within a `with` block.

    `inputs` maps arrays to arrays of the same dtype and shape, which hold their tangents when the block begins. All
    other arrays begin with tangents of zero. As on a tape, constants that are written to elements which no launch has
    been given set an input, which keeps its tangent.
    """

    def __init__(self, inputs: Mapping[Buffer, Buffer]) -> None:
        for primal, tangent in inputs.items():
            _check_pair(primal, tangent)
        self._inputs = dict(inputs)
        self._shadows = Shadows(partial(_clear_shadow, weakref.ref(self), Fill))
        self._gradients = Shadows(partial(_clear_shadow, weakref.ref(self), NewGradient))
        """Those of the tangents, for a tape around this block."""
        self._mirrors = Mirrors()
        self._numbers: Numbers | None = None
        self._accesses = AccessSet()
        self._kept: dict[View, bool] = {}
        """For each write of constants to an input, whether it has always kept the tangent."""
        self._in_backward_pass = False
        self.drops_late_gradients = False
        """Whether a gradient can only matter where there was a tangent, as in `hvp`."""

    def __enter__(self) -> Tangents:
        if any(outer.drops_late_gradients and not outer._in_backward_pass for outer in active(Tangents)):
            raise RuntimeError("`jvp` cannot be used inside `hvp`: there are no third derivatives")
        push(self)
        self._is_on_tape = self.below.records
        self._shadows.may_move = not (self._is_on_tape or self.is_deferred)
        if isinstance(capture := self.base, Capture):
            capture.trace.is_opaque = True
        try:
            for primal, tangent in self._inputs.items():
                if primal.size:
                    self.below.submit(Copy(self[primal], tangent))
        except BaseException:
            remove(self)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if not any(exception):
                self._mirrors.finish(is_store)
        finally:
            remove(self)
            self._mirrors.clear()

    def __getitem__(self, primal: Self) -> Self:
        """Return the tangent of any array, as a view that follows later launches."""
        tangent = self._shadows.of(primal)
        if self._is_on_tape:
            tangent.grad = self._gradients.of(tangent)
        return tangent

    def keep_in(self, primal: Buffer, tangent: Buffer) -> None:
        """Keep the tangent of a whole array in another, all through the block. Call this before it begins."""
        self._shadows.adopt(primal, tangent)

    def note_access(self, buffers: Sequence[Buffer]) -> None:
        """From now on a constant that is written to one of these clears its tangent."""
        for buffer in buffers:
            self._accesses.add(buffer)

    def before_sharing(self, buffer: Buffer) -> None:
        if self.varies(buffer) and not self.is_deferred:
            self._mirrors.keep(buffer._memory, [buffer])

    def must_see_write(self, changed: Buffer) -> bool:
        return self._accesses.overlaps(changed)

    def numbers_for(self, source: Buffer) -> Numbers | None:
        if self.is_deferred or Pause.TANGENTS in self.pauses or not self.varies(source):
            return None
        self._numbers = self._numbers or Numbers()
        return self._numbers

    def shadowing(self, region: Region) -> tuple[bool, ...]:
        return region in self._shadows, *self.below.level.shadowing(region)

    def varies(self, region: Region) -> bool:
        return region in self._shadows and holds_floats(region._layout.type.dtype)

    def submit(self, command: Command) -> None:
        if isinstance(command, Control):
            self._control(command)
            return
        if not (command.is_internal or self.is_deferred):
            self._mirrors.before(command, is_store)
        for source in self._numbers.sources_of(command, self.varies) if self._numbers and not self.pauses else ():
            warn_of_gradient(f"no tangent passes through {describe_cut(source)}")
        targets = command.writes()
        self.barrier(command, targets)
        if not command.is_internal and any(map(self._is_reinterpreted, targets)):
            warn_of_gradient(f"{command.name} changes floats through an array of integers, and their tangents stay")
        if isinstance(command, Launch):
            self._launch(command)
        elif isinstance(command, Adjoint):
            self._adjoint(command)
        elif isinstance(command, RecordedFunction):
            raise RuntimeError(NO_FUNCTIONS)
        elif isinstance(command, Custom):
            self._custom(command)
        elif command.is_internal:
            self._move(command)
        else:
            self._write(command)
        refresh_mirrors()

    def _is_reinterpreted(self, target: Region) -> bool:
        return target in self._shadows and not self.varies(target) and self._accesses.overlaps(target)

    def _control(self, command: Control) -> None:
        if command.is_for_level:
            self._in_backward_pass, outer = True, self._in_backward_pass
            try:
                self.expand(command)
            finally:
                self._in_backward_pass = outer
        elif not self.is_deferred or command.is_static or isinstance(command, Repeat):
            self.expand(command)
        else:
            self.barrier(command, command.writes())
            # Even a constant gets its zeros now, or a replay would find there the tangent that it has only later.
            reads = [*command.reads(), *map(self.__getitem__, real_buffers(command.reads()))]
            writes = [*command.writes(), *map(self.__getitem__, real_buffers(command.writes()))]
            self._pin(command.reads())
            for buffer in real_buffers(command.reached):
                self._accesses.add(buffer)
            replay = partial(self._at_replay, command, self.pauses, self._in_backward_pass)
            self.below.submit(Call(command.name, replay, reads, writes))

    def _pin(self, regions: Sequence[Region]) -> None:
        if isinstance(capture := self.base, Capture):
            refuse_other_arrays(capture, [region._memory for region in regions if region._memory.references])

    def _at_replay(self, command: Control, pauses: Pause, in_backward_pass: bool) -> None:
        self.pauses = pauses
        self._in_backward_pass = in_backward_pass
        with OnTop(stack.top, self):
            submit(command)

    def _move(self, command: Command) -> None:
        """The runtime's own copies and fills do to tangents just what they do to values."""
        self.below.submit(command)
        if isinstance(command, Move) and command.source in self._shadows:
            self.below.submit(Move(self._shadows.of_region(command.target), self._shadows.of_region(command.source)))
        elif cleared := [self._shadows.of_region(target) for target in command.writes() if target in self._shadows]:
            self.below.submit(Reset(cleared))

    def _write(self, command: Command) -> None:
        self.below.submit(command)
        has_source = isinstance(command, Copy) and not isinstance(command, Assign)
        if has_source and self.varies(command.reached[1]) and Pause.TANGENTS not in self.pauses:
            self.below.submit(Copy(*(self[side] for side in command.reached)))
        else:
            is_store = has_source and command.reached[1].grad is not None
            for target in command.writes():
                if isinstance(target, Buffer) and self.varies(target) and (is_store or self._is_store(target)):
                    self.below.submit(Fill([self[target]]))
        for side in real_buffers(command.reached):
            self._accesses.add(side)

    def _is_store(self, target: Buffer) -> bool:
        """Whether a write of constants clears a tangent. A checkpoint that runs it again must get the same answer."""
        is_store = self._accesses.overlaps(target)
        view = target._address, target._layout
        if not self._in_backward_pass:
            if view in self._kept or (not is_store and any(overlap(target, primal) for primal in self._inputs)):
                self._kept[view] = not is_store
            return is_store
        if self._kept.get(view) is False:
            raise RuntimeError("in forward mode, the steps of a checkpoint cannot set an input and then overwrite it")
        return view not in self._kept

    def _custom(self, command: Custom) -> None:
        reads = any(map(self.varies, command.reads())) and Pause.TANGENTS not in self.pauses
        outputs = [target for target in command.writes() if holds_floats(target._layout.type.dtype)]
        if command.jvp is None and outputs and (reads or any(map(self.varies, outputs))):
            raise RuntimeError(f"{command.name} cannot be used inside forward mode, which would not follow it")
        self.below.submit(command)
        if command.jvp is not None:
            with OnTop(self.below):
                command.jvp(self.__getitem__)

    def _launch(self, launch: Launch) -> None:
        compiled = launch.compiled
        buffers = launch.buffers
        if launch.plan.moves_arrays and launch.stored is None:
            launch.resolve(may_read=not self.is_deferred)
        self._shadow_for_tapes(launch)
        if launch.stored:
            self._pin(launch.reads())
            stored = self._stored_buffers(launch)
            compiled = taking_stored_arrays(compiled, tuple(buffer._kernel_type_ for buffer in stored))
            buffers = (*buffers, *stored)
        effects = compiled.effects
        inputs = [buffers[position] for position in effects.positions(effects.read)]
        written = effects.positions(effects.written)
        outputs = [buffers[position] for position in written if holds_floats(buffers[position].dtype)]
        has_inputs = any(map(self.varies, inputs))
        propagates = has_inputs and Pause.TANGENTS not in self.pauses
        if propagates and outputs and not compiled.has_backward:
            warn_of_gradient(
                f"no tangent passes through {launch.name}, because `enable_backward` is false\n{compiled.where}"
            )
        propagates &= compiled.has_backward
        if propagates:
            for output in outputs:
                self._shadows.of_region(output)
        is_transfer = launch.kernel is copy_elements or launch.kernel is fill_elements
        is_constant = is_transfer and not has_inputs and all(buffer.grad is None for buffer in inputs)
        is_active = list(map(self.varies, buffers))
        if is_constant or not compiled.has_backward:
            is_active = [varies and k in written and self._is_store(buffers[k]) for k, varies in enumerate(is_active)]
        if launch.kernel is not fill_elements:
            for buffer in filter(self.varies, buffers):
                self._accesses.add(buffer)
        if not any(is_active[position] for position in written):
            self.below.submit(launch)
            return
        tangents = [self[buffer] for buffer, varies in zip(buffers, is_active) if varies]
        dual = dual_of(compiled, tuple(is_active), propagates)
        arguments = launch.dim, (*buffers, *tangents), launch.scalars, launch.plan.device
        launch.dual = Launch.planned(dual, *arguments, launch.plan.is_recorded, self.is_deferred)
        self.below.submit(launch.dual)

    def _shadow_for_tapes(self, launch: Launch) -> None:
        """An adjoint gives a gradient a tangent only where the value had one, if only of zeros."""
        if not launch.plan.is_recorded:
            return
        self._shadows.may_move = False
        if not launch.compiled.has_backward:
            return
        if any(recorder.owner is PRIVATE for recorder in active(Recorder)):
            needed = list(launch.reached)
        elif self.below.records:
            needed = [b for b in launch.reached if b in launch.buffers or b.grad is not None]
        elif any(recorder.owner is not None for recorder in active(Recorder)):
            needed = [buffer for buffer in launch.reached if buffer.grad is not None]
        else:
            return
        for buffer in needed:
            if holds_floats(buffer.dtype) and (buffer.size or buffer.grad is not None):
                self._shadows.of_region(buffer)

    def _adjoint(self, adjoint: Adjoint) -> None:
        launch = adjoint.forward
        if (dual := launch.dual) is None:
            if not self.drops_late_gradients:
                if any(map(self.varies, adjoint.writes())):
                    raise RuntimeError(_LATE_GRADIENT.format(launch.name))
                self.below.submit(adjoint)
            return
        assert isinstance(dual.compiled, Dual)
        positions = dual.compiled.partners
        count = len(dual.buffers) - len(positions)
        bound = [*adjoint.buffers, *(adjoint.stored[buffer] for buffer in dual.buffers[len(adjoint.buffers) : count])]
        values = []
        for position, buffer in enumerate(bound):
            has_gradient = buffer._grad is not None and holds_floats(buffer.dtype)
            if has_gradient and position in positions:
                self._accesses.add(buffer.grad)
                values.append(buffer._with_grad(self._shadows.of(buffer.grad)))
            elif has_gradient and not self.drops_late_gradients:
                raise RuntimeError(_LATE_GRADIENT.format(launch.name))
            else:
                values.append(buffer._with_grad(None))
        tangents = [t._with_grad(bound[position]._grad) for t, position in zip(dual.buffers[count:], positions)]
        retained = dict(adjoint.retained)
        for memory, twin in adjoint.retained.items():
            retained[self._shadows.of_region(memory.whole)._memory] = self._shadows.of_region(twin.whole)._memory
        stored = {buffer: buffer for buffer in dual.stored_buffers}
        self.below.submit(Adjoint(dual, (*values, *tangents), retained, stored))

    def _stored_buffers(self, launch: Launch) -> Sequence[Buffer]:
        """Those of the buffers that a launch finds in memory, or by an id, which have a tangent or may get one."""
        effects = launch.plan.effects
        where = launch.compiled.where
        if Pause.TANGENTS not in self.pauses and any(self.varies(launch.buffers[k]) for k in effects.stored):
            raise RuntimeError(
                f"forward mode cannot follow {launch.name}, which stores an array in another array\n{where}"
            )
        uses = {
            a.inst.op for a in effects.accesses if a.root is INDIRECT and any(x.type.kind == "f" for x in a.scalars)
        }
        found = [b for b in launch.stored_buffers if uses and b.size and holds_floats(b.dtype)]
        may_vary = bool(uses - {ops.LOAD}) and any(map(self.varies, launch.reached))
        chosen = {(b._address, b._layout): b for b in found if self.varies(b) or (may_vary and b._layout.is_writable)}
        if len(chosen) > MAX_STORED_ARRAYS:
            raise RuntimeError(
                f"forward mode cannot follow {launch.name} into {len(chosen)} arrays that are stored in other arrays "
                f"or in meshes: the limit is {MAX_STORED_ARRAYS}\n{where}"
            )
        return list(chosen.values())


def _clear_shadow(tangents: weakref.ref[Tangents], kind: type[Fill], block: Allocation) -> None:
    """New memory is zero, but a graph must make it so again, and a tape must know that it is no input."""
    if (own := tangents()) is not None and (own.is_deferred or own.below.records):
        own.below.submit(kind([block.whole]))


def _check_pair(primal: object, tangent: object) -> None:
    if not isinstance(primal, Buffer) or not isinstance(tangent, Buffer):
        raise TypeError(f"forward mode maps arrays to arrays, not {describe(primal)} to {describe(tangent)}")
    if tangent.dtype is not primal.dtype or tangent.shape != primal.shape:
        raise ValueError(f"a tangent must have the dtype and the shape of its array, {primal!r}, but is {tangent!r}")
    if holds_arrays(primal.dtype):
        raise ValueError(f"the tangent of {primal!r} cannot hold arrays")
