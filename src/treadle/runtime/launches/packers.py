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


def packer(types: Sequence[Any]) -> Any:
    """The source calls the arguments `arg0`, `arg1` and so on, and holds none of the user's names."""
    names: dict[str, Any] = {"join": b"".join, "reach": _reach, "coerce": coerce}
    lines = ["def pack(dim, args):", f"[{', '.join(f'arg{k}' for k in range(len(types)))}] = args"]
    arrays, values = list[str](), ""
    for k, dtype in enumerate(types):
        names[f"type{k}"] = dtype
        if isinstance(dtype, ArrayType):
            arrays.append(f"arg{k}")
        elif is_scalar(dtype):
            names[f"pack{k}"] = struct.Struct(dtype.code).pack
            is_plain = dtype not in (float16, bfloat16) and dtype.kind != "b"
            values += f"pack{k}(arg{k}), " if is_plain else f"pack{k}(type{k}.to_storage(coerce(arg{k}, type{k}))), "
        else:
            values += f"bytes(arg{k}), "
            own = f"arg{k}._kernel_type_" if isinstance(dtype, IndexedArrayType) else f"arg{k}.__class__"
            lines.append(f"if {own} is not type{k}: raise TypeError")
            for path, inner, _ in array_fields(dtype):
                names[f"path{len(arrays)}"] = path, inner
                lines.append(f"array{len(arrays)} = reach(arg{k}, *path{len(arrays)})")
                arrays.append(f"array{len(arrays)}")

    def each(suffix: str) -> str:
        return "".join(f"{name}{suffix}, " for name in arrays)

    key = f"(dim, len({{{each('._memory')}}}), {each('._layout')})"
    lines.append(f"return {key}, ({each('')}), join(({each('._packed')}{values}))")
    return define("\n    ".join(lines), names)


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
