"""Derivatives through decompositions, as the gaps between values go from zero to one."""

from typing import Any

import numpy as np
import pytest

import treadle as wp
from treadle.autograd import hvp, jvp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")

GAPS = [0.0, *10.0 ** np.arange(-16.0, 0.1, 0.5)]
TOLERANCES = {wp.float32: (1e-3, 3e-3), wp.float64: (1e-8, 2e-6)}
STENCIL = {1: 4 / 5, 2: -1 / 5, 3: 4 / 105, 4: -1 / 280}


def T(stack):
    return np.swapaxes(stack, -1, -2)


def slope(function, A, direction, step):
    """Central differences of the eighth order."""
    terms = (w * (function(A + k * step * direction) - function(A - k * step * direction)) for k, w in STENCIL.items())
    return sum(terms) / step


def gradient(function, A, weights, step):
    units = np.eye(A[0].size).reshape(-1, *A[0].shape)
    return np.stack([(weights * slope(function, A, unit, step)).sum((1, 2)) for unit in units], 1).reshape(A.shape)


def matrices(spectra, n, is_symmetric):
    """Each spectrum at each gap, both diagonal and turned."""
    rng = np.random.default_rng(0)
    diagonals = np.array([np.diag(values[:n]) for gap in GAPS for values in spectra(gap)], float)
    left, right = np.linalg.qr(rng.normal(size=(2, len(diagonals), n, n)))[0]
    for turns in (left, right):
        turns[:, :, 0] *= np.linalg.det(turns)[:, None]
    return np.concatenate([diagonals, left @ diagonals @ T(left if is_symmetric else right)])


def derivatives(function, A, weights, direction, dtype):
    """Return the gradient, the tangent and the product with the Hessian, of a function of each matrix."""
    matrix = wp.types.matrix(A.shape[1:], dtype)

    @wp.kernel
    def weigh(x: wp.array[matrix], w: wp.array[matrix], y: wp.array[matrix], loss: wp.array[dtype]):
        i = wp.tid()
        result = function(x[i])
        y[i] = result
        loss[0] += wp.ddot(result, w[i])

    x, w = wp.array(A, dtype=matrix, requires_grad=True), wp.array(weights, dtype=matrix)
    y, loss = wp.zeros_like(x), wp.zeros(1, dtype, requires_grad=True)

    def run():
        wp.launch(weigh, len(x), [x, w, y, loss])

    run()
    plain = y.numpy().copy()
    with wp.Tape() as tape:
        run()
    tape.backward(loss)
    np.testing.assert_array_equal(y.numpy(), plain)
    [tangent] = jvp(run, [x], [direction], [y])
    np.testing.assert_array_equal(y.numpy(), plain)
    [product] = hvp(run, [x], [direction], loss)
    np.testing.assert_array_equal(y.numpy(), plain)
    return x.grad.numpy(), tangent.numpy(), product.numpy()


def errors(function, twin, A, dtype, step=4e-3):
    A = A.astype(dtype.storage).astype(float)
    weights, direction = np.random.default_rng(1).uniform(-1, 1, (2, *A.shape))
    expected = (
        gradient(twin, A, weights, step),
        slope(twin, A, direction, step),
        slope(lambda x: gradient(twin, x, weights, step), A, direction, step),
    )
    found = derivatives(function, A, weights, direction, dtype)
    return [np.abs(a - b).max((1, 2)) / np.maximum(np.abs(b).max((1, 2)), 1) for a, b in zip(found, expected)]


def assert_right(function, twin, A, dtype, step=4e-3):
    first, second = TOLERANCES[dtype]
    for error, tolerance in zip(errors(function, twin, A, dtype, step), (first, first, second)):
        assert error.max() < tolerance, A[error.argmax()]


def stretched(gap):
    return [(1 + gap, 1, 1 - gap / 2), (1 + gap, 1, 1), (1.5 + gap, 1.5, 0.7), (2.5, 0.8 + gap, 0.8)]


def inverted(gap):
    return [*stretched(gap), (1.5 + gap, 1.5, -0.7), (1 + gap, 1, 0), (1.2, 1, gap / 2), (1.2, 1, -gap / 2)]


