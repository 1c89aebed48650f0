"""`func_grad`, `func_replay`, `grad` and `record_func`.

Where a rule is not the true derivative, that is on purpose: the result then shows that the rule was used.
"""

import numpy as np
import pytest
from gradients.rules_elsewhere import rounded
from gradients.support import Ints, Reals, assert_grad, backward_from, blank, check_program, drawn, integers, variable

import treadle as wp

Real = wp.float64


def gradient_of(kernel, *inputs, extra=()):
    out = blank(len(inputs[0]))
    with wp.Tape() as tape:
        wp.launch(kernel, len(out), [*inputs, *extra, out])
    backward_from(tape, out)
    return out.numpy()


@wp.func
def identity(x: Real):
    """The forward function."""
    return x


@wp.func_grad(identity)
def identity_grad(x: Real, adj: Real):
    """The rule."""
    wp.adjoint[x] += Real(10.0) * adj


@wp.func
def identity(v: wp.vec2d):
    return v


@wp.func_grad(identity)
def identity_of_a_vector_grad(v: wp.vec2d, adj: wp.vec2d):
    wp.adjoint[v][0] += Real(2.0) * adj[0]
    wp.adjoint[v].y += Real(3.0) * adj[1]


def test_decorators_keep_docstrings():
    assert (identity.__doc__, identity_grad.__doc__) == ("The forward function.", "The rule.")


def test_each_overload_has_its_own_rule_and_components_have_adjoints():
    @wp.kernel
    def kernel(x: Reals, y: Reals, z: Reals, out: Reals):
        i = wp.tid()
        v = identity(wp.vec2d(y[i], z[i]))
        out[i] = identity(x[i]) + v[0] + v[1]

    x, y, z = (variable([1, 2]) for _ in range(3))
    assert gradient_of(kernel, x, y, z).tolist() == [3, 6]
    for each, expected in ((x, 10), (y, 2), (z, 3)):
        assert_grad(each, [expected] * 2)


def test_a_rule_within_a_function_a_branch_and_a_loop():
    @wp.func
    def repeat(x: Real, times: int):
        for k in range(times):
            if k != 1:
                x = identity(x)
        return x

    @wp.kernel
    def kernel(x: Reals, out: Reals):
        out[wp.tid()] = repeat(x[wp.tid()], wp.tid())

    x = variable(drawn(5))
    gradient_of(kernel, x)
    assert_grad(x, [1, 10, 10, 100, 1000])


def test_a_rule_from_another_module():
    @wp.kernel
    def kernel(x: Reals, out: Reals):
        out[wp.tid()] = rounded(x[wp.tid()]) * x[wp.tid()]

    x = variable([1.25, 2.75])
    gradient_of(kernel, x)
    assert_grad(x, [1 + 1.25, 3 + 2.75])


def test_a_rule_that_is_given_after_a_launch_is_used_from_then_on():
    @wp.func
    def double(x: Real):
        return x + x

    @wp.kernel
    def kernel(x: Reals, out: Reals):
        out[wp.tid()] = double(x[wp.tid()])

    before, after = variable([1]), variable([1])
    gradient_of(kernel, before)

    @wp.func_grad(double)
    def double_grad(x: Real, adj: Real):
        wp.adjoint[x] += Real(7.0) * adj

    gradient_of(kernel, after)
    assert_grad(before, [2])
    assert_grad(after, [7])


@wp.struct
class Spring:
    stiffness: Real
    ends: wp.vec2d
    label: int


def test_the_adjoints_of_a_structs_fields():
    @wp.func
    def tension(spring: Spring):
        return spring.stiffness * (spring.ends[1] - spring.ends[0])

    @wp.func_grad(tension)
    def tension_grad(spring: Spring, adj: Real):
        wp.adjoint[spring].stiffness += Real(5.0) * adj
        wp.adjoint[spring.ends] += wp.vec2d(-spring.stiffness, spring.stiffness) * adj

    @wp.kernel
    def kernel(k: Reals, x: Reals, out: Reals):
        i = wp.tid()
        out[i] = tension(Spring(k[i], wp.vec2d(x[i], Real(3.0) * x[i]), i))

    k, x = variable([2, 4]), variable([1, 1])
    gradient_of(kernel, k, x)
    assert_grad(k, [5, 5])
    assert_grad(x, [4, 8])


