"""The parameters of a kernel: how each argument selects an instance, and what a launch is given for it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from treadle.interop.foreign import Foreign
from treadle.interop.torch import check_not_missed, dtype_from_torch, from_torch, is_tensor
from treadle.runtime.api.arguments import as_value
from treadle.runtime.api.array import array
from treadle.runtime.api.indexed import indexedarray
from treadle.taichi import types
from treadle.taichi.fields import Field, MatrixField, MatrixNdarray, Ndarray, ScalarField, ScalarNdarray, VectorNdarray
from treadle.taichi.matrices import Matrix, MatrixType, composite_type
from treadle.taichi.settings import kernel_type
from treadle.taichi.values import scalars_for
from treadle.types.arrays import MAX_DIMENSIONS
from treadle.types.composites import scalar_of
from treadle.types.datatypes import ElementType
from treadle.types.scalars import ScalarType, dtype_from_numpy, is_scalar
from treadle.types.values import from_bytes

_SEQUENCES = (tuple, list, Matrix)
_BY_VALUE = (*_SEQUENCES, int, float, str, np.generic)
ARRAYS = frozenset({array, indexedarray, ScalarField, MatrixField, ScalarNdarray, VectorNdarray, MatrixNdarray})
"""The classes of the arguments that may stand for a value."""


class ArrayKey(NamedTuple):
    dtype: ElementType
    ndim: int
    clamps: bool
    has_gradient: bool


class LoadedKey(NamedTuple):
    """An array of one element is given for this value."""

    name: str


class Parameter:
    """`dtype` is the compiler's type of a value, and None for a template or an ndarray."""

    def __init__(self, name: str, annotation: Any) -> None:
        self.name = name
        self.is_template = types.is_template(annotation)
        is_array_class = isinstance(annotation, type) and issubclass(annotation, types.ndarray)
        self.array: Any = annotation() if is_array_class else annotation
        self.dtype = None if self.is_template or isinstance(self.array, types.ndarray) else kernel_type(annotation)
        self.is_scalar = is_scalar(self.dtype)
        self._key: Callable[..., ArrayKey] = lru_cache(maxsize=256)(self._find_key)

    def value(self, arg: Any) -> Any:
        """A vector, a matrix or a struct as the runtime takes it."""
        assert self.dtype is not None
        packed = bytearray(self.dtype._size_)
        for (at, leaf), number in zip(self.dtype._leaves_, scalars_for(self.dtype, arg)):
            if type(number) in ARRAYS:
                raise TypeError(f"expected {self.dtype.__name__}, but got an array in it: pass one array for the whole")
            if leaf.kind != "f" and isinstance(number, float | np.floating):
                raise TypeError(f"expected {self.dtype.__name__}, but got the float {number} in it")
            packed[at : at + leaf._size_] = bytes(leaf(number))
        return from_bytes(self.dtype, bytes(packed))

    def shared(self, arg: Any) -> tuple[ArrayKey | LoadedKey, array[Any]]:
        """An array on the memory of an ndarray, a NumPy array or a tensor, or of what stands for a value."""
        if self.dtype is not None:
            return LoadedKey(self.name), as_value(getattr(arg, "array", arg), self.dtype)
        arg = self.array.array_in(arg)
        if isinstance(arg, Ndarray):
            key = self._key(arg.dtype, arg.shape + arg.element_shape, len(arg.element_shape))
            result = arg.array
        elif isinstance(arg, array):
            inner = getattr(arg.dtype, "_shape_", ())
            key = self._key(scalar_of(arg.dtype), arg.shape + inner, len(inner))
            result = arg if arg.dtype is key.dtype else arg.view(key.dtype)
        elif isinstance(arg, np.ndarray):
            key = self._key(scalar := dtype_from_numpy(arg.dtype), arg.shape, None)
            result = Foreign.of(arg, scalar).as_array(key.dtype, arg.flags.writeable)
        elif is_tensor(arg):
            check_not_missed(arg)
            key = self._key(dtype_from_torch(arg.dtype), tuple(arg.shape), None)
            result = from_torch(arg, key.dtype, _has_gradient(arg, may_create=self.array.needs_grad is not False))
        else:
            advice = ": annotate the parameter with `ti.template()`" if isinstance(arg, Field) else ""
            raise TypeError(f"expected an ndarray, a NumPy array or a tensor, not a {type(arg).__name__}{advice}")
        if self.array.needs_grad and result._grad is None:
            raise TypeError("expected an array that has a gradient")
        return key, result

    def _find_key(self, scalar: ScalarType, shape: tuple[int, ...], depth: int | None) -> ArrayKey:
        """`depth` is the number of the last axes that are those of an element, if the array itself says so."""
        wanted = self.array.dtype
        pattern = wanted.shape if isinstance(wanted, MatrixType) else ()
        ndim = len(shape) - (len(pattern) if depth is None else depth)
        inner = shape[max(ndim, 0) :]
        if wanted is not None:
            # As in Taichi, a vector type gives NumPy's and PyTorch's arrays only the shape of their elements.
            wanted_scalar = kernel_type(wanted) if not pattern else None if depth is None else wanted.dtype
            if wanted_scalar not in (None, scalar):
                raise TypeError(f"expected elements of {scalar_of(wanted_scalar).__name__}, but got {scalar.__name__}")
            if len(inner) != len(pattern) or any(size and size != found for size, found in zip(pattern, inner)):
                raise TypeError(f"expected elements of the shape {pattern}, but got an array of the shape {shape}")
        if self.array.ndim not in (None, ndim):
            raise TypeError(f"expected {self.array.ndim} dimension(s), but got {ndim}")
        if ndim > MAX_DIMENSIONS:
            raise TypeError(f"an ndarray has at most {MAX_DIMENSIONS} dimensions, not {ndim}")
        element = composite_type(inner, scalar) if inner else scalar
        return ArrayKey(element, ndim, self.array.boundary == "clamp", self.array.needs_grad is not False)


def _has_gradient(tensor: Any, may_create: bool) -> bool:
    if tensor.requires_grad and may_create:
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return tensor.grad is not None


def template_key(arg: Any) -> Any:
    """Numbers, strings and sequences of them count by their values, and other objects by their identities."""
    if not isinstance(arg, _BY_VALUE):
        return id(arg)
    if isinstance(arg, _SEQUENCES):
        return type(arg), *map(template_key, arg)
    if isinstance(arg, float | np.floating):
        return type(arg), float(arg).hex()  # As numbers, 0.0 equals -0.0 and a NaN equals nothing.
    return type(arg), arg
