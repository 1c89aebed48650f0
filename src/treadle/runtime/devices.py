"""Devices: the CPU, and what the runtime needs of any other. CUDA starts when a GPU is first asked for."""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from treadle import runtime
from treadle.runtime.recording import current


class Device:
    """A place where arrays live and kernels run."""

    alias = "cpu"
    is_cpu, is_cuda = True, False
    ordinal = -1
    arch = sm_count = max_shared_memory_per_block = 0
    is_primary = is_uva = has_stream = False
    is_mempool_supported = is_mempool_enabled = is_ipc_supported = False
    has_context: Any = False
    context: Any = None
    uuid: str | None = None
    pci_bus_id: str | None = None

    @property
    def name(self) -> str:
        return platform.machine() or "CPU"

    @property
    def is_capturing(self) -> bool:
        """Whether this Python thread is capturing a graph."""
        return current.graph is not None

    @property
    def stream(self) -> Any:
        return runtime.streams.get_stream(self)

    @stream.setter
    def stream(self, stream: Any) -> None:
        runtime.streams.set_stream(stream, self, sync=True)

    def synchronize(self) -> None:
        """Wait for all work. On the CPU, each launch has ended by the time `launch` returns."""

    @property
    def total_memory(self) -> int:
        """The machine's memory in bytes, or 0 where the system does not tell."""
        return _pages_in_bytes("SC_PHYS_PAGES")

    @property
    def free_memory(self) -> int:
        """The bytes of memory that nothing uses, or 0 where the system does not tell."""
        return _pages_in_bytes("SC_AVPHYS_PAGES")

    def get_cuda_compile_arch(self) -> int | None:
        """Return the compute capability for which kernels are compiled, or None for the CPU."""
        return None

    def can_access(self, other: DeviceLike) -> bool:
        """Whether kernels on this device can use the memory of another."""
        return get_device(other) is self

    def make_current(self) -> None:
        set_device(self)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.alias)

    def __hash__(self) -> int:
        return hash(self.alias)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.alias,)

    def __str__(self) -> str:
        return self.alias

    def __repr__(self) -> str:
        return repr(self.alias)


class Accelerator(Device, ABC):
    """A device with memory of its own, which works through queues. Memory comes as a `DeviceView`."""

    is_cpu, is_cuda, has_stream = False, True, True
    stream_type: Any
    event_type: Any
    default_stream: Any

    @abstractmethod
    def reserve(self, size: int) -> Any:
        """Return an object with an `address`, where `size` bytes stay reserved while it lives."""

    @abstractmethod
    def zeros(self, size: int) -> Any:
        """Return a view of new bytes."""

    @abstractmethod
    def pin(self, size: int) -> Any:
        """Return a NumPy array of new bytes, which the device can copy faster than others."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Copy now, even during a capture. One side may be on the host, and then this waits."""

    @abstractmethod
    def capture_copy(self, target: Any, source: Any) -> None:
        """Add a copy within the device to the current graph."""

    @abstractmethod
    def swap(self, first: Any, second: Any) -> None:
        """Swap the contents of two views, now or in the current graph."""

    @abstractmethod
    def fill(self, target: Any, element: bytes) -> None:
        """Set each element of a view, now or in the current graph."""

    @abstractmethod
    def plan(self, *launch: Any) -> Any:
        """Return a `Plan` and the level of knowledge that it needed."""

    @abstractmethod
    def graph(self, works: Sequence[Any]) -> Callable[[], None]:
        """Return a function that queues all the work that has been given to `Graph.add_work`."""

    @abstractmethod
    def verify(self) -> Any:
        """Wait for the current stream and raise its errors, if `config` asks for that."""

    @abstractmethod
    def order(self, waiting: int, working: int) -> None:
        """Given the handles of two streams, have the later work of one wait for the present work of the other."""

    @abstractmethod
    def ordinal_at(self, address: int) -> int:
        """Return the number of the device on which some memory lies."""


DeviceLike = Device | str | None
CPU = Device()

accelerators: list[Accelerator] = []
"""It is empty until a program asks for a GPU."""
_lock = threading.RLock()


class _Chosen(threading.local):
    device = CPU
    """The class holds the process's choice. A thread inside a `ScopedDevice` has its own."""


_chosen = _Chosen()


