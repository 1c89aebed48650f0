"""What optimisers share: checking parameters, keeping state for them, and running a kernel on each of their floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.handlers import paused
from treadle.runtime.kernels.kernel import Kernel
from treadle.types.composites import is_composite, scalar_of, with_scalar
from treadle.types.generics import type_name
from treadle.types.scalars import float32, float64
from treadle.types.values import describe

Arrays = Sequence[array[Any]]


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


def update(kernel: Kernel, param: array[Any], grad: array[Any], state: Arrays, *numbers: float) -> None:
    """Launch `kernel(param, grad, *state, *numbers)` on flat arrays of scalars. A step is never recorded."""
    with paused():
        dense = param.contiguous()
        flat = [
            operand.flatten().view(scalar_of(operand.dtype)).flatten() for operand in (dense, grad.contiguous(), *state)
        ]
        scalar = scalar_of(state[0].dtype)
        launch(kernel, flat[0].size, [*flat, *(x if isinstance(x, array) else scalar(x) for x in numbers)])
        if dense is not param:
            copy(param, dense)
