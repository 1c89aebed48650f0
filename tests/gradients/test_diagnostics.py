"""The warning for a broken gradient path, and what debug mode and `verify_fp` report."""

import ctypes
import inspect

import numpy as np
import pytest
from gradients.support import Reals, Reals2d, assert_grad, backward_from, blank, drawn, variable

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error")


@wp.kernel
def add_square(x: Reals, out: Reals):
    out[wp.tid()] += x[wp.tid()] * x[wp.tid()]


@wp.kernel(enable_backward=False)
def frozen_double(x: Reals, out: Reals):
    out[wp.tid()] = x[wp.tid()] + x[wp.tid()]


def constants(*values):
    return wp.array(values, dtype=wp.float64)


@pytest.mark.parametrize(
    ("kernel", "make", "reason"),
    [
        (add_square, constants, "`out` has no `requires_grad`"),
        (frozen_double, lambda v: variable([v]), "enable_backward"),
    ],
)
def test_a_broken_path_between_an_input_and_the_loss_is_warned_of_once(kernel, make, reason):
    x, middle, loss = variable([3]), make(0), blank(1)
    with wp.Tape() as tape:
        wp.launch(kernel, 1, [x, middle])
        wp.launch(add_square, 1, [middle, loss])
        wp.launch(add_square, 1, [x, loss])
    with pytest.warns(wp.GradientWarning, match=f"{kernel.key}.*{reason}") as caught:
        tape.backward(loss)
    assert [warning.filename for warning in caught] == [__file__]
    assert_grad(x, [6])
    tape.backward(loss)


def test_a_broken_path_that_does_not_lie_before_the_loss_is_not_warned_of():
    x, shown, also_shown, weight, loss = variable([3]), constants(0), blank(1), constants(0), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_square, 1, [x, shown])
        wp.launch(add_square, 1, [shown, also_shown])
        wp.launch(add_square, 1, [constants(2), weight])
        wp.launch(add_square, 1, [weight, loss])
        wp.launch(add_square, 1, [x, loss])
    tape.backward(loss)
    assert_grad(x, [6])


def test_a_recorded_function_bridges_a_broken_path():
    x, middle, loss = variable([3]), blank(1), blank(1)
    with wp.Tape() as tape:
        wp.launch(frozen_double, 1, [x, middle])
        tape.record_func(lambda: x.grad.assign(2 * middle.grad.numpy()), [x, middle])
        wp.launch(add_square, 1, [middle, loss])
    tape.backward(loss)
    assert_grad(x, [24])


def test_what_a_kernel_without_a_backward_pass_overwrites_gets_no_gradient():
    x, middle, loss = variable([3]), blank(1), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_square, 1, [x, middle])
        wp.launch(add_square, 1, [middle, loss])
        wp.launch(frozen_double, 1, [constants(5), middle])
        wp.launch(add_square, 1, [middle, loss])
    tape.backward(loss)
    assert_grad(x, [4 * 27])


@wp.struct
class Holder:
    values: Reals


@wp.kernel
def square_held(holders: wp.array[Holder], loss: Reals):
    holders[0].values[0] *= holders[0].values[0]
    loss[0] = holders[0].values[0]


@pytest.mark.parametrize("fact", ["before that array had its gradient", "despite `retain_grad`"])
def test_what_an_array_of_structs_cannot_follow_is_warned_of(fact):
    x, loss = variable([3], retain_grad=True) if "retain" in fact else constants(3), blank(1)
    holders = wp.array([Holder(x)], dtype=Holder)
    x.requires_grad = True
    with wp.Tape() as tape:
        wp.launch(square_held, 1, [holders, loss])
    with pytest.warns(wp.GradientWarning, match=f"square_held.*{fact}"):
        tape.backward(loss)


@wp.kernel
def roots(x: Reals2d, out: Reals2d):
    i, j = wp.tid()
    root = wp.sqrt(x[i, j])
    out[i, j] = root + root


ROOT_LINE = inspect.getsourcelines(roots.func)[1] + 3


@pytest.fixture(params=["verify_fp", "debug"])
def reported(request, monkeypatch):
    """Both settings report a NaN. Debug mode, which changes no result, does so by a warning."""
    if request.param == "debug":
        monkeypatch.setattr(wp.config, "mode", "debug")
        return lambda pattern: pytest.warns(RuntimeWarning, match=pattern)
    monkeypatch.setattr(wp.config, "verify_fp", True)
    return lambda pattern: pytest.raises(FloatingPointError, match=pattern)


def ones_but_for(number):
    values = np.ones((40, 3000))
    values[17, 2021] = values[17, 2022] = values[33, 5] = number
    return variable(values), blank(40, 3000)


def test_the_first_nan_of_a_forward_pass(reported):
    x, out = ones_but_for(-1)
    with reported(rf"(?s)\(kernel `roots`, thread \(17, 2021\).*test_diagnostics\.py\", line {ROOT_LINE},"):
        wp.launch(roots, x.shape, [x, out])


def test_an_infinity_in_a_backward_pass(reported):
    x, out = variable([[4, 1, 0, 9]]), blank(1, 4)
    with wp.Tape() as tape:
        wp.launch(roots, x.shape, [x, out])
    with reported(rf"(?s)backward pass of kernel `roots`, thread \(0, 2\).*line {ROOT_LINE},"):
        backward_from(tape, out)


