"""Python that is written for one signature. It takes a third of the time that a loop over the arguments would."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import allocate
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.scalars import bfloat16, float16, is_scalar
from treadle.types.structs import array_fields
from treadle.types.values import coerce


class Packing:
    """The source that packs `arg0`, `arg1` and so on. It holds none of the user's names."""

    def __init__(self, types: Sequence[Any]) -> None:
        self.names: dict[str, Any] = {"join": b"".join, "reach": _reach, "coerce": coerce}
        self.parameters = "".join(f"arg{k}, " for k in range(len(types)))
        self.lines: list[str] = []
        """They run first. They raise for a value of the wrong type, as the expressions may."""
        self.arrays: list[str] = []
        values = [self._add(k, dtype) for k, dtype in enumerate(types)]
        self.key = f"(dim, len({{{self.each('._memory')}}}), {self.each('._layout')})"
        self.pieces = self.each("._packed") + "".join(f"{value}, " for value in values if value)

    def each(self, suffix: str = "") -> str:
        return "".join(f"{name}{suffix}, " for name in self.arrays)

    def _add(self, k: int, dtype: Any) -> str | None:
        """Return the expression for an argument's bytes, unless it is an array."""
        self.names[f"type{k}"] = dtype
        if isinstance(dtype, ArrayType):
            self.arrays.append(f"arg{k}")
            return None
        if is_scalar(dtype):
            self.names[f"pack{k}"] = struct.Struct(dtype.code).pack
            is_plain = dtype not in (float16, bfloat16) and dtype.kind != "b"
            return f"pack{k}(arg{k})" if is_plain else f"pack{k}(type{k}.to_storage(coerce(arg{k}, type{k})))"
        own = f"arg{k}._kernel_type_" if isinstance(dtype, IndexedArrayType) else f"arg{k}.__class__"
        self.lines.append(f"if {own} is not type{k}: raise TypeError")
        for path, inner, _ in array_fields(dtype):
            number = len(self.arrays)
            self.names[f"path{number}"] = path, inner
            self.lines.append(f"array{number} = reach(arg{k}, *path{number})")
            self.arrays.append(f"array{number}")
        return f"bytes(arg{k})"

    def packer(self) -> Any:
        result = f"return {self.key}, ({self.each()}), join(({self.pieces}))"
        return define(
            "\n    ".join(["def pack(dim, args):", f"[{self.parameters}] = args", *self.lines, result]), self.names
        )


@cache
def repacker(count: int, values_start: int) -> Any:
    def each(text: str) -> str:
        return "".join(text.format(k=k) for k in range(count))

    source = f"""def repack(block, arrays):
    [{each("array{k}, ")}] = arrays
    {each("grad{k} = absent if array{k}._grad is None else array{k}._grad; ")}
    {each("memory{k} = grad{k}._memory; ")}
    key = len({{absent._memory, {each("array{k}._memory, memory{k}, ")}}}), {each("grad{k}._layout, ")}
    return key, join(({each("array{k}._packed, ")}block[{values_start}:],)), {each("memory{k}.watchers or ")}None"""
    return define(source, {"join": b"".join, "absent": SimpleNamespace(_memory=allocate(0), _layout=None)})


def define(source: str, names: dict[str, Any]) -> Any:
    """Return the one function that `source` defines."""
    exec(source, dict(names), defined := dict[str, Any]())
    return defined.popitem()[1]


@cache
def null_array(dtype: ArrayType) -> array[Any]:
    """What a kernel receives for None."""
    return array(dtype=dtype.dtype, ndim=dtype.ndim)


def _reach(value: Any, path: Sequence[str], dtype: ArrayType) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return null_array(dtype) if value is None else value
