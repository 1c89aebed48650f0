"""The gradient of many small steps on a tape, beside a compiled loop in JAX. Run `python -m benchmarks tape`."""

import argparse
import importlib.util

import numpy as np

import treadle as wp
from benchmarks.measure import best_time

DT = 0.002


@wp.kernel
def swing(angle: wp.array[float], speed: wp.array[float], next_angle: wp.array[float]):
    i = wp.tid()
    speed[i] += DT * (angle[(i + 1) % len(angle)] - angle[i] - wp.sin(angle[i]))
    next_angle[i] = angle[i] + DT * speed[i]


def on_a_tape(start, steps):
    """The angles lie in two buffers that trade places, so the tape saves them at each step."""
    size = len(start)
    angle = first = wp.array(start, requires_grad=True)
    speed, other = wp.zeros_like(angle), wp.zeros_like(angle)
    with wp.Tape() as tape:
        for _ in range(steps):
            wp.launch(swing, size, [angle, speed, other])
            angle, other = other, angle
    tape.backward(grads={angle: wp.ones(size)})
    return first.grad.numpy()


def in_jax(steps):
    import jax
    import jax.numpy as jnp

    def step(state, _):
        angle, speed = state
        speed += DT * (jnp.roll(angle, -1) - angle - jnp.sin(angle))
        return (angle + DT * speed, speed), None

    return jax.jit(jax.grad(lambda start: jax.lax.scan(step, (start, 0 * start), length=steps)[0][0].sum()))


def compare(start, steps):
    """The seconds of each, or NaN without JAX."""
    ours = best_time(lambda: on_a_tape(start, steps))
    if not importlib.util.find_spec("jax"):
        return ours, np.nan
    gradient = in_jax(steps)
    np.testing.assert_allclose(on_a_tape(start, steps), gradient(start), rtol=1e-2, atol=1e-2)
    return ours, best_time(lambda: np.asarray(gradient(start)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of the short run; the long one has ten times as many")
    parser.add_argument("--size", type=int, default=256, help="pendulums")
    options = parser.parse_args(arguments)
    start = np.random.default_rng(0).random(options.size, np.float32)
    print(f"{'steps':>7}{'tape, ms':>10}{'JAX, ms':>9}{'speed over JAX':>16}")
    for steps in (options.steps, 10 * options.steps):
        ours, theirs = compare(start, steps)
        print(f"{steps:7}{ours * 1e3:10.1f}{theirs * 1e3:9.1f}{theirs / ours:16.2f}")


if __name__ == "__main__":
    main()
