"""The functions that the CPU leaves to the C library."""

import math

import numpy as np
import pytest

import treadle as wp

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, math.inf, -math.inf, math.nan, 1e-42, -1e-310, 1e38]
NEAREST_TO_RIGHT_ANGLES = [6381956970095103 * 2.0**797, 16367173 * 2.0**72, -16367173 * 2.0**73, 3.4028234e38]


def spread(rng, count, low, high):
    """Both signs, evenly over the orders of magnitude."""
    return rng.choice([-1, 1], count) * 10.0 ** rng.uniform(low, high, count)


def in_doubles(function):
    return lambda x: np.array([function(float(each)) for each in x])


def wide(function):
    return lambda *args: function(*(each.astype(np.longdouble) for each in args))


# The oracle, the exponents between which arguments are drawn, and the error in ulps that the manual states
UNARY = {
    "sin": (wide(np.sin), (4, 308), 3),
    "cos": (wide(np.cos), (4, 308), 3),
    "tan": (wide(np.tan), (4, 308), 5),
    "sinh": (wide(np.sinh), (1.8, 2.9), 3),
    "cosh": (wide(np.cosh), (1.8, 2.9), 3),
    "log2": (wide(np.log2), (-320, 308), 1),
    "log10": (wide(np.log10), (-320, 308), 1),
    "cbrt": (wide(np.cbrt), (-320, 308), 1),
    "erf": (in_doubles(math.erf), (-2, 1), 3),
    "erfc": (in_doubles(math.erfc), (-2, 1.5), 7),
}
BINARY = {
    "pow": (wide(np.power), (-3, 3), (-2, 2.5), 2),
    "atan2": (wide(np.arctan2), (-320, 308), (-320, 308), 3),
    "mod": (np.fmod, (-320, 308), (-320, 308), 0),
}


def ulps(got, exact, dtype):
    expected = exact.astype(dtype)
    is_ordinary = np.isfinite(expected) & (expected != 0)
    np.testing.assert_array_equal(got[~is_ordinary], expected[~is_ordinary])
    return float((abs(got - exact) / np.spacing(abs(expected)))[is_ordinary].max())


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(gpu, request, name, dtype):
    (oracle, exponents, limit), count, rng = UNARY[name], request.config.getoption("samples"), np.random.default_rng(0)
    exponents = np.clip(exponents, -44, 38) if dtype is np.float32 else exponents
    x = np.array([*SPECIAL, *NEAREST_TO_RIGHT_ANGLES, *spread(rng, count, *exponents)], dtype)
    got = wp.map(getattr(wp, name), wp.array(x, device=gpu)).numpy()
    assert ulps(got, oracle(x), dtype) <= limit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_numbers(gpu, request, name, dtype):
    (oracle, *ranges, limit), count, rng = BINARY[name], request.config.getoption("samples"), np.random.default_rng(0)
    ranges = np.clip(ranges, -44, 38) if dtype is np.float32 else ranges
    x, y = (
        np.array([*special.ravel(), *spread(rng, count, *exponents), *rng.integers(-9, 9, 200)], dtype)
        for special, exponents in zip(np.meshgrid(SPECIAL, SPECIAL), ranges)
    )
    got = wp.map(getattr(wp, name), wp.array(x, device=gpu), wp.array(y, device=gpu)).numpy()
    assert ulps(got, oracle(x, y), dtype) <= limit
