"""Scalar types. Each class is a type of the kernel language and of the IR; its instances are values in Python."""

from __future__ import annotations

import builtins
import ctypes
import math
import struct
from functools import lru_cache
from typing import Any, ClassVar, TypeGuard

import numpy as np

from treadle import config
from treadle.pickles import Reduced, reduced
from treadle.types.operators import Operators

Number = builtins.bool | int | float


class ScalarValue(Operators):
    """A number of a definite kernel type."""

    __slots__ = ("value",)

    kind: ClassVar[str]
    """``f`` for floats, ``i`` and ``u`` for signed and unsigned integers, ``b`` for bools, ``p`` for pointers."""
    bits: ClassVar[int]
    storage: ClassVar[np.dtype[Any]]
    code: ClassVar[str]
    """The letter by which the `struct` module packs what `to_storage` returns."""
    epsilon: ClassVar[float]
    """For floats, the distance from 1 to the next number."""
    __numpy_dtype__: ClassVar[np.dtype[Any]]
    """By this NumPy 2.4 and later accept the type as a `dtype`."""
    _type_: ClassVar[Any]
    _size_: ClassVar[int]
    _align_: ClassVar[int]
    _leaves_: ClassVar[tuple[tuple[int, ScalarType], ...]]

    def __init_subclass__(cls, kind: str = "", ctype: Any = None, code: str = "", storage: str = "") -> None:
        if not kind:
            return
        cls.kind = kind
        cls._type_ = ctype
        cls.code = code
        cls.storage = np.dtype(storage or code)
        if cls.storage.kind == kind:
            cls.__numpy_dtype__ = cls.storage
        cls._size_ = cls._align_ = cls.storage.itemsize
        cls.bits = 1 if kind == "b" else 8 * cls._size_
        cls._leaves_ = ((0, cls),)

    def __init__(self, value: Any = 0) -> None:
        self.value: Any = self.convert(value)

    @classmethod
    def convert(cls, value: Any) -> Any:
        """Return the Python number that `value` becomes in this type: rounded if a float, wrapped if an integer."""
        if cls.kind == "b":
            return builtins.bool(value)
        if cls.kind == "f":
            return cls.from_storage(_rounded(cls.code, cls.to_storage(value)))
        low = -(1 << cls.bits - 1) if cls.kind == "i" else 0
        return (int(value) - low) % (1 << cls.bits) + low

    @classmethod
    def to_storage(cls, value: Any) -> Any:
        return float(value) if cls.kind == "f" else cls.convert(value)

    @classmethod
    def from_storage(cls, stored: Any) -> Any:
        return stored

    @classmethod
    def to_python(cls, number: Number) -> Any:
        """The types that Python's literals have in a kernel come back as Python's own."""
        return number if cls in (float32, int32, bool) or config.legacy_scalar_return_types else cls(number)

    def __bytes__(self) -> bytes:
        return struct.pack(self.code, self.to_storage(self.value))

    def __reduce__(self) -> Reduced:
        return reduced("value", self)

    def __float__(self) -> float:
        return float(self.value)

    @property
    def real(self) -> Any:
        return self.value

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        return self.value.__index__()  # type: ignore[no-any-return]

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.value)

    def _hash(self) -> int:
        return hash(self.value)

    __hash__: ClassVar[Any] = _hash  # Given a plain method, mypy takes the classes themselves to be unhashable.

    def __abs__(self) -> Any:
        return type(self)(abs(self.value))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value) if digits is None else type(self)(round(self.value, digits))

    def _comparable(self, other: Any) -> Any:
        """An integer that is compared with a float becomes one, as in a kernel."""
        return float(other) if self.kind == "f" and isinstance(other, int) else other

    def __eq__(self, other: Any) -> Any:
        return self.value == self._comparable(other)

    def __lt__(self, other: Any) -> Any:
        return self.value < self._comparable(other)

    def __le__(self, other: Any) -> Any:
        return self.value <= self._comparable(other)

    def __gt__(self, other: Any) -> Any:
        return self.value > self._comparable(other)

    def __ge__(self, other: Any) -> Any:
        return self.value >= self._comparable(other)

    def __str__(self) -> str:
        return str(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value})"


ScalarType = type[ScalarValue]


