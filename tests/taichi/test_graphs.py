"""Taichi's kernels in graphs."""

import pytest

import treadle as wp
import treadle.taichi as ti


def test_each_replay_reads_the_range_of_a_loop_again():
    count, x = ti.field(int, shape=()), ti.field(float, shape=4, needs_grad=True)
    loss = ti.field(float, shape=(), needs_grad=True)

    @ti.kernel
    def add_cubes():
        for i in range(count[None]):
            loss[None] += x[i] ** 3

    x.fill(2.0)
    with wp.ScopedCapture() as capture, ti.ad.Tape(loss):
        add_cubes()
    for length in (3, 0, 1, 4):
        count[None] = length
        wp.capture_launch(capture.graph)
        assert loss[None] == 8 * length
        assert x.grad.to_numpy().tolist() == [12] * length + [0] * (4 - length)


def test_a_kernel_that_returns_a_value_cannot_be_captured():
    @ti.kernel
    def answer() -> int:
        return 7

    with pytest.raises(RuntimeError, match="answer"), wp.ScopedCapture():
        answer()
    assert answer() == 7


def test_a_replaced_gradient_is_called_for_a_graph_that_was_captured_without_a_tape():
    x, loss = ti.field(float, shape=(), needs_grad=True), ti.field(float, shape=(), needs_grad=True)

    @ti.kernel
    def add(gain: float):
        loss[None] += gain * x[None]

    @ti.ad.grad_replaced
    def step():
        add(1.0)

    ti.ad.grad_for(step)(lambda: add.grad(7.0))
    with wp.ScopedCapture() as capture:
        step()
    with ti.ad.Tape(loss):
        wp.capture_launch(capture.graph)
    assert x.grad[None] == 7
