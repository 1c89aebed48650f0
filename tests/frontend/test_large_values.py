"""Vectors and matrices that are too large to work on in registers."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp
from treadle.backends.cpu import stack_matrices
from treadle.runtime.transforms.tangents import Tangents

f64 = wp.float64
Square, Wide = wp.types.matrix((7, 7), f64), wp.types.matrix((7, 13), f64)


def random_array(rng, count, dtype):
    return wp.array(rng.normal(size=(count, *dtype._shape_)) / 3, dtype=dtype, requires_grad=True)


@wp.kernel
def products(a: wp.array[Square], b: wp.array[Wide], out: wp.array[Wide], corner: wp.array[f64]):
    i = wp.tid()
    x, y = a[i], b[i / 2]
    x = x @ x
    for _ in range(i % 3):
        x = wp.transpose(x) @ a[0]
    if i % 4 != 1:
        y = (x + wp.identity(7, f64)) @ y
    out[i] = x @ y
    corner[i] = (y @ wp.transpose(y))[1, 2]


def products_in_numpy(a, b):
    out, corner = [], []
    for i, x in enumerate(a @ a):
        for _ in range(i % 3):
            x = x.T @ a[0]
        y = (x + np.eye(7)) @ b[i // 2] if i % 4 != 1 else b[i // 2]
        out.append(x @ y)
        corner.append((y @ y.T)[1, 2])
    return np.array(out), np.array(corner)


def derivative_along(a, b, da, db):
    """By a complex step, which is exact for polynomials."""
    return [part.imag * 1e30 for part in products_in_numpy(a + 1e-30j * da, b + 1e-30j * db)]


@pytest.mark.parametrize("count", [1, 21])
def test_products_and_their_gradients(count):
    rng = np.random.default_rng(0)
    a, b, out = (random_array(rng, count, dtype) for dtype in (Square, Wide, Wide))
    corner = wp.zeros(count, f64, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(products, count, [a, b, out, corner])
    for found, expected in zip((out, corner), products_in_numpy(a.numpy(), b.numpy())):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-12)

    weights = [rng.normal(size=each.numpy().shape) for each in (out, corner)]
    tape.backward(grads={out: wp.array(weights[0], dtype=Wide), corner: wp.array(weights[1])})
    for _ in range(3):
        da, db = (rng.normal(size=each.numpy().shape) for each in (a, b))
        expected = sum(map(np.vdot, weights, derivative_along(a.numpy(), b.numpy(), da, db)))
        assert np.vdot(a.grad.numpy(), da) + np.vdot(b.grad.numpy(), db) == pytest.approx(expected, rel=1e-10)


def test_tangents_of_products():
    rng = np.random.default_rng(1)
    a, b, out, da, db = (random_array(rng, 5, dtype) for dtype in (Square, Wide, Wide, Square, Wide))
    corner = wp.zeros(5, f64, requires_grad=True)
    with Tangents({a: da, b: db}) as tangents:
        wp.launch(products, 5, [a, b, out, corner])
    for output, expected in zip((out, corner), derivative_along(*(each.numpy() for each in (a, b, da, db)))):
        np.testing.assert_allclose(tangents[output].numpy(), expected, atol=1e-11)


@pytest.mark.parametrize("scalar", [wp.int8, wp.int32, wp.float16, wp.float32])
def test_products_of_other_scalars_in_kernels_and_in_python(scalar):
    Left, Right, Result = (wp.types.matrix(shape, scalar) for shape in ((3, 5), (5, 27), (3, 27)))
    rng = np.random.default_rng(2)
    a, b = rng.integers(-3, 4, (3, 3, 5)), rng.integers(-3, 4, (3, 5, 27))
    found = wp.map(wp.mul, wp.array(a, dtype=Left), wp.array(b, dtype=Right))
    assert found.dtype is Result
    np.testing.assert_array_equal(found.numpy(), a @ b)
    assert Left(a[0]) @ Right(b[0]) == Result(a[0] @ b[0])


def test_the_code_of_a_chain_does_not_grow_with_the_cube_of_its_size():
    Large = wp.types.matrix((12, 12), float)

    @wp.kernel
    def chain(a: wp.array[Large], b: wp.array[Large]):
        i = wp.tid()
        x = a[i]
        for _ in range(8):
            x = x @ b[i]
        a[i] = x

    assert len(wp.explain(chain, "llvm").splitlines()) < 12**3 * 2


def test_matrices_that_outgrow_the_stack_are_refused(monkeypatch):
    monkeypatch.setattr(stack_matrices, "MAX_BYTES", 5000)
    monkeypatch.setattr(wp.config, "cache_kernels", False)
    with pytest.raises(wp.CompileError, match="bytes of stack") as caught:
        wp.map(lambda x: x @ x @ x @ x, wp.zeros(2, Square))
    assert caught.value.positions


Long, Table = wp.types.vector(130, f64), wp.types.matrix((10, 13), f64)


@wp.struct
class Tagged:
    tag: int
    table: Table


@wp.func
def swap_ends(v: wp.ref[Long], k: int):
    v[k], v[-1 - k] = v[-1 - k] * v[k], v[k]


@wp.kernel
def shuffle(x: wp.array[Long], tables: wp.array[Table], out: wp.array[Long]):
    t = wp.tid()
    v = x[t]
    before = v
    swap_ends(v, t)
    s = Tagged(t, tables[t])
    for k in range(t + 2):
        s.table[k, t] *= v[k]
        v[k + 1] += s.table[k][t] * tables[t][k + 1, -k]
        if k == 1:
            v = v + before
    out[t] = v
    out[t][t] = wp.length_sq(s.table[t])


def shuffle_in_numpy(x, tables):
    out = x.copy()
    for t, (v, table) in enumerate(zip(out, tables.copy())):
        v[t], v[-1 - t] = v[-1 - t] * v[t], v[t]
        for k in range(t + 2):
            table[k, t] *= v[k]
            v[k + 1] += table[k, t] * tables[t, k + 1, -k]
            if k == 1:
                v += x[t]
        v[t] = table[t] @ table[t]
    return out


def test_indices_known_only_at_run_time():
    def program(x, tables):
        out = wp.zeros_like(x)
        wp.launch(shuffle, 3, [x, tables, out])
        return out

    rng = np.random.default_rng(3)
    check_gradient(program, shuffle_in_numpy, random_array(rng, 3, Long), random_array(rng, 3, Table))
    assert wp.explain(shuffle, "ir").count("select") < 130


def test_a_large_variable_is_checked_as_a_small_one_is():
    @wp.kernel
    def compute(k: int, out: wp.array[f64]):
        if k > 0:
            v = Long(2.0)
        out[0] = v[k]

    with pytest.raises(IndexError, match="index 130 is out of bounds for `vec130d`"):
        wp.launch(compute, 1, [130, wp.zeros(1, f64)])
    with pytest.raises(UnboundLocalError, match="`v`"):
        wp.launch(compute, 1, [0, wp.zeros(1, f64)])


def test_a_type_has_a_limit():
    with pytest.raises(TypeError, match="65,536 components, not 100,000,000"):
        wp.types.matrix((10**4, 10**4), float)
