"""A graph holds all the work of a checkpoint, in bounded memory, and each replay differentiates its own values."""

import ctypes
import functools

import numpy as np
import pytest
from checkpoint_programs import PROGRAMS, N, add_height, mix, plain_loop, pull
from gradients.support import STEP, Ints, Reals, drawn, integers, variable

import treadle as wp
from treadle.autograd import checkpoint
from treadle.runtime.commands.traces import Call, Nested


def graph_of(function):
    with wp.ScopedCapture() as capture:
        function()
    return capture.graph


def commands_of(trace):
    for command in trace.commands:
        yield command
        for body in command.bodies if isinstance(command, Nested) else ():
            yield from commands_of(body)


def slope(program, values, weights, directions):
    ahead, behind = (
        program(plain_loop, *(variable(v + step * d) for v, d in zip(values, directions))).numpy()
        for step in (STEP, -STEP)
    )
    return np.sum(weights * (ahead - behind)) / (2 * STEP)


@pytest.mark.parametrize("place, snapshots", [("same graph", None), ("same graph", 2), ("apart", 2), ("outside", 2)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_replay_can_be_differentiated_twice(program, place, snapshots):
    inputs, tape = [variable(drawn(N)), variable(drawn(N))], wp.Tape()
    with wp.ScopedCapture() as forward:
        with tape:
            output = program(functools.partial(checkpoint, snapshots=snapshots), *map(wp.clone, inputs))
        seed = wp.array(weights := drawn(*output.shape, seed=9), dtype=wp.float64)

        def backward():
            tape.zero()
            tape.backward(grads={output: seed})

        if place == "same graph":
            backward(), backward()
    graphs = [forward.graph, graph_of(backward)] if place == "apart" else [forward.graph]
    assert not any(isinstance(command, Call) for graph in graphs for command in commands_of(graph.trace))
    for replay in range(2):
        values, directions = drawn(2, N, seed=replay), drawn(2, N, seed=5)
        for given, value in zip(inputs, values):
            given.assign(value)
        wp.capture_launch(forward.graph)
        for _ in range(0 if place == "same graph" else 2):
            tape.zero()
            wp.capture_launch(graphs[1]) if place == "apart" else backward()
        found = sum(np.sum(given.grad.numpy() * direction) for given, direction in zip(inputs, directions))
        np.testing.assert_allclose(found, slope(program, values, weights, directions), rtol=1e-6)
        np.testing.assert_allclose(output.numpy(), program(plain_loop, *map(variable, values)).numpy(), rtol=1e-12)


def test_capturing_the_pass_of_an_ordinary_tape_leaves_its_snapshots_alone():
    def program(loop, x, k):
        loop(lambda t: wp.launch(mix, N, [x, k, 0.1]), 9)
        return x

    x, k, seed = variable(drawn(N)), variable(drawn(N, seed=1)), variable(np.ones(N))
    forward = graph_of(lambda: program(checkpoint, x, k))
    with wp.Tape() as tape:
        wp.capture_launch(forward)
    backward = functools.partial(tape.backward, grads={x: seed})
    graph = graph_of(backward)
    for run in (backward, lambda: wp.capture_launch(graph)):
        tape.zero()
        run()
        expected = slope(program, [drawn(N), drawn(N, seed=1)], 1, [0, 1])
        np.testing.assert_allclose(k.grad.numpy().sum(), expected, rtol=1e-6)


def test_jit_takes_a_snapshot_of_an_empty_array_as_zeros():
    def program(loop, _, k):
        x, force = k * (3.0 * k + 1.0), wp.empty_like(k)

        def step(t):
            wp.launch(pull, N, [x, force])
            wp.launch(mix, N, [x, force, 0.1])

        loop(step, 9)
        return x.sum()

    function = wp.jit(wp.value_and_grad(functools.partial(program, checkpoint, None)))
    for _ in range(2):
        found = function(variable(drawn(N)))[1].numpy().sum()
        np.testing.assert_allclose(found, slope(program, [drawn(N), drawn(N)], 1, [0, 1]), rtol=1e-6)


@wp.kernel(enable_backward=False)
def tick(clock: Reals):
    clock[wp.tid()] = wp.sqrt(clock[wp.tid()] + wp.float64(1))


@pytest.mark.filterwarnings("error::treadle.GradientWarning")
def test_a_constant_gets_no_tangent_from_room_that_is_used_again():
    x, clock = variable(drawn(N)), wp.zeros(N, wp.float64)

    def loss(k):
        checkpoint(lambda t: wp.launch(mix, N, [x, k, 0.1]) if t % 2 else wp.launch(tick, N, [clock]), 12, 2)
        return x.sum()

    k, direction, found = variable(drawn(N)), variable(np.ones(N)), []
    wp.capture_launch(graph_of(lambda: found.extend(wp.autograd.hvp(loss, [k], [direction]))))
    x.assign(drawn(N))
    np.testing.assert_allclose(found[0].numpy(), wp.autograd.hvp(loss, [k], [direction])[0].numpy(), rtol=1e-12)


@wp.kernel
def relax(x: Reals, k: Reals, t: int):
    i = wp.tid()
    for _ in range(3 + t % 2):
        x[i] += wp.float64(0.01) * wp.sin(x[i] * k[i])


def bytes_held_by(graph):
    commands = list(commands_of(graph.trace))
    memories = {region._memory for command in commands for region in (*command.reads(), *command.writes())}
    logs = {id(command.log) for command in commands if getattr(command, "log", None) is not None}
    return sum(memory.size for memory in memories), len(logs)


@pytest.mark.parametrize("kind", ["tape", "nested", "hvp"])
def test_memory_grows_with_the_root_of_the_steps(kind):
    x, k = variable(drawn(4096)), variable(drawn(4096))

    def step(t):
        if kind == "nested":
            checkpoint(lambda s: wp.launch(relax, len(x), [x, k, s]), 2)
        else:
            wp.launch(relax, len(x), [x, k, t])

    def held(steps):
        def loss():
            checkpoint(step, steps)
            return x.sum()

        def run():
            with wp.Tape() as tape:
                total = loss()
            tape.backward(total)

        return bytes_held_by(
            graph_of(run if kind != "hvp" else lambda: wp.autograd.hvp(lambda *_: loss(), [k], [wp.ones_like(k)]))
        )

    (few_bytes, few_logs), (many_bytes, many_logs) = held(16), held(144)
    assert many_bytes < 3 * few_bytes and 0 < many_logs <= 3 * few_logs


def test_launches_whose_loops_differ_in_length_share_no_log():
    x, k = variable(drawn(N)), variable(drawn(N, seed=1))

    def program(loop, x, k):
        loop(lambda t: wp.launch(relax, N, [x, k, t]), 9)
        return x

    def run():
        with wp.Tape() as tape:
            program(checkpoint, x, k)
        tape.backward(grads={x: wp.ones_like(x)})

    wp.capture_launch(graph_of(run))
    expected = slope(program, [drawn(N), drawn(N, seed=1)], 1, [0, 1])
    np.testing.assert_allclose(k.grad.numpy().sum(), expected, rtol=1e-6)


@wp.kernel
def add_unseen(x: Reals, address: wp.uint64):
    """It counts its runs in memory that no snapshot holds."""
    counter = wp.array(ptr=address, shape=(1,), dtype=wp.float64)
    counter[0] += wp.float64(1)
    x[0] *= counter[0]


@pytest.mark.parametrize("is_jitted", [False, True])
def test_steps_that_leave_other_values_are_an_error(is_jitted):
    x, counter = variable([1.0]), wp.zeros(1, dtype=wp.float64)

    def loss(x):
        checkpoint(lambda t: wp.launch(add_unseen, 1, [x, counter.ptr]), 4)
        return x.sum()

    function = wp.value_and_grad(loss)
    with pytest.raises(RuntimeError, match=r"steps 2 to 3 .* left other values"):
        wp.jit(function)(x) if is_jitted else wp.capture_launch(graph_of(lambda: function(x)))
        wp.synchronize()


@wp.kernel
def look_up(x: Reals, indices: Ints, total: Reals):
    total[0] += x[indices[0]]


@pytest.mark.cpu_only("a GPU goes on after a failure")
def test_a_backward_pass_that_fails_leaves_the_values_alone():
    x, k, total, indices = variable(drawn(N)), variable(drawn(N)), variable([0]), integers([0])

    def step(t):
        wp.launch(mix, N, [x, k, 0.1])
        wp.launch(look_up, 1, [x, indices, total])

    with wp.ScopedCapture() as forward, wp.Tape() as tape:
        checkpoint(step, 9)
    backward = graph_of(lambda: tape.backward(total))
    wp.capture_launch(forward.graph)
    left = wp.clone(x)
    ctypes.c_int32.from_address(indices.ptr).value = N
    with pytest.raises(IndexError):
        wp.capture_launch(backward)
    np.testing.assert_array_equal(x.numpy(), left.numpy())


def test_steps_may_give_a_mesh_other_points():
    frames = [wp.array([(0, 0, h), (1, 0, h), (0, 1, h)], dtype=wp.vec3, requires_grad=True) for h in range(1, 6)]
    mesh, total = wp.Mesh(frames[0], wp.array([0, 1, 2], dtype=int)), wp.zeros(1, requires_grad=True)

    def step(t):
        mesh.points = frames[t]
        wp.launch(add_height, 1, [mesh.id, total])

    def run():
        with wp.Tape() as tape:
            checkpoint(step, 5, snapshots=2)
        tape.backward(total)

    wp.capture_launch(graph_of(run))
    assert [frame.grad.numpy()[:, 2].sum() for frame in frames] == [2, 4, 6, 8, 10]
