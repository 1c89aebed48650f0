"""Adam, by Kingma and Ba."""

from __future__ import annotations

from typing import Any

from treadle.library.intrinsics import tid
from treadle.library.scalar_math import sqrt
from treadle.optim.parameters import Arrays, Optimiser, checked, state_for, update
from treadle.runtime.api.array import array
from treadle.runtime.kernels.kernel import kernel
from treadle.types.generics import Float
from treadle.types.scalars import float64, int32


@kernel(enable_backward=False)
def adam_step(
    params: array[Any],
    grad: array[Any],
    m: array[Any],
    v: array[Any],
    t: int32,
    beta1: float64,
    beta2: float64,
    lr: Float,
    eps: Float,
) -> None:
    """Update one float and its two running averages."""
    i = tid()
    one = float64(1.0)
    rate1 = m.dtype(one - beta1)
    rate2 = m.dtype(one - beta2)
    step_size = m.dtype(float64(lr) / (one - beta1 ** float64(t + 1)))
    bias2 = m.dtype(one - beta2 ** float64(t + 1))
    g = m.dtype(grad[i])
    mean = m[i] + rate1 * (g - m[i])
    mean_square = v[i] + rate2 * (g * g - v[i])
    m[i] = mean
    v[i] = mean_square
    params[i] = params.dtype(m.dtype(params[i]) - step_size * mean / (sqrt(mean_square / bias2) + eps))


class Adam(Optimiser):
    """Scales the step of each float by running averages of its gradient and of that gradient's square.

    `params` are arrays of any shape, of floats or of vectors, matrices, quaternions or transforms. `betas` are the
    decay rates of the two averages, which are kept in `m` and `v`.
    """

    def __init__(
        self,
        params: Arrays | None = None,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"`betas` must be two numbers from 0 up to, but not including, 1, not {betas}")
        self.lr = lr
        self.beta1, self.beta2 = betas
        self.eps = eps
        self.t = 0
        self.m: list[array[Any]] = []
        self.v: list[array[Any]] = []
        self.set_params(params)

    def set_params(self, params: Arrays | None) -> None:
        """Choose the arrays to update. One that has the shape and the type of its predecessor keeps that state."""
        self.m, self.v = state_for("Adam", params, self.m), state_for("Adam", params, self.v)
        self._set_params(params)

    def reset_internal_state(self) -> None:
        """Forget all earlier steps."""
        self.t = 0
        for average in (*self.m, *self.v):
            average.zero_()

    def step(self, grad: Arrays) -> None:
        """Update each parameter, given its gradient."""
        for param, g, m, v in zip(checked("Adam", self.params, grad), grad, self.m, self.v):
            self.step_detail(
                g, m, v, self.lr, self.beta1, self.beta2, self._earlier_steps(param, Adam), self.eps, param
            )
        self._count_step()

    @staticmethod
    def step_detail(
        g: array[Any],
        m: array[Any],
        v: array[Any],
        lr: float,
        beta1: float,
        beta2: float,
        t: int,
        eps: float,
        params: array[Any],
    ) -> None:
        """Update one array and its averages, after `t` earlier steps."""
        update(adam_step, params, g, [m, v], [t, beta1, beta2], lr, eps)