def test_several_results_and_a_rule_that_calls_its_own_function():
    @wp.func
    def sine_and_cosine(x: Real):
        return wp.sin(x), wp.cos(x)

    @wp.func_grad(sine_and_cosine)
    def sine_and_cosine_grad(x: Real, adj_sine: Real, adj_cosine: Real):
        sine, cosine = sine_and_cosine(x)
        wp.adjoint[x] += Real(2.0) * (cosine * adj_sine - sine * adj_cosine)

    @wp.kernel
    def kernel(x: Reals, y: Reals, out: Reals):
        i = wp.tid()
        sine, cosine = sine_and_cosine(x[i])
        _unused, only_cosine = sine_and_cosine(y[i])
        out[i] = sine + Real(3.0) * cosine + only_cosine

    x, y = variable(drawn(3)), variable(drawn(3))
    gradient_of(kernel, x, y)
    assert_grad(x, 2 * (np.cos(drawn(3)) - 3 * np.sin(drawn(3))))
    assert_grad(y, -2 * np.sin(drawn(3)))


@wp.func
def store_exponential(x: Reals, out: Reals, i: int):
    out[i] = wp.exp(x[i])


@wp.func
def hand_over(adj_x: Reals, adj_out: Reals, slope: Real, i: int):
    adj_x[i] += slope * adj_out[i]
    adj_out[i] = Real(0.0)


@wp.func_grad(store_exponential)
def store_exponential_grad(x: Reals, out: Reals, i: int):
    hand_over(wp.adjoint[x], wp.adjoint[out], out[i], i)


@wp.kernel
def exponential(x: Reals, out: Reals):
    store_exponential(x, out, wp.tid())


def test_a_rule_without_a_result_reads_the_output_and_passes_adjoint_arrays_on():
    x = variable(drawn(3))
    gradient_of(exponential, x)
    assert_grad(x, np.exp(drawn(3)))


def test_a_rule_sees_its_output_as_the_launch_left_it():
    def program(x):
        out = blank(3)
        wp.launch(exponential, 3, [x, out])
        wp.launch(exponential, 3, [out, x])
        wp.launch(exponential, 3, [x, out])
        return out

    check_program(program, drawn(3) - 2)


def test_adding_to_the_adjoint_of_a_constant_array_does_nothing():
    x, out = wp.array(drawn(3), dtype=Real), blank(3)
    with wp.Tape() as tape:
        wp.launch(exponential, 3, [x, out])
    backward_from(tape, out)
    assert x.grad is None and x.numpy().tolist() == drawn(3).tolist()
    assert_grad(out, np.zeros(3))


def test_an_array_that_only_the_rule_reads_is_kept_for_it():
    @wp.func
    def weighted_backward(x: Real, weights: Reals, i: int):
        return x

    @wp.func_grad(weighted_backward)
    def weighted_backward_grad(x: Real, weights: Reals, i: int, adj: Real):
        wp.adjoint[x] += weights[i] * adj

    @wp.kernel
    def kernel(x: Reals, weights: Reals, out: Reals):
        out[wp.tid()] = weighted_backward(x[wp.tid()], weights, wp.tid())

    x, weights, out = variable([1, 1]), variable([5, 7]), blank(2)
    with wp.Tape() as tape:
        wp.launch(kernel, 2, [x, weights, out])
    weights.zero_()
    backward_from(tape, out)
    assert_grad(x, [5, 7])


@wp.func
def claim(count: Ints, slots: Ints, i: int):
    slots[i] = wp.atomic_add(count, 0, 1)
    return slots[i]


@wp.func
def claim_without_reading(count: Ints, slots: Ints, i: int):
    slot = wp.atomic_add(count, 0, 1)
    slots[i] = slot
    return slot


for function in (claim, claim_without_reading):

    @wp.func_replay(function)
    def recall(count: Ints, slots: Ints, i: int):
        return slots[i]


