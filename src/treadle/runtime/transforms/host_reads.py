"""Numbers that Python reads from arrays and then passes back, which cuts the path of a gradient.

Such a number is known again by its value. It comes as a subclass of its type, to follow arithmetic on it.
"""

from __future__ import annotations

import math
import struct
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from treadle.backends.cpu.pool import ARGUMENTS
from treadle.runtime.commands.command import Assign, Command, Fill
from treadle.runtime.commands.handlers import handlers
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Region, contents, now

_FEW = 16
"""An array of up to so many floats may be one that was made of such numbers."""
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_METHODS = [*(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")), "__neg__", "__pos__", "__abs__"]


class Numbers:
    """Those that have been read under one tape, or one level of forward mode."""

    def __init__(self) -> None:
        self._start = now()
        self._sources: dict[bytes, Buffer] = {}
        """By the value in float32."""
        self._read: set[Buffer] = set()
        """The numbers do not keep these alive, since a log may hold them for long."""

    def add(self, number: float, source: Buffer) -> None:
        """Nothing shows that `math.sqrt` has been called, so roots count too. 0 and 1 come up too often by chance."""
        self._read.add(source)
        if math.isfinite(number) and abs(number) not in (0, 1):
            root = math.sqrt(abs(number))
            self._sources |= dict.fromkeys(map(_key, (number, root, 1 / root)), source)

    def sources_of(self, command: Command, is_known: Callable[[Region], bool]) -> list[Buffer]:
        """`is_known` tells the arrays that commands have filled from those that Python may have made."""
        keys = map(_key, filter(None, self._floats_in(command, is_known)))
        return list(dict.fromkeys(self._sources[key] for key in keys if key in self._sources))

    def _floats_in(self, command: Command, is_known: Callable[[Region], bool]) -> Iterator[float]:
        if isinstance(command, Launch):
            signature = command.compiled.signature
            for value, offset in signature.offsets.items():
                if value.type.kind == "f" and value.type.bits >= 32:
                    yield from struct.unpack_from(value.type.code, command.packed, offset - ARGUMENTS)
            for buffer in command.reads():
                if buffer._memory.birth > self._start and not is_known(buffer):
                    yield from _floats(buffer)
        elif isinstance(command, Assign):
            yield from _floats(command.source)
        elif isinstance(command, Fill) and command.element:
            yield from _unpacked(command.element, command.targets[0])


def _floats(region: Region) -> Iterator[float]:
    if region._layout.size * len(region._layout.type.dtype._leaves_) <= _FEW:
        yield from _unpacked(contents(region).tobytes(), region)


def _unpacked(packed: bytes, region: Region) -> Iterator[float]:
    dtype = region._layout.type.dtype
    for start in range(0, len(packed), dtype._size_):
        for offset, leaf in dtype._leaves_:
            if leaf.kind == "f" and leaf.bits >= 32:
                yield from struct.unpack_from(leaf.code, packed, start + offset)


def _key(number: float) -> bytes:
    return struct.pack("f", number if abs(number) < 1e38 else 0.0)


_Origin = tuple[weakref.ref[Numbers], weakref.ref[Buffer]]


class _Followed:
    __slots__ = ()
    origins: list[_Origin]


@cache
def _followed_type(kind: Any) -> Any:
    def following(name: str) -> Callable[..., Any]:
        def method(self: Any, *others: Any) -> Any:
            plain = [type(x).__mro__[1](x) if isinstance(x, _Followed) else x for x in (self, *others)]
            result = getattr(kind, name)(*plain)
            return _follow(result, [origin for x in (self, *others) for origin in getattr(x, "origins", ())])

        return method

    members = {name: following(name) for name in _METHODS}
    members["__reduce__"] = lambda self: (kind, (float(self),))
    return type(kind.__name__, (kind, _Followed), members)


def _follow(number: Any, origins: list[_Origin]) -> Any:
    origins = [(noted, source) for noted, source in dict.fromkeys(origins) if noted() is not None]
    if not origins or type(number) not in (float, np.float32, np.float64):
        return number
    followed = _followed_type(number.__class__)(number)
    followed.origins = origins[:_FEW]
    for noted, source in followed.origins:
        noted().add(float(number), source())
    return followed


def read_from(source: Buffer, number: Any) -> Any:
    """Return what Python should get for a value that it has read from a buffer."""
    found = (handler.numbers_for(source) for handler in handlers() if hasattr(handler, "numbers_for"))
    return _follow(number, [(weakref.ref(numbers), weakref.ref(source)) for numbers in found if numbers is not None])


def describe_cut(source: Buffer) -> str:
    return (
        f"a number that Python has read from {source!r} and passed back (keep it in an array, as `a.sum()` and "
        "`out=` do, or read it in `no_grad`)"
    )
