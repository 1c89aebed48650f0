"""Compare the gradient of a whole program with central differences in float64, which use no adjoint."""

import numpy as np

import treadle as wp

Reals, Reals2d, Ints = wp.array[wp.float64], wp.array2d[wp.float64], wp.array[int]
STEP = 1e-6


def drawn(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape)


def variable(values, **options):
    return wp.array(np.asarray(values, np.float64), dtype=wp.float64, requires_grad=True, **options)


def blank(*shape, **options):
    return variable(np.zeros(shape), **options)


def integers(values):
    return wp.array(np.asarray(values), dtype=int)


def assert_grad(array, expected):
    np.testing.assert_allclose(array.grad.numpy(), expected, rtol=1e-9, atol=1e-12)


def backward_from(tape, output):
    """Differentiate the sum of an array."""
    tape.backward(grads={output: wp.ones_like(output)})


def record(program, values):
    inputs = [variable(each) for each in values]
    with wp.Tape() as tape:
        output = program(*inputs)
    return tape, inputs, output


def check_program(program, *values, afterwards=None):
    """`program` takes arrays and returns one. Two backward passes must be right, and leave all values as they were."""
    tape, inputs, output = record(program, values)
    if afterwards:
        afterwards(*inputs, output)
    left = [each.numpy().copy() for each in (*inputs, output)]
    random = np.random.default_rng(1)
    for _ in range(2):
        weights = random.uniform(0.5, 1.5, output.shape)
        tape.zero()
        tape.backward(grads={output: wp.array(weights, dtype=wp.float64)})
        for position, given in enumerate(inputs):
            direction = random.normal(size=given.shape)
            ahead, behind = (
                record(program, [*values[:position], values[position] + step * direction, *values[position + 1 :]])[2]
                for step in (STEP, -STEP)
            )
            expected = np.sum(weights * (ahead.numpy() - behind.numpy())) / (2 * STEP)
            np.testing.assert_allclose(np.sum(given.grad.numpy() * direction), expected, rtol=1e-6, atol=1e-6)
        for each, before in zip((*inputs, output), left):
            np.testing.assert_array_equal(each.numpy(), before)


@wp.kernel
def square(x: Reals, y: Reals):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]


@wp.kernel
def multiply(x: Reals, factor: Reals):
    x[wp.tid()] *= factor[0]


@wp.kernel
def add_products(x: Reals, y: Reals, total: Reals):
    total[0] += x[wp.tid()] * y[wp.tid()]
