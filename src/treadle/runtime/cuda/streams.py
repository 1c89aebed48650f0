"""Streams and events on a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.runtime.cuda.driver import LEGACY_STREAM, Context
from treadle.runtime.devices import DeviceLike, get_device
from treadle.runtime.recording import current, now_or_at_replay
from treadle.runtime.streams import Event, Stream

if TYPE_CHECKING:
    from treadle.runtime.cuda.device import CudaDevice

BLOCKING, NON_BLOCKING = 0, 1
_WITHOUT_TIMING = 2


def join(context: Context, waiting: int, working: int) -> None:
    """Have the later work of one stream wait for the present work of another."""
    event = context.call("cuEventCreate", _WITHOUT_TIMING)
    try:
        context.call("cuEventRecord", event, working)
        context.call("cuStreamWaitEvent", waiting, event, 0)
    finally:
        context.call("cuEventDestroy", event)


class CudaEvent(Event):
    device: CudaDevice

    def __init__(
        self, device: DeviceLike = None, cuda_event: int | None = None, enable_timing: bool = False, **options: Any
    ) -> None:
        super().__init__(device, enable_timing=enable_timing)
        if options.get("interprocess"):
            raise NotImplementedError("events cannot be shared between processes")
        context = self.device.driver
        self.is_recorded = cuda_event is not None
        self.cuda_event = int(cuda_event or context.call("cuEventCreate", 0 if enable_timing else _WITHOUT_TIMING))
        if cuda_event is None:
            context.destroy_with(self, "cuEventDestroy", self.cuda_event)

    @property
    def is_complete(self) -> bool:
        return self.device.driver.is_ready("cuEventQuery", self.cuda_event)

    def synchronize(self) -> None:
        self.device.driver.call("cuEventSynchronize", self.cuda_event)
        self.device.status.check()

    def milliseconds_until(self, end: Event) -> float | None:
        if not all(isinstance(each, CudaEvent) and each.enable_timing and each.is_recorded for each in (self, end)):
            return None
        return float(self.device.driver.call("cuEventElapsedTime", self.cuda_event, end.cuda_event))


class CudaStream(Stream):
    """With `cuda_stream`, it stands for a stream of another library, which must keep that alive."""

    device: CudaDevice

    def __init__(self, device: DeviceLike = None, priority: int = 0, **options: Any) -> None:
        super().__init__(get_device(device), priority)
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
            join(self.device.driver, LEGACY_STREAM, self.cuda_stream)

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        event = event or Event(self.device)
        if not isinstance(event, CudaEvent) or event.device is not self.device:
            raise RuntimeError(f"a stream of {self.device!r} cannot record an event of {event.device!r}")
        is_captured = current.graph is not None

        def record() -> None:
            stream = self.device.stream if is_captured else self
            self.device.driver.call("cuEventRecord", event.cuda_event, stream.cuda_stream)
            event.is_recorded = True

        # A graph runs its steps in the order of their capture, which satisfies every wait within it.
        if not is_captured or external or event.enable_timing:
            now_or_at_replay(record)
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        is_captured = current.graph is not None

        def wait() -> None:
            stream = self.device.stream if is_captured else self
            self.device.driver.call("cuStreamWaitEvent", stream.cuda_stream, event.cuda_event, 0)

        if isinstance(event, CudaEvent) and (external or not is_captured):
            now_or_at_replay(wait)
