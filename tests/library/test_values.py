"""Functions of scalars, vectors and matrices, against NumPy and closed forms."""

import math

import numpy as np
import pytest
from applying import evaluated

import treadle as wp


@pytest.mark.parametrize("dtype", [wp.int8, wp.uint16, wp.int32, wp.int64, wp.uint64])
def test_bit_count(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(800) + b"\xff" * 8 + bytes(8), wp.dtype_to_numpy(dtype))
    expected = [(int(value) % 2**dtype.bits).bit_count() for value in values]
    assert evaluated(wp.bit_count, (dtype, values)).tolist() == expected


@pytest.mark.parametrize(("dtype", "smallest"), [(wp.float32, 1e-36), (wp.float64, 1e-300)])
def test_inverse_error_functions(dtype, smallest):
    tiny = np.geomspace(smallest, 0.5, 200)
    x = np.concatenate([tiny, -tiny, np.linspace(-0.999, 0.999, 200)]).astype(wp.dtype_to_numpy(dtype))
    found = evaluated(wp.erfinv, (dtype, x))
    np.testing.assert_allclose([math.erf(z) for z in found], x, rtol=4 * dtype.epsilon)
    x = np.concatenate([tiny, np.linspace(0.001, 1.999, 200)]).astype(x.dtype)
    found = evaluated(wp.erfcinv, (dtype, x)).astype(float)
    # A relative change in z is magnified about 2 z^2 times by erfc.
    assert (np.abs([math.erfc(z) for z in found] / x - 1) <= 4 * dtype.epsilon * (1 + found**2)).all()


def test_inverse_error_functions_at_their_ends():
    np.testing.assert_equal([wp.erfinv(x) for x in (-1.0, 0.0, 1.0, 1.5)], [-math.inf, 0, math.inf, math.nan])
    np.testing.assert_equal([wp.erfcinv(x) for x in (0.0, 1.0, 2.0, -1.0)], [math.inf, 0, -math.inf, math.nan])


def test_integer_division():
    pairs = [(-7, 2), (7, -2), (-7, -2), (6, -2)]
    found = [[function(a, b) for a, b in pairs] for function in (wp.div, wp.floordiv, wp.mod)]
    assert found == [[-3, -3, 3, -3], [-4, -4, 3, -3], [-1, 1, -1, 0]]
    assert {type(result) for results in found for result in results} == {int}


def test_rounding():
    x = [-2.5, -0.5, 0.49999997, 1.5, 2.5]
    assert [wp.round(value) for value in x] == [-3, -1, 0, 2, 3]
    assert [wp.rint(value) for value in x] == [-2, 0, 0, 2, 2]


def test_argmin_and_argmax_pass_over_nan():
    vectors = [wp.vec4(wp.nan, 2, 1, 1), wp.vec4(3, wp.nan, 3, -1), wp.vec4(wp.nan)]
    assert [(wp.argmin(v), wp.argmax(v)) for v in vectors] == [(2, 1), (3, 0), (0, 0)]


def test_lower_bound():
    values = wp.array([1, 3, 3, 7], dtype=int)
    assert [wp.lower_bound(values, x) for x in (0, 1, 2, 3, 4, 9)] == [0, 0, 1, 1, 3, 3]
    assert wp.lower_bound(values, 2, 4, 0) == 2


def test_norms():
    v = wp.vec2(3, -4)
    found = [wp.norm_l1(v), wp.norm_l2(v), wp.norm_huber(v), wp.norm_huber(v, 6.0), wp.norm_pseudo_huber(v, 12.0)]
    np.testing.assert_allclose([*found, *wp.smooth_normalize(v, 12.0)], [7, 5, 4.5, 12.5, 13, 3 / 13, -4 / 13], 1e-6)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_inverse_and_determinant(n):
    A = np.random.default_rng(n).normal(size=(n, n))
    matrix = wp.types.matrix((n, n), wp.float64)
    np.testing.assert_allclose(float(wp.determinant(matrix(A))), np.linalg.det(A))
    np.testing.assert_allclose(wp.inverse(matrix(A)), np.linalg.inv(A).ravel())
    assert wp.inverse(matrix(1.0)) == matrix()


def test_products_of_any_size():
    rng = np.random.default_rng(0)
    A, B, v = rng.integers(-9, 9, (2, 5)), rng.integers(-9, 9, (5, 7)), rng.integers(-9, 9, 5)
    a, b, w = wp.types.matrix((2, 5), int)(A), wp.types.matrix((5, 7), int)(B), wp.types.vector(5, int)(v)
    assert (a @ b == A @ B) and (a * w == A @ v) and (w * b == v @ B) and wp.outer(w, b[0]) == np.outer(v, B[0])
    with pytest.raises(wp.CompileError, match="cannot multiply mat57i by mat25i"):
        b * a


def test_the_inverse_of_a_nearly_singular_4x4_keeps_its_digits():
    hilbert = (1 / (1 + np.add.outer(range(4), range(4)))).astype(np.float32)
    expected = np.linalg.inv(hilbert.astype(np.float64))
    np.testing.assert_allclose(wp.inverse(wp.mat44(hilbert)).numbers(), expected.ravel(), rtol=1e-6)
