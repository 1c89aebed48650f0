"""A checkpoint gives the gradient of a plain loop, in less memory, or says why it cannot."""

import contextlib
import ctypes
import functools
import math
import tracemalloc

import numpy as np
import pytest
from checkpoint_programs import (
    PROGRAMS,
    N,
    add_height,
    mix,
    note,
    plain_loop,
    pull,
    shifted,
    temporaries,
    trading_places,
)
from gradients.support import Reals, backward_from, blank, check_program, drawn, variable

import treadle as wp
from treadle.autograd import checkpoint
from treadle.autograd.schedules import snapshot_points
from treadle.runtime.api.tape import open_tape
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.transforms.snapshots import Snapshot


@pytest.mark.parametrize("snapshots", [None, 1, 2, 100])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradient_is_right_twice_and_values_are_left_alone(program, snapshots):
    loop = functools.partial(checkpoint, snapshots=snapshots)
    check_program(functools.partial(program, loop), drawn(N), drawn(N, seed=1))


def test_writes_after_the_tape_change_nothing():
    def spoil(*arrays):
        for each in arrays:
            each.fill_(7.0)

    check_program(functools.partial(temporaries, checkpoint), drawn(N), drawn(N, seed=1), afterwards=spoil)


def controlled(loop, x, k):
    """Each step sets an input of its own, and a launch that is not recorded changes the state."""
    controls = blank(6, N)

    def step(t):
        controls[t].assign(drawn(N, seed=t))
        wp.launch(mix, N, [x, controls[t], 0.3])
        wp.launch(mix, N, [x, k, 0.3], record_tape=False)

    loop(step, 6)
    return x, controls


def with_a_recorded_function(loop, x, k):
    def step(t):
        before, after = wp.clone(x), variable(x.numpy() ** 2)
        tape = open_tape()
        tape.record_func(lambda: before.grad.assign(2 * before.numpy() * after.grad.numpy()), [before, after])
        wp.launch(mix, N, [x, after, 0.1])

    loop(step, 7)
    return x, x


def retained(loop, x, k):
    k.retain_grad = True
    return trading_places(loop, x, k), k


@pytest.mark.parametrize("program", [controlled, with_a_recorded_function, retained])
def test_the_gradient_is_that_of_a_plain_tape(program):
    gradients = []
    for loop in (plain_loop, checkpoint):
        with wp.Tape() as tape:
            output, source = program(loop, variable(drawn(N)), variable(drawn(N, seed=1)))
        backward_from(tape, output)
        gradients.append(source.grad.numpy().copy())
        tape.zero()
        assert gradients[-1].all() and not source.grad.numpy().any()
    np.testing.assert_array_equal(*gradients)


def test_a_numpy_array_is_not_written_a_second_time():
    x, total = variable(drawn(N)), np.zeros(N)
    with wp.Tape() as tape:
        checkpoint(lambda t: wp.launch(pull, N, [x, total]), 9)
    left = total.copy()
    backward_from(tape, x)
    np.testing.assert_array_equal(total, left)


