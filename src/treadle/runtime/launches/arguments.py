"""A launch's block of arguments: where each parameter lies in it, and how Python's values are converted for it.

The block holds the descriptor of each array, those in structs included, and then the bytes of all other arguments.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.cpu.pool import ARGUMENTS
from treadle.frontend.objects import Tree
from treadle.ir.core import Value
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.exchange import borrow
from treadle.runtime.arrays.indexed import indexedarray
from treadle.runtime.devices import CPU
from treadle.runtime.launches.packers import null_array, packer, repacker
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import is_composite
from treadle.types.generics import type_name, type_size_in_bytes
from treadle.types.scalars import is_scalar, pointer
from treadle.types.structs import array_fields
from treadle.types.values import coerce, describe, type_of

Arrays = Sequence[array[Any]]

ADAPTERS: list[Callable[[Any, ArrayType], Any]] = []
"""Each returns an array on the memory of another library's value, or None if it does not know the value."""


class ArrayParameter(NamedTuple):
    name: str
    type: ArrayType
    data: Value
    grad: Value
    retained: Value
    """Where an adjoint leaves a copy of the gradients that stores take. It follows the other arguments."""
    shape: Sequence[Value]
    strides: Sequence[Value]


class Signature:
    def __init__(self, name: str, names: Sequence[str], trees: Sequence[Tree]) -> None:
        self.name, self.names, self.types = name, names, [tree.type for tree in trees]
        self.arrays: list[ArrayParameter] = []
        self.offsets: dict[Value, int] = {}
        self.size = ARGUMENTS
        for argument, tree in zip(names, trees):
            for path, dtype, start in array_fields(tree.type):
                self._add_array(
                    ".".join([argument, *path]), Tree(dtype, tree.leaves[start : start + len(dtype._leaves_)])
                )
        self.values_start = self.size - ARGUMENTS
        """Where the other arguments start in what `pack` returns."""
        for tree in trees:
            if not isinstance(tree.type, ArrayType):
                self._add(tree)
        for position, parameter in enumerate(self.arrays):
            self.offsets[parameter.retained] = self.size + 8 * position
        self.pack: Callable[[Any, Sequence[Any]], tuple[Any, Arrays, bytes]] = packer(self.types)
        """`pack(dim, args)` returns a key that determines the launch's plan, the arrays, and the block.

        It raises for anything but the plainest arguments, and leaves the types of arrays to whoever makes a plan.
        """
        self.repack: Callable[[bytes, Arrays], tuple[Any, bytes, Any]] = repacker(len(self.arrays), self.values_start)
        """`repack(block, arrays)` does the same for an adjoint, with the gradients that the arrays have by now.

        It returns the key, the block, and whether any tape needs the values of one of those gradients.
        """

    def _add(self, tree: Tree) -> None:
        for leaf, (offset, _) in zip(tree.leaves, tree.type._leaves_):
            self.offsets.setdefault(leaf, self.size + offset)
        self.size += type_size_in_bytes(tree.type)

    def _add_array(self, name: str, tree: Tree[Any]) -> None:
        retained, extents = (
            Value(pointer, f"{name}.retained"),
            (tree.field(part).leaves for part in ("shape", "strides")),
        )
        self.arrays.append(ArrayParameter(name, tree.type, tree.leaves[0], tree.leaves[1], retained, *extents))
        self._add(tree)

    def convert(self, args: Sequence[Any]) -> list[Any]:
        """Return the arguments in the form that `pack` takes, or say what is wrong with them."""
        check_count(self.name, self.names, args)
        return [convert_argument(self.name, *argument) for argument in zip(self.names, args, self.types)]

    def check_arrays(self, arrays: Arrays) -> None:
        for parameter, given in zip(self.arrays, arrays):
            if given._kernel_type_ is not parameter.type:
                wanted, got = (
                    f"a {t.ndim}-D array of {type_name(t.dtype)}" for t in (parameter.type, given._kernel_type_)
                )
                fact = f"expected {wanted}, but got {got}"
                raise ArgumentError(f"kernel `{self.name}` cannot take its argument `{parameter.name}`: {fact}")

    def reader(self, params: Sequence[Value]) -> Callable[[bytes], tuple[Any, ...]]:
        """A function from a block to the values that it holds for some parameters, given in the order of the block."""
        layout = "="
        for param in params:
            layout += f"{self.offsets[param] - ARGUMENTS - struct.calcsize(layout)}x{param.type.code}"
        return struct.Struct(layout).unpack_from


class ArgumentError(RuntimeError, TypeError):
    """A kernel was launched with the wrong arguments."""


def check_count(kernel: str, names: Sequence[str], args: Sequence[Any]) -> None:
    if len(args) != len(names):
        raise ArgumentError(
            f"kernel `{kernel}` takes {len(names)} arguments ({', '.join(names)}), but was given {len(args)}"
        )


def convert_argument(kernel: str, name: str, value: Any, dtype: Any) -> Any:
    try:
        return _convert(value, dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"kernel `{kernel}` cannot take its argument `{name}`: {error}") from None


def _convert(value: Any, dtype: Any) -> Any:
    if isinstance(dtype, IndexedArrayType):
        value = (
            indexedarray(_convert(value, dtype._fields_["data"].type)) if not isinstance(value, indexedarray) else value
        )
    elif isinstance(dtype, ArrayType):
        if value is None:
            return null_array(dtype)
        for adapt in () if isinstance(value, array) else ADAPTERS:
            if (adapted := adapt(value, dtype)) is not None:
                return adapted
        if not isinstance(value, array) and hasattr(value, "__cuda_array_interface__"):
            return borrow(value, dtype.dtype)
        if (
            not isinstance(value, array)
            and not np.isscalar(value)
            and hasattr(value, "__array__")
            and type_of(value) is None
        ):
            return _borrow(np.asarray(value), dtype)
        if not isinstance(value, array):
            raise TypeError(f"expected {dtype}, but got {describe(value)}")
        return value
    elif is_composite(dtype) and (type(value) in (int, float) or is_scalar(type(value))):
        raise TypeError(f"expected {type_name(dtype)}, but got a single value: to fill it, call its type")
    return coerce(value, dtype)


def _borrow(host: Any, dtype: ArrayType) -> array[Any]:
    """A kernel may write to its argument, so a copy will not do."""
    borrowed: array[Any] = array(host, dtype.dtype, copy=False, device=CPU)
    if host.size and borrowed.ptr != host.ctypes.data:
        raise TypeError(f"expected {dtype}, but got a NumPy array of {host.dtype} with strides {host.strides}")
    return borrowed


def reachable_arrays(arrays: Arrays) -> list[array[Any]]:
    """The arrays whose descriptors are stored in these, and so on."""
    found: dict[bytes, array[Any]] = {}
    pending = list(arrays)
    while pending:
        for key, other in pending.pop()._memory.references.items():
            if key not in found:
                found[key] = other
                pending.append(other)
    return list(found.values())
