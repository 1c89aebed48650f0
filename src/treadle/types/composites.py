"""Vectors, matrices, quaternions and transforms: fixed numbers of scalars of one type, packed without padding."""

from __future__ import annotations

import copyreg
import ctypes
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard, TypeVar, overload

from treadle.errors import CompileError
from treadle.pickles import Reduced, reduced
from treadle.types.layout import Leaves
from treadle.types.operators import Operators
from treadle.types.scalars import PYTHON_TYPES, ScalarType, is_scalar

if TYPE_CHECKING:
    from treadle.types.datatypes import DataType, NumericType

Selection = tuple["NumericType", list[int]]
"""A part of a composite: its type, and the positions of its scalars in the whole."""

MAX_COMPONENTS = 65_536

_SUFFIXES = {"float16": "h", "float32": "f", "float64": "d", "int8": "b", "int16": "s", "int32": "i", "int64": "l"}
_SUFFIXES |= {"uint8": "ub", "uint16": "us", "uint32": "ui", "uint64": "ul"}
_AXES = {"x": 0, "y": 1, "z": 2, "w": 3}
_ALL = slice(None)
_read: Any = ctypes.Array.__getitem__
_write: Any = ctypes.Array.__setitem__


class Composite(Operators):
    """The concrete types are also ctypes arrays, so a value's bytes are what a kernel reads."""

    __slots__ = ()

    _shape_: ClassVar[tuple[int, ...]]
    _length_: ClassVar[int]
    _wp_scalar_type_: ClassVar[ScalarType]
    _leaves_: ClassVar[Leaves]
    _size_: ClassVar[int]
    _align_: ClassVar[int]
    family: ClassVar[CompositeType]
    stem: ClassVar[str]
    dtype: ClassVar[ScalarType]
    __hash__: ClassVar[Any]  # Without this, mypy takes the classes themselves to be unhashable.

    def __init__(self, *args: Any, **parts: Any) -> None:
        if not isinstance(self, ctypes.Array):
            raise TypeError(f"{type(self).__name__} is generic: it can annotate a parameter, but has no values")
        numbers = flatten_numbers(args) if args else self.default()
        if len(numbers) != self._length_:
            numbers = self._completed(numbers)
        _write(self, _ALL, list(map(self._wp_scalar_type_.to_storage, numbers)))
        for name, value in parts.items():
            if not (selection := self.part(name)):
                raise TypeError(f"{type(self).__name__} has no part `{name}`")
            self._set(selection, value)

    @classmethod
    def _completed(cls, numbers: list[Any]) -> list[Any]:
        """What too few numbers stand for."""
        if len(numbers) != 1:
            raise ValueError(f"{cls.__name__} holds {cls._length_} numbers, but was given {len(numbers)}")
        return numbers * cls._length_

    @classmethod
    def from_ptr(cls, ptr: int) -> Any:
        """Return a copy of the value that lies at an address."""
        if not ptr:
            raise RuntimeError(f"cannot read a {cls.__name__} at the null address")
        return cls.from_buffer_copy(ctypes.string_at(ptr, cls._size_))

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
        positions = [0]
        shape = []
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
        if not shape:
            return cls.dtype, positions
        if not positions:
            shape = [0] * len(shape)
        return composite(Vector if len(shape) == 1 else Matrix, tuple(shape), cls.dtype), positions

    def numbers(self) -> list[Any]:
        """Every scalar as a Python number, row by row."""
        return list(map(self._wp_scalar_type_.from_storage, _read(self, _ALL)))

    def _scalar(self, position: int) -> Any:
        scalar = self._wp_scalar_type_
        return scalar.to_python(scalar.from_storage(_read(self, position)))

    def _view(self, dtype: NumericType, positions: list[int]) -> Any:
        """A part that shares this value's memory, so that `m[i][j] = x` and `t.p.x = x` write through."""
        assert is_composite(dtype)
        return dtype.from_buffer(self, positions[0] * self._wp_scalar_type_._size_) if positions else dtype()

    def _set(self, selection: Selection, value: Any) -> None:
        _, positions = selection
        numbers = flatten_numbers([value])
        if not _is_sequence(value):
            numbers *= len(positions)
        if len(numbers) != len(positions):
            raise ValueError(f"cannot assign {len(numbers)} numbers to {len(positions)} components")
        for position, stored in zip(positions, list(map(self._wp_scalar_type_.to_storage, numbers))):
            _write(self, position, stored)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and len(self._shape_) == 1 and 0 <= key < self._length_:
            return self._scalar(key)
        dtype, positions = self.select(key if isinstance(key, tuple) else (key,))
        return self._scalar(positions[0]) if is_scalar(dtype) else dtype(*map(self._scalar, positions))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._set(self.select(key if isinstance(key, tuple) else (key,)), value)

    def __len__(self) -> int:
        return self._shape_[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        try:
            return _is_sequence(other) and self.numbers() == flatten_numbers([other])
        except TypeError:
            return False

    def __reduce__(self) -> Reduced:
        return reduced("value", self)

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self))}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"

    if TYPE_CHECKING:

        def __bytes__(self) -> bytes: ...

        @classmethod
        def from_buffer_copy(cls, source: Any, offset: int = 0) -> Any: ...

        @classmethod
        def from_buffer(cls, source: Any, offset: int = 0) -> Any: ...


