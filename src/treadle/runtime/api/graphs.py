"""Graphs: work that is captured once, with all that Python decides about it, and then replayed by native code."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle import config
from treadle.runtime.api.streams import ScopedStream
from treadle.runtime.commands import printer
from treadle.runtime.commands.handlers import active, handlers, push, remove, stack, submit
from treadle.runtime.commands.traces import If, Trace, While, holds
from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import Device, DeviceLike, Stream, get_device
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.transforms.capture import Capture, captured
from treadle.runtime.transforms.recorder import Recorder
from treadle.runtime.transforms.recording import Recording
from treadle.types.scalars import is_scalar
from treadle.types.values import describe


class Graph:
    """Launches, copies and backward passes that `capture_launch` replays. It keeps their arrays alive.

    `str(graph)` lists its commands.
    """

    device: Device = CPU

    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = trace or Trace()
        self._stand_ins: list[tuple[object, Recording]] = []
        """Each tape that was open when the capture began, and what the capture recorded in its place."""
        self._is_plain = False
        """Whether it holds no other derivatives than those recordings."""
        devices = (region._memory.device for region in self.trace.effects[1])
        self.device = next((device for device in devices if isinstance(device, Device) and device.is_cuda), CPU)

    def __str__(self) -> str:
        return printer.show(self.trace.commands)


Body = Callable[..., Any] | Graph


class CaptureMode(enum.IntEnum):
    """CUDA's modes of capture. A capture always belongs to the Python thread that began it."""

    GLOBAL, THREAD_LOCAL, RELAXED = range(3)


class _StandIn(Recorder):
    """A tape that is open around a capture is meant to hold its launches, even if they are replayed only later."""


def capture_begin(
    device: DeviceLike = None,
    stream: Stream | None = None,
    force_module_load: bool | None = None,
    external: bool = False,
    apic: bool = False,
    capture_mode: CaptureMode = CaptureMode.THREAD_LOCAL,
) -> None:
    """Have this thread's launches, copies, fills and backward passes go into a graph, and not run, until `capture_end`.

    A graph takes the work of every device and stream in the order of its capture, whatever the arguments name.
    """
    get_device(device)
    if external:
        raise NotImplementedError("a graph cannot join a CUDA capture that another library has begun")
    if stack.top.is_deferred:
        raise RuntimeError("a graph is already being captured in this thread, or `jit` is tracing")
    are_all_tapes = all(isinstance(handler, Recorder) for handler in handlers())
    tapes = [handler for handler in active(Recorder) if are_all_tapes and not handler.is_paused]
    push(Capture())
    for tape in reversed(tapes):
        tape.recording.stand_ins.append(recording := Recording())
        recording.open()
        push(_StandIn(recording, tape.owner))


def capture_end(device: DeviceLike = None, stream: Stream | None = None) -> Graph:
    """End the capture, and return its graph."""
    get_device(device)
    if not (captures := active(Capture)):
        raise RuntimeError("no graph is being captured in this thread: call `capture_begin` first")
    capture, stand_ins = captures[0], active(_StandIn)
    for handler in (*stand_ins, capture):
        remove(handler)
    for handler in stand_ins:
        handler.recording.close()
    stood_in = [handler.recording for handler in stand_ins]
    is_plain = not capture.trace.is_opaque and all(tape() in stood_in for tape in capture.tapes)
    graph = Graph(capture.finish())
    graph._stand_ins = [(handler.owner, handler.recording) for handler in stand_ins]
    graph._is_plain = is_plain
    if config.mode == "debug":
        printer.verify(graph.trace.commands)
    graph.trace.compile()
    return graph


class ScopedCapture:
    """Captures a `with` block as `graph`. It takes the arguments of `capture_begin`."""

    graph: Graph

    def __init__(self, device: DeviceLike = None, *args: Any, **options: Any) -> None:
        self.device = get_device(device)
        self._begin = partial(capture_begin, self.device, *args, **options)
        self.graph = None  # type: ignore[assignment]

    def __enter__(self) -> ScopedCapture:
        self._begin()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        graph = capture_end(self.device)
        if kind is None:
            self.graph = graph


def capture_launch(graph: Graph, stream: Stream | None = None) -> None:
    """Replay a graph on what its arrays hold now. Tapes, captures and forward mode see its commands one by one."""
    if not isinstance(graph, Graph):
        raise TypeError(f"`capture_launch` takes a graph, not {describe(graph)}")
    if stream is not None and not stack.top.is_deferred:
        with ScopedStream(stream, sync_enter=False):
            return capture_launch(graph)
    if not stack.top.records:
        return graph.trace.replay()
    tapes = {handler.owner: handler.recording for handler in active(Recorder) if not handler.is_paused}
    starts = {owner: len(recording.steps) for owner, recording in tapes.items()}
    if graph._is_plain and all(owner in tapes for owner, _ in graph._stand_ins):
        graph.trace.interpret()
        for owner, stand_in in graph._stand_ins:
            stand_in.is_followed = True
            stand_in.followed_length = len(tapes[owner].steps) if not starts[owner] else 0
    else:
        graph.trace.replay()
    for owner, recording in tapes.items():
        recording.last_graph = slice(starts[owner], len(recording.steps))
    return None


def is_conditional_graph_supported() -> bool:
    """Whether `capture_if` and `capture_while` can be captured, which they can."""
    return True


def capture_if(
    condition: Buffer,
    on_true: Body | None = None,
    on_false: Body | None = None,
    stream: Stream | None = None,
    **kwargs: Any,
) -> None:
    """Run one of two functions or graphs, as the first element of `condition` decides.

    During a capture both functions are called, with `kwargs`, and each replay makes the decision.
    """
    first = _first_element(condition)
    if stack.top.is_deferred:
        submit(If(first, *(captured(partial(_run, body, kwargs)) for body in (on_true, on_false))))
    else:
        _run(on_true if holds(first) else on_false, kwargs)


def capture_while(condition: Buffer, while_body: Body, stream: Stream | None = None, **kwargs: Any) -> None:
    """Run a function or a graph for as long as the first element of `condition` is not zero.

    During a capture the function is called once, with `kwargs`, and each replay runs the loop.
    """
    first = _first_element(condition)
    if while_body is None:
        raise TypeError("`capture_while` needs a body, which can change its condition")
    if stack.top.is_deferred:
        submit(While(first, captured(partial(_run, while_body, kwargs))))
        return
    while holds(first):
        _run(while_body, kwargs)


def _first_element(condition: object) -> Buffer:
    if not isinstance(condition, Buffer) or not is_scalar(condition.dtype) or not condition.size:
        raise TypeError(f"a condition must be an array of at least one number, not {condition!r}")
    return condition._view([1], None)


def _run(body: Body | None, arguments: dict[str, Any]) -> None:
    if isinstance(body, Graph):
        capture_launch(body)
    elif callable(body):
        body(**arguments)
    elif body is not None:
        raise TypeError(f"a branch or a loop runs a function or a graph, not {describe(body)}")
