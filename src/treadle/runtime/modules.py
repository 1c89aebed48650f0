"""Modules: named groups of kernels that share options. Each kernel is still compiled alone."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any
from weakref import WeakSet


class Module:
    def __init__(self, name: str) -> None:
        self.name = name
        self.options: dict[str, Any] = {}
        self.members: WeakSet[Any] = WeakSet()


_modules: dict[str, Module] = {}


def get_module(name: str | Module | ModuleType) -> Module:
    """Return the module with this name. By default, a kernel's has the name of its Python module."""
    if isinstance(name, Module):
        return name
    name = name if isinstance(name, str) else name.__name__
    return _modules.setdefault(name, Module(name))


def get_module_options(module: str | Module | ModuleType | None = None) -> dict[str, Any]:
    """Return the options that have been set for a module, by default the caller's."""
    return get_module(module or sys._getframe(1).f_globals["__name__"]).options


def set_module_options(options: Mapping[str, Any], module: str | Module | ModuleType | None = None) -> None:
    """Set options for a module's kernels, by default the caller's.

    `enable_backward` and `mode` override `config`. Options that tune other compilers are accepted, and have no effect.
    """
    chosen = get_module(module or sys._getframe(1).f_globals["__name__"])
    chosen.options.update(options)
    for kernel in list(chosen.members):
        kernel.forget_code()
