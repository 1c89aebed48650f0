"""Small kernels and functions whose derivatives are known in closed form."""

import numpy as np

import treadle as wp

Doubles = wp.array[wp.float64]
close = np.testing.assert_allclose

TRANSFORMS = {
    "grad": wp.value_and_grad,
    "jit_of_grad": lambda f, *args, **named: wp.jit(wp.value_and_grad(f, *args, **named)),
    "grad_of_jit": lambda f, *args, **named: wp.value_and_grad(wp.jit(f), *args, **named),
}


def doubles(values, **options):
    return wp.array(np.asarray(values, float), dtype=wp.float64, **options)


@wp.kernel
def decay(x: Doubles, rate: wp.float64, y: Doubles):
    i = wp.tid()
    y[i] = x[i] * (wp.float64(1.0) - rate)


@wp.kernel
def square_in_place(x: Doubles):
    i = wp.tid()
    x[i] = x[i] * x[i]


@wp.kernel
def add_to(x: Doubles, total: Doubles):
    total[0] += x[wp.tid()]


def counted(function):
    """Return the function under `jit`, and a list that grows whenever its Python runs."""
    calls = []

    def noting(*args, **named):
        calls.append(None)
        return function(*args, **named)

    return wp.jit(noting), calls