@pytest.mark.parametrize("snapshots, most_copies", [(None, 70), (4, 20)])
def test_memory_is_bounded(snapshots, most_copies):
    size, steps = 50_000, 225
    x, k, seed = variable(drawn(size)), variable(drawn(size)), variable(np.ones(size))

    def run(steps):
        with wp.Tape() as tape:
            wp.launch(shifted, size, [x, k])  # It needs all of `x`, of which each step overwrites a part.
            checkpoint(lambda t: wp.launch(mix, size - 1, [x, k, 0.01]), steps, snapshots)
        tape.backward(grads={x: seed})

    run(1)
    tracemalloc.start()
    run(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < most_copies * x.capacity


def fewest_repeats(segments, snapshots):
    """By exhaustive search: how many segments must be run without recording, to reverse them all."""

    @functools.cache
    def cost(n, s):
        if n == 1 or s == 1:
            return n * (n - 1) // 2
        return min(m + cost(n - m, s - 1) + cost(m, s) for m in range(1, n))

    return cost(segments, snapshots)


@pytest.mark.parametrize("snapshots", [1, 2, 3, 5, 40])
def test_the_schedule_is_optimal(snapshots):
    for segments in range(1, 40):
        held, repeats = [0], 0
        for last in reversed(range(segments)):
            held = [point for point in held if point <= last]
            repeats += last - held[-1]
            held += snapshot_points(held[-1], last + 1, snapshots - len(held))
            assert len(held) <= snapshots
        assert repeats == fewest_repeats(segments, snapshots)


def test_by_default_each_step_runs_twice():
    x, calls = variable(drawn(N)), []
    with wp.Tape() as tape:
        checkpoint(lambda t: calls.append(t) or wp.launch(mix, N, [x, x, 0.1]), 50)
    assert calls == list(range(50))
    backward_from(tape, x)
    assert sorted(calls[50:]) == list(range(50)) and calls[50] >= 50 - math.sqrt(50) - 1


def test_a_snapshot_keeps_the_first_content_of_ranges_that_overlap():
    rng, x = np.random.default_rng(0), wp.zeros(60, dtype=wp.uint8, device="cpu")
    for _ in range(50):
        snapshot, first = Snapshot(), x.numpy().copy()
        for low, size, stride in rng.integers([0, 1, 1], [50, 11, 4], (8, 3)).tolist():
            part = x[low : low + size : stride]
            EXECUTOR.submit_all(snapshot.saves([part]))
            assert not snapshot.saves([part])
            part.assign(rng.integers(0, 256, len(part)))
        EXECUTOR.submit_all(snapshot.restores())
        np.testing.assert_array_equal(x.numpy(), first)


def fickle_steps(x, k):
    """Each takes `t`, and whether the backward pass has begun."""
    state = [x]

    def replace_state(t, again):
        state.append(wp.clone(state.pop()))

    def through_numpy(t, again):
        k.numpy()[:] = 1 + again
        wp.launch(mix, N, [x, k, 0.5])

    return {
        "other sizes or values": lambda t, again: wp.launch(mix, N, [x, k, 0.1 + again]),
        "write from Python had other": lambda t, again: k.fill_(1.0 + again),
        "came to a launch of kernel `pull`": lambda t, again: wp.launch(pull if again else shifted, N, [x, k]),
        "left out a launch of kernel `pull`": lambda t, again: again or wp.launch(pull, N, [x, k]),
        "the first time to its end": lambda t, again: again and wp.launch(pull, N, [x, k]),
        "`pull` had another array": lambda t, again: wp.launch(pull, N, [k, x] if again else [x, k]),
        "another part": lambda t, again: wp.launch(pull, 5, [x[again:][:5], k[:5]]),
        "a new array with other values": lambda t, again: x.assign(drawn(N, seed=again)),
        "`copy_elements` had another array": replace_state,
        "they left other values": through_numpy,
    }


@pytest.mark.parametrize("difference", fickle_steps(None, None))
def test_a_step_that_does_something_else_is_an_error(difference):
    x, k, again = variable(drawn(N)), variable(drawn(N, seed=1)), 0
    step = fickle_steps(x, k)[difference]
    with wp.Tape() as tape:
        checkpoint(lambda t: step(t, again), 9)
    left, again = x.numpy().copy(), 1
    with pytest.raises(RuntimeError, match=f"did something else.*{difference}"):
        backward_from(tape, x)
    np.testing.assert_array_equal(x.numpy(), left)


@pytest.mark.cpu_only("it writes through a pointer")
@pytest.mark.parametrize("noise, column", [(1e-12, 0), (0.1, 0), (0.1, N - 1)])
def test_a_replay_divergence_counts_only_beyond_rounding(noise, column):
    x, rows = variable(drawn(N)), blank(500, N)
    with wp.Tape() as tape:
        checkpoint(lambda t: wp.launch(note, N, [x, rows, 200]), 1)
    ctypes.c_double.from_address(x.ptr + 8 * column).value += noise
    with pytest.raises(RuntimeError, match="other values") if noise > 1e-9 else contextlib.nullcontext():
        backward_from(tape, rows)
    np.testing.assert_array_equal(rows.numpy()[200], drawn(N) ** 2)


def test_an_array_that_leaves_its_step_cannot_lose_its_gradient_silently():
    x, frames = variable(drawn(N)), []
    with wp.Tape() as tape:
        checkpoint(lambda t: frames.append(wp.clone(x)), 4)
    with pytest.raises(RuntimeError, match=r"step 1 .* gradient of the first one"):
        backward_from(tape, frames[1])


def test_a_backward_pass_can_follow_one_that_was_interrupted():
    x, k, calls = variable(drawn(N)), variable(drawn(N, seed=1)), []

    def step(t):
        wp.launch(mix, N, [x, k, 0.1])
        calls.append(t)
        if len(calls) == 30:
            raise KeyboardInterrupt

    with wp.Tape() as tape:
        checkpoint(step, 20, snapshots=3)
    with pytest.raises(KeyboardInterrupt):
        backward_from(tape, x)
    tape.zero()
    backward_from(tape, x)
    found, x, k = k.grad.numpy(), variable(drawn(N)), variable(k.numpy())
    with wp.Tape() as tape:
        plain_loop(step, 20)
    backward_from(tape, x)
    np.testing.assert_array_equal(found, k.grad.numpy())


def test_a_broken_path_within_the_steps_is_warned_of():
    x, between = variable(drawn(N)), wp.zeros(N, dtype=wp.float64)
    with wp.Tape() as tape:
        checkpoint(lambda t: wp.launch(shifted, N, [between, x] if t % 2 else [x, between]), 4)
    with pytest.warns(wp.GradientWarning, match="`target` has no `requires_grad`"):
        backward_from(tape, x)


def test_mistakes():
    x = variable(drawn(N))
    with pytest.raises(ValueError, match="`snapshots` must be at least 1"):
        checkpoint(print, 5, 0)
    with pytest.raises(TypeError, match="`steps` must be an integer"):
        checkpoint(print, 2.5)
    with wp.Tape(), pytest.raises(RuntimeError, match="cannot write to the gradients"):
        checkpoint(lambda t: wp.launch(pull, N, [x, x.grad]), 2)
    with wp.Tape() as tape, pytest.raises(RuntimeError, match="inside the steps of a checkpoint"):
        checkpoint(lambda t: tape.reset(), 2)
    with pytest.raises(RuntimeError, match="ended with an error"):
        backward_from(tape, x)


def test_kernels_of_one_factory_are_told_apart():
    def pushing(gain):
        @wp.kernel
        def push(x: Reals, force: Reals):
            x[0] += wp.float64(gain) * force[0]

        return push

    x, force, current = variable([1]), variable([0]), [pushing(3.0)]
    with wp.Tape() as tape:
        wp.autograd.checkpoint(lambda t: wp.launch(current[0], 1, [x, force]), 2)
    current[0] = pushing(5.0)
    with pytest.raises(RuntimeError, match="other code"):
        tape.backward(x)


def test_steps_may_give_a_mesh_other_points():
    frames = [wp.array([(0, 0, h), (1, 0, h), (0, 1, h)], dtype=wp.vec3, requires_grad=True) for h in range(1, 7)]
    mesh, total = wp.Mesh(frames[0], wp.array([0, 1, 2], dtype=int)), wp.zeros(1, requires_grad=True)

    def step(t):
        wp.launch(add_height, 1, [mesh.id, total])
        mesh.points = frames[t + 1]

    with wp.Tape() as tape:
        wp.autograd.checkpoint(step, 5, snapshots=2)
    tape.backward(total)
    assert [frame.grad.numpy()[:, 2].sum() for frame in frames] == [2, 4, 6, 8, 10, 0]
    assert mesh.points.ptr == frames[-1].ptr


@pytest.mark.cpu_only("NumPy shares only the host's memory")
def test_large_arrays_that_steps_drop_are_reused_but_not_those_that_numpy_still_views():
    size = 20_000
    x = variable(drawn(size))
    seen = []

    def step(t):
        moved = blank(size)
        assert not moved.numpy().any()
        wp.launch(shifted, size, [x, moved])
        wp.copy(x, moved)
        if t == 2:
            seen.append((moved.numpy()[5:], moved.numpy()[5:].copy()))

    with wp.Tape() as tape:
        checkpoint(step, 9)
    backward_from(tape, x)
    assert len(seen) == 2
    for view, values in seen:
        np.testing.assert_array_equal(view, values)
