"""The functions with which programs list, choose and wait for devices."""

from __future__ import annotations

import contextlib
from typing import Any

from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import Device, DeviceError, DeviceLike, chosen, find_gpus, get_device, gpus


def set_device(ident: DeviceLike) -> None:
    """Choose the device that is meant where none is named."""
    get_device(ident).make_current()


def get_devices() -> list[Device]:
    """Return all devices that can be used."""
    with contextlib.suppress(DeviceError):
        find_gpus()
    return [CPU, *gpus]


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
    for device in gpus:
        device.synchronize()


def synchronize_device(device: DeviceLike = None) -> None:
    """Wait for the work of one device."""
    get_device(device).synchronize()


class ScopedDevice:
    """Makes a device the current one within a `with` block, for this Python thread."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = get_device(device)

    def __enter__(self) -> Device:
        self._outer: Device | None = vars(chosen).get("device")
        chosen.device = self.device
        return self.device

    def __exit__(self, *exception: object) -> None:
        if self._outer:
            chosen.device = self._outer
        else:
            vars(chosen).pop("device", None)

    @property
    def saved_device(self) -> Device:
        """The current device outside the block. It is found only if asked for, since that may start CUDA."""
        return self._outer or type(chosen).device
