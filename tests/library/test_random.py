import math

import numpy as np
import pytest
from applying import evaluated

import treadle as wp

STATE = wp.uint32(123456)
COUNT = 100_000


def draws(function, *arguments, count=COUNT):
    states = np.random.default_rng(0).integers(0, 2**32, count, np.uint32)
    return evaluated(function, (wp.uint32, states), *((type(x), np.full(count, x)) for x in arguments)).astype(float)


def test_the_stream_is_that_of_warp():
    found = [wp.rand_init(7, 3), wp.randu(STATE), wp.randi(STATE, -10, 7), wp.randf(STATE), wp.randn(STATE)]
    found += [wp.poisson(STATE, 3.0), wp.poisson(STATE, 42.0), *wp.sample_unit_sphere(STATE)]
    from_warp = [1201941248, 2257990255, -7, 0.525729, -0.552145, 5, 42, -0.375273, -0.673201, -0.039713]
    np.testing.assert_allclose(list(map(float, found)), from_warp, rtol=0, atol=2e-6)


def test_a_draw_advances_the_variable_and_a_function_its_copy():
    @wp.func
    def draw(state: wp.uint32):
        return wp.randu(state)

    @wp.kernel
    def run(out: wp.array[wp.uint32], seed: wp.uint32):
        state = seed
        out[0] = draw(state)
        for k in range(1, 4):
            out[k] = wp.randu(state)

    out = wp.zeros(4, wp.uint32)
    wp.launch(run, 1, [out, STATE])
    first = wp.randu(STATE)
    assert out.numpy().tolist() == [first, first, wp.randu(first), wp.randu(wp.randu(first))]


def test_ranges():
    assert set(draws(wp.randi, -3, 2)) == {-3, -2, -1, 0, 1}
    uniform = np.sort(draws(wp.randf, -1.0, 3.0))
    assert np.abs(uniform - np.linspace(-1, 3, COUNT)).max() < 0.03
    with pytest.raises(ZeroDivisionError):
        wp.randi(STATE, 2, 2)


def test_normal_moments():
    x = draws(wp.randn)
    np.testing.assert_allclose([x.mean(), x.var(), (x**4).mean() / 3], [0, 1, 1], atol=0.03)


@pytest.mark.parametrize("lam", [0.5, 9.9, 10.0, 42.0, 1e6])
def test_poisson_distribution(lam):
    counts = np.sort(draws(wp.poisson, lam))
    support = np.arange(counts[0], counts[-1] + 1)
    expected = np.cumsum([math.exp(k * math.log(lam) - lam - math.lgamma(k + 1)) for k in support])
    assert np.abs(np.searchsorted(counts, support, "right") / COUNT - expected).max() < 0.006


def test_poisson_ends_for_any_mean():
    assert [wp.poisson(STATE, lam) for lam in (0.0, -1.0, wp.nan, 1e20, wp.inf)] == [0, 0, 0, 2**32 - 1, 2**32 - 1]


@pytest.mark.parametrize(
    ("sample", "mean", "mean_square"),
    [
        (wp.sample_triangle, [1 / 3] * 2, 1 / 6),
        (wp.sample_unit_ring, [0, 0], 1 / 2),
        (wp.sample_unit_disk, [0, 0], 1 / 4),
        (wp.sample_unit_square, [0, 0], 1 / 12),
        (wp.sample_unit_cube, [0, 0, 0], 1 / 12),
        (wp.sample_unit_sphere_surface, [0, 0, 0], 1 / 3),
        (wp.sample_unit_sphere, [0, 0, 0], 1 / 5),
        (wp.sample_unit_hemisphere_surface, [0, 0, 1 / 2], 1 / 3),
        (wp.sample_unit_hemisphere, [0, 0, 3 / 8], 1 / 5),
    ],
)
def test_samples_are_uniform(sample, mean, mean_square):
    points = draws(sample)
    np.testing.assert_allclose(points.mean(0), mean, atol=0.007)
    np.testing.assert_allclose((points**2).mean(0), mean_square, rtol=0.015)


def test_sample_cdf():
    @wp.kernel
    def run(cdf: wp.array[float], out: wp.array[int]):
        state = wp.rand_init(1, wp.tid())
        out[wp.tid()] = wp.sample_cdf(state, cdf)

    out = wp.zeros(COUNT, int)
    wp.launch(run, COUNT, [wp.array([0.1, 0.1, 0.5, 1.0], dtype=float), out])
    np.testing.assert_allclose(np.bincount(out.numpy()) / COUNT, [0.1, 0, 0.4, 0.5], atol=0.005)
