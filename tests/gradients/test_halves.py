"""Sums of 16-bit floats, and their gradients, are taken in float32."""

from typing import Any

import numpy as np
import pytest

import treadle as wp

COUNT = 8192
"""A running sum of ones would stop at 2,048 in float16, and at 256 in bfloat16."""
Row = wp.array[Any]
pytestmark = pytest.mark.parametrize("half", [wp.float16, wp.bfloat16], ids=["float16", "bfloat16"])


def numbers(array):
    values = array.flatten()
    wide = wp.zeros(values.size * len(array.dtype._leaves_), float)
    wp.utils.array_cast(values, wide)
    return wide.numpy().tolist()


def ones(shape, dtype):
    return wp.ones(shape, dtype=dtype, requires_grad=True)


@wp.kernel
def by_threads(x: Row, weight: Row, total: Row):
    total[0] += x[wp.tid()] * weight[0]


@wp.kernel
def by_atomics(x: Row, weight: Row, total: Row):
    wp.atomic_add(total, 0, x[wp.tid()] * weight[0])


@wp.kernel
def in_a_variable(x: Row, weight: Row, total: Row):
    own, factor = x.dtype(0.0), weight[0]
    for i in range(len(x)):
        own += x[i] * factor
    total[0] += own


@wp.kernel
def in_an_element(x: Row, weight: Row, total: Row):
    for i in range(len(x)):
        total[wp.tid()] += x[i] * weight[wp.tid()]


@wp.kernel
def in_a_local_array(x: Row, weight: Row, total: Row):
    own = wp.zeros(shape=2, dtype=x.dtype)
    own[0] = weight[0]
    for i in range(len(x)):
        own[1] += x[i] * own[0]
    total[0] += own[1]


@wp.kernel
def by_blocks(x: Row, weight: Row, total: Row):
    part = wp.tile_load(x, shape=(2,), offset=(2 * wp.tid(),)) * weight[0]
    wp.tile_atomic_add(total, wp.tile_sum(part))


@wp.kernel
def in_a_tile(x: Row, weight: Row, total: Row):
    own, factor = wp.tile_zeros(shape=(1,), dtype=x.dtype), wp.tile_load(weight, shape=(1,))
    for i in range(len(x)):
        own += wp.tile_map(wp.mul, wp.tile_load(x, shape=(1,), offset=(i,)), factor)
    wp.tile_atomic_add(total, own)


@wp.kernel
def by_products(x: Row, weight: Row, total: Row):
    own = wp.tile_zeros(shape=(1, 1), dtype=x.dtype)
    factor = wp.tile_reshape(wp.tile_load(weight, shape=(1,)), shape=(1, 1))
    for i in range(len(x)):
        wp.tile_matmul(wp.tile_reshape(wp.tile_load(x, shape=(1,), offset=(i,)), shape=(1, 1)), factor, own)
    wp.tile_atomic_add(total, wp.tile_reshape(own, shape=(1,)))


