"""Python that is written for one signature. It takes a third of the time that a loop over the arguments would."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import MemorySpace
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.scalars import bfloat16, float16, is_scalar
from treadle.types.structs import array_fields
from treadle.types.values import coerce


def packer(types: Sequence[Any]) -> Any:
    """The source calls the arguments `arg0`, `arg1` and so on, and holds none of the user's names."""
    names: dict[str, Any] = {"join": b"".join, "reach": _reach, "coerce": coerce}
    lines = ["def pack(dim, args):", f"[{', '.join(f'arg{k}' for k in range(len(types)))}] = args"]
    arrays: list[str] = []
    values = ""
    for k, dtype in enumerate(types):
        names[f"type{k}"] = dtype
        if isinstance(dtype, ArrayType):
            arrays.append(f"arg{k}")
        elif is_scalar(dtype):
            names[f"pack{k}"] = struct.Struct(dtype.code).pack
            is_plain = dtype not in (float16, bfloat16) and dtype.kind != "b"
            # An array has `__float__`, but must be read on the device. It has no `real`, as numbers do.
            number = f"arg{k}.real" if dtype.kind == "f" else f"arg{k}"
            values += f"pack{k}({number}), " if is_plain else f"pack{k}(type{k}.to_storage(coerce(arg{k}, type{k}))), "
        else:
            values += f"bytes(arg{k}), "
            own = f"arg{k}._kernel_type_" if isinstance(dtype, IndexedArrayType) else f"arg{k}.__class__"
            lines.append(f"if {own} is not type{k}: raise TypeError")
            for path, inner, _ in array_fields(dtype):
                names[f"path{len(arrays)}"] = path, inner
                lines.append(f"array{len(arrays)} = reach(arg{k}, *path{len(arrays)})")
                arrays.append(f"array{len(arrays)}")

    def listed(suffix: str) -> str:
        return "".join(f"{name}{suffix}, " for name in arrays)

    key = f"(dim, {_are_apart([f'{name}._memory' for name in arrays])}, {listed('._layout')})"
    lines.append(f"return {key}, ({listed('')}), join(({listed('._packed')}{values}))")
    return define("\n    ".join(lines), names)


def _are_apart(memories: Sequence[str]) -> str:
    """An expression for whether some allocations are all different. For a few, comparing is quicker than a set."""
    if len(memories) > 4:
        return f"len({{{', '.join(memories)}}}) == {len(memories)}"
    return " and ".join(f"{a} is not {b}" for a, b in itertools.combinations(memories, 2)) or "True"


@cache
def repacker(count: int, values_start: int) -> Any:
    def listed(text: str) -> str:
        return "".join(text.format(k=k) for k in range(count))

    source = f"""def repack(block, arrays):
    [{listed("array{k}, ")}] = arrays
    {listed("grad{k} = absent if array{k}._grad is None else array{k}._grad; ")}
    {listed("memory{k} = grad{k}._memory; ")}
    key = len({{absent._memory, {listed("array{k}._memory, memory{k}, ")}}}), {listed("grad{k}._layout, ")}
    return key, join(({listed("array{k}._packed, ")}block[{values_start}:],)), {listed("memory{k}.watchers or ")}None"""
    return define(
        source, {"join": b"".join, "absent": SimpleNamespace(_memory=MemorySpace.host.allocate(0), _layout=None)}
    )


def define(source: str, names: dict[str, Any]) -> Any:
    """Return the one function that `source` defines."""
    exec(source, dict(names), defined := dict[str, Any]())
    return defined.popitem()[1]


@cache
def null_buffer(dtype: ArrayType) -> Buffer:
    """What a kernel receives for None."""
    return Buffer._on(layout_of(dtype.dtype, (0,) * dtype.ndim), MemorySpace.host.allocate(0), 0)


def _reach(value: Any, path: Sequence[str], dtype: ArrayType) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return null_buffer(dtype) if value is None else value
