"""Sparse matrices, against dense NumPy and its differences."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from differences import check_gradient

import treadle as wp
from treadle import sparse

ROWS, COLUMNS = np.array([2, 0, 2, 1, -1, 3, 0, 2]), np.array([1, 3, 1, 0, 2, 3, 0, 2])
OTHER_ROWS, OTHER_COLUMNS = np.array([0, 1, 3, 3, 2]), np.array([0, 2, 1, 3, 1])


def ints(values):
    return wp.array(np.asarray(values), dtype=int)


def random(*shape, seed=0):
    return wp.array(np.random.default_rng(seed).normal(size=shape), dtype=wp.float64, requires_grad=True)


def assembled(values, rows=ROWS, columns=COLUMNS, **options):
    return sparse.bsr_from_triplets(4, 4, ints(rows), ints(columns), values, **options)


def summed(values, rows=ROWS, columns=COLUMNS):
    values = values.reshape(len(rows), *values.shape[1:] or (1, 1))
    blocks = np.zeros((4, 4, *values.shape[1:]))
    np.add.at(blocks, (rows[rows >= 0], columns[rows >= 0]), values[rows >= 0])
    return blocks.transpose(0, 2, 1, 3).reshape(4 * values.shape[1], -1)


def dense(matrix):
    return sparse.to_scipy(matrix).toarray()


def padded(block_type=wp.float64, room=4):
    return sparse.bsr_zeros(4, 4, block_type, row_capacity=room)


def mask_of(shape):
    return summed(np.ones((5, *shape)), OTHER_ROWS, OTHER_COLUMNS) != 0


def in_place(operation):
    def run(A, B):
        operation(A, B)
        return A

    return run


def into_padded(operation):
    return lambda A, B: in_place(lambda C, _: operation(C, A, B))(padded(A.dtype), None)


OPERATIONS = {
    "sum": (lambda A, B: 2.0 * A - B / 4.0, lambda a, b: 2.0 * a - b / 4.0),
    "product": (lambda A, B: A @ B.transpose(), lambda a, b: a @ b.T),
    "sum with itself": (lambda A, B: sparse.bsr_axpy(A, A, 2.0, 3.0) + B, lambda a, b: 5.0 * a + b),
    "product with itself": (lambda A, B: sparse.bsr_mm(A, B, A, 2.0, 3.0), lambda a, b: 2.0 * a @ b + 3.0 * a),
    "transpose in place": (in_place(lambda A, B: sparse.bsr_set_transpose(A, A)), lambda a, b: a.T),
    "masked sum": (
        lambda A, B: sparse.bsr_axpy(A, B, 2.0, 3.0, topology="masked"),
        lambda a, b: (2.0 * a + 3.0 * b) * mask_of((2, 2)),
    ),
    "masked product": (lambda A, B: sparse.bsr_mm(A, A, B, topology="masked"), lambda a, b: a @ a * mask_of((2, 2))),
    "padded product": (into_padded(lambda C, A, B: sparse.bsr_mm(A, B, C, topology="padded")), lambda a, b: a @ b),
    "padded copy": (into_padded(lambda C, A, B: sparse.bsr_assign(C, A, topology="padded")), lambda a, b: a),
    "smaller blocks": (lambda A, B: sparse.bsr_copy(A, block_shape=(1, 1)), lambda a, b: a),
    "larger blocks": (lambda A, B: sparse.bsr_copy(A, block_shape=(4, 1), topology="padded"), lambda a, b: a),
    "diagonal": (
        lambda A, B: sparse.bsr_diag(sparse.bsr_get_diag(A)),
        lambda a, b: a * np.kron(np.eye(4), np.ones((2, 2))),
    ),
    "compressed": (lambda A, B: sparse.bsr_compress(A), lambda a, b: a),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient(name):
    operation, twin = OPERATIONS[name]
    check_gradient(
        lambda a, b, x: operation(assembled(a), assembled(b, OTHER_ROWS, OTHER_COLUMNS)) @ x,
        lambda a, b, x: twin(summed(a), summed(b, OTHER_ROWS, OTHER_COLUMNS)) @ x,
        random(8, 2, 2),
        random(5, 2, 2, seed=1),
        random(8, seed=2),
    )


@pytest.mark.parametrize("transpose", [False, True])
def test_a_product_with_blocks_that_are_not_square(transpose):
    sizes = (4, 12) if transpose else (12, 4)
    check_gradient(
        lambda a, x, y: sparse.bsr_mv(assembled(a), x, wp.clone(y), 2.0, -3.0, transpose),
        lambda a, x, y: 2.0 * (summed(a).T if transpose else summed(a)) @ x - 3.0 * y,
        random(8, 1, 3),
        random(sizes[0], seed=1),
        random(sizes[1], seed=2),
    )


def test_a_product_may_replace_its_vector():
    def twice(a, x):
        y = wp.clone(x)
        return sparse.bsr_mv(A := assembled(a), sparse.bsr_mv(A, y, y, beta=1.0), y)

    check_gradient(twice, lambda a, x: summed(a) @ (summed(a) @ x + x), random(8), random(4, seed=1))


@pytest.mark.parametrize("reduction", ["gather", "atomic"])
def test_mapped_values(reduction):
    A = sparse.bsr_zeros(4, 4, wp.float64)
    mapping = sparse.bsr_set_from_triplets(A, ints(ROWS), ints(COLUMNS), None, None, False, build_mapping=True)

    def twice(a, x):
        sparse.bsr_set_from_mapped_values(A, mapping, a, reduction)
        y = A @ x
        sparse.bsr_set_from_mapped_values(A, mapping, a * a, reduction)
        return A @ y

    check_gradient(twice, lambda a, x: summed(a * a) @ summed(a) @ x, random(8), random(4, seed=1))
    with pytest.raises(ValueError, match="`mapping` was built for another matrix"):
        sparse.bsr_set_from_mapped_values(sparse.bsr_copy(A), mapping, random(8))


@pytest.mark.parametrize("way", ["tape", "graph on a tape", "jit", "jvp", "compress"])
def test_a_zero_is_pruned_only_where_no_derivative_is_taken(way):
    values = wp.array([0.0, 2.0], dtype=float, requires_grad=True)
    indices, x = ints([0, 1]), wp.array([3.0, 5.0], dtype=float)
    made = []

    def total(values):
        A = sparse.bsr_from_triplets(2, 2, indices, indices, values, way != "compress")
        made.append(sparse.bsr_compress(A) if way == "compress" else A)
        return (A @ x).sum()

    if way == "jit":
        made = type("Ignored", (), {"append": id})()
        assert wp.jit(wp.value_and_grad(total))(values)[1].list() == [3.0, 5.0]
        return
    if way == "jvp":
        assert wp.autograd.jvp(total, values, [[1.0, 0.0]])[0].list() == [3.0]
        return
    with wp.ScopedCapture() as capture:
        result = total(values)
    wp.capture_launch(capture.graph)
    assert made[0].nnz_sync() == 1
    with wp.Tape() as tape:
        result = wp.capture_launch(capture.graph) or result if way == "graph on a tape" else total(values)
    tape.backward(result)
    assert values.grad.list() == [3.0, 5.0]


def test_patterns_change_between_calls_under_jit():
    def loss(values, rows, columns, x):
        A = sparse.bsr_from_triplets(4, 4, rows, columns, values)
        return ((A @ A.transpose() + A) @ x).sum()

    function = wp.jit(wp.value_and_grad(loss))
    for seed in range(3):
        rows, columns = np.random.default_rng(seed).integers(0, 4, (2, 8))
        values, x = random(8, seed=seed), random(4)
        value, gradient = function(values, ints(rows), ints(columns), x)
        a, x = summed(values.numpy(), rows, columns), x.numpy()
        by_entry = np.outer(np.ones(4), a.T @ x + x) + np.outer(x, a.sum(0))
        assert value.item() == pytest.approx(((a @ a.T + a) @ x).sum())
        np.testing.assert_allclose(gradient.numpy(), by_entry[rows, columns])


def test_a_matrix_is_an_argument_and_a_result():
    x = random(4)
    function = wp.jit(wp.value_and_grad(lambda A: (A @ x).sum()))
    for A in (assembled(random(8)), assembled(random(8), COLUMNS, ROWS)):
        np.testing.assert_allclose(function(A)[1].values.numpy(), x.numpy()[A.columns.numpy()])
        np.testing.assert_array_equal(dense(wp.jit(lambda A: -A.transpose())(A)), -dense(A).T)


def test_jit_follows_a_matrix_that_it_closes_over():
    A, x = sparse.bsr_identity(4, wp.float64), random(4)
    product = wp.jit(lambda x: A @ x)
    product(x)
    sparse.bsr_set_from_triplets(A, ints(ROWS), ints(COLUMNS), values := random(8))
    np.testing.assert_allclose(product(x).numpy(), summed(values.numpy()) @ x.numpy())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda A: pickle.loads(pickle.dumps(A))])
def test_copies_are_independent(duplicate):
    A = padded(wp.mat22d)
    sparse.bsr_set_from_triplets(A, ints(ROWS), ints(COLUMNS), random(8, 2, 2), topology="padded")
    twin = duplicate(A)
    twin *= 2.0
    assert type(twin) is type(A) and twin.requires_grad
    np.testing.assert_array_equal(dense(twin), 2.0 * dense(A))


def test_a_kernel_takes_a_matrix():
    @wp.kernel
    def look_up(A: sparse.bsr_matrix_t(wp.float64), found: wp.array2d[wp.float64], rows: wp.array[int]):
        i, j = wp.tid()
        slot = sparse.bsr_block_index(i, j, A.offsets, A.columns, A.row_counts)
        if slot >= 0:
            found[i, j] = A.values[slot]
        rows[4 * i + j] = sparse.bsr_row_index(A.offsets, A.nrow, 4 * i + j, A.row_counts)

    A, found, rows = padded(room=3), wp.zeros((4, 4), dtype=wp.float64), wp.zeros(16, dtype=int)
    sparse.bsr_set_from_triplets(A, ints(ROWS), ints(COLUMNS), values := random(8), topology="padded")
    wp.launch(look_up, (4, 4), [A, found, rows])
    np.testing.assert_allclose(found.numpy(), summed(values.numpy()))
    assert rows.list() == [0, 0, -1, 1, -1, -1, 2, 2, -1, 3, -1, -1, -1, -1, -1, -1]


def test_a_row_without_room_sets_the_status():
    A = padded(room=1)
    sparse.bsr_set_from_triplets(A, ints(ROWS), ints(COLUMNS), random(8), topology="padded")
    assert A.status_sync() == sparse.BSR_STATUS_ROW_CAPACITY_EXCEEDED and A.row_counts.list() == [1] * 4
    A.clear_status()
    sparse.bsr_set_zero(A, 6, topology="padded")
    assert A.status_sync() == sparse.BSR_STATUS_SUCCESS and A.offsets.list() == [0, 1, 2, 3, 4, 4, 4]


@pytest.mark.parametrize("block_shape", [None, (2, 3)])
def test_scipy_there_and_back(block_shape):
    given = scipy.sparse.coo_array(([1.0, 2.0, 3.0, 0.0], ([3, 0, 3, 1], [5, 1, 5, 0])), (4, 6))
    A = sparse.from_scipy(given, block_shape)
    assert A.scalar_type is wp.float64 and A.nnz == (2 if block_shape else 3)
    np.testing.assert_array_equal(dense(A), given.toarray())
    np.testing.assert_array_equal(dense(sparse.bsr_copy(A, wp.float16)), given.toarray())


@pytest.mark.parametrize("size", [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_a_matrix_without_blocks(size):
    A = sparse.bsr_from_triplets(*size, ints([]), ints([]), wp.zeros(0))
    assert dense(A @ A.transpose() + sparse.bsr_identity(size[0], float)).tolist() == np.eye(size[0]).tolist()
    assert (A @ wp.ones(size[1])).list() == [0.0] * size[0]


def test_indices_whose_product_needs_64_bits():
    last = 2**31 - 3
    A = sparse.bsr_from_triplets(5, last + 1, ints([4, 0, 4]), ints([last, last, 7]), wp.ones(3))
    assert A.offsets.list() == [0, 1, 1, 1, 1, 3] and A.columns.list() == [last, 7, last]


MISTAKES = [
    (IndexError, "`rows` has an index outside", lambda A: assembled(random(1), [4], [0])),
    (IndexError, "`columns` has an index outside", lambda A: assembled(random(1), [0], [-2])),
    (ValueError, "`values` has 7 blocks, but `rows` has 8", lambda A: assembled(random(7))),
    (TypeError, "`rows` must be a 1-D array of int32", lambda A: sparse.bsr_set_from_triplets(A, ROWS, ROWS)),
    (ValueError, "`values` has blocks of mat22d", lambda A: sparse.bsr_set_from_triplets(A, A, A, random(8, 2, 2))),
    (ValueError, "`y` must have blocks of float64, not of mat22d", lambda A: sparse.bsr_axpy(A, padded(wp.mat22d))),
    (ValueError, "`y` must have 4 by 3 blocks", lambda A: A @ sparse.bsr_identity(3, wp.float64)),
    (ValueError, "`x` must hold 4 numbers", lambda A: A @ random(5)),
    (TypeError, "`x` must be an array of float64", lambda A: A @ wp.ones(4)),
    (TypeError, "`alpha` must be a number", lambda A: sparse.bsr_scale(A, random(1))),
    (ValueError, "cannot have blocks of", lambda A: sparse.bsr_copy(A, block_shape=(3, 3))),
    (ValueError, "`topology` must be", lambda A: sparse.bsr_assign(A, A, topology="dense")),
    (ValueError, "`rows_of_blocks` must be from 0", lambda A: sparse.bsr_zeros(-1, 1, float)),
    (TypeError, "`matrix` must be one of SciPy's", lambda A: sparse.from_scipy(np.eye(2))),
    (RuntimeError, "raise `max_new_nnz`", wp.jit(lambda A: sparse.bsr_mm(A, A, max_new_nnz=2))),
]


@pytest.mark.parametrize(("error", "message", "mistake"), MISTAKES, ids=[entry[1] for entry in MISTAKES])
def test_a_mistake_is_named(error, message, mistake):
    with pytest.raises(error, match=message):
        mistake(assembled(random(8)))


def test_long_rows_with_repeats():
    rng = np.random.default_rng(0)
    rows, columns, values = rng.integers(0, 3, 4000) ** 2, rng.integers(0, 900, 4000), random(4000)
    found = sparse.to_scipy(sparse.bsr_from_triplets(5, 900, ints(rows), ints(columns), values))
    expected = scipy.sparse.coo_array((values.numpy(), (rows, columns)), (5, 900)).tocsr()
    assert found.indptr.tolist() == expected.indptr.tolist() and found.indices.tolist() == expected.indices.tolist()
    np.testing.assert_allclose(found.data, expected.data)


def test_a_graph_adds_to_a_matrix_only_if_its_arrays_stay():
    term, total = assembled(random(8)), padded()
    with wp.ScopedCapture() as capture:
        sparse.bsr_axpy(term, total, topology="padded")
    wp.capture_launch(capture.graph)
    wp.capture_launch(capture.graph)
    np.testing.assert_array_equal(dense(total), 2.0 * dense(term))
    total = sparse.bsr_identity(4, wp.float64)
    with pytest.raises(RuntimeError, match="more blocks than its arrays hold"), wp.ScopedCapture():
        total += term


@pytest.mark.cpu_only("the tensors are on the CPU")
def test_assembly_as_an_operation_of_pytorch():
    torch = pytest.importorskip("torch")

    def row_sums(values: wp.array[float], rows: wp.array[int], sums: wp.array[float]):
        sparse.bsr_mv(sparse.bsr_from_triplets(3, 3, rows, rows, values), wp.ones(3), sums)

    function = wp.torch_function(row_sums)
    for rows, expected in [([0, 2, 0], [3.0, 0.0, 2.0]), ([1, 1, 2], [0.0, 2.0, 3.0])]:
        values, indices = torch.tensor([0.0, 2.0, 3.0], requires_grad=True), torch.tensor(rows, dtype=torch.int32)
        assert function(values.detach(), indices).tolist() == expected
        (function(values, indices) @ torch.tensor([1.0, 2.0, 3.0])).backward()
        assert values.grad.tolist() == [row + 1.0 for row in rows]
