"""The functions with which programs capture graphs, branch and loop in them, and replay them."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from treadle.runtime.arrays.array import array
from treadle.runtime.devices import DeviceLike, get_device
from treadle.runtime.graphs.captured_tapes import IN_A_BRANCH
from treadle.runtime.graphs.graph import Graph
from treadle.runtime.recording import current, refuse_in_forward_mode, warn_if_unrecorded
from treadle.runtime.streams import ScopedStream
from treadle.types.scalars import is_scalar
from treadle.types.values import describe

Body = Callable[..., Any] | Graph


class CaptureMode(enum.IntEnum):
    """CUDA's modes of capture. A capture always belongs to the Python thread that began it."""

    GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def capture_begin(
    device: DeviceLike = None,
    stream: Any = None,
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
    refuse_in_forward_mode("a graph")
    if current.graph is not None:
        raise RuntimeError("a graph is already being captured in this thread")
    current.graph = Graph()


def capture_end(device: DeviceLike = None, stream: Any = None) -> Graph:
    """End the capture, and return its graph."""
    get_device(device)
    if current.graph is None:
        raise RuntimeError("no graph is being captured in this thread: call `capture_begin` first")
    graph: Graph = current.graph
    current.graph = None
    graph.finish()
    return graph


class ScopedCapture:
    """Captures a `with` block as `graph`. It takes the arguments of `capture_begin`."""

    graph: Graph

    def __init__(self, device: DeviceLike = None, *args: Any, **options: Any) -> None:
        self.device, self._args, self._options = get_device(device), args, options
        self.graph = None  # type: ignore[assignment]

    def __enter__(self) -> ScopedCapture:
        capture_begin(self.device, *self._args, **self._options)
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        graph = capture_end(self.device)
        if kind is None:
            self.graph = graph


def capture_launch(graph: Graph, stream: Any = None) -> None:
    """Replay a graph on what its arrays hold now. During a capture, it becomes a part of the new graph."""
    if not isinstance(graph, Graph):
        raise TypeError(f"`capture_launch` takes a graph, not {describe(graph)}")
    refuse_in_forward_mode("a graph")
    if current.tape is not None and current.tape.journal not in graph.tapes:
        warn_if_unrecorded("a graph", graph.written)
    if current.graph is None and stream is None:
        graph.replay()
    elif current.graph is None:
        with ScopedStream(stream, sync_enter=False):
            graph.replay()
    else:
        current.graph.add_call(graph.replay, graph)


def is_conditional_graph_supported() -> bool:
    """Whether `capture_if` and `capture_while` can be captured, which they can."""
    return True


def capture_if(
    condition: array[Any], on_true: Body | None = None, on_false: Body | None = None, stream: Any = None, **kwargs: Any
) -> None:
    """Run one of two functions or graphs, as the first element of `condition` decides.

    During a capture both functions are called, with `kwargs`, and each replay makes the decision.
    """
    holds = _as_test(condition)
    if current.graph is None:
        _run(on_true if holds() else on_false, kwargs)
        return
    taken, other = _capture(on_true, kwargs), _capture(on_false, kwargs)
    current.graph.add_call(lambda: (taken if holds() else other).replay(), taken, other)


def capture_while(condition: array[Any], while_body: Body, stream: Any = None, **kwargs: Any) -> None:
    """Run a function or a graph for as long as the first element of `condition` is not zero.

    During a capture the function is called once, with `kwargs`, and each replay runs the loop.
    """
    holds = _as_test(condition)
    if while_body is None:
        raise TypeError("`capture_while` needs a body, which can change its condition")
    if current.graph is None:
        while holds():
            _run(while_body, kwargs)
        return
    body = _capture(while_body, kwargs)

    def loop() -> None:
        while holds():
            body.replay()

    current.graph.add_call(loop, body)


def _as_test(condition: Any) -> Callable[[], bool]:
    if not isinstance(condition, array) or not is_scalar(condition.dtype) or not condition.size:
        raise TypeError(f"a condition must be an array of at least one number, not {condition!r}")
    if condition.device.is_cuda:
        return lambda: bool(condition[(slice(1),) * condition.ndim].numpy().item(0))
    host = condition.numpy()
    return lambda: bool(host.item(0))


def _run(body: Body | None, arguments: dict[str, Any]) -> None:
    if isinstance(body, Graph):
        capture_launch(body)
    elif callable(body):
        body(**arguments)
    elif body is not None:
        raise TypeError(f"a branch or a loop runs a function or a graph, not {describe(body)}")


def _capture(body: Body | None, arguments: dict[str, Any]) -> Graph:
    tape = current.tape
    with Graph.capturing_part() as part:
        _run(body, arguments)
    if tape is not None and tape.journal in part.tapes:
        part.tapes[tape.journal].flaw = IN_A_BRANCH
    return part
