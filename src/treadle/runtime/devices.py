"""Devices. There is one, the CPU."""

from __future__ import annotations


class Device:
    """A place where arrays live and kernels run."""

    alias = name = "cpu"
    is_cpu, is_cuda = True, False

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.alias)

    def __hash__(self) -> int:
        return hash(self.alias)

    def __str__(self) -> str:
        return self.alias

    def __repr__(self) -> str:
        return repr(self.alias)


DeviceLike = Device | str | None
CPU = Device()


def get_device(ident: DeviceLike = None) -> Device:
    """Return the device with this name, or the current one."""
    if ident is None or ident == CPU:
        return CPU
    raise ValueError(f'there is no device {ident!r}: Treadle runs on "cpu"')


def set_device(ident: DeviceLike) -> None:
    """Choose the device that is meant where none is named."""
    get_device(ident)


def init() -> None:
    """Do nothing: Treadle starts what it needs at the first launch."""


def synchronize() -> None:
    """Wait for all launches. On the CPU, each has ended by the time `launch` returns."""
