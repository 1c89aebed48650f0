"""Programs that take a loop, which is a checkpoint or a plain one, and two arrays."""

from gradients.support import Reals, Reals2d, blank, drawn

import treadle as wp

N = 21


@wp.kernel
def mix(x: Reals, k: Reals, amount: wp.float64):
    i = wp.tid()
    x[i] += amount * wp.sin(x[i] * k[i])


@wp.kernel
def pull(x: Reals, force: Reals):
    i = wp.tid()
    force[(i + 1) % x.shape[0]] += wp.cos(x[i]) * wp.float64(0.1)


@wp.kernel
def shifted(source: Reals, target: Reals):
    i = wp.tid()
    target[i] = wp.sin(source[i - 1]) + source[i] * wp.float64(0.5)


@wp.kernel
def note(x: Reals, rows: Reals2d, t: int):
    i = wp.tid()
    rows[t, i] = x[i] * x[i]


@wp.kernel
def add_height(mesh: wp.uint64, total: wp.array[float]):
    height = wp.mesh_eval_position(mesh, 0, 0.25, 0.25)[2]
    total[0] += height * height


def plain_loop(step, steps):
    for t in range(steps):
        step(t)


def in_place(loop, x, k):
    wp.launch(mix, N, [k, x, 0.3])
    loop(lambda t: wp.launch(mix, N, [x, k, 0.01 * t]), 23)
    wp.launch(mix, N, [k, x, 0.3])
    return k


def trading_places(loop, x, k):
    buffers = x, k
    loop(lambda t: wp.launch(shifted, N, [buffers[t % 2], buffers[1 - t % 2]]), 11)
    return k


def cleared_accumulator(loop, x, k):
    def step(t):
        wp.launch(pull, N, [x, k])
        wp.launch(mix, N, [x, k, 0.2])
        k[t % 3 :].fill_(t % 2)

    loop(step, 10)
    return x


def temporaries(loop, x, k):
    kept = {}

    def step(t):
        force = kept["force"] = wp.clone(k)
        wp.launch(pull, N, [x, force])
        wp.launch(mix, N, [force, wp.array(drawn(N, seed=t), dtype=wp.float64), 0.2])
        wp.launch(mix, N, [x, force, 0.2])

    loop(step, 10)
    return x


def long_output(loop, x, k):
    rows = blank(500, N)

    def step(t):
        wp.launch(mix, N, [x, k, 0.1])
        wp.launch(note, N, [x, rows, 7 * t])

    loop(step, 12)
    return rows


def one_in_another_and_one_after(loop, x, k):
    loop(lambda t: loop(lambda s: wp.launch(mix, N, [x, k, 0.02 * (t + s)]), 3), 5)
    loop(lambda t: wp.launch(mix, N, [k, x, 0.1]), 5)
    return k


def one_kernel_in_both_loops(loop, x, k):
    def step(t):
        wp.launch(mix, N, [x, k, 0.1])
        wp.launch(mix, N, [x, k, 0.2])
        loop(lambda s: wp.launch(mix, N, [x, k, 0.05]), 2)

    loop(step, 6)
    return x


PROGRAMS = [
    in_place,
    trading_places,
    cleared_accumulator,
    temporaries,
    long_output,
    one_in_another_and_one_after,
    one_kernel_in_both_loops,
]