def any_rank(gap):
    return [
        *inverted(gap),
        (1, gap, 0),
        (1, gap, -gap),
        (gap, 0, 0),
        (gap, gap, gap),
        (1 + gap, 1, -1),
        (1, gap - 1, 0),
    ]


def spectral(function):
    def twin(A):
        d, Q = np.linalg.eigh((A + T(A)) / 2)
        return Q * function(d)[:, None] @ T(Q)

    return twin


def rotation_of(A):
    U, _, Vt = np.linalg.svd(A)
    U[:, :, -1] *= np.linalg.det(U @ Vt)[:, None]
    return U @ Vt


def determinant(A):
    return np.linalg.det(A)[:, None, None]


@wp.func
def corotated(F: Any):
    U, sigma, V = wp.svd3(F)
    J = sigma[0] * sigma[1] * sigma[2]
    return (F - U * wp.transpose(V)) * wp.transpose(F) + wp.identity(3, F.dtype) * J * (J - F.dtype(1))


def corotated_twin(F):
    return (F - rotation_of(F)) @ T(F) + np.eye(3) * determinant(F) * (determinant(F) - 1)


@wp.func
def neo_hookean(F: Any):
    U, sigma, V = wp.svd3(F)
    pressure = wp.log(sigma[0] * sigma[1] * sigma[2]) - F.dtype(1)
    return U * wp.diag(sigma + wp.cw_div(type(sigma)(pressure), sigma)) * wp.transpose(V)


def neo_hookean_twin(F):
    return F + (np.log(determinant(F)) - 1) * T(np.linalg.inv(F))


@wp.func
def cubed2(A: Any):
    U, sigma, V = wp.svd2(A)
    return U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(sigma, sigma)) + sigma) * wp.transpose(V)


@wp.func
def cubed3(A: Any):
    U, sigma, V = wp.svd3(A)
    return U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(sigma, sigma)) + sigma) * wp.transpose(V)


def cubed_twin(A):
    return A @ T(A) @ A + A


@wp.func
def exponential(A: Any):
    Q, d = wp.eig3(A)
    for k in range(3):
        d[k] = wp.exp(d[k])
    return Q * wp.diag(d) * wp.transpose(Q)


@wp.func
def logarithm(A: Any):
    Q, d = wp.eig3(A)
    return Q * wp.diag(type(d)(wp.log(d[0]), wp.log(d[1]), wp.log(d[2]))) * wp.transpose(Q)


@wp.func
def arap(F: Any):
    _, sigma, _ = wp.svd3(F)
    return wp.identity(3, F.dtype) * wp.length_sq(sigma - type(sigma)(F.dtype(1)))


def arap_twin(F):
    return np.eye(3) * ((F - rotation_of(F)) ** 2).sum((1, 2), keepdims=True)


@wp.func
def polar(F: Any):
    U, _, V = wp.svd3(F)
    return U * wp.transpose(V)


SMOOTH = {
    "corotated": (corotated, corotated_twin, matrices(inverted, 3, False)),
    "neo_hookean": (neo_hookean, neo_hookean_twin, matrices(stretched, 3, False)),
    "cubed2": (cubed2, cubed_twin, matrices(any_rank, 2, False)),
    "cubed3": (cubed3, cubed_twin, matrices(any_rank, 3, False)),
    "exponential": (exponential, spectral(np.exp), matrices(any_rank, 3, True)),
    "logarithm": (logarithm, spectral(np.log), matrices(stretched, 3, True)),
    "arap": (arap, arap_twin, matrices(inverted, 3, False)),
    "polar": (polar, rotation_of, matrices(inverted, 3, False)),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_derivatives_at_every_gap(name, dtype):
    assert_right(*SMOOTH[name], dtype)


# Code of every shape between a decomposition and its results


@wp.func
def cube(x: Any):
    return x * x * x + x


@wp.func_grad(cube)
def _(x: Any, seed: Any):
    wp.adjoint[x] += seed * (type(x)(3) * x * x + type(x)(1))


@wp.func
def with_a_custom_gradient(A: Any):
    U, sigma, V = wp.svd3(A)
    return U * wp.diag(type(sigma)(cube(sigma[0]), cube(sigma[1]), cube(sigma[2]))) * wp.transpose(V)


@wp.func
def in_a_branch(A: Any):
    U, sigma, V = A, A[0], A
    if A[0, 0] < A.dtype(100):
        U, sigma, V = wp.svd3(A)
    return U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(sigma, sigma)) + sigma) * wp.transpose(V)


