"""Making, viewing and writing arrays from Python, with NumPy as the oracle."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp


@wp.struct
class Sample:
    flag: wp.uint8
    weight: wp.float64
    at: wp.vec3


@wp.kernel
def number(a: wp.array2d[int]):
    i, j = wp.tid()
    a[i, j] = 10 * i + j


@pytest.mark.parametrize(
    "data, dtype, shape",
    [
        (np.zeros((5, 3)), wp.vec3, (5,)),
        (np.zeros((5, 3, 1)), wp.vec3, (5,)),
        (np.zeros(6), wp.vec3, (2,)),
        (np.zeros((2, 5, 4)), wp.mat22, (2, 5)),
        ([wp.vec2(1, 2)] * 3, wp.vec2, (3,)),
        ([[1, 2], [3, 4]], wp.int8, (2, 2)),
        (np.zeros((0, 3)), wp.vec3, (0,)),
    ],
)
def test_the_last_axes_of_data_are_those_of_an_element(data, dtype, shape):
    made = wp.array(data, dtype=dtype)
    assert (made.shape, made.dtype) == (shape, dtype)


def test_types_that_are_inferred():
    assert wp.array([1, 2]).dtype is wp.int64
    assert wp.array([wp.quat()]).dtype is wp.quat
    assert wp.from_numpy(np.zeros((4, 3), np.float32)).dtype is wp.vec3
    assert wp.full(2, [[1.0, 2.0], [3.0, 4.0]]).dtype is wp.mat22


@pytest.mark.parametrize(
    "make, error, reason",
    [
        (lambda: wp.array(np.zeros((5, 4)), dtype=wp.vec3), ValueError, "vec3f from data of shape"),
        (lambda: wp.array(["a"], dtype=float), ValueError, "cannot make an array of float32"),
        (lambda: wp.zeros(-1), ValueError, "negative"),
        (lambda: wp.zeros((1,) * 5), ValueError, "1 to 4 dimensions"),
        (lambda: wp.zeros(2, dtype=str), TypeError, "cannot hold"),
        (lambda: wp.zeros(6).reshape((4, -1)), (ValueError, RuntimeError), "shape"),
        (lambda: wp.zeros(2)[0], RuntimeError, "numpy"),
        (lambda: wp.zeros((2, 2))[2], IndexError, "out of bounds"),
        (lambda: wp.zeros(2).view(wp.float64), TypeError, "another size"),
        (lambda: setattr(wp.zeros(2), "shape", (4,)), AttributeError, "reshape"),
        (lambda: wp.copy(wp.zeros(2), wp.zeros(3)), (ValueError, RuntimeError), "destination"),
    ],
)
def test_mistakes_are_named(make, error, reason):
    with pytest.raises(error, match=reason):
        make()


def test_data_is_copied_unless_it_is_borrowed():
    host = np.zeros(3, np.float32)
    copied, borrowed = wp.array(host), wp.array(host, copy=False)
    host[1] = 7.0
    assert (copied.list(), borrowed.list()) == ([0.0, 0.0, 0.0], [0.0, 7.0, 0.0])


@pytest.mark.parametrize("key", [np.s_[1:, ::2], np.s_[::-1, 3:0:-1], np.s_[:, 2:3], np.s_[-2:, -100:100]])
def test_a_kernel_writes_through_a_view(key):
    a, expected = wp.zeros((4, 5), int), np.zeros((4, 5))
    wp.launch(number, a[key].shape, [a[key]])
    expected[key] = np.fromfunction(lambda i, j: 10 * i + j, expected[key].shape)
    assert_array_equal(a.numpy(), expected)


def test_views_of_other_shapes_and_types():
    host = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    a = wp.array(host)
    assert_array_equal(a.transpose((2, 0, 1)).contiguous().numpy(), host.transpose(2, 0, 1))
    assert_array_equal(a.reshape((-1, 6)).numpy(), host.reshape(-1, 6))
    assert_array_equal(a.view(wp.uint32).numpy(), host.view(np.uint32))
    assert a.view(wp.vec3).flatten().list()[5] == wp.vec3(15, 16, 17)


def test_a_view_shares_a_gradient_that_is_attached_later():
    a = wp.zeros(4)
    view = a[1::2]
    a.requires_grad = True
    view.grad.fill_(3.0)
    assert a.grad.list() == [0.0, 3.0, 0.0, 3.0]
    assert wp.zeros_like(a).requires_grad and not wp.clone(a, requires_grad=False).requires_grad


def test_writes_from_python():
    a = wp.array(np.arange(6), dtype=int)
    wp.copy(a, a, dest_offset=1, count=4)
    a[4:] = 9
    a[:1].assign([5])
    assert a.list() == [5, 0, 1, 2, 9, 9]


def test_structs_lie_as_in_c():
    a = wp.full(2, Sample(1, 2.5, wp.vec3(3, 4, 5)))
    assert [field[1] for field in a.numpy().dtype.fields.values()] == [0, 8, 16]
    assert (a.strides, a.numpy()["weight"].tolist(), a.list()[1].at) == ((32,), [2.5, 2.5], wp.vec3(3, 4, 5))


def test_an_indexed_array_reads_and_writes_its_data():
    data = wp.array(np.arange(12).reshape(3, 4), dtype=int)
    rows = data[wp.array([2, 0], dtype=int), 1:3]
    assert rows.numpy().tolist() == [[9, 10], [1, 2]]
    rows.fill_(-1)
    assert data.numpy()[:, 1].tolist() == [-1, 5, -1]


def test_an_annotation_keeps_any_note_as_its_shape():
    annotation = wp.array(dtype=wp.vec3, ndim=2)
    annotation.shape = ("worlds", 4)
    assert (annotation.shape, annotation.ndim, annotation.dtype) == (("worlds", 4), 2, wp.vec3)
