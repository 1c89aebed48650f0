"""Streams and events. On the CPU all work runs at once and in order, so a stream is only a name and an event a time.

For another device, each class makes an instance of that device's subclass.
"""

from __future__ import annotations

import threading
import time
from typing import Any

from treadle.runtime.devices import CPU, DeviceLike, ScopedDevice, get_device
from treadle.runtime.recording import now_or_at_replay


class Event:
    """A point in a stream. With `enable_timing`, `get_event_elapsed_time` takes it."""

    is_complete: Any = True
    cuda_event: Any = None

    def __new__(cls, device: DeviceLike = None, *args: Any, **options: Any) -> Any:
        return super().__new__(getattr(get_device(device), "event_type", cls))

    def __init__(self, device: DeviceLike = None, *, enable_timing: bool = False, **options: Any) -> None:
        self.device, self.enable_timing = get_device(device), enable_timing
        self.time: float | None = None

    def synchronize(self) -> None:
        """Wait until the stream has passed this point."""

    def milliseconds_until(self, end: Event) -> float | None:
        return None if self.time is None or end.time is None else 1000 * (end.time - self.time)

    def _note_time(self) -> None:
        self.time = time.perf_counter()


class Stream:
    """An ordered queue of work, which on the CPU is always empty."""

    is_complete: Any = True
    cuda_stream: Any = None

    def __new__(cls, device: DeviceLike = None, *args: Any, **options: Any) -> Any:
        return super().__new__(getattr(get_device(device), "stream_type", cls))

    def __init__(self, device: DeviceLike = None, priority: int = 0, **options: Any) -> None:
        self.device, self.priority = get_device(device), priority

    @property
    def is_capturing(self) -> bool:
        return self.device.is_capturing

    def synchronize(self) -> None:
        """Wait for the work that is in the stream."""

    def leave(self) -> None:
        """Note that the stream is no longer the current one."""

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        """Mark the present point with an event, by default a new one, and return that."""
        event = event or Event(self.device)
        if event.enable_timing:
            now_or_at_replay(event._note_time)
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        """Have later work wait for an event."""
        if event.device is not CPU:
            now_or_at_replay(event.synchronize)

    def wait_stream(self, other_stream: Stream, event: Event | None = None, external: bool = False) -> None:
        """Have later work wait for the present work of another stream."""
        self.wait_event(other_stream.record_event(event, external), external)


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {CPU.ordinal: _CPU_STREAM}


_CPU_STREAM = Stream(CPU)
_chosen = _Chosen()


def get_stream(device: DeviceLike = None) -> Stream:
    """Return a device's current stream in this Python thread."""
    chosen: Any = get_device(device)
    return _chosen.streams.get(chosen.ordinal) or chosen.default_stream


def set_stream(stream: Stream, device: DeviceLike = None, sync: bool = False) -> None:
    """Choose a device's current stream. With `sync`, it first waits for the present work of the one before."""
    if device is not None and get_device(device) is not stream.device:
        raise RuntimeError(f"a stream of {stream.device!r} cannot be that of {get_device(device)!r}")
    if (before := get_stream(stream.device)) is not stream:
        if sync:
            stream.wait_stream(before)
        before.leave()
        _chosen.streams[stream.device.ordinal] = stream


class ScopedStream:
    """Makes a stream and its device the current ones within a `with` block. With None, nothing changes.

    With `sync_enter` the stream waits for the one before, and with `sync_exit` that one waits for it afterwards.
    """

    def __init__(self, stream: Stream | None, sync_enter: bool = True, sync_exit: bool = False) -> None:
        self.stream, self.sync_enter, self.sync_exit = stream, sync_enter, sync_exit

    def __enter__(self) -> Stream | None:
        if self.stream is not None:
            self.saved_stream, self._device = get_stream(self.stream.device), ScopedDevice(self.stream.device)
            set_stream(self.stream, sync=self.sync_enter)
            self._device.__enter__()
        return self.stream

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            self._device.__exit__()
            set_stream(self.saved_stream, sync=self.sync_exit)


def record_event(event: Event | None = None, external: bool = False) -> Event:
    """Mark the present point of the current stream with an event, and return that."""
    return get_stream().record_event(event, external)


def wait_event(event: Event, external: bool = False) -> None:
    """Have the current stream wait for an event."""
    get_stream().wait_event(event, external)


def wait_stream(other_stream: Stream, event: Event | None = None, external: bool = False) -> None:
    """Have the current stream wait for another."""
    get_stream().wait_stream(other_stream, event, external)


def synchronize_stream(stream_or_device: Stream | DeviceLike = None) -> None:
    """Wait for the work of a stream, or of a device's current one."""
    (stream_or_device if isinstance(stream_or_device, Stream) else get_stream(stream_or_device)).synchronize()


def synchronize_event(event: Event) -> None:
    """Wait for an event."""
    event.synchronize()


def get_event_elapsed_time(start_event: Event, end_event: Event, synchronize: bool = True) -> float:
    """Return the milliseconds between two events."""
    if synchronize:
        start_event.synchronize()
        end_event.synchronize()
    if (elapsed := start_event.milliseconds_until(end_event)) is None:
        raise RuntimeError("both events must have been made with `enable_timing=True`, and recorded")
    return elapsed
