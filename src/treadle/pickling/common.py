"""What several kinds of pickle need: names, attributes, and the objects behind ids."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Collection
from typing import Any


def found_at(module: str, qualname: str) -> Any:
    """What a module that has been imported holds under a dotted name, or None."""
    found = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def imported(module: str, qualname: str) -> Any:
    importlib.import_module(module)
    return found_at(module, qualname)


def subclass_of(thing: object, base: type) -> type | None:
    """A pickle names a class only if it is the user's."""
    return None if type(thing) is base else type(thing)


def attributes_of(thing: object, own: Collection[str]) -> dict[str, Any] | None:
    """The attributes that a program has added to an object."""
    return {name: value for name, value in vars(thing).items() if name not in own} or None


def keep_alive(holder: object, kept: Collection[object]) -> None:
    """An id is valid while its object lives, and nothing else may refer to one that was loaded for an id's sake."""
    if kept:
        weakref.finalize(holder, len, kept).atexit = False
