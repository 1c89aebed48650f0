"""One throw of the cloth, as a sequence of launches."""

from typing import Any

import treadle as wp
from treadle.demo.cloth import SIDE, STEPS, advance, find_forces, let_go, measure_miss


def simulate(throw: wp.array[wp.vec3], frames: list[Any] | None = None) -> wp.array[float]:
    """Return the loss of a throw, which is a velocity and a spin. A list in `frames` gets each step's positions."""
    grid = (SIDE, SIDE)
    x, v, force = (wp.zeros(grid, dtype=wp.vec3, requires_grad=throw.requires_grad) for _ in range(3))
    wp.launch(let_go, grid, [throw, x, v])
    for _ in range(STEPS):
        wp.launch(find_forces, grid, [x, v, force])
        wp.launch(advance, grid, [force, x, v])
        if frames is not None:
            frames.append(x.numpy().copy())
    loss = wp.zeros(1, dtype=float, requires_grad=throw.requires_grad)
    wp.launch(measure_miss, grid, [x, loss])
    return loss