@wp.func
def by_dynamic_indices(A: Any):
    U, sigma, V = wp.svd3(A)
    total = type(A)()
    k = int(0)  # noqa: RUF046
    while k < 3:
        sigma[k] += sigma[k] ** A.dtype(3)
        total += wp.outer(wp.transpose(U)[k], wp.transpose(V)[k]) * sigma[k]
        k += 1
    return total


@wp.func
def with_values_from_the_matrix(A: Any):
    U, _, V = wp.svd3(A)
    sigma = wp.get_diag(wp.transpose(U) * A * V)
    return U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(sigma, sigma)) + sigma) * wp.transpose(V)


@wp.func
def over_and_over(A: Any):
    rounds = int(0)  # noqa: RUF046
    while rounds < 2:
        A = cubed3(A * A.dtype(0.5))
        rounds += 1
    return A


@wp.func
def two_at_once(A: Any):
    return cubed3(A) * exponential(A)


@wp.func
def quartic(A: wp.mat33d):
    U, sigma, V = wp.svd3(A)
    B = U * wp.diag(wp.cw_mul(sigma, sigma)) * wp.transpose(V)
    return wp.float64(0.25) * wp.ddot(B, B)


@wp.func
def by_inverse_root(A: Any):
    Q, d = wp.eig3(wp.transpose(A) * A)
    return A * Q * wp.inverse(wp.diag(type(d)(wp.sqrt(d[0]), wp.sqrt(d[1]), wp.sqrt(d[2])))) * wp.transpose(Q)


@wp.func
def large(U: wp.mat33, sigma: wp.vec3, V: wp.mat33):
    B = U * wp.diag(sigma) * wp.transpose(V)
    B = B * wp.transpose(B) * B + B
    return B * wp.transpose(B) * B + B


@wp.func
def four_calls(U: wp.mat33, s: wp.vec3, V: wp.mat33):
    return large(U, s / 2.0, V) + large(U, s / 3.0, V) + large(U, s / 4.0, V) + large(U, s / 5.0, V)


@wp.func
def by_many_calls(A: wp.mat33):
    U, s, V = wp.svd3(A)
    return four_calls(U, s / 2.0, V) + four_calls(U, s / 3.0, V) + four_calls(U, s / 4.0, V) + four_calls(U, s / 5.0, V)


