"""The functions that set the options of modules, and load them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from treadle.runtime.devices.device import DeviceLike, get_device
from treadle.runtime.kernels.modules import Module, get_module


def _chosen(module: str | Module | ModuleType | None) -> Module:
    """The given module, or else that of the code which called the public function."""
    return get_module(module or sys._getframe(2).f_globals.get("__name__", ""))


def get_module_options(module: str | Module | ModuleType | None = None) -> dict[str, Any]:
    """Return the options of a module, by default the caller's."""
    return _chosen(module).options


def set_module_options(options: Mapping[str, Any], module: str | Module | ModuleType | None = None) -> None:
    """Set options for a module's kernels, by default the caller's.

    `enable_backward` and `mode` override `config`. Options that tune other compilers are accepted, and have no effect.
    """
    chosen = _chosen(module)
    chosen.options.update(options)
    chosen.unload()


def load_module(
    module: str | Module | ModuleType | None = None,
    device: DeviceLike | list[DeviceLike] = None,
    recursive: bool = False,
    block_dim: int | None = None,
    max_workers: int | None = None,
) -> None:
    """Accept a request to load a module, by default the caller's. Its kernels are compiled at their first launches."""
    force_load(device, [_chosen(module)])


def force_load(
    device: DeviceLike | list[DeviceLike] = None,
    modules: Iterable[Module] | None = None,
    block_dim: int | None = None,
    max_workers: int | None = None,
) -> None:
    """Accept a request to load modules, by default all. Their kernels are compiled at their first launches."""
    for name in device if isinstance(device, list) else [device]:
        get_device(name)


def get_suggested_block_size(kernel: Any, device: DeviceLike = None) -> tuple[int, int]:
    """Return a size for blocks, and how many of them fill a device. It is a rule of thumb for all kernels."""
    chosen = get_device(device)
    return (1, 1) if chosen.is_cpu else (256, 4 * chosen.sm_count)
