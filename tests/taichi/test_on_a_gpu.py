"""`ti.init(arch=ti.cuda)`, with arguments that lie on the host."""

import numpy as np
import pytest

import treadle.taichi as ti


def test_fields_live_on_the_gpu_and_arrays_of_the_host_are_carried_over(gpu):
    torch = pytest.importorskip("torch")
    ti.init(arch=ti.cuda, enable_fallback=False)
    scale, loss = ti.Vector.field(2, float, (), needs_grad=True), ti.field(float, (), needs_grad=True)
    scale[None].y = 3

    @ti.kernel
    def run(x: ti.types.ndarray(), y: ti.types.ndarray()) -> float:
        total = 0.0
        for i in x:
            y[i] = scale[None].y * x[i] ** 2
            total += x[i]
        loss[None] += total * scale[None].y
        return total

    x, y = torch.arange(4.0, requires_grad=True), np.zeros(4, np.float32)
    with ti.ad.Tape(loss):
        assert run(x, y) == 6
    assert scale.array.device is gpu
    assert (y.tolist(), x.grad.tolist(), scale.grad[None].to_list()) == ([0, 3, 12, 27], [3] * 4, [0, 6])

    out = torch.zeros(4, requires_grad=True)
    out.grad, loss.grad[None] = torch.ones(4), 0
    run.grad(x, out)
    assert x.grad.tolist() == [3, 9, 15, 21]


def test_a_scan_within_a_thread_stays_a_loop(gpu):
    ti.init(arch=ti.cuda)
    x = ti.field(int, (2, 2, 40))

    @ti.kernel
    def scan(source: int):
        for i in range(2):
            for j in range(1, 40):
                x[1, i, j] = x[source, i, j - 1] + 1

    scan(1)
    np.testing.assert_array_equal(x.to_numpy()[1], [np.arange(40)] * 2)
