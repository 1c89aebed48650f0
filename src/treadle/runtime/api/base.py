"""What plain and indexed arrays have in common: writes, operators, and their elements as Python values."""

from __future__ import annotations

import builtins
import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from treadle.errors import CompileError
from treadle.pickles import Picklable
from treadle.runtime.api import elements, mapping, reductions, transfers
from treadle.runtime.devices.device import Device, DeviceLike, get_device
from treadle.runtime.transforms.host_reads import read_from
from treadle.types.functions import BUILTINS
from treadle.types.generics import as_type
from treadle.types.scalars import is_scalar

DType = TypeVar("DType")
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.true_divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
}


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, the reflected and the in-place method for a builtin."""
    return (
        lambda self, other: mapping.operate(BUILTINS[name], (self, other)),
        lambda self, other: mapping.operate(BUILTINS[name], (other, self)),
        lambda self, other: mapping.operate(BUILTINS[name], (self, other), self),
    )


class ArrayBase(Picklable, Generic[DType]):
    _type_for: ClassVar[Any]
    """The kernel type of such an array, given its dtype and its number of dimensions."""
    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def device(self) -> Device: ...
        @property
        def dtype(self) -> Any: ...
        def _values(self) -> NDArray[Any]: ...

    def __class_getitem__(cls, key: Any) -> Any:
        if cls is ArrayBase or key is DType:  # type: ignore[misc]
            return super().__class_getitem__(key)  # type: ignore[misc]
        dtype, ndim = key if isinstance(key, tuple) else (key, 1)
        return cls._type_for(as_type(dtype), ndim if isinstance(ndim, int) or ndim is Any else (*get_args(ndim), 1)[0])

    def __len__(self) -> int:
        return self.shape[0]

    def __str__(self) -> str:
        return str(self._values())

    def zero_(self) -> None:
        """Set every element to zero."""
        transfers.fill(self, 0)

    def fill_(self, value: Any) -> None:
        """Set every element to `value`. A number fills every component."""
        transfers.fill(self, value)

    def assign(self, src: Any) -> None:
        """Copy an array, a NumPy array or a list into this array."""
        transfers.assign(self, src)

    def contiguous(self: Any) -> Any:
        """Return this array if it is contiguous, and otherwise a copy that is."""
        return self if self.is_contiguous else transfers.clone(self)

    def to(self: Any, device: DeviceLike, requires_grad: bool | None = None) -> Any:
        """Return this array if it is on `device`, and otherwise a copy that is."""
        return self if get_device(device) is self.device else transfers.clone(self, get_device(device), requires_grad)

    def list(self) -> builtins.list[Any]:
        """Return copies of all elements, in one flat list."""
        return elements.as_list(self)

    def item(self) -> Any:
        """Return a copy of the only element, as `list` would. No gradient passes through it."""
        if math.prod(self.shape) != 1:
            raise ValueError(f"only an array of one element is a single value, and this is {self!r}")
        return read_from(transfers.data_of(self), elements.as_list(self)[0])

    def __float__(self) -> float:
        return float(read_from(transfers.data_of(self), self._number()))

    def __int__(self) -> int:
        return int(self._number())

    def __format__(self, specification: str) -> str:
        return format(self._number(), specification) if specification else str(self)

    def _number(self) -> Any:
        if math.prod(self.shape) != 1 or not is_scalar(self.dtype):
            raise TypeError(f"only an array of one scalar is a number, and this is {self!r}")
        return elements.as_list(self)[0]

    def sum(self, axis: reductions.Axes = None, *, keepdims: bool = False, **numpy_options: Any) -> Any:
        """Return an array of the sums along some axes, or else one whose only element is the sum of all.

        Vectors and matrices are added as such. Bools and integers of fewer than 32 bits give integers of 32.
        `numpy_options` are what `numpy.sum` passes on, which thereby gets NumPy's own result.
        """
        if numpy_options:
            return self._for_numpy("sum", numpy_options).sum(axis, keepdims=keepdims, **numpy_options)
        return reductions.reduce(self, axis, keepdims, is_mean=False)

    def mean(self, axis: reductions.Axes = None, *, keepdims: bool = False, **numpy_options: Any) -> Any:
        """Return means, as `sum` returns sums. Those of integers are floats, and that of no elements is NaN."""
        if numpy_options:
            return self._for_numpy("mean", numpy_options).mean(axis, keepdims=keepdims, **numpy_options)
        return reductions.reduce(self, axis, keepdims, is_mean=True)

    def _for_numpy(self, method: str, options: dict[str, Any]) -> Any:
        """NumPy's functions call an object's method of their own name, and always with `out`."""
        if "out" not in options or isinstance(options["out"], ArrayBase):
            raise TypeError(f"`{method}` takes `axis` and `keepdims`, not `{min(options)}`")
        return self._values()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy takes an array's elements, but a NumPy scalar on the left of an operator does as a number does."""
        if method == "__call__" and ufunc in _REFLECTED and isinstance(inputs[0], np.generic) and not options:
            with contextlib.suppress(CompileError):
                return getattr(self, _REFLECTED[ufunc])(inputs[0].item())

        def for_numpy(operand: Any) -> Any:
            return np.asarray(operand) if isinstance(operand, ArrayBase) else operand

        options = {name: tuple(map(for_numpy, x)) if name == "out" else for_numpy(x) for name, x in options.items()}
        return getattr(ufunc, method)(*map(for_numpy, inputs), **options)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")

    def __neg__(self) -> Any:
        return mapping.operate(BUILTINS["neg"], (self,))

    def __pos__(self) -> Any:
        return transfers.clone(self)


class OfDimensions:
    """`array2d` and its like, which serve as their class does with the number of dimensions given."""

    def __init__(self, cls: Any, ndim: int) -> None:
        self.cls = cls
        self.ndim = ndim

    def __getitem__(self, dtype: Any) -> Any:
        return self.cls[dtype, self.ndim]

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.cls(*args, **{**options, "ndim": self.ndim})
