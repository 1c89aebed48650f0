"""Letting programs that import Warp or Taichi run on Treadle unchanged."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from treadle.runtime.devices.device import prefer_gpu

_REPLACEMENTS = {"warp": "treadle", "taichi": "treadle.taichi"}
_FOR_CHILDREN = str(Path(__file__).with_name("aliased"))
"""A spawned process gets its parent's `sys.path`, but none of its finders."""


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if package not in _REPLACEMENTS:
            return None
        if inner[:1] != ["examples"]:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        # Examples are programs like any other, and stay where they were installed, beside their assets.
        if len(inner) == 1:
            installed = PathFinder.find_spec(package, [entry for entry in sys.path if entry != _FOR_CHILDREN])
            path = installed.submodule_search_locations if installed else None
        return PathFinder.find_spec(name, path or [])

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        package, dot, inner = placeholder.__name__.partition(".")
        sys.modules[placeholder.__name__] = importlib.import_module(_REPLACEMENTS[package] + dot + inner)


_finder = _Finder()


def alias() -> None:
    """Make `import warp` give `treadle` and `import taichi` give `treadle.taichi`, with their submodules.

    As in Warp, the default device is then the first GPU, if there is one.
    """
    for package, replacement in _REPLACEMENTS.items():
        if sys.modules.get(package) not in (None, sys.modules.get(replacement)):
            raise RuntimeError(f"`{package}` has been imported already: call `treadle.alias()` before that")
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if _FOR_CHILDREN not in sys.path:
        sys.path.insert(1, _FOR_CHILDREN)  # Programs expect their own folder to be the first.
    prefer_gpu()
    importlib.import_module("treadle._src.attributes").install()
