"""Streams and events on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import submit
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.captures import CaptureError, ForeignGraph
from treadle.runtime.devices.cuda.driver import BLOCKING, WITHOUT_TIMING, check_same_graph, when_dropped
from treadle.runtime.devices.device import LEGACY_STREAM, DeviceLike, Event, Stream


class CudaEvent(Event):
    device: CudaBase
    graph: ForeignGraph | None = None
    """That in which it was last recorded."""

    def __init__(
        self, device: DeviceLike = None, cuda_event: int | None = None, enable_timing: bool = False, **options: Any
    ) -> None:
        super().__init__(device, enable_timing=enable_timing)
        if options.get("interprocess"):
            raise NotImplementedError("events cannot be shared between processes")
        context = self.device.driver
        self.is_recorded = cuda_event is not None
        self.cuda_event = int(cuda_event or context.call("cuEventCreate", 0 if enable_timing else WITHOUT_TIMING))
        if cuda_event is None:
            context.destroy_with(self, "cuEventDestroy", self.cuda_event)

    @property
    def is_complete(self) -> bool:
        _check_outside(self.graph)
        return self.device.driver.is_ready("cuEventQuery", self.cuda_event)

    def synchronize(self) -> None:
        _check_outside(self.graph)
        self.device.driver.call("cuEventSynchronize", self.cuda_event)
        self.device.report()

    def milliseconds_until(self, end: Event) -> float | None:
        if not all(isinstance(e, CudaEvent) and e.enable_timing and e.is_recorded for e in (self, end)):
            return None
        return float(self.device.driver.call("cuEventElapsedTime", self.cuda_event, end.cuda_event))


class CudaStream(Stream):
    """With `cuda_stream`, it stands for a stream of another library, which must keep that alive."""

    device: CudaBase
    is_blocking: bool
    """Whether it is ordered with CUDA's default stream."""
    _is_shared = False

    def __init__(self, device: DeviceLike = None, priority: int = 0, **options: Any) -> None:
        super().__init__(device, priority)
        context = self.device.driver
        if "cuda_stream" in options:
            self.cuda_stream = int(options["cuda_stream"] or LEGACY_STREAM)
            self.is_blocking = self.cuda_stream == LEGACY_STREAM
            self.share()
        else:
            spare = self.device.spare_streams[priority]
            try:
                self.cuda_stream = spare.pop()
            except IndexError:
                self.cuda_stream = int(context.call("cuStreamCreateWithPriority", BLOCKING, priority))
            self.is_blocking = True
            when_dropped(self, spare.append, self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        self.share()
        return 0, self.cuda_stream

    def share(self) -> None:
        if not (self._is_shared or self.cuda_stream == LEGACY_STREAM):
            self._is_shared = True
            captures = self.device.driver.captures
            captures.watch(self, self.cuda_stream)
            if "status" not in vars(self.device) and not captures.is_under_way():
                self.device.status.check()  # During a capture it could not be made.

    def foreign_graph(self) -> ForeignGraph | None:
        return self.device.driver.captures.graph_of(self.cuda_stream) if self._is_shared else None

    def follow(self, other: Stream) -> None:
        """The default stream needs no event, and whoever replays a graph orders that after earlier work."""
        assert isinstance(other, CudaStream)
        is_implied = self.is_blocking and other.is_blocking and LEGACY_STREAM in (self.cuda_stream, other.cuda_stream)
        if other.foreign_graph() or not (is_implied or self.foreign_graph()):
            self.wait_stream(other)

    @property
    def is_complete(self) -> bool:
        _check_outside(self.foreign_graph())
        return self.device.driver.is_ready("cuStreamQuery", self.cuda_stream)

    def synchronize(self) -> None:
        _check_outside(self.foreign_graph())
        self.device.driver.call("cuStreamSynchronize", self.cuda_stream)
        self.device.report()

    def leave(self) -> None:
        """Memory is freed in the default stream, which must therefore come after all that may use it."""
        if not (self.is_blocking or self.foreign_graph()):
            self.device.driver.join(LEGACY_STREAM, self.cuda_stream)

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        event = event or Event(self.device)
        if not isinstance(event, CudaEvent) or event.device is not self.device:
            raise RuntimeError(f"a stream of {self.device!r} cannot record an event of {event.device!r}")

        def record(stream: Stream) -> None:
            event.graph = stream.foreign_graph()
            self.device.driver.call("cuEventRecord", event.cuda_event, stream.cuda_stream)
            event.is_recorded = True

        self._submit("an event", record, external or event.enable_timing)
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        def wait(stream: Stream) -> None:
            check_same_graph(stream.foreign_graph(), cast(CudaEvent, event).graph)
            self.device.driver.call("cuStreamWaitEvent", stream.cuda_stream, event.cuda_event, 0)

        if isinstance(event, CudaEvent):
            self._submit("a wait", wait, external)

    def _submit(self, name: str, enqueue: Callable[[Stream], None], is_external: bool) -> None:
        """A graph runs its steps in the order of their capture, which satisfies every wait within it."""
        if not self.is_capturing:
            enqueue(self)
        elif is_external:
            submit(Custom(name, lambda: enqueue(self.device.stream)))


def _check_outside(graph: ForeignGraph | None) -> None:
    if graph:
        raise CaptureError("wait for a stream or an event, or ask whether it has finished")