@pytest.mark.parametrize("dtype", [wp.float32, wp.float64])
def test_the_operands_are_shown(reported, dtype):
    @wp.kernel
    def combine(x: wp.array[dtype]):
        x[3] = x[0] / x[1] if x[1] == 0.0 else x[0] * x[1] + x[2]

    with reported(r"infinite: -0\.1 / 0\.0 \("):
        wp.launch(combine, 1, [wp.array([-0.1, 0, 0, 0], dtype=dtype)])
    with reported(r"infinite: inf is read \("):
        wp.launch(combine, 1, [wp.array([1, np.inf, 0, 0], dtype=dtype)])
    large = 2.0 ** (100 if dtype is wp.float32 else 1000)
    with reported(r"infinite: 1\.\d+e\+30\d? \* -1\.\d+e\+30\d? \+ -2\.625 \("):
        wp.launch(combine, 1, [wp.array([large, -large, -2.625, 0], dtype=dtype)])


def test_verify_fp_says_which_launch_of_the_tape_it_was(monkeypatch):
    monkeypatch.setattr(wp.config, "verify_fp", True)

    def record(number):
        with wp.Tape() as tape:
            for x in (1, 1, 1, number, 1):
                wp.launch(roots, (1, 1), [variable([[x]]), out := blank(1, 1)])
                outputs.append(out)
        return tape

    outputs = []
    with pytest.raises(FloatingPointError, match=r"(?s)sqrt\(-4\.0\).*launch 4 of the tape: `tape.launches\[3\]`"):
        record(-4)
    outputs = []
    tape = record(0)
    with pytest.raises(FloatingPointError, match=r"(?s)gradient through sqrt\(0\.0\).*`tape.launches\[3\]`"):
        backward_from(tape, outputs[3])


def test_a_nan_on_the_side_of_a_where_that_is_not_taken_is_not_reported(reported):
    @wp.kernel
    def guarded(x: Reals, out: Reals):
        out[wp.tid()] = wp.where(x[wp.tid()] > wp.float64(0.0), wp.log(x[wp.tid()]), wp.float64(0.0))

    x, out = variable([-1, 0, 2]), blank(3)
    with wp.Tape() as tape:
        wp.launch(guarded, 3, [x, out])
    backward_from(tape, out)
    assert_grad(x, [0, 0, 0.5])


def test_debug_mode_changes_no_bit(monkeypatch):
    def run():
        x, out = variable(drawn(5, 9)), blank(5, 9)
        with wp.Tape() as tape:
            wp.launch(roots, x.shape, [x, out])
            wp.launch(add_square, 9, [out[1], x[0]])
            out.zero_()
            wp.launch(roots, x.shape, [x, x])
        backward_from(tape, x)
        return x.numpy().tobytes(), x.grad.numpy().tobytes()

    released = run()
    monkeypatch.setattr(wp.config, "mode", "debug")
    assert run() == released


def test_debug_mode_notices_a_write_through_a_pointer(monkeypatch):
    monkeypatch.setattr(wp.config, "mode", "debug")
    x, loss = variable([3, 4]), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_square, 1, [x, loss])
    ctypes.memset(x.ptr + 8, 0, 8)  # The gradient does not need that.
    tape.backward(loss)
    assert_grad(x, [6, 0])
    ctypes.memset(x.ptr, 0, 8)
    with pytest.raises(RuntimeError, match=r"add_square.*`x`.*cannot see"):
        tape.backward(loss)


def test_a_tape_with_a_launch_that_failed_is_refused():
    x, loss = variable([3]), blank(1)
    with wp.Tape() as tape, pytest.raises(IndexError):
        wp.launch(add_square, 2, [x, loss])
    with pytest.raises(RuntimeError, match=r"add_square.*did not finish"):
        tape.backward(loss)


@wp.kernel
def product(a: Reals, b: Reals, out: Reals):
    if wp.tid() < out.shape[0]:
        out[wp.tid()] = a[wp.tid()] * b[wp.tid()]


def test_an_output_that_is_absent_breaks_no_path():
    x, out = variable([3]), blank(1)
    with wp.Tape() as tape:
        wp.launch(product, 1, [x, x, None])
        wp.launch(product, 1, [x, x, out])
    out.grad.fill_(1.0)
    tape.backward()
    assert_grad(x, [6])


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("is_written", [False, True])
def test_memory_that_is_met_under_two_gradients_is_warned_of(has_gradient, is_written):
    x, between, out = variable([3]), blank(1), blank(1)
    alias = wp.array(ptr=between.ptr, shape=1, dtype=wp.float64, requires_grad=has_gradient)
    with wp.Tape() as tape:
        wp.launch(product, 1, [x, x, between])
        wp.launch(product, 1, [constants(1), constants(1), alias] if is_written else [alias, x, out])
    with pytest.warns(wp.GradientWarning, match="do not share their `grad`"):
        tape.backward(between if is_written else out)


def test_an_input_may_be_read_with_and_without_its_gradient():
    x, out = variable([3]), blank(1)
    with wp.Tape() as tape:
        wp.launch(product, 1, [x, wp.array(ptr=x.ptr, shape=1, dtype=wp.float64), out])
    tape.backward(out)
    assert_grad(x, [3])


def test_a_gradient_whose_values_the_backward_pass_needs_is_refused():
    x, out = variable([3]), blank(1)
    with wp.Tape() as tape:
        wp.launch(product, 1, [x, x.grad, out])
    with pytest.raises(RuntimeError, match=r"`product` reads .* the `grad` of another array"):
        tape.backward(out)


def test_one_seed_serves_several_outputs_without_gradients_and_several_passes():
    x, first, second, seed = variable([3]), constants(0), constants(0), constants(1)
    with wp.Tape() as tape:
        wp.copy(first, x)
        wp.copy(second, x)
    for _ in range(2):
        tape.backward(grads={first: seed, second: seed})
    assert_grad(x, [4])
