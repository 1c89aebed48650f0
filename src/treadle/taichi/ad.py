"""`ti.ad`: reverse mode on Treadle's tape, and forward mode on its tangents."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.interop.torch import from_torch, is_tensor
from treadle.runtime import recording
from treadle.runtime.arrays.transfers import clear
from treadle.runtime.tapes import tape
from treadle.runtime.tapes.tangents import Tangents
from treadle.taichi.fields import DenseField, Field, live
from treadle.taichi.kernels import Bound


def _clear_all(role: str) -> None:
    clear([each.array for each in list(live) if each.role == role])


def clear_all_gradients() -> None:
    """Set the `grad` of every field and ndarray to zero."""
    _clear_all("grad")


class Tape:
    """Records the kernels of a `with` block, and at its end gives every field the gradient of `loss`.

    Entering sets the loss to zero, and all gradients too unless `clear_gradients` is false.
    """

    def __init__(
        self, loss: Any = None, clear_gradients: bool = True, validation: bool = False, grad_check: Any = None
    ) -> None:
        if grad_check:
            raise NotImplementedError("`grad_check` is not supported by Treadle")
        self.loss, self.clear_gradients = loss, clear_gradients

    def __enter__(self) -> Tape:
        self._loss_array = _as_loss(self.loss)
        self._tape = tape.Tape()
        self._tape.__enter__()
        with recording.paused():
            if self.clear_gradients:
                clear_all_gradients()
            self._loss_array.zero_()
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._tape.__exit__(error, *details)
        try:
            if error is None:
                self._tape.backward(self._loss_array)
        finally:
            self._tape.journal.release()
            del self._tape


def _as_loss(loss: Any) -> Any:
    if not isinstance(loss, DenseField) and not is_tensor(loss):
        raise TypeError(f"the loss must be a scalar field, an ndarray or a tensor, not a {type(loss).__name__}")
    found = loss.array if isinstance(loss, DenseField) else from_torch(loss)
    if found.size != 1 or getattr(loss, "element_shape", ()):
        raise RuntimeError(f"the loss must hold a single scalar, but has the shape {found.numpy().shape}")
    if not found.requires_grad:
        raise RuntimeError("the loss has no gradient: make it with `needs_grad=True`, or call `ti.root.lazy_grad()`")
    return found


class FwdMode:
    """Gives the `dual` of each loss its derivative, along `seed` in `param`, through the kernels of a `with` block."""

    def __init__(self, loss: Any, param: Any, seed: Any = None, clear_gradients: bool = True) -> None:
        self.losses = list(loss) if isinstance(loss, list | tuple) else [loss]
        self.param, self.seed, self.clear_gradients = param, seed, clear_gradients

    def __enter__(self) -> FwdMode:
        if not all(isinstance(each, Field) for each in self.losses) or not isinstance(self.param, DenseField):
            raise TypeError("`FwdMode` takes a field or a list of fields as `loss`, and one field as `param`")
        for each in (self.param, *(part for loss in self.losses for part in loss.parts())):
            if each.dual is None or not each.dual.is_placed:
                raise RuntimeError("the loss and the parameter need `needs_dual=True`, or `ti.root.lazy_dual()`")
        shape = (*self.param.shape, *self.param.element_shape)
        seed = np.asarray([1.0] if self.seed is None else self.seed)
        if seed.size != math.prod(shape):
            raise RuntimeError(f"`seed` must hold {math.prod(shape)} numbers, one for each in `param`")
        if self.clear_gradients:
            _clear_all("dual")
        self.param.dual.from_numpy(seed.reshape(shape))
        self._tangents = Tangents({})
        for each in list(live):
            if each.role == "dual" and each.primal in live:
                self._tangents.keep_in(each.primal.array, each.array)  # type: ignore[union-attr]
        self._tangents.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._tangents.__exit__(*exception)
        if not any(self.param is loss for loss in self.losses):
            self.param.dual.fill(0)


class _Replaced:
    """A Python function whose kernels a tape does not record. `grad` is called in place of their adjoints."""

    def __init__(self, function: Callable[..., Any], has_gradient: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.has_gradient = function, has_gradient
        self.grad: Callable[..., Any] | None = None if has_gradient else lambda *args, **named: None

    def __get__(self, owner: Any, cls: Any = None) -> Any:
        return self if owner is None else Bound(self, owner)

    def __call__(self, *args: Any, **named: Any) -> Any:
        outer, tangents = recording.current.tape, recording.current.tangents
        if outer is not None and self.grad is None:
            raise RuntimeError(f"`{self.function.__name__}` is `grad_replaced`, but has no `grad_for`")
        stopped = contextlib.nullcontext() if tangents is None or self.has_gradient else tangents.stopped()
        with recording.paused(), stopped:
            result = self.function(*args, **named)
        if outer is not None and self.has_gradient and self.grad is not None:
            outer.record_func(functools.partial(self.grad, *args, **named), [])
        return result


def grad_replaced(func: Callable[..., Any]) -> Any:
    """Have a tape call the function that `grad_for` names, in place of the adjoints of this function's kernels."""
    return _Replaced(func, has_gradient=True)


def grad_for(primal: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define the gradient of a `grad_replaced` function. It is called with the same arguments."""
    if not isinstance(primal, _Replaced) or not primal.has_gradient:
        raise RuntimeError("`grad_for` takes a function that is decorated with `ti.ad.grad_replaced`")

    def define(func: Callable[..., Any]) -> Callable[..., Any]:
        primal.grad = func
        return func

    return define


def no_grad(func: Callable[..., Any]) -> Any:
    """Keep a function's kernels off the tape."""
    return _Replaced(func, has_gradient=False)
