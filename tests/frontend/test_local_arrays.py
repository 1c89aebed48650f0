import numpy as np
from differences import check_gradient

import treadle as wp


@wp.func
def powers(x: float, n: int) -> wp.fixedarray(shape=8, dtype=float):
    found = wp.zeros(shape=8, dtype=float)
    found[0] = 1.0
    for k in range(1, n):
        found[k] = found[k - 1] * x
    return found


def gradient_matches(kernel, twin, *args, shape=37):
    def program(x):
        y = wp.zeros(len(x), requires_grad=True)
        wp.launch(kernel, len(x), [x, y, *args])
        return y

    values = np.random.default_rng(0).uniform(0.5, 1.5, shape)
    check_gradient(program, twin, wp.array(values, dtype=float, requires_grad=True))


def test_each_call_and_each_thread_has_its_own_array():
    @wp.kernel
    def compute(x: wp.array[float], y: wp.array[float], n: int):
        i = wp.tid()
        a, b = powers(x[i], n), powers(2.0 * x[i], n)
        y[i] = a[i % n] + b[n - 1] + a[n]

    gradient_matches(compute, lambda x: x ** (np.arange(37) % 4) + (2 * x) ** 3, 4)


def test_an_array_made_in_a_loop_starts_from_zeros_each_time():
    @wp.kernel
    def compute(x: wp.array[float], y: wp.array[float], n: int):
        i = wp.tid()
        for k in range(n):
            table = wp.zeros((2, 3), wp.vec2)
            table[1, k].y += x[i]
            table[1][k] *= x[i]
            y[i] += table[1, 0].y + table[1, 2].y * x[i]

    gradient_matches(compute, lambda x: x**2 + x**3, 3)


def test_a_view_at_an_address_shares_the_gradient():
    @wp.kernel
    def compute(x: wp.array2d[float], y: wp.array[float]):
        i = wp.tid()
        pairs = wp.array(ptr=x[i].ptr + wp.uint64(4), shape=(2,), dtype=wp.vec2)
        y[i] = wp.dot(pairs[0], pairs[1])

    gradient_matches(compute, lambda x: x[:, 1] * x[:, 3] + x[:, 2] * x[:, 4], shape=(19, 5))


def test_shapes_of_views(results):
    def compute(out: wp.array[int]):
        view = wp.zeros(shape=(4, 5), dtype=int)[1:, ::-2]
        shape = view[0].shape
        out[0], out[1], out[2], out[3] = view.shape[0], view.shape[1], view.shape[2], shape[1]

    assert results(compute, 4, dtype=int) == [3, 3, 0, 0]


def test_limits(refused):
    def large():
        wp.zeros((1000, 1000), float)  # here

    def varying():
        wp.zeros(wp.tid(), float)  # here

    def kept(n: int):
        old = wp.zeros(2, float)
        for _ in range(n):  # here
            new = wp.zeros(2, float)
            new[0] = old[0] + 1.0
            old = new

    @wp.func
    def scratch(n: int):
        return wp.zeros(4096, float)[n]  # here

    def many(n: int):
        print(scratch(n), scratch(n + 1), scratch(n + 2), scratch(n + 3), scratch(n + 4))

    refused(large, "65,536 bytes, but here they reach 4,000,000")
    refused(many, "65,536 bytes", 0)
    refused(varying, "shape of a local array must be known")
    refused(kept, "`old` keeps a local array", 2)


def test_assignment_copies_a_local_array_but_not_a_view_of_it():
    @wp.kernel
    def compute(x: wp.array[float], y: wp.array[float]):
        i = wp.tid()
        original = powers(x[i], 3)
        tail = original[1:]
        copied = original
        view = tail
        copied[2] *= x[i]
        view[0] = 5.0
        y[i] = original[1] * original[2] + copied[1] * copied[2]

    gradient_matches(compute, lambda x: 5 * x**2 + x**4)


def test_the_largest_local_array_fits_in_both_passes():
    @wp.kernel
    def compute(x: wp.array[float], y: wp.array[float]):
        i = wp.tid()
        for k in range(16):
            table = wp.zeros(16384, float)
            table[-1 - i - k] = x[i]
            y[i] += table[-1 - i] * x[i]

    gradient_matches(compute, lambda x: x**2)
