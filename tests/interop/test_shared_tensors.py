"""Tensors and arrays on the same memory, under tapes, checkpoints, graphs and forward mode."""

import pytest
from gradients.support import add_products, assert_grad, blank, multiply, square, variable

import treadle as wp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("moment", ["before", "during", "after"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_change_through_any_tensor_of_an_array_is_noticed(moment, which):
    x, loss = variable([1, 2]), blank(1)

    def share_if(now):
        return [wp.to_torch(x, requires_grad=False) for _ in range(2)] if moment == now else []

    tensors = share_if("before")
    with wp.Tape() as tape:
        wp.launch(add_products, 2, [x, x, loss])
        tensors += share_if("during")
    tensors += share_if("after")
    tensors[which].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tape.backward(loss)


def test_a_change_of_a_tensor_is_noticed_in_a_checkpoint_and_in_hvp():
    x, control = variable([1]), tensor([2.0])
    factor = wp.from_torch(control)

    def step(t):
        wp.launch(multiply, 1, [x, factor])
        control.add_(1)

    def loss():
        step(0)
        wp.launch(add_products, 1, [x, x, total := blank(1)])
        return total

    with wp.Tape() as tape:
        wp.autograd.checkpoint(step, 3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tape.backward(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        wp.autograd.hvp(loss, [x], [wp.ones_like(x)])


def test_rows_that_were_borrowed_apart_are_saved_when_the_whole_is_written():
    table = tensor([[2.0], [3.0], [5.0]])
    rows, x = [wp.from_torch(row) for row in table], variable([1])
    with wp.Tape() as tape:
        for row in rows:
            wp.launch(multiply, 1, [x, row])
    wp.from_torch(table).fill_(7.0)
    tape.backward(x)
    assert_grad(x, [30])
    assert table.flatten().tolist() == [7, 7, 7]


def test_the_tangents_of_rows_are_those_of_the_whole():
    table = tensor([[0.0], [0.0]])
    rows, x = [wp.from_torch(row) for row in table], variable([3])

    def fill_rows():
        wp.launch(square, 1, [x, rows[0]])
        wp.launch(square, 1, [rows[0], rows[1]])
        return [wp.clone(wp.from_torch(table))]

    [tangent] = wp.autograd.jvp(fill_rows, [x], [wp.ones_like(x)])
    assert tangent.numpy().flatten().tolist() == [6, 4 * 27]


def test_a_borrowed_tensor_cannot_be_moved_by_growing():
    data = tensor([1.0, 2.0])
    borrowed = wp.from_torch(data)
    with pytest.raises(RuntimeError, match="not resizable"):
        data.resize_(1 << 20)
    assert borrowed.list() == [1, 2]


def test_an_operation_is_refused_in_a_capture_and_where_it_would_lose_a_tangent():
    operation, x = wp.torch_function(square), variable([3])
    with pytest.raises(RuntimeError, match="`square` cannot be captured as an operation"), wp.ScopedCapture():
        operation(tensor([3.0]))
    with pytest.raises(RuntimeError, match="cannot be used inside forward mode"):
        wp.autograd.jvp(lambda: [operation(wp.to_torch(x, requires_grad=False))], [x], [wp.ones_like(x)])


def test_an_operation_gives_a_constant_in_a_checkpoint_and_in_forward_mode():
    operation, x = wp.torch_function(square), variable([1])

    def step(t):
        wp.launch(multiply, 1, [x, wp.from_torch(operation(tensor([t + 1.0])))])

    with wp.Tape() as tape:
        wp.autograd.checkpoint(step, 3)
    tape.backward(x)
    assert_grad(x, [36])
    [tangent] = wp.autograd.jvp(lambda: step(2) or [x], [x], [wp.ones_like(x)])
    assert tangent.list() == [9]


def test_a_tensor_that_comes_by_dlpack_cannot_be_moved_either():
    data = tensor([1.0, 2.0])
    borrowed = wp.from_dlpack(data)
    with pytest.raises(RuntimeError, match="not resizable"):
        data.resize_(1 << 20)
    assert borrowed.list() == [1, 2]


def test_a_prepared_launch_follows_a_tensor_that_has_grown():
    result = tensor([0.0])
    prepared = wp.launch(square, 1, [tensor([3.0]), result], record_cmd=True)
    result.resize_(1 << 20)
    prepared.launch()
    assert result[0] == 9


def test_a_change_of_a_result_before_its_use_is_reported():
    x, y, loss = variable([1, 2]), blank(2), blank(1)
    shared = wp.to_torch(y, requires_grad=False)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, y])
        shared.mul_(3)
        wp.launch(add_products, 2, [x, y, loss])
    with pytest.warns(wp.GradientWarning, match="PyTorch changed a result of kernel `square`"):
        tape.backward(loss)


def step_of_a_fused_optimiser(t, x):
    t.grad.fill_(1)
    torch.optim.Adam([t], lr=1, fused=True).step()
    t.grad.zero_()


@pytest.mark.parametrize(
    "change",
    [
        lambda t, x: t.data.mul_(10),
        step_of_a_fused_optimiser,
        lambda t, x: torch.from_dlpack(x).mul_(10),
        lambda t, x: x.numpy().fill(7),
    ],
    ids=["data", "fused", "dlpack", "numpy"],
)
def test_a_change_that_pytorch_does_not_count_leaves_the_gradient_right(change):
    t = tensor([1.0, 2.0]).requires_grad_()
    x, loss = wp.from_torch(t), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_products, 2, [x, x, loss])
    change(t, x)
    changed = t.tolist()
    tape.backward(loss)
    assert_grad(x, [2, 4])
    assert t.tolist() == changed != [1, 2]
