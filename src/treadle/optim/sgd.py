"""Gradient descent, with momentum and weight decay."""

from __future__ import annotations

from typing import Any

from treadle.library.intrinsics import tid
from treadle.optim.parameters import Arrays, Optimiser, checked, state_for, update
from treadle.runtime.api.array import array
from treadle.runtime.kernels.kernel import kernel
from treadle.types.generics import Float
from treadle.types.scalars import int32


@kernel(enable_backward=False)
def sgd_step(
    params: array[Any],
    grad: array[Any],
    velocity: array[Any],
    t: int32,
    weight_decay: Float,
    kept: Float,
    added: Float,
    along_gradient: Float,
    along_velocity: Float,
) -> None:
    """Update one float and its velocity."""
    i = tid()
    param = velocity.dtype(params[i])
    zero = velocity.dtype(0.0)
    g = velocity.dtype(grad[i]) + weight_decay * param
    step = along_gradient * g
    if kept != zero:
        velocity[i] = kept * velocity[i] + added * g if t > 0 else g
        step += along_velocity * velocity[i]
    params[i] = params.dtype(param - step)


class SGD(Optimiser):
    """Steps against the gradient or, with `momentum`, against a decaying sum of gradients that is kept in `b`.

    `dampening` takes that fraction off each gradient in the sum but the first. `weight_decay` times a parameter is
    added to its gradient. `nesterov` looks one step of momentum ahead. `params` may be whatever `Adam` takes.
    """

    def __init__(
        self,
        params: Arrays | None = None,
        lr: float = 0.001,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        self.lr = lr
        self.momentum = momentum
        self.dampening = dampening
        self.weight_decay = weight_decay
        self.nesterov = nesterov
        self.t = 0
        self.b: list[array[Any]] = []
        self.set_params(params)

    def set_params(self, params: Arrays | None) -> None:
        """Choose the arrays to update. One that has the shape and the type of its predecessor keeps that state."""
        self.b = state_for("SGD", params, self.b)
        self._set_params(params)

    def reset_internal_state(self) -> None:
        """Forget all earlier steps."""
        self.t = 0
        for velocity in self.b:
            velocity.zero_()

    def step(self, grad: Arrays) -> None:
        """Update each parameter, given its gradient."""
        settings = (self.lr, self.momentum, self.dampening, self.weight_decay, self.nesterov)
        for param, g, b in zip(checked("SGD", self.params, grad), grad, self.b):
            self.step_detail(g, b, *settings, self._earlier_steps(param, SGD), param)
        self._count_step()

    @staticmethod
    def step_detail(
        g: array[Any],
        b: array[Any],
        lr: float,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        t: int,
        params: array[Any],
    ) -> None:
        """Update one array and its sum of gradients, after `t` earlier steps."""
        if momentum == 0:
            update(sgd_step, params, g, [b], [t], weight_decay, 0, 0, lr, 0)
        else:
            along_gradient, along_velocity = (lr, lr * momentum) if nesterov else (0, lr)
            update(sgd_step, params, g, [b], [t], weight_decay, momentum, 1 - dampening, along_gradient, along_velocity)