class DeviceError(RuntimeError, ValueError):
    """A device was named that does not exist, or cannot be used."""


def _find_accelerators() -> list[Accelerator]:
    with _lock:
        if not accelerators:
            accelerators.extend(importlib.import_module("treadle.runtime.cuda.device").find_devices())
    return accelerators


def _pages_in_bytes(name: str) -> int:
    try:
        return os.sysconf(name) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0


def get_device(ident: DeviceLike = None) -> Device:
    """Return the device with this name, or the current one. "cuda" is the current GPU, or else the first."""
    if ident is None:
        return _chosen.device
    if isinstance(ident, Device):
        return ident
    if isinstance(ident, str) and ident == "cpu":
        return CPU
    if not isinstance(ident, str) or not re.fullmatch(r"cuda(:[0-9]{1,9})?", ident):
        raise DeviceError(f'there is no device {ident!r}: the names are "cpu", "cuda", "cuda:0" and so on')
    ordinal = int(ident[5:] or max(_chosen.device.ordinal, 0))
    try:
        found = accelerators or _find_accelerators()
    except DeviceError as error:
        raise DeviceError(f'there is no device {ident!r}, so only "cpu" can be used: {error}') from None
    if ordinal >= len(found):
        raise DeviceError(f"there is no device {ident!r}: the devices are {get_devices()}")
    return found[ordinal]


def set_device(ident: DeviceLike) -> None:
    """Choose the device that is meant where none is named."""
    (_chosen if vars(_chosen) else _Chosen).device = get_device(ident)


def get_devices() -> list[Device]:
    """Return all devices that can be used."""
    with contextlib.suppress(DeviceError):
        _find_accelerators()
    return [CPU, *accelerators]


def get_preferred_device() -> Device:
    """Return the CPU. The CUDA back end is untested on hardware, so a program gets a GPU only by naming it."""
    return CPU


def is_device_available(device: DeviceLike) -> bool:
    """Whether a device exists."""
    try:
        return device is not None and bool(get_device(device))
    except DeviceError:
        return False


def is_cpu_available() -> bool:
    """Whether kernels can run on the CPU, which they always can."""
    return True


def is_cuda_available() -> bool:
    """Whether there is a CUDA device."""
    return bool(get_cuda_devices())


def get_cuda_devices() -> list[Device]:
    """Return the CUDA devices."""
    return [device for device in get_devices() if device.is_cuda]


def get_cuda_device_count() -> int:
    """Return the number of CUDA devices."""
    return len(get_cuda_devices())


def get_cuda_device(ordinal: int | None = None) -> Device:
    """Return a CUDA device by its number."""
    return get_device("cuda" if ordinal is None else f"cuda:{ordinal}")


def is_mempool_supported(device: DeviceLike = None) -> bool:
    """Whether a device has CUDA's pooled allocator."""
    return get_device(device).is_mempool_supported


def is_mempool_enabled(device: DeviceLike = None) -> bool:
    """Whether a device uses CUDA's pooled allocator."""
    return get_device(device).is_mempool_enabled


def set_mempool_enabled(device: DeviceLike, enable: bool) -> None:
    """Turn CUDA's pooled allocator on or off."""
    if not is_mempool_supported(device) and enable:
        raise DeviceError(f"device {get_device(device)!r} has no memory pool")
    get_device(device).is_mempool_enabled = enable


def can_access(device: DeviceLike, resource: Any) -> bool:
    """Whether kernels on a device can use an array."""
    return get_device(device).can_access(resource.device)


def init() -> None:
    """Do nothing: Treadle starts what it needs at the first launch."""


def synchronize() -> None:
    """Wait for the work of all devices, and raise the error of any launch that has failed."""
    for device in accelerators:
        device.synchronize()


def synchronize_device(device: DeviceLike = None) -> None:
    """Wait for the work of one device."""
    get_device(device).synchronize()


class ScopedDevice:
    """Makes a device the current one within a `with` block, for this Python thread."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = get_device(device)

    def __enter__(self) -> Device:
        self.saved_device, self._was_scoped = get_device(), bool(vars(_chosen))
        _chosen.device = self.device
        return self.device

    def __exit__(self, *exception: object) -> None:
        _chosen.device = self.saved_device
        if not self._was_scoped:
            del _chosen.device
