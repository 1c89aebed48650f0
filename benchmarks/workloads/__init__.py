"""Differentiable programs, each written for Warp's API, for Taichi's and for JAX.

A workload has `inputs(scale)`, a dictionary of NumPy arrays, and `cost(inputs)`, the least work of one forward pass.
`on_warp(wp, inputs)` and `on_taichi(ti, inputs)` return a `Program`. `on_jax(jax, inputs)` returns the loss as a
function of the arrays named in `VARIED`. Each version keeps to what its peer differentiates correctly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

NAMES = ("arm", "heat", "network", "smoke", "softbody", "splats", "springs", "volume")


class Cost(NamedTuple):
    flops: float
    """Additions and multiplications, counted from the source. Any other function counts as one."""
    bytes: float
    """Each launch reads or writes each of its arrays once."""


class Program(NamedTuple):
    simulate: Callable[[], None]
    loss: Any
    varied: Sequence[Any]
    sums: Sequence[Any] = ()
    """What `simulate` adds to, and so has to start from zero."""


def field(ti, values, dtype=None, needs_grad=False):
    """A Taichi field with these values. With a vector `dtype`, their last axis is the vector's."""
    shape = values.shape if dtype is None else values.shape[:-1]
    made = (dtype or (ti.f32 if values.dtype.kind == "f" else ti.i32), shape)
    result = (
        ti.field(*made, needs_grad=needs_grad) if dtype is None else dtype.field(shape=shape, needs_grad=needs_grad)
    )
    result.from_numpy(values)
    return result
