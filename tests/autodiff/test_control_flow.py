"""Each function here is run twice: by Treadle, on lanes that part ways, and by Python, to be differenced."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def chain_of_branches(x: float, y: float, n: int):
    if x < -0.5:
        z = x * y
    elif x < 0.5 and (y > 0.0 or n == 2):
        z = y / (2.0 + x)
        x = z * z
    else:
        z = x - y * y if n > 3 else y
    return z * x


@case
def product_with_a_run_time_bound(x: float, y: float, n: int):
    for k in range(n):
        x *= y + 0.1 * float(k)
    return x


@case
def values_that_trade_places(x: float, y: float, n: int):
    for _k in range(n, -1, -2):
        x, y = y * x + 0.3, x
    return x - 2.0 * y


@case
def newton_until_converged(x: float, y: float, n: int):
    square = 1.0 + x * x + float(n)
    root = 3.0 + y
    while abs(root * root - square) > 0.01:
        root = 0.5 * (root + square / root)
    return root


@case
def break_and_continue(x: float, y: float, n: int):
    total = y
    for k in range(12):
        if k % 3 == n % 3:
            continue
        total = total * x + 0.4
        if total > 0.9 or k > n + 3:
            break
        total -= 0.1 * y * total
    return total


@case
def return_from_an_inner_loop(x: float, y: float, n: int):
    for a in range(n):
        for b in range(a):
            x = 0.8 * x + 0.2 * y * x + 0.1
            if x > 0.7:
                return x * y * float(b + 1)
        y = y * 0.9 - x * 0.1
    return x + y


@case
def loop_in_a_branch_in_a_loop(x: float, y: float, n: int):
    while True:
        n -= 1
        if n < 0:
            break
        if x > y:
            for _k in range(n):
                y = y + 0.2 * x / (1.0 + y * y)
        else:
            x = x * y + 0.5
    return x * y


@case
def thousands_of_iterations(x: float, y: float, n: int):
    for _k in range(300 * n):
        x += 0.001 * y
        y -= 0.001 * x * x * x
    return x


@pytest.mark.parametrize("function", CASES)
def test_gradient_matches_finite_differences(function):
    compiled = wp.func(function)

    @wp.kernel
    def apply(x: wp.array[float], y: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = compiled(x[i], y[i], i % 7)

    def program(x, y):
        out = wp.zeros_like(x)
        wp.launch(apply, len(x), [x, y, out])
        return out

    def twin(x, y):
        return [function(a, b, i % 7) for i, (a, b) in enumerate(zip(x.tolist(), y.tolist()))]

    inputs = np.random.default_rng(1).uniform(-1, 1, (2, 21))
    check_gradient(program, twin, *(wp.array(row, dtype=float, requires_grad=True) for row in inputs))


def test_the_side_not_taken_adds_no_nan_and_fails_no_bounds_check():
    @wp.kernel
    def guarded(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = wp.where(x[i] > 0.0, wp.sqrt(x[i]) * wp.log(x[i]), 3.0 * x[i]) + wp.where(i < 2, x[i + 1], 0.0)

    x, out = wp.array([-1.0, 0.0, 1.0], dtype=float, requires_grad=True), wp.zeros(3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(guarded, 3, [x, out])
    tape.backward(grads={out: wp.ones(3)})
    assert x.grad.numpy().tolist() == [3.0, 4.0, 2.0]
