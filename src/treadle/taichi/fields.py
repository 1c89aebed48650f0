"""Fields and ndarrays as Python sees them. Each stands on a Treadle array, or on one for each member of a struct."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from treadle import taichi
from treadle.runtime.arrays import array
from treadle.runtime.layout import dense_strides
from treadle.runtime.recording import current
from treadle.taichi.matrices import Matrix, MatrixType, shaped, spread
from treadle.taichi.settings import kernel_type, lowering, on_reset
from treadle.taichi.structs import Struct, StructType, members_of
from treadle.types.arrays import MAX_DIMENSIONS
from treadle.types.composites import scalar_of

live: WeakSet[DenseField] = WeakSet()
"""The fields that have been given memory since the last `init`."""


class Field:
    """What all fields have. `role` is "primal", "grad" or "dual"."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    element_type: Any

    def __init__(self, name: str = "", role: str = "primal") -> None:
        self.name, self.role = name, role

    def parts(self) -> list[DenseField]:
        raise NotImplementedError

    def from_numpy(self, arr: Any) -> None:
        raise NotImplementedError

    def to_numpy(self) -> Any:
        raise NotImplementedError

    def copy_from(self, other: Field) -> None:
        if not isinstance(other, Field) or other.shape != self.shape:
            raise ValueError(f"`copy_from` takes a field of the shape {self.shape}")
        taichi.bulk.copy(other, self)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("only a `for` loop in a kernel can iterate over a field: in Python, use `to_numpy()`")

    def __str__(self) -> str:
        return str(self.to_numpy())


