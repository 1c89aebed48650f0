"""What every device offers: with `MemorySpace` and `Processor`, its whole interface. And which devices there are."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from treadle.pickles import Reduced, reduced
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import stack, submit
from treadle.runtime.kernels.plans import Processor
from treadle.runtime.memory.regions import Allocation, MemorySpace

LEGACY_STREAM = 1
"""CUDA's default stream. It waits for the streams that Treadle makes, and they wait for it."""


class Device(Processor):
    """A place where arrays live and kernels run."""

    alias = ""
    is_cpu = is_cuda = False
    ordinal = -1
    arch = sm_count = max_shared_memory_per_block = 0
    is_primary = is_uva = has_stream = False
    is_mempool_supported = is_mempool_enabled = is_ipc_supported = False
    has_context: Any = False
    context: Any = None
    uuid: str | None = None
    pci_bus_id: str | None = None
    stream_type: type[Stream] | None = None
    event_type: type[Event] | None = None

    @property
    @abstractmethod
    def name(self) -> str:
        """What kind of processor it is."""

    @property
    @abstractmethod
    def total_memory(self) -> int:
        """Its memory in bytes, or 0 where the system does not tell."""

    @property
    @abstractmethod
    def free_memory(self) -> int:
        """The bytes of memory that nothing uses, or 0 where the system does not tell."""

    @property
    @abstractmethod
    def default_stream(self) -> Stream:
        """The stream of a thread that has chosen none."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, and raise the error of any launch that has failed."""

    @abstractmethod
    def pin(self, size: int) -> Allocation:
        """Return zeros in the host's memory, which this device can copy faster than others."""

    @abstractmethod
    def order(self, waiting: int, working: int) -> None:
        """Given the handles of two streams, have the later work of one wait for the present work of the other."""

    @abstractmethod
    def ordinal_at(self, address: int) -> int:
        """Return the number of the device of this kind on which some memory lies."""

    def borrow(self, owner: object, stream: int | None) -> object:
        """Have the current stream wait for that of another library's memory, if that is known.

        Return what arrays on the memory must hold, so that its `owner` outlives their work.
        """
        return owner

    def get_cuda_compile_arch(self) -> int | None:
        """Return the compute capability for which kernels are compiled, or None for the CPU."""
        return None

    @property
    def is_capturing(self) -> bool:
        """Whether this Python thread is capturing a graph."""
        return stack.top.is_deferred

    @property
    def stream(self) -> Stream:
        """The current stream in this Python thread."""
        return _current.streams.get(self.ordinal) or self.default_stream

    @stream.setter
    def stream(self, stream: Stream) -> None:
        self.use_stream(stream, sync=True)

    def use_stream(self, stream: Stream, sync: bool) -> None:
        if stream.device is not self:
            raise RuntimeError(f"a stream of {stream.device!r} cannot be that of {self!r}")
        if (before := self.stream) is not stream:
            if sync:
                stream.follow(before)
            before.leave()
            _current.streams[self.ordinal] = stream

    def can_access(self, other: DeviceLike) -> bool:
        """Whether kernels on this device can use the memory of another."""
        return get_device(other) is self

    def make_current(self) -> None:
        """Make this the device that is meant where none is named."""
        (chosen if vars(chosen) else _Chosen).device = self
        _Chosen.was_named |= not vars(chosen)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.alias)

    def __hash__(self) -> int:
        return hash(self.alias)

    def __reduce__(self) -> Reduced:
        return reduced("device", self)

    def __str__(self) -> str:
        return self.alias

    def __repr__(self) -> str:
        return repr(self.alias)


DeviceLike = Device | str | None