CompositeType = type[Composite]


class _Part:
    """An attribute such as `.x` or `.p`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _selection(self, value: Composite) -> Selection:
        if not (selection := value.part(self.name)):
            raise AttributeError(f"{type(value).__name__} has no part `{self.name}`")
        return selection

    def __get__(self, value: Composite | None, owner: type) -> Any:
        if value is None:
            return self
        dtype, positions = self._selection(value)
        return value._scalar(positions[0]) if len(positions) == 1 else value._view(dtype, positions)

    def __set__(self, value: Composite, new: Any) -> None:
        value._set(self._selection(value), new)


class _Coordinates(Composite):
    x, y, z, w = _Part(), _Part(), _Part(), _Part()

    @classmethod
    def part(cls, name: str) -> Selection | None:
        position = _AXES.get(name, cls._length_)
        return (cls._wp_scalar_type_, [position]) if position < cls._length_ else None


class Vector(_Coordinates):
    """A column of scalars."""

    stem = "vec"


class Quaternion(_Coordinates):
    """The imaginary parts x, y and z, then the real part w."""

    stem = "quat"


class Matrix(Composite):
    """A table of scalars, stored row by row. Its constructor takes entries or rows."""

    stem = "mat"

    def __init__(self, *args: Any) -> None:
        rows = args[0] if len(args) == 1 and _is_sequence(args[0]) else args
        lengths = [len(row) for row in rows if _is_sequence(row)]
        if len(lengths) > 1 and lengths != [self._shape_[1]] * self._shape_[0]:
            raise TypeError(f"cannot make {type(self).__name__} from rows with the lengths {lengths}")
        super().__init__(*args)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, tuple | slice) else self._view(*self.select([key]))

    def get_row(self, row: int) -> Any:
        """Return a copy of one row."""
        return self[row, :]

    def get_col(self, column: int) -> Any:
        """Return a copy of one column."""
        return self[:, column]

    def set_row(self, row: int, values: Any) -> None:
        self[row, :] = values

    def set_col(self, column: int, values: Any) -> None:
        self[:, column] = values

    def __str__(self) -> str:
        return "[" + ",\n ".join(map(str, self)) + "]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(map(list, self))})"


class Transform(Composite):
    """A translation `p` and a rotation `q`."""

    stem = "transform"
    p, q = _Part(), _Part()

    @classmethod
    def default(cls) -> list[float]:
        return [0, 0, 0, 0, 0, 0, 1]

    @classmethod
    def _completed(cls, numbers: list[Any]) -> list[Any]:
        return numbers + cls.default()[3:] if len(numbers) == 3 else super()._completed(numbers)

    @classmethod
    def part(cls, name: str) -> Selection | None:
        if name == "p":
            return vector(3, cls._wp_scalar_type_), [0, 1, 2]
        return (quaternion(cls._wp_scalar_type_), [3, 4, 5, 6]) if name == "q" else None


class _Sized(type(ctypes.Array)):  # type: ignore[misc]
    """Programs name a type by an empty subclass, as in `class vec5(vector(5, float))`. That is the type itself.

    A subclass that adds something keeps it in Python, and is its base to kernels and arrays.
    """

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        base = next((base for base in bases if isinstance(base, _Sized)), None)
        if base is None:
            return super().__new__(cls, name, bases, members)
        if len(bases) == 1 and all(key.startswith("__") and not callable(value) for key, value in members.items()):
            return base
        return super().__new__(cls, name, bases, members | {"_in_kernels_": vars(base).get("_in_kernels_", base)})

    def __init__(self, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        if self not in bases:
            super().__init__(name, bases, members)


def _reduce_type(cls: Any) -> Any:
    return cls.__qualname__ if "_in_kernels_" in vars(cls) else reduced("dtype", cls)


copyreg.pickle(_Sized, _reduce_type)

_types: dict[tuple[Any, ...], CompositeType] = {}


def composite(family: CompositeType, shape: tuple[Any, ...], dtype: Any) -> CompositeType:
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
    if not (is_scalar(dtype) or dtype is Any or isinstance(dtype, TypeVar)):
        raise TypeError(f"the components of a {family.__name__.lower()} must have a scalar type, not {dtype!r}")
    members = {"family": family, "_shape_": shape, "_wp_scalar_type_": dtype, "dtype": dtype, "__module__": "treadle"}
    bases: tuple[type, ...] = (family,)
    if is_scalar(dtype) and Any not in shape:
        if (length := math.prod(shape)) > MAX_COMPONENTS:
            fact = f"a {family.__name__.lower()} may have {MAX_COMPONENTS:,} components, not {length:,}"
            raise CompileError(fact, "Use an array.")
        bases += (ctypes.Array,)
        members |= {
            "_length_": length,
            "_type_": dtype._type_,
            "_size_": length * dtype._size_,
            "_align_": dtype._size_,
        }
        members["_leaves_"] = tuple((position * dtype._size_, dtype) for position in range(length))
    metaclass: Any = _Sized if len(bases) > 1 else type
    return _types.setdefault(key, metaclass(_name(family, shape, dtype), bases, members))


def _name(family: CompositeType, shape: tuple[Any, ...], dtype: Any) -> str:
    scalar = getattr(dtype, "__name__", "Any")
    extents = ["N" if extent is Any else str(extent) for extent in shape] if family in (Vector, Matrix) else []
    separator = "x" if any(len(extent) > 1 for extent in extents) else ""
    return family.stem + separator.join(extents) + _SUFFIXES.get(scalar, f"[{scalar}]")


def _rebuild(family: CompositeType, shape: tuple[int, ...], dtype: ScalarType, numbers: list[Any]) -> Any:
    """Pickles from before `treadle.pickles` name this."""
    return composite(family, shape, dtype)(*numbers)


def composite_named(name: str) -> CompositeType | None:
    return next((dtype for dtype in list(_types.values()) if dtype.__name__ == name), None)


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


def is_composite(dtype: object) -> TypeGuard[CompositeType]:
    return isinstance(dtype, type) and issubclass(dtype, Composite)


@overload
def scalar_of(dtype: NumericType) -> ScalarType: ...
@overload
def scalar_of(dtype: DataType) -> DataType: ...
def scalar_of(dtype: DataType) -> DataType:
    """The type of a composite's components. Any other type is its own."""
    return getattr(dtype, "_wp_scalar_type_", dtype)


def with_scalar(dtype: NumericType, scalar: ScalarType) -> NumericType:
    """The type of the same family and shape whose components have the type `scalar`."""
    return composite(dtype.family, dtype._shape_, scalar) if is_composite(dtype) else scalar


def _is_sequence(item: Any) -> bool:
    return hasattr(item, "__len__") and getattr(item, "ndim", 1) > 0


def flatten_numbers(items: Any) -> list[Any]:
    numbers = []
    for item in items:
        if type(item) is float or type(item) is int:
            numbers.append(item)
        elif isinstance(item, Composite):
            numbers += item.numbers()
        elif isinstance(item, str | bytes):
            raise TypeError(f"expected a number, not {item!r}")
        else:
            numbers += flatten_numbers(item) if _is_sequence(item) else [item]
    return numbers