def _rounded(code: str, value: Any) -> Any:
    try:
        return struct.unpack(code, struct.pack(code, value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


class bool(ScalarValue, kind="b", ctype=ctypes.c_bool, code="?"):
    """A truth value, stored in one byte."""


class int8(ScalarValue, kind="i", ctype=ctypes.c_int8, code="b"):
    """A signed 8-bit integer."""


class uint8(ScalarValue, kind="u", ctype=ctypes.c_uint8, code="B"):
    """An unsigned 8-bit integer."""


class int16(ScalarValue, kind="i", ctype=ctypes.c_int16, code="h"):
    """A signed 16-bit integer."""


class uint16(ScalarValue, kind="u", ctype=ctypes.c_uint16, code="H"):
    """An unsigned 16-bit integer."""


class int32(ScalarValue, kind="i", ctype=ctypes.c_int32, code="i"):
    """A signed 32-bit integer: what `int` means in a kernel."""


class uint32(ScalarValue, kind="u", ctype=ctypes.c_uint32, code="I"):
    """An unsigned 32-bit integer."""


class int64(ScalarValue, kind="i", ctype=ctypes.c_int64, code="q", storage="int64"):
    """A signed 64-bit integer."""


class uint64(ScalarValue, kind="u", ctype=ctypes.c_uint64, code="Q", storage="uint64"):
    """An unsigned 64-bit integer."""


class float16(ScalarValue, kind="f", ctype=ctypes.c_uint16, code="H", storage="e"):
    """An IEEE half-precision float. Each operation is computed in float32 and rounded."""

    epsilon = 2.0**-10

    @classmethod
    def to_storage(cls, value: Any) -> Any:
        return struct.unpack("H", struct.pack("e", _rounded("e", float(value))))[0]

    @classmethod
    def from_storage(cls, stored: Any) -> Any:
        return struct.unpack("e", struct.pack("H", stored))[0]


class bfloat16(ScalarValue, kind="f", ctype=ctypes.c_uint16, code="H"):
    """The upper half of a float32. Each operation is computed in float32 and rounded."""

    epsilon = 2.0**-7

    @classmethod
    def to_storage(cls, value: Any) -> Any:
        [bits] = struct.unpack("I", struct.pack("f", _rounded("f", float(value))))
        return bits >> 16 | 64 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    @classmethod
    def from_storage(cls, stored: Any) -> Any:
        return struct.unpack("f", struct.pack("I", stored << 16))[0]


class float32(ScalarValue, kind="f", ctype=ctypes.c_float, code="f"):
    """An IEEE single-precision float: what `float` means in a kernel."""

    epsilon = 2.0**-23


class float64(ScalarValue, kind="f", ctype=ctypes.c_double, code="d"):
    """An IEEE double-precision float."""

    epsilon = 2.0**-52


class pointer(ScalarValue, kind="p", ctype=ctypes.c_uint64, code="Q"):
    """The address of an array's data or gradient. Users never hold one."""


handle = uint64
"""The type of a number that stands for an object."""

SIGNED: dict[int, ScalarType] = {8: int8, 16: int16, 32: int32, 64: int64}
UNSIGNED: dict[int, ScalarType] = {8: uint8, 16: uint16, 32: uint32, 64: uint64}
FLOATS: tuple[ScalarType, ...] = (float16, bfloat16, float32, float64)
HALVES: tuple[ScalarType, ...] = (float16, bfloat16)
SCALARS: tuple[ScalarType, ...] = (bool, *SIGNED.values(), *UNSIGNED.values(), *FLOATS)
PYTHON_TYPES: dict[Any, ScalarType] = {builtins.bool: bool, int: int32, float: float32}


def is_scalar(dtype: object) -> TypeGuard[ScalarType]:
    return isinstance(dtype, type) and issubclass(dtype, ScalarValue)


def dtype_from_numpy(numpy_dtype: Any) -> ScalarType:
    """Return the scalar type that corresponds to a NumPy dtype."""
    return _dtype_from_numpy(np.dtype(numpy_dtype))


@lru_cache(maxsize=64)
def _dtype_from_numpy(numpy_dtype: np.dtype[Any]) -> ScalarType:
    name = numpy_dtype.name
    for scalar in SCALARS:
        if scalar.__name__ == name:
            return scalar
    raise TypeError(f"no kernel type corresponds to NumPy's {name}")


def dtype_to_numpy(dtype: Any) -> type:
    """Return the NumPy type in which a scalar type is stored."""
    dtype = PYTHON_TYPES.get(dtype, dtype)
    if not is_scalar(dtype):
        raise TypeError(f"{dtype!r} is not a scalar type")
    return dtype.storage.type