class Event:
    """A point in a stream. With `enable_timing`, `get_event_elapsed_time` takes it."""

    is_complete: Any = True
    cuda_event: Any = None

    def __new__(cls, device: DeviceLike = None, *args: Any, **options: Any) -> Any:
        return super().__new__(get_device(device).event_type or cls)

    def __init__(self, device: DeviceLike = None, *, enable_timing: bool = False, **options: Any) -> None:
        self.device = get_device(device)
        self.enable_timing = enable_timing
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
        return super().__new__(get_device(device).stream_type or cls)

    def __init__(self, device: DeviceLike = None, priority: int = 0, **options: Any) -> None:
        self.device = get_device(device)
        self.priority = priority

    @property
    def is_capturing(self) -> bool:
        return self.device.is_capturing

    def synchronize(self) -> None:
        """Wait for the work that is in the stream."""

    def share(self) -> None:
        """Note that another library knows the stream, and so may capture it."""

    def foreign_graph(self) -> Any:
        """The CUDA graph into which another library is capturing the stream, if there is one."""
        return None

    def follow(self, other: Stream) -> None:
        """Come after the present work of the stream that was current so far."""
        self.wait_stream(other)

    def leave(self) -> None:
        """Note that the stream is no longer the current one."""

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        """Mark the present point with an event, by default a new one, and return that."""
        event = event or Event(self.device)
        if event.enable_timing:
            submit(Custom("an event", event._note_time))
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        """Have later work wait for an event."""
        if event.device.has_stream:
            submit(Custom("a wait", event.synchronize))

    def wait_stream(self, other_stream: Stream, event: Event | None = None, external: bool = False) -> None:
        """Have later work wait for the present work of another stream."""
        self.wait_event(other_stream.record_event(event, external), external)


class DeviceError(RuntimeError, ValueError):
    """A device was named that does not exist, or cannot be used."""


class _Preferred:
    """The process's device until it chooses one. It is found at its first use, since that may start CUDA."""

    takes_gpu = False

    def __get__(self, *_: object) -> Device:
        device = _Chosen.device = get_preferred_device()
        return device


class _Chosen(threading.local):
    was_named = False
    device: Device = _Preferred()  # type: ignore[assignment]
    """The class holds the process's choice. A thread inside a `ScopedDevice` has its own."""


class _CurrentStreams(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


chosen = _Chosen()
gpus: list[Device] = []
"""It is empty until a program asks for a GPU."""
_current = _CurrentStreams()
_by_alias: dict[str, Device] = {}
_finders: list[Callable[[], Sequence[Device]]] = []
_lock = threading.RLock()


def register(host: Device, find: Callable[[], Sequence[Device]]) -> None:
    """Set the device on which Python runs, and what finds the GPUs."""
    MemorySpace.host = _by_alias[host.alias] = host
    _finders.append(find)


def find_gpus() -> list[Device]:
    with _lock:
        if not gpus:
            gpus.extend(device for find in _finders for device in find())
    return gpus


def prefer_gpu() -> None:
    """Do as Warp does, unless the program has chosen its device."""
    _Preferred.takes_gpu = True
    if not _Chosen.was_named:
        _Chosen.device = _Preferred()  # type: ignore[assignment]


def get_preferred_device() -> Device:
    """Return the device that `TREADLE_DEVICE` names, or else the CPU or, after `alias`, any first GPU."""
    if name := os.environ.get("TREADLE_DEVICE"):
        try:
            return get_device("cuda:0" if name == "cuda" else name)
        except DeviceError as error:
            raise DeviceError(f"`TREADLE_DEVICE` is {name!r}, but {error}") from None
    if _Preferred.takes_gpu:
        with contextlib.suppress(OSError, DeviceError):
            # To miss the driver here takes far less time than to import its bindings.
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
            if (gpu := get_device("cuda:0")).get_cuda_compile_arch():  # It raises for one that is too old.
                return gpu
    return get_device("cpu")


def get_device(ident: DeviceLike = None) -> Device:
    """Return the device with this name, or the current one. "cuda" is the current GPU, or else the first."""
    if ident is None:
        return chosen.device
    if isinstance(ident, str) and ident in _by_alias:
        return _by_alias[ident]
    if isinstance(ident, Device):
        return ident
    if not isinstance(ident, str) or not re.fullmatch(r"cuda(:[0-9]{1,9})?", ident):
        raise DeviceError(f'there is no device {ident!r}: the names are "cpu", "cuda", "cuda:0" and so on')
    ordinal = int(ident[5:] or max(chosen.device.ordinal, 0))
    try:
        found = gpus or find_gpus()
    except DeviceError as error:
        raise DeviceError(f'there is no device {ident!r}, so only "cpu" can be used: {error}') from None
    if ordinal >= len(found):
        raise DeviceError(f"there is no device {ident!r}: the devices are {[*_by_alias.values(), *found]}")
    return found[ordinal]
