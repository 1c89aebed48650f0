"""Vectors and matrices, of Python numbers or of symbols, and their types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import taichi
from treadle.ir import ops
from treadle.pickles import Picklable, Reduced, reduced
from treadle.taichi.settings import scalar_type
from treadle.taichi.symbols import Arithmetic, Operator, Symbol, apply, convert, is_number
from treadle.types import composites
from treadle.types.composites import CompositeType
from treadle.types.scalars import ScalarType, float32

MAX_INVERTED = 4


class Matrix(Arithmetic):
    """A matrix made from a list of rows, or a vector from a list of numbers. Operators act on each component."""

    __slots__ = ("_shape", "entries")
    entries: Any
    """The components, row by row."""
    _shape: tuple[int, ...]

    def __init__(self, arr: Any, dt: Any = None) -> None:
        if is_number(arr) or not hasattr(arr, "__len__"):
            raise TypeError(f"a vector or a matrix is made from a list, not from a {type(arr).__name__}")
        entries = arr.tolist() if isinstance(arr, np.ndarray) else list(arr)
        shape: tuple[int, ...] = (len(entries),)
        if not all(map(is_number, entries)):
            if any(is_number(row) or len(row) != len(entries[0]) for row in entries):
                raise ValueError("the rows of a matrix must all have the same length")
            shape = (len(entries), len(entries[0]))
            entries = [entry for row in entries for entry in row]
            if not all(map(is_number, entries)):
                raise TypeError("a matrix holds numbers, in one or two dimensions")
        _set(self, "_shape", shape)
        _set(self, "entries", entries if dt is None else [convert(entry, dt) for entry in entries])

    @property
    def n(self) -> int:
        return self._shape[0]

    @property
    def m(self) -> int:
        return self._shape[1] if self.ndim == 2 else 1

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def get_shape(self) -> tuple[int, ...]:
        return self._shape

    # Components

    def _select(self, key: Any) -> tuple[Any, list[int]]:
        parts = tuple(key) if isinstance(key, tuple | Matrix) else (key,)
        dtype, positions = _layout(self._shape).select(
            [p if isinstance(p, slice) else operator.index(p) for p in parts]
        )
        return getattr(dtype, "_shape_", None), positions

    def _get(self, shape: Any, positions: Sequence[int]) -> Any:
        return shaped(shape, [self.entries[k] for k in positions]) if shape else self.entries[positions[0]]

    def _put(self, positions: Sequence[int], value: Any) -> None:
        for position, entry in zip(positions, spread(value, (len(positions),))):
            self.entries[position] = entry

    def __getitem__(self, key: Any) -> Any:
        return self.entries[key] if type(key) is int and self.ndim == 1 else self._get(*self._select(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._put(self._select(key)[1], value)

    def __getattr__(self, name: str) -> Any:
        if name in Matrix.__slots__ or not (positions := swizzle(self._shape, name)):
            raise AttributeError(f"a {type(self).__name__.lower()} has no attribute `{name}`")
        return self._get(positions[1:] and (len(positions),), positions)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (positions := swizzle(self._shape, name)):
            raise AttributeError(f"a {type(self).__name__.lower()} has no component `{name}`")
        self._put(positions, value)

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[Any]:
        entries = list(self.entries)
        m = self.m
        return iter(entries if self.ndim == 1 else [shaped((m,), entries[k * m : k * m + m]) for k in range(self.n)])

    def __bool__(self) -> bool:
        """In Python, the result of a comparison holds if all of it does, and any other value is true."""
        if any(isinstance(entry, Symbol) for entry in self.entries):
            raise TypeError("a vector or a matrix cannot be a condition: use `.all()` or `.any()`")
        return all(entry is not False for entry in self.entries)

    def fill(self, val: Any) -> None:
        self._put(range(len(self.entries)), val)

    def to_list(self) -> list[Any]:
        return list(self) if self.ndim == 1 else [list(row) for row in self]

    def to_numpy(self) -> NDArray[Any]:
        return np.array(self.to_list())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.to_list(), dtype)

    def __reduce__(self) -> Reduced:
        return reduced("taichi_matrix", self)

    def __format__(self, spec: str) -> str:
        return f"[{', '.join(format(part, spec) for part in self)}]"

    def __repr__(self) -> str:
        return format(self)

    # Arithmetic

    def _combine(self, operation: Operator, left: Any, right: Any) -> Any:
        if not all(is_number(side) or isinstance(side, _SEQUENCES) for side in (left, right)):
            return NotImplemented
        return componentwise(operation, left, right)

    def __neg__(self) -> Any:
        return componentwise(operator.neg, self)

    def __invert__(self) -> Any:
        return componentwise(operator.invert, self)

    def __abs__(self) -> Any:
        return componentwise(abs, self)

    def __matmul__(self, other: Any) -> Any:
        other = other if isinstance(other, Matrix) else Matrix(other)
        if self._shape[-1] != other.n:
            raise ValueError(f"cannot multiply the shapes {self._shape} and {other._shape}")
        rows = [self] if self.ndim == 1 else list(self)
        columns = [other] if other.ndim == 1 else list(other.transpose())
        entries = [row.dot(column) for row in rows for column in columns]
        shape = self._shape[:-1] + other._shape[1:]
        return shaped(shape, entries) if shape else entries[0]

    def cast(self, dtype: Any) -> Any:
        return componentwise(lambda entry: convert(entry, getattr(dtype, "dtype", dtype)), self)

    def sum(self) -> Any:
        return reduce(operator.add, self.entries)

    def max(self) -> Any:
        return reduce(lambda a, b: apply(ops.MAX, a, b), self.entries)

    def min(self) -> Any:
        return reduce(lambda a, b: apply(ops.MIN, a, b), self.entries)

    def all(self) -> Any:
        return reduce(operator.and_, [entry != 0 for entry in self.entries])

    def any(self) -> Any:
        return reduce(operator.or_, [entry != 0 for entry in self.entries])

    def dot(self, other: Any) -> Any:
        return (self * other).sum()

    def norm_sqr(self) -> Any:
        return self.dot(self)

    def norm(self, eps: Any = 0) -> Any:
        return apply(ops.SQRT, _plus(self.norm_sqr(), eps))

    def norm_inv(self, eps: Any = 0) -> Any:
        return 1 / self.norm(eps)

    def normalized(self, eps: Any = 0) -> Any:
        return self * (1 / _plus(self.norm(), eps))

    def cross(self, other: Any) -> Any:
        a, b = list(self.entries), spread(other, self._shape)
        if len(a) not in (2, 3):
            raise ValueError(f"the cross product takes vectors of 2 or 3 components, not of {len(a)}")
        z = a[0] * b[1] - a[1] * b[0]
        return z if len(a) == 2 else Vector([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], z])

    def outer_product(self, other: Any) -> Any:
        return Matrix([[a * b for b in other] for a in self])

    def transpose(self) -> Any:
        if self.ndim == 1:
            return self
        return shaped((self.m, self.n), [self.entries[i * self.m + j] for j in range(self.m) for i in range(self.n)])

    def _square(self, limit: float = math.inf) -> list[list[Any]]:
        if self.ndim != 2 or self.n != self.m or self.n > limit:
            size = f" of up to {limit} rows" if limit < math.inf else ""
            raise ValueError(f"expected a square matrix{size}, not one of shape {self._shape}")
        return self.to_list()

    def trace(self) -> Any:
        return reduce(operator.add, [row[k] for k, row in enumerate(self._square())])

    def determinant(self) -> Any:
        return _determinant(self._square(MAX_INVERTED))

    def inverse(self) -> Any:
        rows = self._square(MAX_INVERTED)
        axis = range(self.n)
        return Matrix([[_cofactor(rows, j, i) for j in axis] for i in axis]) * (1 / _determinant(rows))

    # Constructors

    @staticmethod
    def zero(dt: Any, n: int, m: int | None = None) -> Any:
        return MatrixType(n, m, dt)(0)

    @staticmethod
    def one(dt: Any, n: int, m: int | None = None) -> Any:
        return MatrixType(n, m, dt)(1)

    @staticmethod
    def unit(n: int, i: Any, dt: Any = int) -> Any:
        return Vector([i == k for k in range(n)], dt or int)

    @staticmethod
    def identity(dt: Any, n: int) -> Any:
        return Matrix.diag(n, 1).cast(dt)

    @staticmethod
    def diag(dim: int, val: Any) -> Any:
        return Matrix([[val if i == j else 0 for j in range(dim)] for i in range(dim)])

    @staticmethod
    def rows(rows: Any) -> Any:
        return Matrix(rows)

    @staticmethod
    def cols(cols: Any) -> Any:
        return Matrix(cols).transpose()

    @staticmethod
    def rotation2d(alpha: Any) -> Any:
        cosine, sine = apply(ops.COS, alpha), apply(ops.SIN, alpha)
        return Matrix([[cosine, -sine], [sine, cosine]])

    @staticmethod
    def field(n: int, m: int, dtype: Any, *args: Any, **options: Any) -> Any:
        return MatrixType(n, m, dtype).field(*args, **options)

    @staticmethod
    def ndarray(n: int, m: int, dtype: Any, shape: Any) -> Any:
        return MatrixType(n, m, dtype).ndarray(shape)


class Vector(Matrix):
    __slots__ = ()

    @staticmethod
    def field(n: int, dtype: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        return MatrixType(n, None, dtype).field(*args, **options)

    @staticmethod
    def ndarray(n: int, dtype: Any, shape: Any) -> Any:  # type: ignore[override]
        return MatrixType(n, None, dtype).ndarray(shape)


class MatrixType(Picklable):
    """The type of vectors, if `m` is None, or of matrices. As an annotation of an array, parts may be left open."""

    _pickled_as_ = "taichi_matrix_type"

    def __init__(self, n: Any, m: Any, dtype: Any) -> None:
        self.shape: tuple[Any, ...] = (n,) if m is None else (n, m)
        self.n, self.m = n, m or 1
        self.ndim = len(self.shape)
        self._dtype = dtype

    @property
    def dtype(self) -> ScalarType | None:
        return None if self._dtype is None else scalar_type(self._dtype)

    @property
    def kernel_type(self) -> CompositeType:
        return composite_type(self.shape, scalar_type(self._dtype))

    def get_shape(self) -> tuple[Any, ...]:
        return self.shape

    def __call__(self, *args: Any) -> Any:
        """Make a value from one number for all components, or from any numbers and lists that add up to them."""
        entries = spread(args[0] if len(args) == 1 else args, (math.prod(self.shape),))
        return shaped(self.shape, [convert(entry, self._dtype) for entry in entries])

    def field(self, *args: Any, **options: Any) -> Any:
        return taichi.creation.field(self, *args, **options)

    def ndarray(self, shape: Any, **options: Any) -> Any:
        return taichi.creation.ndarray(self, shape, **options)


_set = object.__setattr__
_SEQUENCES = (Matrix, list, tuple, np.ndarray)


def shaped(shape: Sequence[int], entries: Any) -> Any:
    result = object.__new__(Vector if len(shape) == 1 else Matrix)
    _set(result, "_shape", tuple(shape))
    _set(result, "entries", entries)
    return result


def composite_type(shape: Sequence[int], dtype: ScalarType) -> CompositeType:
    return composites.composite(composites.Vector if len(shape) == 1 else composites.Matrix, tuple(shape), dtype)


def _layout(shape: Sequence[int]) -> CompositeType:
    return composite_type(shape, float32)


def swizzle(shape: Sequence[int], name: str) -> list[int]:
    """The positions that an attribute such as `.zyx` selects, or none."""
    if len(shape) != 1 or len(name) > 4:
        return []
    for letters in ("xyzw", "rgba", "stpq"):
        if set(name) <= set(letters[: shape[0]]):
            return [letters.index(letter) for letter in name]
    return []


def flattened(items: Iterable[Any]) -> list[Any]:
    return [part for item in items for part in (flattened(item) if isinstance(item, _SEQUENCES) else [item])]


def spread(value: Any, shape: tuple[int, ...]) -> list[Any]:
    """The components that `value` gives to something of this shape. A number goes to all of them."""
    if not isinstance(value, _SEQUENCES):
        return [value] * math.prod(shape)
    entries = list(value.entries) if isinstance(value, Matrix) else flattened(value)
    found = value._shape if isinstance(value, Matrix) else (len(entries),)
    if len(entries) != math.prod(shape) or (len(found) == len(shape) and found != shape):
        raise ValueError(f"the shapes {shape} and {found} do not match")
    return entries


def componentwise(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function of numbers to numbers, or to each component of vectors and matrices."""
    first = next((x for x in operands if isinstance(x, _SEQUENCES)), None)
    if first is None:
        return function(*operands)
    shape = (first if isinstance(first, Matrix) else Matrix(first))._shape
    return shaped(shape, list(map(function, *(spread(operand, shape) for operand in operands))))


def _plus(number: Any, eps: Any) -> Any:
    return number if type(eps) is int and eps == 0 else number + eps


def _determinant(rows: list[list[Any]]) -> Any:
    return reduce(operator.add, [x * _cofactor(rows, 0, j) for j, x in enumerate(rows[0])]) if rows else 1


def _cofactor(rows: list[list[Any]], i: int, j: int) -> Any:
    minor = _determinant([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])
    return -minor if (i + j) % 2 else minor