class DenseField(Field):
    """A field of scalars, vectors or matrices. It has no memory until it is placed."""

    snode: Any

    def __init__(self, dtype: Any, name: str = "", role: str = "primal") -> None:
        super().__init__(name, role)
        self.element_type, self.declared = kernel_type(dtype), dtype
        self.dtype = scalar_of(self.element_type)
        self.element_shape: tuple[int, ...] = getattr(self.element_type, "_shape_", ())
        if isinstance(dtype, MatrixType):
            self.n, self.m, self.ndim = dtype.n, dtype.m, dtype.ndim
        self.primal: DenseField | None = None
        self.is_placed = False
        self.wanted: list[str] = []
        """The companions, "grad" and "dual", that are placed along with the field."""
        self._absence = "has not been placed: give it a `shape`, or place it under `ti.root`"

    def __getattr__(self, name: str) -> Any:
        if name in ("array", "host", "shape", "offset", "order", "snode"):
            raise RuntimeError(f"this field {self._absence}")
        raise AttributeError(f"a field has no attribute `{name}`")

    def parts(self) -> list[DenseField]:
        return [self]

    def place(self, shape: tuple[int, ...], offset: Any = None, order: Sequence[int] | None = None) -> None:
        """Allocate the field. `order` lists its axes from the outermost in memory."""
        if self.is_placed:
            raise RuntimeError("this field has been placed already")
        offset = as_shape(offset) if offset is not None else (0,) * len(shape)
        if len(offset) != len(shape) or min(shape, default=0) < 0:
            raise ValueError(f"a field cannot have the shape {shape} and the offset {offset}")
        if self.primal is not None and self.primal.is_placed:
            order = self.primal.order if shape == self.primal.shape else order
        # Axes past an array's limit are folded into its last one.
        extents = (*shape[: MAX_DIMENSIONS - 1], math.prod(shape[MAX_DIMENSIONS - 1 :]))[: len(shape) or 1]
        order = list(order if order and len(extents) == len(shape) else range(len(extents)))
        strides = dense_strides([extents[axis] for axis in order], self.element_type._size_)
        self.array: array[Any] = array(
            dtype=self.element_type, shape=extents, strides=[strides[order.index(k)] for k in range(len(order))]
        )
        self.host = self.array.numpy().reshape((*shape, *self.element_shape))
        self.shape, self.offset, self.order, self.is_placed = shape, offset, order, True
        self._is_shifted = any(offset)
        live.add(self)
        owner = self.primal or self
        if owner.is_placed and (grad := vars(owner).get("grad")) and grad.is_placed:
            owner.array.grad = grad.array

    def release(self) -> None:
        for name in ("array", "host", "shape", "offset"):
            vars(self).pop(name, None)
        self._absence = "has been released by `ti.init`, `ti.reset` or `destroy`"
        live.discard(self)

    @cached_property
    def grad(self) -> Any:
        return self._companion("grad")

    @cached_property
    def dual(self) -> Any:
        return self._companion("dual")

    def _companion(self, role: str) -> DenseField | None:
        if self.dtype.kind != "f" or self.role != "primal":
            return None
        companion = type(self)(self.declared, f"{self.name}.{role}" if self.name else "", role)
        companion.primal = self
        companion._absence = f"has no `{role}`: make it with `needs_{role}=True`, or call `ti.root.lazy_{role}()`"
        return companion

    def add_companion(self, role: str) -> None:
        if (companion := getattr(self, role)) is not None and not companion.is_placed:
            companion.place(self.shape, self.offset)

    # Access from Python

    def _index(self, key: Any) -> tuple[int, ...]:
        index = () if key is None else tuple(key) if isinstance(key, tuple | list | Matrix) else (key,)
        if len(index) != len(self.shape):
            raise IndexError(f"this field has {len(self.shape)} dimension(s), but is given {len(index)} indices")
        if not self._is_shifted:
            return tuple(map(operator.index, index))
        if any(k < start for k, start in zip(index, self.offset)):
            raise IndexError(f"the index {index} is out of bounds for a field that starts at {self.offset}")
        return tuple(k - start for k, start in zip(index, self.offset))

    def __getitem__(self, key: Any) -> Any:
        if lowering.scope is not None:
            return lowering.scope.load(self, key)
        if not self.element_shape:
            return self.host.item(self._index(key))
        return shaped(self.element_shape, _Components(self, self.host[self._index(key)].reshape(-1)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if lowering.scope is not None:
            raise TypeError("a field cannot be assigned by a Python function that a kernel calls: use `ti.func`")
        element = self.host[(*self._index(key), ...)].reshape(-1)
        self.write(element, spread(value, self.element_shape or (1,)))

    @property
    def _is_unobserved(self) -> bool:
        """Whether no derivative depends on being told of a write."""
        return current.tape is None and getattr(current, "tangents", None) is None and not self.array._memory.watchers

    def write(self, scalars: NDArray[Any], numbers: list[Any]) -> None:
        """Assign to some adjacent scalars of `host`."""
        if self.dtype.kind in "iu":
            numbers = list(map(self.dtype.convert, numbers))
        if self._is_unobserved:
            scalars[...] = numbers
            return
        view = self.array._view(scalars.shape, None, scalars.ctypes.data - self.array.ptr, self.dtype)
        view.assign(np.array(numbers, scalars.dtype))

    def fill(self, val: Any) -> None:
        if lowering.scope is not None:
            taichi.bulk.fill(self, val)
        elif type(val) in (int, float) and val == 0:
            self.array.zero_()
        else:
            self.array.fill_(self.element_type(*spread(val, self.element_shape or (1,))))

    def to_numpy(self, dtype: Any = None, keep_dims: bool = False) -> NDArray[Any]:
        return np.array(self.host, dtype, order="C")

    def from_numpy(self, arr: Any) -> None:
        values = np.asarray(arr)
        if values.shape != self.host.shape:
            raise ValueError(f"the field has the shape {self.host.shape}, but the array has {values.shape}")
        if self._is_unobserved:
            self.host[...] = values
        else:
            self.array.assign(values.astype(self.host.dtype, order="C").reshape(self.array.numpy().shape))

    def to_torch(self, device: Any = None, keep_dims: bool = False) -> Any:
        import torch

        return torch.from_numpy(self.to_numpy()).to(device)

    def from_torch(self, arr: Any) -> None:
        self.from_numpy(arr.detach().cpu().numpy())

    def __repr__(self) -> str:
        return f"<ti.field of {self.element_type.__name__}>"


class Ndarray(DenseField):
    """An array that kernels take as an argument, so that one compiled kernel serves arrays of any size."""


class _Components:
    """The components of one element of a field. Reads and writes go to its memory."""

    def __init__(self, owner: DenseField, scalars: NDArray[Any]) -> None:
        self.owner, self.scalars = owner, scalars

    def __len__(self) -> int:
        return len(self.scalars)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.scalars.tolist())

    def __getitem__(self, position: int) -> Any:
        return self.scalars.item(position)

    def __setitem__(self, position: int, number: Any) -> None:
        self.owner.write(self.scalars[position:][:1], [number])


class StructField(Field):
    """Each member is a field of its own."""

    def __init__(self, dtype: StructType, members: Mapping[str, Any], name: str = "", role: str = "primal") -> None:
        super().__init__(name, role)
        self.dtype, self.field_dict, self.element_type = dtype, dict(members), dtype.kernel_type

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("field_dict", ()):
            return self.field_dict[name]
        if name in ("shape", "offset", "snode"):
            return getattr(self.parts()[0], name)
        raise AttributeError(f"this struct field has no member `{name}`")

    def get_member_field(self, key: str) -> Any:
        return self.field_dict[key]

    def parts(self) -> list[DenseField]:
        return [part for member in self.field_dict.values() for part in member.parts()]

    @cached_property
    def grad(self) -> Any:
        return self._companion("grad")

    @cached_property
    def dual(self) -> Any:
        return self._companion("dual")

    def _companion(self, role: str) -> StructField | None:
        members = {name: found for name, member in self.field_dict.items() if (found := getattr(member, role))}
        types = {name: m.dtype if isinstance(m, StructField) else m.declared for name, m in members.items()}
        return StructField(StructType(types), members, role=role) if members else None

    def __getitem__(self, key: Any) -> Any:
        if lowering.scope is not None:
            return lowering.scope.load(self, key)
        return Struct.of_type(self.dtype, _Members(self.field_dict, key))

    def _paired(self, value: Any) -> Iterator[tuple[Any, Any]]:
        return zip(self.field_dict.values(), members_of(value, self.field_dict))

    def __setitem__(self, key: Any, value: Any) -> None:
        for member, part in self._paired(value):
            member[key] = part

    def fill(self, val: Any) -> None:
        for member, part in self._paired(val):
            member.fill(part)

    def to_numpy(self) -> dict[str, Any]:
        return {name: member.to_numpy() for name, member in self.field_dict.items()}

    def from_numpy(self, arr: Any) -> None:
        for member, part in self._paired(arr):
            member.from_numpy(part)

    def to_torch(self, device: Any = None) -> dict[str, Any]:
        return {name: member.to_torch(device) for name, member in self.field_dict.items()}

    def from_torch(self, arr: Any) -> None:
        for member, part in self._paired(arr):
            member.from_torch(part)


class _Members(Mapping[str, Any]):
    """The members of one element of a struct field. Reads and writes go to its memory."""

    def __init__(self, fields: Mapping[str, Any], key: Any) -> None:
        self.fields, self.key = fields, key

    def __len__(self) -> int:
        return len(self.fields)

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __getitem__(self, name: str) -> Any:
        return self.fields[name][self.key]

    def __setitem__(self, name: str, value: Any) -> None:
        self.fields[name][self.key] = value


def field(
    dtype: Any,
    shape: Any = None,
    order: str | None = None,
    name: str = "",
    offset: Any = None,
    needs_grad: bool = False,
    needs_dual: bool = False,
    layout: Any = None,
) -> Any:
    """Return a field of zeros. Without a `shape` it must be placed under `ti.root` before it is used."""
    if isinstance(dtype, StructType):
        members = {key: field(member, name=f"{name}.{key}" if name else "") for key, member in dtype.members.items()}
        result: Field = StructField(dtype, members, name)
    else:
        result = DenseField(dtype, name)
    roles = ["grad"] * needs_grad + ["dual"] * needs_dual
    if roles and not any(part.dtype.kind == "f" for part in result.parts()):
        raise TypeError(f"only a field of floats can have `needs_{roles[0]}`")
    if shape is None and (offset is not None or order is not None):
        raise ValueError("a field without a `shape` cannot have an `offset` or an `order`")
    for part in result.parts():
        part.wanted = roles
        if shape is not None:
            taichi.snodes.node_for(as_shape(shape), order).place(part, offset=offset)
    return result


def ndarray(dtype: Any, shape: Any, needs_grad: bool = False) -> Ndarray:
    """Return an array of zeros, for kernel parameters that are annotated with `ti.types.ndarray`."""
    if isinstance(dtype, StructType):
        raise TypeError("an ndarray cannot hold structs: use a field")
    result = Ndarray(dtype)
    result.place(as_shape(shape))
    if needs_grad:
        result.add_companion("grad")
    return result


def as_shape(given: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given if hasattr(given, "__len__") else [given]))
    except TypeError:
        raise TypeError(f"expected an integer or a tuple of integers, not {given!r}") from None


def _release_all() -> None:
    for each in list(live):
        each.release()


on_reset.append(_release_all)
