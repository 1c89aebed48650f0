"""Streams and events on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import submit
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.driver import BLOCKING, LEGACY_STREAM, WITHOUT_TIMING
from treadle.runtime.devices.device import DeviceLike, Event, Stream


class CudaEvent(Event):
    device: CudaBase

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
        return self.device.driver.is_ready("cuEventQuery", self.cuda_event)

    def synchronize(self) -> None:
        self.device.driver.call("cuEventSynchronize", self.cuda_event)
        self.device.status.check()

    def milliseconds_until(self, end: Event) -> float | None:
        if not all(isinstance(e, CudaEvent) and e.enable_timing and e.is_recorded for e in (self, end)):
            return None
        return float(self.device.driver.call("cuEventElapsedTime", self.cuda_event, end.cuda_event))


class CudaStream(Stream):
    """With `cuda_stream`, it stands for a stream of another library, which must keep that alive."""

    device: CudaBase

    def __init__(self, device: DeviceLike = None, priority: int = 0, **options: Any) -> None:
        super().__init__(device, priority)
        context = self.device.driver
        if "cuda_stream" in options:
            self.cuda_stream = int(options["cuda_stream"] or LEGACY_STREAM)
            self.is_blocking = self.cuda_stream == LEGACY_STREAM
        else:
            self.cuda_stream = int(context.call("cuStreamCreateWithPriority", BLOCKING, priority))
            self.is_blocking = True
            context.destroy_with(self, "cuStreamDestroy", self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    @property
    def is_complete(self) -> bool:
        return self.device.driver.is_ready("cuStreamQuery", self.cuda_stream)

    def synchronize(self) -> None:
        self.device.driver.call("cuStreamSynchronize", self.cuda_stream)
        self.device.status.check()

    def leave(self) -> None:
        """Memory is freed in the default stream, which must therefore come after all that may use it."""
        if not self.is_blocking:
            self.device.driver.join(LEGACY_STREAM, self.cuda_stream)

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        event = event or Event(self.device)
        if not isinstance(event, CudaEvent) or event.device is not self.device:
            raise RuntimeError(f"a stream of {self.device!r} cannot record an event of {event.device!r}")

        def record(stream: int) -> None:
            self.device.driver.call("cuEventRecord", event.cuda_event, stream)
            event.is_recorded = True

        self._submit("an event", record, external or event.enable_timing)
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        def wait(stream: int) -> None:
            self.device.driver.check_not_captured(stream)
            self.device.driver.call("cuStreamWaitEvent", stream, event.cuda_event, 0)

        if isinstance(event, CudaEvent):
            self._submit("a wait", wait, external)

    def _submit(self, name: str, enqueue: Callable[[int], None], is_external: bool) -> None:
        """A graph runs its steps in the order of their capture, which satisfies every wait within it."""
        if not self.is_capturing:
            enqueue(self.cuda_stream)
        elif is_external:
            submit(Custom(name, lambda: enqueue(self.device.stream_handle)))