@pytest.mark.parametrize("take_slot", [claim, claim_without_reading], ids=lambda function: function.key)
def test_a_replay_function_sees_what_the_replaced_function_wrote(take_slot):
    @wp.kernel
    def kernel(x: Reals, count: Ints, slots: Ints, out: Reals):
        i = wp.tid()
        out[take_slot(count, slots, i)] = x[i]

    x, count, slots, out = variable([1, 2, 3]), integers([1]), integers([0, 0, 0]), blank(4)
    with wp.Tape() as tape:
        wp.launch(kernel, 3, [x, count, slots, out])
        slots.zero_()
    tape.backward(grads={out: wp.clone(out)})
    assert_grad(x, [1, 2, 3])
    assert count.numpy().tolist() == [4]


def test_a_rule_that_fits_no_overload_is_refused():
    with pytest.raises(RuntimeError, match=r"(?s)wrong_type.*identity.*test_custom_rules\.py"):

        @wp.func_grad(identity)
        def wrong_type(x: wp.vec3, adj: wp.vec3):
            wp.adjoint[x] += adj


@wp.func
def energy(x: Real, v: wp.vec2d):
    return x * x * x * wp.dot(v, v)


def test_grad_gives_a_partial_for_each_argument_and_can_be_differentiated():
    @wp.kernel
    def kernel(x: Reals, y: Reals, out: Reals):
        i = wp.tid()
        by_x, by_v = wp.grad(energy)(x[i], wp.vec2d(y[i], Real(1.0)))
        out[i] = by_x + by_v[0]

    x, y = variable([2]), variable([3])
    assert gradient_of(kernel, x, y).tolist() == [3 * 4 * 10 + 8 * 6]
    assert_grad(x, [6 * 2 * 10 + 3 * 4 * 6])
    assert_grad(y, [3 * 4 * 6 + 8 * 2])


def test_grad_uses_a_custom_rule():
    @wp.func
    def outer(x: Real):
        return identity(x) * Real(2.0)

    @wp.kernel
    def kernel(x: Reals, out: Reals):
        out[wp.tid()] = wp.grad(outer)(x[wp.tid()])

    out = blank(1)
    wp.launch(kernel, 1, [variable([1]), out])
    assert out.numpy().tolist() == [20]


def test_grad_of_a_function_that_reads_an_array_passes_gradients_to_that_array():
    @wp.func
    def potential(x: Real, stiffness: Reals, i: int):
        return stiffness[i] * x * x

    @wp.kernel
    def kernel(x: Reals, stiffness: Reals, out: Reals):
        i = wp.tid()
        out[i] = wp.grad(potential)(x[i], stiffness, i)[0]

    x, stiffness = variable([2, 3]), variable([5, 7])
    assert gradient_of(kernel, x, stiffness).tolist() == [20, 42]
    assert_grad(x, [10, 14])
    assert_grad(stiffness, [4, 6])


@wp.kernel
def square(x: Reals, out: Reals):
    out[wp.tid()] = x[wp.tid()] * x[wp.tid()]


def square_in_numpy(tape, x):
    out = variable(x.numpy() ** 2)
    tape.record_func(lambda: x.grad.assign(x.grad.numpy() + 2 * x.numpy() * out.grad.numpy()), [x, out])
    return out


def test_a_recorded_function_runs_in_its_place_and_sees_the_values_of_its_time():
    x, y, out = variable([2, 3]), blank(2), blank(2)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, y])
        wp.launch(square, 2, [square_in_numpy(tape, y), out])
        y.zero_()
    backward_from(tape, out)
    assert_grad(x, [8 * 2**7, 8 * 3**7])
    tape.zero()
    assert_grad(x, [0, 0])


def test_a_recorded_function_may_use_as_scratch_what_earlier_launches_need():
    x, scratch, out = variable([2, 3]), blank(2), blank(2)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, scratch])
        wp.launch(square, 2, [scratch, out])
        tape.record_func(lambda: scratch.fill_(100.0), [out])
    for passes in (1, 2):
        backward_from(tape, out)
        assert_grad(x, [passes * 4 * 2**3, passes * 4 * 3**3])
        assert scratch.numpy().tolist() == [4, 9]
