"""A long run on a plain tape and with `checkpoint`: time and peak memory. Run `python benchmarks/checkpoint.py`."""

import argparse
import time
import tracemalloc

import numpy as np

import treadle as wp


@wp.kernel
def kick(x: wp.array[float], v: wp.array[float], stiffness: wp.array[float], dt: float):
    i = wp.tid()
    v[i] -= dt * stiffness[0] * wp.sin(x[i])


@wp.kernel
def drift(x: wp.array[float], v: wp.array[float], dt: float):
    i = wp.tid()
    x[i] += dt * v[i]


@wp.kernel
def relax(x: wp.array[float], stiffness: wp.array[float], dt: float):
    i = wp.tid()
    x[i] -= dt * stiffness[0] * wp.sin(x[i])


def plain_loop(step, steps):
    for t in range(steps):
        step(t)


def gradient(loop, steps, size, kernels):
    """Swing some pendulums, in place, and return the gradient of their final angles by their first."""
    x = wp.array(np.linspace(0.0, 2.0, size), dtype=float, requires_grad=True)
    v, stiffness = wp.zeros_like(x), wp.ones(1, dtype=float, requires_grad=True)

    def step(t):
        if kernels == 1:
            wp.launch(relax, size, [x, stiffness, 0.001])
            return
        wp.launch(kick, size, [x, v, stiffness, 0.01])
        wp.launch(drift, size, [x, v, 0.01])

    with wp.Tape() as tape:
        loop(step, steps)
    tape.backward(grads={x: wp.ones_like(x)})
    return x.grad.numpy()


def measure(loop, options):
    """Return the gradient, the best time, and the peak memory of one more run."""
    gradient(loop, 4, options.size, options.kernels)
    times = []
    for _ in range(options.repeats):
        start = time.perf_counter()
        gradient(loop, options.steps, options.size, options.kernels)
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    result = gradient(loop, options.steps, options.size, options.kernels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, min(times), peak


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--size", type=int, default=250_000, help="floats in each array of the state")
    parser.add_argument("--kernels", type=int, choices=[1, 2], default=2, help="in each step")
    parser.add_argument("--snapshots", type=int, nargs="*", default=[10], help="counts to try beside the default")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args(arguments)
    loops = {"plain tape": plain_loop, "checkpoint": wp.autograd.checkpoint}
    for count in options.snapshots:
        loops[f"{count} snapshots"] = lambda step, steps, count=count: wp.autograd.checkpoint(step, steps, count)
    print(f"{'':14}{'s':>7}{'x plain':>9}{'peak MB':>9}{'% of plain':>12}{'gradient differs by':>21}")
    plain = None
    for name, loop in loops.items():
        result, seconds, peak = measured = measure(loop, options)
        plain = plain or measured
        ratios = f"{seconds / plain[1]:9.2f}{peak / 1e6:9.0f}{100 * peak / plain[2]:12.1f}"
        print(f"{name:14}{seconds:7.2f}{ratios}{abs(result - plain[0]).max():21.1e}")


if __name__ == "__main__":
    main()