LAUNCHES = {by_threads: COUNT, by_atomics: COUNT, in_a_variable: 1, in_an_element: 1, in_a_local_array: 1}
TILED = {by_blocks: COUNT // 2, in_a_tile: 1, by_products: 1}


def add_up(kernel, *arrays):
    if kernel in TILED:
        wp.launch_tiled(kernel, [TILED[kernel]], arrays, block_dim=2)
    else:
        wp.launch(kernel, LAUNCHES[kernel], arrays)


@pytest.mark.parametrize("kernel", [*LAUNCHES, *TILED], ids=lambda kernel: kernel.key)
def test_a_long_sum_and_the_gradient_of_its_weight(kernel, half):
    x, weight, total = ones(COUNT, half), ones(1, half), wp.full(1, 64.0, dtype=half, requires_grad=True)
    with wp.Tape() as tape:
        add_up(kernel, x, weight, total)
    tape.backward(total)
    assert numbers(total) == [COUNT + 64]
    assert numbers(weight.grad) == [COUNT]
    assert numbers(x.grad) == [1] * COUNT


@pytest.mark.parametrize("kernel", [by_threads, in_a_variable], ids=lambda kernel: kernel.key)
def test_tangents_and_second_derivatives(kernel, half):
    x, weight, total = ones(COUNT, half), ones(1, half), wp.zeros(1, dtype=half, requires_grad=True)
    ways = [wp.ones_like(x), wp.zeros_like(weight)]
    [tangent] = wp.autograd.jvp(lambda: add_up(kernel, x, weight, total), [x, weight], ways, [total])
    assert numbers(tangent) == [COUNT]
    total.zero_()
    products = wp.autograd.hvp(lambda: add_up(kernel, x, weight, total), [x, weight], ways, total)
    assert numbers(products[1]) == [COUNT]


def test_each_replay_of_a_graph_sums_afresh(half):
    x, weight, total = ones(COUNT, half), ones(1, half), wp.zeros(1, dtype=half, requires_grad=True)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            add_up(by_threads, x, weight, total)
        tape.backward(total)
    for _ in range(2):
        wp.capture_launch(capture.graph)
    assert numbers(total) == numbers(weight.grad) == [2 * COUNT]


def test_a_compiled_function(half):
    def loss(weight, x):
        total = wp.zeros(1, dtype=half)
        add_up(by_threads, x * x, weight, total)
        return total

    step = wp.jit(wp.value_and_grad(loss))
    for _ in range(3):
        assert [*map(numbers, step(wp.ones(1, dtype=half), wp.ones(COUNT, dtype=half)))] == [[COUNT], [COUNT]]


def test_a_strided_view_of_vectors_leaves_its_neighbours_alone(half):
    @wp.kernel
    def scatter(bins: Row):
        bins[wp.tid() % 2] -= bins.dtype(1.0, 2.0)

    table = wp.full(5, 64.0, dtype=wp.types.vector(2, half))
    wp.launch(scatter, COUNT, [table[3::-2]])
    assert numbers(table) == [64, 64, *[64 - COUNT / 2, 64 - COUNT, 64, 64] * 2]


def test_a_struct_with_other_fields(half):
    @wp.struct
    class Bin:
        count: int
        mass: half

    @wp.kernel
    def gather(bins: wp.array[Bin]):
        bins[1].count += 1
        bins[1].mass += half(1.0)

    wp.launch(gather, COUNT, [bins := wp.zeros(2, dtype=Bin)])
    assert [(entry.count, float(entry.mass)) for entry in bins.list()] == [(0, 0), (COUNT, COUNT)]


def test_the_reductions_of_arrays(half):
    table, sums = wp.ones((COUNT, 2), dtype=half), wp.zeros(COUNT, dtype=half)
    assert float(wp.utils.array_inner(table, table)) == 2 * COUNT
    assert numbers(wp.utils.array_sum(table, axis=0)) == [COUNT] * 2
    wp.utils.array_scan(wp.ones(COUNT, dtype=half), sums)
    assert numbers(sums)[-1] == COUNT


def test_every_other_operation_rounds(half):
    @wp.kernel
    def operations(x: Row, y: Row):
        y[0] = x[0] * x[1] - x[2]
        y[1] = x[0] + x[3]
        y[2] = half(x[0] + x[3] == y[1])
        y[3] = half(float(x[0] + x[3]) - float(y[1]))

    a, b = (half.convert(number) for number in (1.3, 0.7))
    x, y = wp.array([a, b, half.convert(a * b), 2.0**-13], dtype=half), wp.zeros(4, dtype=half)
    wp.launch(operations, 1, [x, y])
    np.testing.assert_array_equal(numbers(y), [0, a, 1, 0])


def test_builtins_and_operators_of_constants_round_as_those_of_variables_do(half):
    pair = wp.types.vector(2, half)

    @wp.kernel
    def constants(y: Row):
        y[0] = wp.length(pair(384.0, 512.0))
        y[1] = half(1.0) / half(3.0) - half(1.0 / 3.0)

    wp.launch(constants, 1, [y := wp.ones(2, dtype=half)])
    assert numbers(y) == [640, 0]


def test_a_gradient_that_is_retained_beside_one_that_is_summed(half):
    @wp.kernel
    def spread(weight: Row, y: Row):
        y[wp.tid()] = weight[0]

    weight, y = ones(1, half), wp.zeros(COUNT, dtype=half, requires_grad=True, retain_grad=True)
    with wp.Tape() as tape:
        wp.launch(spread, COUNT, [weight, y])
    tape.backward(grads={y: wp.ones_like(y)})
    assert (numbers(weight.grad), numbers(y.grad)) == ([COUNT], [1] * COUNT)


def test_a_weight_of_pytorch(half):
    torch = pytest.importorskip("torch")
    Halves = wp.array[half]

    @wp.kernel
    def scale(x: Halves, weight: Halves, y: Halves):
        y[wp.tid()] = x[wp.tid()] * weight[0]

    function, dtype = wp.torch_function(scale), wp.dtype_to_torch(half)
    for _ in range(3):
        weight = torch.ones(1, dtype=dtype, requires_grad=True)
        function(torch.ones(COUNT, dtype=dtype), weight).sum().backward()
        assert weight.grad.item() == COUNT
