import numpy as np
import pytest
from applying import evaluated, mapped

import treadle as wp

STATE = wp.uint32(123456)
POINTS = [1.3, wp.vec2(1.3, 2.4), wp.vec3(1.3, 2.4, 7.7), wp.vec4(1.3, 2.4, 7.7, 0.2)]


def test_the_fields_are_those_of_warp():
    noises = [-0.295122, 0.297818, 0.139338, 0.080319]
    curls = [[0.293062, -1.073864], [1.431304, -0.298745, 0.665085], [0.222197, -0.703153, -0.0392]]
    np.testing.assert_allclose([wp.noise(STATE, point) for point in POINTS], noises, atol=1e-5)
    for point, expected in zip(POINTS[1:], curls):
        np.testing.assert_allclose(wp.curlnoise(STATE, point, octaves=3), expected, atol=1e-5)


def test_periods_hold_on_both_sides_of_zero():
    values = [wp.pnoise(STATE, wp.vec2(0.25 + 3 * i, 0.75 + 5 * j), 3, 5) for i in (-2, 0, 1) for j in (-1, 0, 4)]
    assert values == [wp.noise(STATE, wp.vec2(0.25, 0.75))] * 9
    with pytest.raises(ValueError, match="period"):
        wp.pnoise(STATE, wp.vec2(), 3, 0)


@wp.func
def flow(point: wp.vec3):
    return wp.curlnoise(STATE, point, octaves=2)


def test_curl_noise_has_its_own_gradient_and_no_divergence():
    points, step = np.random.default_rng(0).uniform(0.05, 0.45, (20, 3)) + np.arange(-10, 10)[:, None] // 4, 2e-3
    given = wp.array(points, dtype=wp.vec3, requires_grad=True)
    with wp.Tape() as tape:
        [velocity] = mapped(flow, given)
    tape.backward(grads={velocity: wp.ones_like(velocity)})
    shifted = points + step * np.stack([np.eye(3), -np.eye(3)])[:, :, None]
    ahead, behind = evaluated(flow, (wp.vec3, shifted.reshape(-1, 3))).reshape(shifted.shape)
    jacobian = (ahead - behind) / (2 * step)
    np.testing.assert_allclose(given.grad.numpy(), jacobian.sum(2).T, atol=0.01)
    assert np.abs(jacobian).max() > 1 and np.abs(np.einsum("ini->n", jacobian)).max() < 0.01
