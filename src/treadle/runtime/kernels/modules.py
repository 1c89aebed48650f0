"""Modules: named groups of kernels that share options. Each kernel is still compiled alone, at its first launch."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any
from weakref import WeakSet

from treadle import config
from treadle.runtime.devices import DeviceLike, get_device

# Programs read these back. They tune other compilers, and have no effect here.
_IGNORED_OPTIONS = {
    "block_dim": 256,
    "cpu_compiler_flags": None,
    "cuda_output": None,
    "default_grid_stride": None,
    "deterministic": config.DeterministicMode.NOT_GUARANTEED,
    "fast_math": False,
    "fuse_fp": True,
    "lineinfo": False,
    "max_unroll": 16,
    "optimization_level": None,
    "strip_hash": False,
}


class Module:
    """The options of a group of kernels. `enable_backward` starts as `config` has it when the module is made."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.options: dict[str, Any] = {"enable_backward": config.enable_backward, "mode": None, **_IGNORED_OPTIONS}
        self.members: WeakSet[Any] = WeakSet()
        self.generic_kernels: dict[str, Any] = {}
        """The latest generic kernel with each key, for `overload` to find when nothing else refers to it."""

    def load(self, device: DeviceLike = None, block_dim: int | None = None) -> None:
        """Check the device. A kernel's code depends on its launch, so there is nothing to load before that."""
        get_device(device)

    def unload(self) -> None:
        """Have each kernel compiled afresh at its next launch, from the present values of the names around it."""
        for kernel in list(self.members):
            kernel.forget_code()

    mark_modified = unload

    def __repr__(self) -> str:
        return f"<module {self.name}>"


_modules: dict[str, Module] = {}


def get_module(name: str | Module | ModuleType) -> Module:
    """Return the module with this name. By default, a kernel's has the name of its Python module."""
    if isinstance(name, Module):
        return name
    name = name if isinstance(name, str) else name.__name__
    return _modules.get(name) or _modules.setdefault(name, Module(name))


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
    for module in list(_modules.values()) if modules is None else modules:
        for each in device if isinstance(device, list) else [device]:
            module.load(each)


def get_suggested_block_size(kernel: Any, device: DeviceLike = None) -> tuple[int, int]:
    """Return a size for blocks, and how many of them fill a device. It is a rule of thumb for all kernels."""
    chosen = get_device(device)
    return (1, 1) if chosen.is_cpu else (256, 4 * chosen.sm_count)
