"""Arithmetic on literals keeps the digits of the type that it becomes."""

import math

import numpy as np
import pytest

import treadle as wp

LENGTH, STEP = 0.3, 0.1


@wp.func
def same(x: wp.float64) -> wp.float64:
    return x


@wp.func
def third() -> wp.float64:
    return 1.0 / 3.0


def test_floats():
    @wp.kernel
    def compute(one: wp.float64, out: wp.array[wp.float64]):
        h = 1.0 / 3.0
        out[0] = wp.float64(-(1.0 / 3.0))
        out[1] = 2.0 * wp.pi / 7
        out[2] = one * (LENGTH + STEP)
        out[3] = one / (STEP * 3.0)
        out[4] = wp.float64(h * h)
        out[5] = wp.float64(wp.sqrt(2.0) ** 3.0)
        out[6] = wp.vec2d(1.0, math.log(3.0))[1]
        out[7] = same(1.0 / 3.0) + third()
        out[8] = wp.min(one, 1.0 / 3.0)
        out[9] = wp.float64(1e30 * 1e30)
        out[10] = wp.where(third() == 1.0 / 3.0, 1.0 / 7.0, one)
        out[11] = (wp.vec2d(one) * (1.0 / 3.0))[0]
        out[12] = 1.0 / 3.0 if one > 0.0 else one
        out[13] = wp.max(1.0 / 3.0, one * 0.0)

    wp.launch(compute, 1, [1.0, out := wp.zeros(14, dtype=wp.float64)])
    expected = [-1 / 3, 2 * math.pi / 7, 0.4, 1 / 0.3, 1 / 9, 2**1.5, math.log(3), 2 / 3, 1 / 3, 1e60, 1 / 7]
    np.testing.assert_allclose(out.numpy(), [*expected, *[1 / 3] * 3], rtol=1e-15)


def test_integers():
    @wp.kernel
    def compute(one: wp.int64, out: wp.array[wp.int64]):
        out[0] = wp.int64(1 << 40)
        out[1] = one + 100_000 * 100_000
        out[2] = wp.int64(wp.float64(-7 / 2))
        out[3] = wp.int64(wp.uint32(1 << 31))

    wp.launch(compute, 1, [1, out := wp.zeros(4, dtype=wp.int64)])
    assert out.list() == [2**40, 10**10 + 1, -3, 2**31]


def test_on_its_own_it_has_32_bits():
    @wp.kernel
    def compute(out: wp.array[float], wide: wp.array[wp.float64]):
        out[0] = float(int(LENGTH / STEP))
        out[1] = 1.0 + 1e-9 - 1.0
        out[2] = float(wp.bit_count(-1))
        wrapped = 65536 * 65536
        wide[0] = wp.float64(wrapped)
        wide[1] = wp.float64(wp.float32(1.0 / 3.0))

    wp.launch(compute, 1, [out := wp.zeros(3), wide := wp.zeros(2, dtype=wp.float64)])
    assert out.list() == [3, 0, 32]
    assert wide.list() == [0, float(np.float32(1 / 3))]


def test_a_quotient_of_integers_does_not_pass_for_a_float():
    @wp.kernel
    def halve(x: wp.array[float]):
        x[0] *= 1 / 2

    with pytest.raises(wp.CompileError, match="float32 and int32"):
        wp.launch(halve, 1, [wp.ones(1)])
