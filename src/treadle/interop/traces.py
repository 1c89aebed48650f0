"""An operation's passes for one set of shapes. Each is traced once, on arrays that have no memory, to a routine."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from treadle import config
from treadle.errors import CompileError
from treadle.interop import jvp_hvp
from treadle.interop.foreign import outer_shape
from treadle.interop.operation import Operation, Parameter, Shape, Sizes
from treadle.interop.pullback import Pullback
from treadle.interop.routine import Routine, Segment, Values, span_of
from treadle.runtime.api.array import array
from treadle.runtime.api.devices import ScopedDevice
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.command import Command, Copy, Fill, Move
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import OnTop
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Detached, Trace
from treadle.runtime.devices import CPU
from treadle.runtime.memory.layout import as_extents, layout_of
from treadle.runtime.memory.regions import Allocation
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.snapshots import room_for
from treadle.types.values import from_bytes

Positions = tuple[int, ...]
Kind = TypeVar("Kind", bound=Routine)

_MOST_ROUTINES = 256
_LARGEST_COPIED = 1 << 16
"""Bytes. To copy so few is quicker than to guard them against writes."""
_NOWHERE = 1 << 62
_LARGEST_ARRAY = 1 << 48


class Traces:
    """Each method returns None for a pass that needs Python, or for values that no one routine can take.

    A routine takes the addresses of the input arrays, then those that its method names. All arrays are contiguous.
    """

    def __init__(self, operation: Operation, sizes: Sizes) -> None:
        self.operation = operation
        self.sizes = sizes
        self._code: object = None
        """The compiled kernel that the routines run."""
        self._routines: dict[Hashable, Any] = {}
        self._fixed_bits: dict[Hashable, int] = {}
        self._lock = threading.RLock()

    def forward(self, values: Values) -> Routine | None:
        """The outputs."""
        return self._find(values, _forward)

    def recorded(self, values: Values, copies: bool = False) -> Recorded | None:
        """The outputs. If it `copies`, backward passes need none of the small inputs."""
        return self._find(values, _recorded, copies)

    def backward(
        self, values: Values, run: Recorded, seeded: Positions, wanted: Positions, adds: bool = False
    ) -> Routine | None:
        """The outputs and the frame of the run, some outputs' seeds, and some inputs' gradients, to set or add to."""
        return self._find(values, _backward, run, seeded, wanted, adds)

    def tangents(self, values: Values, moved: Positions, wanted: Positions) -> Routine | None:
        """The directions of some inputs, and the tangents of some outputs."""
        return self._find(values, _tangents, moved, wanted)

    def gradient_tangents(
        self, values: Values, seeded: Positions, moved: Positions, wanted: Positions
    ) -> Routine | None:
        """The seeds of some outputs, the directions of some inputs, and the tangents of some inputs' gradients."""
        return self._find(values, _gradient_tangents, seeded, moved, wanted)

    def _find(self, values: Values, trace: Callable[..., Kind | None], *details: Hashable) -> Kind | None:
        request = trace, details
        varying = 0
        if not isinstance(values, bytes):
            rows = values.reshape(-1, values.shape[-1])
            values = rows[0].tobytes()
            varying = _as_bits(np.bitwise_or.reduce(rows ^ rows[0]).tobytes())
        if self._code is not self.operation.target.only:
            self._routines = {}
        bits = self._fixed_bits.get(request, 0)
        try:
            routine: Kind | None = self._routines[request, bits and bits & _as_bits(values)]
        except KeyError:
            routine = self._trace(values, request)
        return None if routine and routine.fixed_bits & varying else routine

    def _trace(self, values: bytes, request: tuple[Any, ...]) -> Any:
        trace, details = request
        kernel = self.operation.target
        with self._lock:
            is_watched = config.mode == "debug" or (trace is not _forward and not kernel.option("enable_backward"))
            routine: Routine | None = None if is_watched else trace(_Tracer(self, values), *details)
            if len(self._routines) > _MOST_ROUTINES:
                self._routines = {}
                self._fixed_bits = {}
            bits = self._fixed_bits[request] = self._fixed_bits.get(request, 0) | (routine.fixed_bits if routine else 0)
            self._routines[request, bits & _as_bits(values)] = routine
            self._code = kernel.only
        return routine


def _as_bits(values: bytes) -> int:
    return int.from_bytes(values, "little")


class _Tracer:
    """Makes the arrays of a routine, in the order in which it will take them, and captures its commands."""

    def __init__(self, traces: Traces, values: bytes) -> None:
        self.operation = operation = traces.operation
        self.sizes = traces.sizes
        self.values = values
        self.segments: list[Segment] = []
        self.capture = Capture()
        self._shapes = dict(zip(operation.arrays, self.sizes.inputs))
        inputs: dict[int, Any] = self.like_inputs(operation.arrays)
        offset = 0
        for parameter in operation.values:
            inputs[parameter.position] = from_bytes(parameter.type, values, offset)
            offset += parameter.type._size_
        self.inputs = [inputs[k] for k in sorted(inputs)]

    def like_inputs(self, positions: Iterable[int], is_writable: bool = False) -> dict[int, array[Any]]:
        return {k: self._array(self.operation.inputs[k], self._shapes[k], is_writable) for k in positions}

    def like_outputs(self, positions: Iterable[int] | None, is_writable: bool = False) -> dict[int, array[Any]]:
        outputs = self.operation.outputs
        positions = range(len(outputs)) if positions is None else positions
        return {k: self._array(outputs[k], self.sizes.outputs[k], is_writable) for k in positions}

    def _array(self, parameter: Parameter, shape: Shape, is_writable: bool) -> array[Any]:
        extents = as_extents(outer_shape(shape, parameter.dtype), "shape")
        layout = layout_of(parameter.dtype, extents, None, is_writable)
        memory = Allocation(CPU, _NOWHERE + len(self.segments) * _LARGEST_ARRAY, layout.high, None)
        self.segments.append({span_of(memory): 0})
        return array._on(layout, memory, memory.address)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with OnTop(EXECUTOR, self.capture), ScopedDevice(CPU):
            yield

    def finish(self, kind: type[Kind], cleared: Iterable[array[Any]]) -> Kind | None:
        """Return what has been captured since the last call as a routine, if it can be one."""
        self.commands = commands = list(_flattened(self.capture.trace.commands))
        self.capture.trace = Trace()
        self.capture.written = {}
        if not all(map(_is_native, commands)):
            return None
        return kind(commands, self.segments, [output._memory for output in cleared], len(self.values))


