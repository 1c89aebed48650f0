"""Streams and events. On the CPU all work runs at once and in order, so a stream is only a name and an event a time."""

from __future__ import annotations

import threading
import time
from typing import Any

from treadle.runtime.devices import DeviceLike, get_device
from treadle.runtime.recording import now_or_at_replay


class Event:
    """A point in a stream. With `enable_timing`, `get_event_elapsed_time` takes it."""

    is_complete = True

    def __init__(self, device: DeviceLike = None, *, enable_timing: bool = False, **options: Any) -> None:
        self.device, self.enable_timing = get_device(device), enable_timing
        self.time: float | None = None

    def _note_time(self) -> None:
        self.time = time.perf_counter()


class Stream:
    """An ordered queue of work, which on the CPU is always empty."""

    is_complete = True

    def __init__(self, device: DeviceLike = None, priority: int = 0, **options: Any) -> None:
        self.device, self.priority = get_device(device), priority

    @property
    def is_capturing(self) -> bool:
        return self.device.is_capturing

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        """Mark the present point with an event, by default a new one, and return that."""
        event = event or Event(self.device)
        if event.enable_timing:
            now_or_at_replay(event._note_time)
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        """Have later work wait for an event, which has passed already."""

    def wait_stream(self, other_stream: Stream, event: Event | None = None, external: bool = False) -> None:
        """Have later work wait for that of another stream, which has ended already."""
        other_stream.record_event(event)


class _Chosen(threading.local):
    stream = Stream()


_chosen = _Chosen()


def get_stream(device: DeviceLike = None) -> Stream:
    """Return a device's current stream."""
    get_device(device)
    return _chosen.stream


def set_stream(stream: Stream, device: DeviceLike = None, sync: bool = False) -> None:
    """Choose a device's current stream."""
    get_device(device)
    _chosen.stream = stream


class ScopedStream:
    """Makes a stream the current one within a `with` block. With None, nothing changes."""

    def __init__(self, stream: Stream | None, sync_enter: bool = True, sync_exit: bool = False) -> None:
        self.stream = stream

    def __enter__(self) -> Stream | None:
        self.saved_stream = get_stream()
        set_stream(self.stream or self.saved_stream)
        return self.stream

    def __exit__(self, *exception: object) -> None:
        set_stream(self.saved_stream)


def record_event(event: Event | None = None, external: bool = False) -> Event:
    """Mark the present point of the current stream with an event, and return that."""
    return get_stream().record_event(event)


def wait_event(event: Event, external: bool = False) -> None:
    """Have the current stream wait for an event."""
    get_stream().wait_event(event)


def wait_stream(other_stream: Stream, event: Event | None = None, external: bool = False) -> None:
    """Have the current stream wait for another."""
    get_stream().wait_stream(other_stream, event)


def synchronize_stream(stream_or_device: Stream | DeviceLike = None) -> None:
    """Wait for a stream's work, which on the CPU has ended already."""


def synchronize_event(event: Event) -> None:
    """Wait for an event, which on the CPU has passed already."""


def get_event_elapsed_time(start_event: Event, end_event: Event, synchronize: bool = True) -> float:
    """Return the milliseconds between two events."""
    if start_event.time is None or end_event.time is None:
        raise RuntimeError("both events must have been made with `enable_timing=True`, and recorded")
    return 1000 * (end_event.time - start_event.time)
