"""A launch's block of arguments: where each parameter lies in it.

The block holds the descriptor of each array, those in structs included, and then the bytes of all other arguments.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.backends.cpu.pool import ARGUMENTS
from treadle.frontend.objects import Tree
from treadle.ir.core import Value
from treadle.runtime.kernels.packers import native, packer
from treadle.runtime.memory.buffers import Buffer
from treadle.types.arrays import ArrayType
from treadle.types.generics import type_name, type_size_in_bytes
from treadle.types.scalars import int64, pointer
from treadle.types.structs import array_fields

Buffers = Sequence[Buffer]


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
        self.packer = packer(self.types)

    def pack(self, args: Sequence[Any]) -> tuple[Buffers, bytes]:
        """Return the arrays and the block.

        It raises for anything but the plainest arguments, and leaves the types of arrays to whoever makes a plan.
        """
        return native("pack")(self.packer, tuple(args))  # type: ignore[no-any-return]

    def repack(self, buffers: Buffers, packed: bytes) -> bytes:
        """A block with other arrays, or with the gradients that they have by now."""
        return b"".join([*[buffer._packed for buffer in buffers], packed[self.values_start :]])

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

    def extended(self, more: Sequence[ArrayParameter]) -> Signature:
        """This signature with more arrays. Its own `pack` takes only the arrays."""
        parameters = [*self.arrays, *more]
        trees = [Tree(p.type, [p.data, p.grad, Value(int64), *p.shape, *p.strides]) for p in parameters]
        longer = Signature(self.name, [p.name for p in parameters], trees)
        added = longer.values_start - self.values_start
        longer.size = self.size + added
        longer.offsets |= {p.retained: longer.size + 8 * k for k, p in enumerate(longer.arrays)}
        longer.offsets |= {
            v: at + added if at >= ARGUMENTS + self.values_start else at for v, at in self.offsets.items()
        }
        return longer

    def check_arrays(self, buffers: Buffers) -> None:
        for parameter, buffer in zip(self.arrays, buffers):
            if buffer._kernel_type_ is not parameter.type:
                wanted, got = (
                    f"a {t.ndim}-D array of {type_name(t.dtype)}" for t in (parameter.type, buffer._kernel_type_)
                )
                fact = f"expected {wanted}, but got {got}"
                raise ArgumentError(f"kernel `{self.name}` cannot take its argument `{parameter.name}`: {fact}")

    def reader(self, params: Sequence[Value]) -> Callable[[bytes], tuple[Any, ...]]:
        """A function from a block to its values for some parameters, which must be in the order of the block."""
        layout = "="
        for param in params:
            layout += f"{self.offsets[param] - ARGUMENTS - struct.calcsize(layout)}x{param.type.code}"
        return struct.Struct(layout).unpack_from


def plan_key(dim: Any, buffers: Buffers) -> tuple[Any, ...]:
    """What determines most plans: the size, whether the arrays lie in different allocations, and their layouts."""
    return dim, len({buffer._memory for buffer in buffers}) == len(buffers), *[buffer._layout for buffer in buffers]


class ArgumentError(RuntimeError, TypeError):
    """A kernel was launched with the wrong arguments."""


def check_count(kernel: str, names: Sequence[str], args: Sequence[Any]) -> None:
    if len(args) != len(names):
        raise ArgumentError(
            f"kernel `{kernel}` takes {len(names)} arguments ({', '.join(names)}), but was given {len(args)}"
        )
