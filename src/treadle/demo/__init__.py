"""`python -m treadle demo`: learn by gradient descent how to throw a cloth onto a ball. `cloth` has the kernels."""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import treadle as wp
from treadle.demo import cloth
from treadle.demo.simulation import simulate
from treadle.optim import Adam

FIRST_THROW = [[1.0, 0.0, 4.5], [0.0, 0.0, 1.0]]
LEARNING_RATE, DECAY = 0.4, 0.92


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m treadle demo", description="Learn to throw a cloth onto a ball.")
    parser.add_argument("--iterations", type=int, default=30, help="steps of gradient descent (default: %(default)s)")
    parser.add_argument("--output", default="treadle-demo.png", help="the picture to write (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.iterations < 1:
        parser.error("--iterations must be 1 or more")

    print(f"Throwing a cloth of {cloth.SIDE}x{cloth.SIDE} particles onto a ball, through a crosswind.")
    print(f"Each iteration simulates {cloth.STEPS} steps and differentiates them all.\n", flush=True)
    throw: Any = wp.array(FIRST_THROW, dtype=wp.vec3)
    losses = []
    start = time.perf_counter()
    for iteration, loss in enumerate(descend(throw, options.iterations), 1):
        losses.append(loss)
        if iteration in (1, options.iterations) or iteration % 5 == 0:
            bar = "#" * round(10 * math.log10(1 + 1000 * loss))
            print(f"iteration {iteration:3}/{options.iterations}   loss {loss:8.5f}   {bar}", flush=True)
    velocity, spin = (", ".join(f"{part:.2f}" for part in vector) for vector in throw.numpy())
    print(f"\nThe loss went from {losses[0]:.3g} to {losses[-1]:.3g} in {time.perf_counter() - start:.1f} s.")
    print(f"Throw at ({velocity}) m/s, with a spin of ({spin}) rad/s.")
    return _write_picture(options.output, throw, losses)


def descend(throw: Any, iterations: int) -> Iterator[float]:
    """Improve `throw` in place, and yield the loss before each step."""
    optimiser = Adam([throw], lr=LEARNING_RATE, betas=(0.6, 0.9))
    loss_and_gradient = wp.jit(wp.value_and_grad(simulate))
    for _ in range(iterations):
        loss, gradient = loss_and_gradient(throw)
        optimiser.step([gradient])
        optimiser.lr *= DECAY
        yield float(loss)


def _write_picture(path: str, throw: Any, losses: Sequence[float]) -> int:
    if importlib.util.find_spec("matplotlib") is None:
        print("For a picture too, install matplotlib, which is Treadle's `plot` extra.")
        return 0
    from treadle.demo.picture import draw

    first: list[Any] = []
    last: list[Any] = []
    simulate(wp.array(FIRST_THROW, dtype=wp.vec3), first)
    simulate(throw, last)
    try:
        draw(path, first, last, losses)
    except (OSError, ValueError) as error:
        print(f"Cannot write the picture {path}: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {path}")
    return 0
