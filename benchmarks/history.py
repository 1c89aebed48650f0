"""A history of states on a tape: how time and memory grow with the steps. Run `python benchmarks/history.py`."""

import argparse
import time
import tracemalloc

import numpy as np

import treadle as wp


@wp.kernel
def step_of_rows(x: wp.array2d[float], t: int):
    i = wp.tid()
    x[t + 1, i] = x[t, i] + 0.01 * wp.sin(x[t, i])


@wp.kernel
def step_through_table(x: wp.array[float], neighbour: wp.array[int], t: int):
    i, n = wp.tid(), neighbour.shape[0]
    here = x[t * n + i]
    x[(t + 1) * n + i] = here + 0.01 * wp.sin(x[t * n + neighbour[i]] - here)


def rows(steps, width):
    """Return a history `x[t, i]`, and the function that takes a step."""
    x = wp.zeros((steps + 1, width), dtype=float, requires_grad=True)
    return x, lambda t: wp.launch(step_of_rows, width, [x, t])


def flat(steps, width):
    """The same for a history `x[t * n + i]` that is read through an array of indices. It is returned as rows."""
    x = wp.zeros((steps + 1) * width, dtype=float, requires_grad=True)
    neighbour = wp.array(np.random.default_rng(0).permutation(width), dtype=int)
    return x.reshape((steps + 1, width)), lambda t: wp.launch(step_through_table, width, [x, neighbour, t])


def differentiate(history, step):
    history[0].assign(np.linspace(0.0, 1.0, history.shape[1], dtype=np.float32))
    with wp.Tape() as tape:
        for t in range(len(history) - 1):
            step(t)
    tape.backward(grads={history[-1]: wp.ones(history.shape[1], dtype=float)})


def seconds(program):
    start = time.perf_counter()
    differentiate(*program)
    return time.perf_counter() - start


def extra_memory(program):
    """The most bytes that are in use beyond the history and its gradient."""
    tracemalloc.start()
    differentiate(*program)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of the short run; the long one has ten times as many")
    parser.add_argument("--width", type=int, default=20_000, help="floats in each state")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    print(f"{'history':8}{'steps':>7}{'ms':>9}{'x short':>9}{'history and gradient, MB':>26}{'beyond them, MB':>17}")
    for make in (rows, flat):
        times = []
        for steps in (options.steps, 10 * options.steps):
            program = make(steps, options.width)
            differentiate(*program)
            times.append(min(seconds(program) for _ in range(options.repeats)))
            own, extra = 2 * program[0].capacity / 1e6, extra_memory(program) / 1e6
            time_taken = f"{times[-1] * 1e3:9.1f}{times[-1] / times[0]:9.1f}"
            print(f"{make.__name__:8}{steps:7}{time_taken}{own:26.1f}{extra:17.1f}")


if __name__ == "__main__":
    main()
