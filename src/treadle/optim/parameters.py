"""What optimisers share: checking parameters, keeping state for them, and running a kernel on each of their floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.pickles import Picklable
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.handlers import paused
from treadle.runtime.devices import CPU
from treadle.runtime.kernels.kernel import Kernel, kernel
from treadle.types.composites import is_composite, scalar_of, with_scalar
from treadle.types.generics import type_name
from treadle.types.scalars import float32, float64, int32
from treadle.types.values import describe

Arrays = Sequence[array[Any]]


class Optimiser(Picklable):
    """Its count of steps is an array, so that a step can be replayed by `jit` or in a graph."""

    _pickled_as_ = "optimiser"
    params: Arrays | None = None
    _count: array[Any]

    @property
    def t(self) -> int:
        """The number of steps so far."""
        return int(self._count)

    @t.setter
    def t(self, count: int) -> None:
        device = self.params[0].device if self.params else CPU
        if "_count" not in vars(self) or self._count.device is not device:
            self._count = zeros(1, int32, device)
        with paused():
            self._count.fill_(count)

    def _set_params(self, params: Arrays | None) -> None:
        self.params = params
        if params and params[0].device is not self._count.device:
            self.t = self.t

    def _earlier_steps(self, param: array[Any], own: type[Any]) -> Any:
        """A subclass's `step_detail` gets a number."""
        is_own = type(self).step_detail is own.step_detail  # type: ignore[attr-defined]
        return self._count.to(param.device) if is_own else self.t

    def _count_step(self) -> None:
        launch(add_one, 1, [self._count], record_tape=False, device=self._count.device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_count"} | {"t": self.t}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "t"})
        self.t = state["t"]


@kernel(enable_backward=False)
def add_one(count: array[int32]) -> None:
    count[0] += 1


def state_for(optimiser: str, params: Arrays | None, earlier: Arrays) -> list[array[Any]]:
    """One buffer for each parameter: the one at its position in `earlier` if that fits, and otherwise zeros.

    Buffers have at least 32 bits, since the square of a small gradient vanishes in 16.
    """
    if not isinstance(params, list | tuple | None):
        raise TypeError(f"{optimiser} takes a list of parameters, not {describe(params)}")
    buffers = []
    for position, param in enumerate(params or ()):
        if not isinstance(param, array) or getattr(scalar_of(param.dtype), "kind", None) != "f":
            raise TypeError(
                f"a parameter of {optimiser} must be an array of floats, or of vectors and their like, not {param!r}"
            )
        scalar = float64 if scalar_of(param.dtype) is float64 else float32
        dtype = with_scalar(param.dtype, scalar) if is_composite(param.dtype) else scalar
        fits = position < len(earlier) and (earlier[position].shape, earlier[position].dtype) == (param.shape, dtype)
        buffers.append(earlier[position] if fits else zeros(param.shape, dtype, param.device))
    return buffers


def checked(optimiser: str, params: Arrays | None, grads: Arrays) -> Arrays:
    """Return the parameters. Checking all first means that a step is taken whole or not at all."""
    if params is None:
        raise RuntimeError(f"{optimiser} has no parameters: give them to the constructor or to `set_params`")
    if not isinstance(grads, list | tuple):
        raise TypeError(f"a step of {optimiser} takes a list of gradients, not {describe(grads)}")
    if len(grads) != len(params):
        raise ValueError(f"{optimiser} has {len(params)} parameters, but was given {len(grads)} gradients")
    for position, (param, grad) in enumerate(zip(params, grads)):
        label = f"the gradient of parameter {position} of {optimiser}"
        if not isinstance(grad, array) or grad.dtype is not param.dtype:
            raise TypeError(f"{label} must be an array of {type_name(param.dtype)}, but is {grad!r}")
        if grad.shape != param.shape:
            raise ValueError(f"{label} must have the shape {param.shape}, but has {grad.shape}")
    return params


def update(
    step: Kernel, param: array[Any], grad: array[Any], state: Arrays, exact: Sequence[Any], *numbers: float
) -> None:
    """Launch `step(param, grad, *state, *exact, *numbers)` on flat arrays of scalars. A step is never recorded."""
    with paused():
        dense = param.contiguous()
        flat = [
            operand.flatten().view(scalar_of(operand.dtype)).flatten() for operand in (dense, grad.contiguous(), *state)
        ]
        scalar = scalar_of(state[0].dtype)
        launch(step, flat[0].size, [*flat, *exact, *(x if isinstance(x, array) else scalar(x) for x in numbers)])
        if dense is not param:
            copy(param, dense)
