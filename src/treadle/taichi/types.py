"""`ti.types`: the types of values, and the annotations of parameters."""

from __future__ import annotations

from typing import Any

from treadle.taichi.matrices import MatrixType
from treadle.taichi.structs import StructType
from treadle.types import scalars

f16 = float16 = scalars.float16
f32 = float32 = scalars.float32
f64 = float64 = scalars.float64
i8 = int8 = scalars.int8
i16 = int16 = scalars.int16
i32 = int32 = scalars.int32
i64 = int64 = scalars.int64
u8 = uint8 = scalars.uint8
u16 = uint16 = scalars.uint16
u32 = uint32 = scalars.uint32
u64 = uint64 = scalars.uint64
u1 = uint1 = scalars.bool


class template:
    """Annotates a parameter that is passed by reference, and for each value of which the function is compiled anew."""


class ndarray:
    """Annotates a parameter that takes a `ti.ndarray`, a NumPy array or a PyTorch tensor, without a copy."""

    def __init__(
        self, dtype: Any = None, ndim: int | None = None, needs_grad: bool | None = None, boundary: str = "unsafe"
    ) -> None:
        if boundary not in ("unsafe", "clamp"):
            raise ValueError(f'`boundary` is "unsafe" or "clamp", not {boundary!r}')
        self.dtype = dtype
        self.ndim = ndim
        self.needs_grad = needs_grad
        self.boundary = boundary

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dtype, self.ndim, self.needs_grad, self.boundary)

    def __class_getitem__(cls, key: Any) -> ndarray:
        return cls(*key) if isinstance(key, tuple) else cls(key)


NDArray = ndarray


def ref(dtype: Any) -> template:
    """Annotate a parameter of a function that is passed by reference."""
    return template()


def vector(n: int | None = None, dtype: Any = None) -> MatrixType:
    """Return the type of vectors with `n` components."""
    return MatrixType(n, None, dtype)


def matrix(n: int | None = None, m: int | None = None, dtype: Any = None) -> MatrixType:
    """Return the type of matrices with `n` rows and `m` columns."""
    return MatrixType(n, m or 0, dtype)


def struct(**members: Any) -> StructType:
    """Return the type of structs with these members."""
    return StructType(members)


def is_real(dtype: Any) -> bool:
    return getattr(dtype, "kind", None) == "f"


def is_integral(dtype: Any) -> bool:
    return getattr(dtype, "kind", None) in ("i", "u", "b")


def is_signed(dtype: Any) -> bool:
    return getattr(dtype, "kind", None) == "i"


def is_template(annotation: Any) -> bool:
    return annotation is template or isinstance(annotation, template)