SHAPES = {
    "inverse root": (by_inverse_root, rotation_of),
    "custom gradient": (with_a_custom_gradient, cubed_twin),
    "branch": (in_a_branch, cubed_twin),
    "dynamic indices": (by_dynamic_indices, cubed_twin),
    "values from the matrix": (with_values_from_the_matrix, cubed_twin),
    "loop": (over_and_over, lambda A: cubed_twin(cubed_twin(A / 2) / 2)),
    "two": (two_at_once, lambda A: cubed_twin(A) @ spectral(np.exp)(A)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_code_that_follows_may_have_any_shape(name):
    assert_right(*SHAPES[name], matrices(stretched, 3, name == "two"), wp.float32)


def test_a_gradient_within_a_kernel():
    @wp.func
    def stress(A: wp.mat33d):
        return wp.grad(quartic)(A)

    A = matrices(stretched, 3, False)
    of_values, tangent, _ = errors(stress, lambda A: A @ T(A) @ A, A, wp.float64)
    assert max(of_values.max(), tangent.max()) < 1e-5


def at_rest(dtype=wp.mat33, count=1):
    return wp.array([np.eye(3)] * count, dtype=dtype, requires_grad=True)


def pulled_back(kernel, x, weights, *others):
    y = wp.zeros(len(weights), dtype=x.dtype, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(kernel, len(x), [x, y, *others])
    tape.backward(grads={y: wp.array(weights, dtype=x.dtype)})
    return x.grad.numpy()


WEIGHTS = np.random.default_rng(3).uniform(-1, 1, (4, 3, 3))


def test_results_may_be_stored_in_a_loop_overwritten_and_read_back():
    @wp.kernel
    def powers(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
        U, sigma, V = wp.svd3(x[0])
        x[0] = U * wp.transpose(V)
        power = sigma
        for k in range(len(y)):
            y[k] = U * wp.diag(power) * wp.transpose(V)
            y[k] += x[0] * x[0]
            power = wp.cw_mul(power, sigma)

    symmetric, skew = (WEIGHTS + T(WEIGHTS)) / 2, (WEIGHTS - T(WEIGHTS)) / 2
    expected = sum((k + 1) * symmetric[k] + 3 * skew[k] for k in range(4))
    np.testing.assert_allclose(pulled_back(powers, at_rest(), WEIGHTS)[0], expected, atol=1e-5)


def test_large_functions_stay_calls():
    @wp.kernel
    def calls(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
        y[0] = by_many_calls(x[0])

    def twin(A):
        return sum(cubed_twin(cubed_twin(A / (j * k))) for j in range(2, 6) for k in range(2, 6))

    expected = gradient(twin, np.eye(3)[None], WEIGHTS[:1], 4e-3)
    np.testing.assert_allclose(pulled_back(calls, at_rest(), WEIGHTS[:1]), expected, atol=1e-5)


def test_choices_are_made_at_the_exact_values(capfd):
    @wp.kernel
    def clamped(x: wp.array[wp.mat33d], y: wp.array[wp.mat33d]):
        U, sigma, V = wp.svd3(x[0])
        if sigma[0] != sigma[2]:
            sigma *= wp.float64(7)
        wp.printf("%.17g\n", sigma[2])
        y[0] = U * wp.diag(wp.min(sigma, wp.vec3d(wp.float64(1) + wp.float64(1e-12)))) * wp.transpose(V)

    np.testing.assert_allclose(pulled_back(clamped, at_rest(wp.mat33d), WEIGHTS[:1]), WEIGHTS[:1], atol=1e-9)
    wp.synchronize()
    assert capfd.readouterr().out == "1\n"


@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1e6])
@pytest.mark.parametrize(("function", "twin"), [(polar, rotation_of), (logarithm, spectral(np.log))])
def test_the_scale_of_the_matrix_does_not_matter(function, twin, scale):
    A = matrices(stretched, 3, True)
    weights, direction = np.random.default_rng(1).uniform(-1, 1, (2, *A.shape))
    found, _, product = derivatives(function, A * scale, weights, direction, wp.float64)
    np.testing.assert_allclose(found * scale, gradient(twin, A, weights, 4e-3), atol=1e-8)
    expected = slope(lambda x: gradient(twin, x, weights, 4e-3), A, direction, 4e-3)
    np.testing.assert_allclose(product * scale**2, expected, atol=1e-5)


def test_a_logarithm_of_two_small_values():
    A = np.array([np.diag([1.0, small, small]) for small in (1e-2, 1e-4, 1e-7)])
    found, tangent, _ = derivatives(logarithm, A, WEIGHTS[:3], WEIGHTS[:3], wp.float64)
    block = (WEIGHTS + T(WEIGHTS))[:3, 1:, 1:] / 2
    for derivative in (found, tangent):
        np.testing.assert_allclose(derivative[:, 1:, 1:] * A[:, 1:2, 1:2], block, atol=1e-6)


@pytest.mark.parametrize("dtype", [wp.float16, wp.bfloat16])
def test_half_precision(dtype):
    found, tangent, _ = derivatives(cubed3, np.eye(3)[None], WEIGHTS[:1], WEIGHTS[:1], dtype)
    np.testing.assert_allclose([found, tangent], [3 * WEIGHTS[:1] + T(WEIGHTS[:1])] * 2, atol=10 * dtype.epsilon)


# Results that are not smooth


@wp.kernel
def left_vectors(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
    y[0] = wp.svd3(x[0])[0]


@wp.kernel
def anisotropic(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
    U, _, V = wp.svd3(x[0])
    y[0] = U * wp.diag(wp.vec3(1.0, 2.0, 3.0)) * wp.transpose(V)


@wp.kernel
def values_read_back(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
    U, sigma, V = wp.svd3(x[0])
    y[0] = wp.diag(sigma)
    y[0] = U * y[0] * wp.transpose(V)


@wp.kernel
def polar_by_hand(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
    V, _ = wp.eig3(wp.transpose(x[0]) * x[0])
    B = x[0] * V
    y[0] = wp.matrix_from_cols(wp.normalize(B[:, 0]), wp.normalize(B[:, 1]), wp.normalize(B[:, 2])) * wp.transpose(V)


@wp.kernel
def values_of_another(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
    U, sigma, V = wp.svd3(x[0])
    y[0] = U * wp.diag(sigma + wp.svd3(2.0 * x[0])[1]) * wp.transpose(V)


@wp.kernel
def values_exchanged(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
    U, sigma, V = wp.svd3(x[0])
    Q, d = wp.eig3(wp.transpose(x[0]) * x[0])
    y[0] = U * wp.diag(d) * wp.transpose(V) + Q * wp.diag(sigma) * wp.transpose(Q)


@pytest.mark.parametrize(
    "kernel", [left_vectors, anisotropic, values_read_back, polar_by_hand, values_of_another, values_exchanged]
)
def test_a_derivative_that_cannot_be_recovered_is_reported(kernel):
    x, y = at_rest(), at_rest()
    with pytest.warns(wp.GradientWarning, match=f"(?s)coincide.*`{kernel.key}`.*y\\[0\\] ="):
        pulled_back(kernel, x, WEIGHTS[:1])
    with pytest.warns(wp.GradientWarning, match=f"`{kernel.key}`"):
        jvp(lambda: wp.launch(kernel, 1, [x, y]), [x], [WEIGHTS[:1]], [y])


def test_vectors_may_meet_a_symmetric_function_of_other_values():
    @wp.kernel
    def scaled(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
        U, sigma, V = wp.svd3(x[0])
        y[0] = wp.length_sq(wp.svd3(wp.transpose(x[0]))[1]) * U * wp.diag(sigma) * wp.transpose(V)

    expected = 3 * WEIGHTS[0] + 2 * np.trace(WEIGHTS[0]) * np.eye(3)
    np.testing.assert_allclose(pulled_back(scaled, at_rest(), WEIGHTS[:1])[0], expected, atol=1e-4)


def test_a_matrix_may_be_decomposed_twice():
    @wp.kernel
    def cubed(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
        A = x[0]
        U, sigma, V = wp.svd3(A)
        again = wp.svd3(A)[1]
        y[0] = U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(again, again))) * wp.transpose(V)

    np.testing.assert_allclose(pulled_back(cubed, at_rest(), WEIGHTS[:1])[0], 2 * WEIGHTS[0] + WEIGHTS[0].T, atol=1e-4)


def test_nothing_is_reported_of_factors_that_the_loss_does_not_use():
    assert not pulled_back(left_vectors, at_rest(), 0 * WEIGHTS[:1]).any()


def test_stored_values_have_a_first_derivative_and_no_second():
    @wp.kernel
    def values(x: wp.array[wp.mat33], y: wp.array[wp.vec3]):
        y[0] = wp.svd3(x[0])[1]

    @wp.kernel
    def squares(y: wp.array[wp.vec3], loss: wp.array[float]):
        loss[0] = wp.length_sq(y[0])

    x, y, loss = at_rest(), wp.zeros(1, wp.vec3, requires_grad=True), wp.zeros(1, requires_grad=True)

    def run():
        wp.launch(values, 1, [x, y])
        wp.launch(squares, 1, [y, loss])

    [tangent] = jvp(run, [x], [WEIGHTS[:1]], [loss])
    np.testing.assert_allclose(tangent.numpy(), 2 * np.trace(WEIGHTS[0]), rtol=1e-6)
    with pytest.warns(wp.GradientWarning, match="`values`"):
        hvp(run, [x], [WEIGHTS[:1]], loss)


@wp.func
def first_projector(A: Any):
    Q, _ = wp.eig3(A)
    return wp.outer(Q[:, 0], Q[:, 0])


def test_the_vector_of_a_lone_value_is_smooth():
    A = matrices(lambda gap: [(2.5, 0.8 + gap, 0.8)], 3, True)
    assert_right(first_projector, spectral(lambda d: 0 * d + [0, 0, 1]), A, wp.float64)


@pytest.mark.parametrize("gap", [1e-3, 1e-5])
def test_close_vectors_keep_their_own_large_derivative(gap):
    found, tangent, _ = derivatives(
        first_projector, np.diag([1 + gap, 1, 0])[None], WEIGHTS[:1], WEIGHTS[:1], wp.float64
    )
    for derivative in (found, tangent):
        np.testing.assert_allclose(derivative[0, 0, 1] * gap, (WEIGHTS[0, 0, 1] + WEIGHTS[0, 1, 0]) / 2, rtol=1e-8)


def test_vectors_that_meet_a_relative_of_their_matrix_keep_their_own_derivative():
    for gap in (1e-2, 1e-4):
        x = wp.array([np.diag([1 + gap, 1, 0.5])], dtype=wp.mat33, requires_grad=True)
        expected = gradient(rotation_of, x.numpy().astype(float), WEIGHTS[:1], 4e-3)
        np.testing.assert_allclose(pulled_back(polar_by_hand, x, WEIGHTS[:1]), expected, atol=3e-3)


# With other features


def test_second_derivatives_by_each_route():
    @wp.kernel
    def energy(x: wp.array[wp.mat33d], loss: wp.array[wp.float64]):
        loss[0] += quartic(x[wp.tid()])

    @wp.kernel
    def along(x: wp.array[wp.mat33d], direction: wp.array[wp.mat33d], loss: wp.array[wp.float64]):
        loss[0] += wp.ddot(x[0], direction[0])

    def launched(kernel, *arrays):
        wp.launch(kernel, 1, [*arrays, loss := wp.zeros(1, wp.float64, requires_grad=True)])
        return loss

    def total(x):
        return launched(energy, x)

    x, direction = at_rest(wp.mat33d), wp.array(WEIGHTS[:1], dtype=wp.mat33d)
    expected = 2 * WEIGHTS[:1] + T(WEIGHTS[:1])
    with wp.Tape() as tape:
        [tangent] = jvp(total, [x], [direction])
    tape.backward(tangent)
    np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-6)

    _, twice = wp.value_and_grad(lambda x: launched(along, wp.value_and_grad(total)(x)[1], direction))(x)
    np.testing.assert_allclose(twice.numpy(), expected, atol=1e-6)

    [curvature] = jvp(lambda x: jvp(total, [x], [direction]), [x], [direction])
    np.testing.assert_allclose(curvature.numpy(), (expected * WEIGHTS[0]).sum(), atol=1e-6)


def test_no_value_on_the_way_is_infinite(monkeypatch):
    monkeypatch.setattr(wp.config, "verify_fp", True)
    found, *_ = derivatives(neo_hookean, np.eye(3)[None], WEIGHTS[:1], WEIGHTS[:1], wp.float32)
    np.testing.assert_allclose(found, gradient(neo_hookean_twin, np.eye(3)[None], WEIGHTS[:1], 4e-3), atol=1e-5)


def test_in_a_kernel_with_tiles():
    @wp.kernel
    def summed(x: wp.array[wp.mat33], y: wp.array[wp.mat33]):
        wp.tile_store(y, wp.tile_sum(wp.tile(cubed3(x[wp.tid()]), preserve_type=True)))

    x, y = at_rest(count=4), at_rest()
    with wp.Tape() as tape:
        wp.launch(summed, 4, [x, y], block_dim=4)
    tape.backward(grads={y: wp.array(WEIGHTS[:1], dtype=wp.mat33)})
    np.testing.assert_allclose(x.grad.numpy(), [3 * WEIGHTS[0] + WEIGHTS[0].T] * 4, atol=1e-5)
