"""Devices. There is one, the CPU, so questions about CUDA get the answers of a machine that has no GPU."""

from __future__ import annotations

import os
import platform
from typing import Any

from treadle import runtime
from treadle.runtime.recording import current


class Device:
    """A place where arrays live and kernels run."""

    alias = "cpu"
    is_cpu, is_cuda = True, False
    ordinal = -1
    arch = sm_count = max_shared_memory_per_block = 0
    is_primary = is_uva = has_context = has_stream = False
    is_mempool_supported = is_mempool_enabled = is_ipc_supported = False
    context = uuid = pci_bus_id = None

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

    @property
    def total_memory(self) -> int:
        """The machine's memory in bytes, or 0 where the system does not tell."""
        return _pages_in_bytes("SC_PHYS_PAGES")

    @property
    def free_memory(self) -> int:
        """The bytes of memory that nothing uses, or 0 where the system does not tell."""
        return _pages_in_bytes("SC_AVPHYS_PAGES")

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


DeviceLike = Device | str | None
CPU = Device()


class DeviceError(RuntimeError, ValueError):
    """A device was named that does not exist."""


def _pages_in_bytes(name: str) -> int:
    try:
        return os.sysconf(name) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0


def get_device(ident: DeviceLike = None) -> Device:
    """Return the device with this name, or the current one."""
    if ident is None or ident is CPU or (isinstance(ident, str) and ident == "cpu"):
        return CPU
    raise DeviceError(f'there is no device {ident!r}: Treadle runs on "cpu"')


def set_device(ident: DeviceLike) -> None:
    """Choose the device that is meant where none is named."""
    get_device(ident)


def get_devices() -> list[Device]:
    """Return all devices."""
    return [CPU]


def get_preferred_device() -> Device:
    """Return the fastest device."""
    return CPU


def is_device_available(device: DeviceLike) -> bool:
    """Whether a device exists."""
    return device in get_devices()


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
    return get_device(f"cuda:{ordinal or 0}")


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


def can_access(device: DeviceLike, resource: Any) -> bool:
    """Whether kernels on a device can use an array."""
    return get_device(device).can_access(resource.device)


def init() -> None:
    """Do nothing: Treadle starts what it needs at the first launch."""


def synchronize() -> None:
    """Wait for all launches. On the CPU, each has ended by the time `launch` returns."""


def synchronize_device(device: DeviceLike = None) -> None:
    """Wait for the launches on one device."""
    get_device(device)


class ScopedDevice:
    """Makes a device the current one within a `with` block."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = get_device(device)

    def __enter__(self) -> Device:
        self.saved_device = get_device()
        set_device(self.device)
        return self.device

    def __exit__(self, *exception: object) -> None:
        set_device(self.saved_device)
