"""Modules: named groups of kernels that share options. Each kernel is still compiled alone, at its first launch."""

from __future__ import annotations

from types import ModuleType
from typing import Any
from weakref import WeakSet

from treadle import config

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

    def load(self, device: object = None, block_dim: int | None = None) -> None:
        """Do nothing. A kernel's code depends on its launch, so there is nothing to load before that."""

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
