"""Each function here is valid as kernel code and as Python, which is its oracle."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp


def early_returns(n: int):
    if n < 2:
        return -1
    for k in range(2, n):
        if k * k > n:
            break
        if n % k == 0:
            return k
    return 0


def nested_exits(n: int):
    total = 0
    for i in reversed(range(1, n, 2)):
        j = 0
        while True:
            j += 1
            if j % 3 == 0:
                continue
            if j > i:
                break
            if total > 60:
                return -total
            total += j
        if i == 5:
            continue
        total += 1
    return total


def names_outlive_their_blocks(n: int):
    for i in range(n + 1):
        if i % 4 == 0:
            last = i
    if 3 < n <= 9 or not n:
        a, b = last, i
    else:
        b, a = last, i
    return 100 * a + b


def unrolled_with_exits(n: int):
    total = 0
    for k, weight in enumerate((3, 1, 4, 1, 5)):
        if k == n:
            continue
        if total > n:
            break
        total += weight
    return total if n % 2 else -total


@pytest.mark.parametrize("python", [early_returns, nested_exits, names_outlive_their_blocks, unrolled_with_exits])
def test_a_kernel_takes_the_paths_that_python_does(python):
    compiled = wp.func(python)

    @wp.kernel
    def compute(out: wp.array[int]):
        out[wp.tid()] = compiled(wp.tid())

    out = wp.zeros(50, dtype=int)
    wp.launch(compute, 50, [out])
    np.testing.assert_array_equal(out.numpy(), [python(n) for n in range(50)])


def test_reading_a_name_that_this_thread_has_not_set_raises(results):
    @wp.kernel
    def compute(out: wp.array[float], on: bool):
        if on:
            x = 1.0
        out[0] = x

    assert results(compute, 1, True) == [1]
    with pytest.raises(UnboundLocalError, match="`x`"):
        results(compute, 1, False)


def test_a_variable_keeps_one_type(refused):
    def branches(on: bool):
        x = 1
        if on:
            x = wp.vec2()
        print(x)  # here

    def loop(n: int):
        x = 1
        for _ in range(n):  # here
            x = 0.5 * float(x)

    refused(branches, "vec2f on one path and int32 on another", True)
    refused(loop, "from int32 to float32", 1)


def test_a_range_is_a_value(results):
    @wp.func
    def evens(n: int):
        return range(0, n, 2)

    def compute(out: wp.array[float], n: int):
        for i in evens(n) if n in (3, 4) else range(n):
            out[i] = 1.0

    assert results(compute, 4, 4) == [1, 0, 1, 0]
    assert results(compute, 4, 2) == [1, 1, 0, 0]


def test_an_array_is_none_at_run_time(results):
    @wp.kernel
    def compute(out: wp.array[float], a: wp.array[float]):
        out[0] = -1.0 if a is None else a[0]

    assert results(compute, 1, None) + results(compute, 1, wp.ones(1)) == [-1, 1]


def test_a_variable_lasts_from_the_iteration_that_first_assigns_it():
    @wp.kernel
    def compute(x: wp.array[float], y: wp.array[float], first: int):
        for k in range(first, len(x)):
            if k % 3 == 0:
                kept = x[k] * x[k]
            for _ in range(k % 2 + 1):
                y[0] += kept * x[k]

    def program(x, first=0):
        y = wp.zeros(1, requires_grad=True)
        wp.launch(compute, 1, [x, y, first])
        return y

    x = wp.array([1.0, 2.0, 3.0, 4.0, 5.0], dtype=float, requires_grad=True)
    check_gradient(program, lambda x: sum(x[k - k % 3] ** 2 * x[k] * (k % 2 + 1) for k in range(5)), x)
    with pytest.raises(UnboundLocalError, match="`kept`"):
        program(x, first=1)


def test_loops_of_different_types_may_share_a_name(results):
    def compute(out: wp.array[int], n: wp.int64):
        for k in range(3):
            out[0] += k
        for k in range(n):
            out[1] += int(k)

    assert results(compute, 2, 5, dtype=int) == [3, 10]
