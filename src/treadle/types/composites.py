"""Vectors, matrices, quaternions and transforms: fixed numbers of scalars of one type, packed without padding."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.types.operators import Operators
from treadle.types.scalars import PYTHON_TYPES, ScalarType, is_scalar

Selection = tuple[Any, list[int]]
"""A part of a composite: its type, and the positions of its scalars in the whole."""

_SUFFIXES = {"float16": "h", "float32": "f", "float64": "d", "int8": "b", "int16": "s", "int32": "i", "int64": "l"}
_SUFFIXES |= {"uint8": "ub", "uint16": "us", "uint32": "ui", "uint64": "ul"}
_read: Any = ctypes.Array.__getitem__
_write: Any = ctypes.Array.__setitem__


class Composite(Operators):
    """The concrete types are also ctypes arrays, so a value's bytes are what a kernel reads."""

    __slots__ = ()

    _shape_: ClassVar[tuple[int, ...]]
    _length_: ClassVar[int]
    _wp_scalar_type_: ClassVar[ScalarType]
    _leaves_: ClassVar[tuple[tuple[int, ScalarType], ...]]
    _size_: ClassVar[int]
    _align_: ClassVar[int]
    family: ClassVar[type[Composite]]
    stem: ClassVar[str]
    dtype: ClassVar[ScalarType]

    def __init__(self, *args: Any, **parts: Any) -> None:
        numbers = flatten_numbers(args)
        if len(numbers) == 1:
            numbers *= self._length_
        if args and len(numbers) != self._length_:
            raise ValueError(f"{type(self).__name__} holds {self._length_} numbers, but was given {len(numbers)}")
        self._store(range(self._length_), numbers or self.default())
        for name, value in parts.items():
            if self.part(name) is None:
                raise TypeError(f"{type(self).__name__} has no part `{name}`")
            setattr(self, name, value)

    @classmethod
    def default(cls) -> list[float]:
        return [0] * cls._length_

    @classmethod
    def part(cls, name: str) -> Selection | None:
        """What an attribute such as `.x` selects."""
        return None

    @classmethod
    def select(cls, key: Sequence[int | slice]) -> Selection:
        """What a subscript selects."""
        if len(key) > len(cls._shape_):
            raise IndexError(f"{cls.__name__} has {len(cls._shape_)} dimension(s), but was given {len(key)} indices")
        positions, shape = [0], []
        for axis, size in enumerate(cls._shape_):
            index = key[axis] if axis < len(key) else slice(None)
            if isinstance(index, slice):
                chosen = range(size)[index]
                shape.append(len(chosen))
            elif -size <= operator.index(index) < size:
                chosen = range(size)[index:][:1]
            else:
                raise IndexError(f"index {index} is out of bounds for {cls.__name__}")
            positions = [position * size + step for position in positions for step in chosen]
        scalar = cls._wp_scalar_type_
        return (composite(Vector if len(shape) == 1 else Matrix, tuple(shape), scalar) if shape else scalar), positions

    def numbers(self) -> list[Any]:
        """Every scalar as a Python number, row by row."""
        return list(map(self._wp_scalar_type_.from_storage, _read(self, slice(None))))

    def _store(self, positions: Sequence[int], numbers: Sequence[Any]) -> None:
        to_storage = self._wp_scalar_type_.to_storage
        for position, number in zip(positions, numbers):
            _write(self, position, to_storage(number))

    def _get(self, dtype: Any, positions: list[int]) -> Any:
        numbers = [self._wp_scalar_type_.from_storage(_read(self, position)) for position in positions]
        return dtype.to_python(numbers[0]) if is_scalar(dtype) else dtype(*numbers)

    def _set(self, selection: Selection, value: Any) -> None:
        positions, numbers = selection[1], flatten_numbers([value])
        if not hasattr(value, "__len__"):
            numbers *= len(positions)
        if len(numbers) != len(positions):
            raise ValueError(f"cannot assign {len(numbers)} numbers to {len(positions)} components")
        self._store(positions, numbers)

    def __getitem__(self, key: Any) -> Any:
        return self._get(*self.select(key if isinstance(key, tuple) else (key,)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._set(self.select(key if isinstance(key, tuple) else (key,)), value)

    def __getattr__(self, name: str) -> Any:
        if selection := self.part(name):
            return self._get(*selection)
        raise AttributeError(f"{type(self).__name__} has no attribute `{name}`")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (selection := self.part(name)):
            raise AttributeError(f"{type(self).__name__} has no part `{name}`")
        self._set(selection, value)

    def __len__(self) -> int:
        return self._shape_[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return hasattr(other, "__len__") and self.numbers() == flatten_numbers([other])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.family, self._shape_, self._wp_scalar_type_, self.numbers())

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self))}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"

    if TYPE_CHECKING:

        def __bytes__(self) -> bytes: ...


class Vector(Composite):
    """A column of scalars."""

    stem = "vec"

    @classmethod
    def part(cls, name: str) -> Selection | None:
        return cls.select(["xyzw".index(name)]) if name in tuple("xyzw")[: cls._length_] else None