class Recorded(Routine):
    """A forward pass that leaves in its frame what backward passes need."""

    kept: list[int]
    """Which of its arrays they need too. They may be given any address for the others."""
    segments: list[Segment]
    """Its arrays and its frame, as they find them."""
    commands: list[Command]
    """They keep the memory for which the frame stands, so that no other gets its addresses."""
    tracer: _Tracer
    pullback: Pullback


def _forward(tracer: _Tracer) -> Routine | None:
    outputs = list(tracer.like_outputs(None, is_writable=True).values())
    with tracer.capturing():
        tracer.operation.run(tracer.inputs, outputs, tracer.sizes.launch)
    return tracer.finish(Routine, outputs)


def _recorded(tracer: _Tracer, copies: bool) -> Recorded | None:
    outputs = list(tracer.like_outputs(None, is_writable=True).values())
    with tracer.capturing():
        pullback = tracer.operation.record(tracer.inputs, outputs, tracer.sizes.launch)
    try:
        needed = {buffer._memory for step in pullback.recording.steps for buffer in _needed_by(step)}
    except CompileError:  # That is for a backward pass to raise.
        return None
    arrays = [*(tracer.inputs[k] for k in tracer.operation.arrays), *outputs]
    kept = {k: buffer for k, buffer in enumerate(arrays) if buffer._memory in needed}
    small = [k for k, buffer in kept.items() if buffer not in outputs and buffer._layout.high <= _LARGEST_COPIED]
    moves = {k: Move(room_for(kept[k]), kept.pop(k)) for k in small if copies}
    with tracer.capturing():
        tracer.capture.submit_all(moves.values())
    if recorded := tracer.finish(Recorded, outputs):
        copied = {span_of(move.source._memory): recorded.frame[span_of(move.target._memory)] for move in moves.values()}
        recorded.segments = [segment if k in kept else {} for k, segment in enumerate(tracer.segments)]
        recorded.segments.append({**recorded.frame, **copied})
        recorded.commands = tracer.commands
        recorded.kept = list(kept)
        recorded.tracer = tracer
        recorded.pullback = pullback
    return recorded


def _backward(new: _Tracer, run: Recorded, seeded: Positions, wanted: Positions, adds: bool) -> Routine | None:
    tracer = run.tracer
    tracer.segments = list(run.segments)
    seeds = tracer.like_outputs(seeded)
    gradients = tracer.like_inputs(wanted, is_writable=True)
    for step in run.pullback.recording.steps:
        if isinstance(step, Launch) and step.scalars:  # An adjoint's plan may depend on more values than the launch's.
            start = step.compiled.signature.values_start
            step.packed = step.packed[:start] + new.values + step.packed[start + len(new.values) :]
    with tracer.capturing():
        run.pullback(seeds, gradients)
    return tracer.finish(Routine, () if adds else gradients.values())


def _tangents(tracer: _Tracer, moved: Positions, wanted: Positions) -> Routine | None:
    directions = tracer.like_inputs(moved)
    results = tracer.like_outputs(wanted, is_writable=True)
    with tracer.capturing():
        found = jvp_hvp.tangents(tracer.operation, tracer.inputs, tracer.sizes, directions, wanted)
        for k, result in results.items():
            copy(result, found[k])
    return tracer.finish(Routine, results.values())


def _gradient_tangents(tracer: _Tracer, seeded: Positions, moved: Positions, wanted: Positions) -> Routine | None:
    seeds = tracer.like_outputs(seeded)
    directions = tracer.like_inputs(moved)
    results = tracer.like_inputs(wanted, is_writable=True)
    with tracer.capturing():
        found = jvp_hvp.gradient_tangents(tracer.operation, tracer.inputs, tracer.sizes, seeds, directions, wanted)
        for k, result in results.items():
            copy(result, found[k])
    return tracer.finish(Routine, results.values())


def _flattened(commands: Iterable[Command]) -> Iterator[Command]:
    for command in commands:
        yield from _flattened(command.bodies[0].commands) if isinstance(command, Detached) else [command]


def _is_native(command: Command) -> bool:
    """Whether it needs no Python, and reaches only the memory whose addresses are in its block of arguments."""
    launch = command.forward if isinstance(command, Adjoint) else command
    return launch.plan.is_direct if isinstance(launch, Launch) else isinstance(command, Copy | Fill)


def _needed_by(step: Command) -> list[Any]:
    """The arguments whose elements a launch's adjoint may touch, whatever the values are."""
    if not isinstance(step, Launch):
        return []
    adjoint = step.compiled.derivative(step.plan.read_write).all_active
    return [buffer for p, buffer in zip(adjoint.signature.arrays, step.buffers) if p.data in adjoint.roots]