class Matrix(Composite):
    """A table of scalars, stored row by row."""

    stem = "mat"

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int):
            return super().__getitem__(key)
        row, positions = self.select([key])
        # The row shares this matrix's memory, so that `m[i][j] = x` writes through.
        return row.from_buffer(self, positions[0] * self._wp_scalar_type_._size_)


class Quaternion(Composite):
    """The imaginary parts x, y and z, then the real part w."""

    stem = "quat"

    @classmethod
    def part(cls, name: str) -> Selection | None:
        return cls.select(["xyzw".index(name)]) if name in tuple("xyzw") else None


class Transform(Composite):
    """A translation `p` and a rotation `q`."""

    stem = "transform"

    @classmethod
    def default(cls) -> list[float]:
        return [0, 0, 0, 0, 0, 0, 1]

    @classmethod
    def part(cls, name: str) -> Selection | None:
        if name == "p":
            return vector(3, cls._wp_scalar_type_), [0, 1, 2]
        return (quaternion(cls._wp_scalar_type_), [3, 4, 5, 6]) if name == "q" else None

    def __getattr__(self, name: str) -> Any:
        if selection := self.part(name):
            return selection[0].from_buffer(self, selection[1][0] * self._wp_scalar_type_._size_)
        return super().__getattr__(name)


_types: dict[tuple[Any, ...], Any] = {}


def composite(family: type[Composite], shape: tuple[Any, ...], dtype: Any) -> Any:
    """Return the one type of this family, shape and scalar type.

    An extent or a scalar type may be left open, as `Any`, `Float` or the like. The type then serves only as an
    annotation, and has no layout.
    """
    dtype = PYTHON_TYPES.get(dtype, dtype)
    shape = tuple(Any if extent is Any else operator.index(extent) for extent in shape)
    if (key := (family, shape, dtype)) in _types:
        return _types[key]
    if any(extent is not Any and extent < 0 for extent in shape):
        raise ValueError(f"a {family.__name__.lower()} cannot have the shape {shape}")
    members = {"family": family, "_shape_": shape, "_wp_scalar_type_": dtype, "dtype": dtype, "__module__": "treadle"}
    bases: tuple[type, ...] = (family,)
    if is_scalar(dtype) and Any not in shape:
        length = math.prod(shape)
        bases += (ctypes.Array,)
        members |= {
            "_length_": length,
            "_type_": dtype._type_,
            "_size_": length * dtype._size_,
            "_align_": dtype._size_,
        }
        members["_leaves_"] = tuple((position * dtype._size_, dtype) for position in range(length))
    return _types.setdefault(key, type(bases[-1])(_name(family, shape, dtype), bases, members))


def _name(family: type[Composite], shape: tuple[Any, ...], dtype: Any) -> str:
    scalar = getattr(dtype, "__name__", "Any")
    extents = ["N" if extent is Any else str(extent) for extent in shape] if family in (Vector, Matrix) else []
    separator = "x" if any(len(extent) > 1 for extent in extents) else ""
    return family.stem + separator.join(extents) + _SUFFIXES.get(scalar, f"[{scalar}]")


def _rebuild(family: type[Composite], shape: tuple[int, ...], dtype: ScalarType, numbers: list[Any]) -> Any:
    return composite(family, shape, dtype)(*numbers)


def vector(length: Any, dtype: Any) -> Any:
    """Return the type of vectors with `length` components of `dtype`."""
    return composite(Vector, (length,), dtype)


def matrix(shape: Sequence[Any], dtype: Any) -> Any:
    """Return the type of matrices with `shape` rows and columns of `dtype`."""
    if len(shape) != 2:
        raise ValueError(f"a matrix has two dimensions, not {len(shape)}")
    return composite(Matrix, tuple(shape), dtype)


def quaternion(dtype: Any = Any) -> Any:
    """Return the type of quaternions of `dtype`."""
    return composite(Quaternion, (4,), dtype)


def transformation(dtype: Any = Any) -> Any:
    """Return the type of rigid transforms of `dtype`."""
    return composite(Transform, (7,), dtype)


def is_composite(dtype: Any) -> bool:
    return isinstance(dtype, type) and issubclass(dtype, Composite)


def scalar_of(dtype: Any) -> Any:
    """The type of a composite's components. Any other type is its own."""
    return getattr(dtype, "_wp_scalar_type_", dtype)


def with_scalar(dtype: Any, scalar: Any) -> Any:
    """The type of the same family and shape whose components have the type `scalar`."""
    return composite(dtype.family, dtype._shape_, scalar) if is_composite(dtype) else scalar


def flatten_numbers(items: Any) -> list[Any]:
    numbers = []
    for item in items:
        if isinstance(item, Composite):
            numbers += item.numbers()
        elif isinstance(item, str | bytes):
            raise TypeError(f"expected a number, not {item!r}")
        elif hasattr(item, "__len__") and getattr(item, "ndim", 1) > 0:
            numbers += flatten_numbers(item)
        else:
            numbers.append(item)
    return numbers
