"""Branches and loops that a GPU decides, with `config.conditional_nodes`."""

import numpy as np
import pytest
from assembler import stack_size
from devices import gpu_name
from on_both import replay_as_one_graph

import treadle as wp
from treadle.backends.cpu.target import compile_text
from treadle.backends.cuda.conditions import setter_text
from treadle.backends.cuda.target import named_gpu
from treadle.optim.linear import LinearOperator, aslinearoperator, cg, cr
from treadle.runtime.devices.cuda import room
from treadle.sparse import bsr_from_triplets


@pytest.fixture
def nodes(gpu, request, monkeypatch):
    """It makes the GPU current. Only a test that asks for `driver` needs the emulation."""
    if gpu_name(request.config) == "emulated":
        monkeypatch.setattr(request.getfixturevalue("driver"), "version", 12_040)
    monkeypatch.setattr(wp.config, "conditional_nodes", True)
    with wp.ScopedDevice(gpu):
        yield


def graph_of(function):
    with wp.ScopedCapture() as capture:
        function()
    return capture.graph


@wp.kernel
def count_down(left: wp.array[int]):
    left[0] -= 1


@wp.kernel
def scale(rate: wp.array[float], x: wp.array[float]):
    x[wp.tid()] *= rate[wp.tid()]


def repeat(left, body):
    wp.capture_while(left, lambda: (body(), wp.launch(count_down, 1, [left])))


def powers(left, rate, x):
    repeat(left, lambda: wp.launch(scale, len(x), [rate, x]))


@wp.kernel
def inspect_number(n: wp.array[int], goes_on: wp.array[bool], is_odd: wp.array[int]):
    goes_on[0] = n[0] > 1
    is_odd[0] = n[0] % 2


@wp.kernel
def triple(n: wp.array[int], is_odd: wp.array[int], counts: wp.array[int]):
    n[0] = 3 * n[0] + 1
    is_odd[0] = 0
    counts[0] += 1


@wp.kernel
def halve(n: wp.array[int], is_even: wp.array[int], counts: wp.array[int]):
    n[0] //= 2
    is_even[0] = 1 - n[0] % 2
    counts[1] += 1


def collatz(start):
    """The counts of triplings, of halvings and of rounds. A tripling changes the condition of its own branch."""
    n, goes_on, is_odd, is_even, counts = wp.clone(start), wp.zeros(1, bool), *(wp.zeros(k, int) for k in (1, 1, 3))

    def halve_all():
        is_even.fill_(1)
        wp.capture_while(is_even, lambda: wp.launch(halve, 1, [n, is_even, counts]))

    def one_round():
        wp.capture_if(is_odd, lambda: wp.launch(triple, 1, [n, is_odd, counts]), halve_all)
        wp.launch(count_down, 1, [counts[2:]])
        wp.launch(inspect_number, 1, [n, goes_on, is_odd])

    wp.launch(inspect_number, 1, [n, goes_on, is_odd])
    wp.capture_while(goes_on, one_round)
    return counts


COLLATZ = {1: [0, 0, 0], 16: [0, 4, -1], 7: [5, 11, -10], 6: [2, 6, -5]}


def test_nested_branches_and_loops_are_one_graph(nodes, driver):
    start = wp.zeros(1, int)
    with wp.ScopedCapture() as capture:
        counts = collatz(start)
    wp.capture_launch(capture.graph)
    for number, expected in COLLATZ.items():
        start.fill_(number)
        replay_as_one_graph(driver, capture.graph)
        assert counts.list() == expected


def test_jit_waits_for_no_condition(nodes, driver):
    function = wp.jit(collatz)
    function(wp.ones(1, int))
    for number, expected in COLLATZ.items():
        start = wp.full(1, number, int)
        before = driver.waits, driver.calls["cuGraphLaunch"] + 1
        counts = function(start)
        assert (driver.waits, driver.calls["cuGraphLaunch"]) == before
        assert counts.list() == expected


@pytest.mark.parametrize(("version", "setting"), [(12_030, True), (12_040, False)])
def test_otherwise_python_decides(nodes, driver, version, setting):
    driver.version, wp.config.conditional_nodes = version, setting
    driver.calls.clear()
    assert wp.jit(collatz)(wp.full(1, 7, int)).list() == COLLATZ[7] and not driver.calls["cuGraphAddNode"]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(wp.int64, [0, 1 << 40]), (wp.int8, [0, -128]), (wp.float16, [-0.0, 6e-8]), (wp.float64, [-0.0, np.nan])],
)
def test_a_condition_is_any_number_and_a_side_may_be_missing(nodes, dtype, values):
    conditions, taken = wp.array([1, *values, 1], dtype), wp.zeros((2, 2), int)

    def branches():
        for k in range(2):
            wp.capture_if(conditions[k + 1 :], on_true=lambda k=k: taken[k, :1].fill_(1))
            wp.capture_if(conditions[k + 1 :], on_false=lambda k=k: taken[k, 1:].fill_(1))
        wp.capture_if(conditions), wp.capture_while(conditions[1:], lambda: None)

    wp.capture_launch(graph_of(branches))
    assert taken.numpy().tolist() == [[0, 1], [1, 0]]


@wp.kernel
def look_up(table: wp.array[int], left: wp.array[int]):
    left[0] = table[left[0]]


def test_a_failure_ends_the_loops_around_it(nodes):
    table, left = wp.array([0, 0, 1, 9], int), wp.full(1, 3, int)
    graph = graph_of(
        lambda: wp.capture_while(left, lambda: wp.capture_while(left, lambda: wp.launch(look_up, 1, [table, left])))
    )
    with pytest.raises(IndexError, match=r"index 9 is out of bounds(.|\n)*test_conditionals.py"):
        wp.capture_launch(graph), wp.synchronize()
    left.fill_(2)
    wp.capture_launch(graph)
    assert left.list() == [0]


def test_a_body_that_needs_python_still_runs(nodes):
    left, seen, x = wp.full(1, 3, int), wp.zeros(1, int, "cpu"), wp.ones(1)
    inner, rate = wp.zeros(1, int), wp.full(1, 2.0)
    wp.capture_launch(
        graph_of(lambda: repeat(left, lambda: (wp.copy(seen, left), wp.copy(inner, left), powers(inner, rate, x))))
    )
    assert (seen.list(), x.list()) == ([1], [2.0 ** (3 + 2 + 1)])


@wp.kernel
def add_up(x: wp.array[wp.float16], total: wp.array[wp.float16]):
    total[0] += x[wp.tid()]


def test_a_body_has_scratch_and_pinned_copies(nodes):
    left, x, host = wp.full(1, 3, int), wp.array(np.arange(4.0), float), wp.zeros(4, device="cpu", pinned=True)
    halves, total = wp.full(8192, 0.25, wp.float16), wp.zeros(1, wp.float16)

    def body():
        wp.copy(x[::-1], x), wp.copy(host, x), wp.launch(add_up, len(halves), [halves, total])

    wp.capture_launch(graph_of(lambda: repeat(left, body)))
    assert host.numpy().tolist() == [3, 2, 1, 0] and total.list() == [3 * 2048]


@wp.kernel
def sines(x: wp.array[float], trips: wp.array[int], total: wp.array[float]):
    v = x[wp.tid()]
    for _ in range(trips[0]):
        v = wp.sin(v)
    total[0] += v


def test_the_pages_of_a_body_start_cold_and_grow(nodes, driver, monkeypatch):
    monkeypatch.setattr(room, "SPARE_BYTES", 0)
    monkeypatch.setattr(room, "SPARE_FOR_A_THREAD", 0)
    left, trips, x, slopes = wp.zeros(1, int), wp.zeros(1, int), wp.full(3, 0.7), wp.zeros(3)

    def loss(x):
        wp.launch(sines, 3, [x, trips, total := wp.zeros(1)])
        return total

    def twice():
        left.fill_(2), slopes.zero_()
        repeat(left, lambda: wp.copy(slopes, slopes + wp.value_and_grad(loss)(x)[1]))

    graph, values = graph_of(twice), [0.7]
    driver.calls.clear()
    for count in (20, 20, 30, 45, 67, 100, 150, 150):
        trips.fill_(count)
        wp.capture_launch(graph)
        while len(values) < count:
            values.append(np.sin(values[-1]))
        np.testing.assert_allclose(slopes.numpy(), 2 * np.prod(np.cos(values)), rtol=1e-4)
    assert driver.calls["cuGraphAddNode"] > 1
    wp.capture_launch(graph)
    replay_as_one_graph(driver, graph)


def test_a_tape_follows_a_replay(nodes):
    left, rate, x = wp.zeros(1, int), *(wp.full(1, 2.0, requires_grad=True) for _ in range(2))
    graph = graph_of(lambda: powers(left, rate, x))
    for count in (3, 0, 2):
        left.fill_(1), x.fill_(1.0), wp.capture_launch(graph)
        left.fill_(count)
        with wp.Tape() as tape:
            wp.capture_launch(graph)
        tape.backward(x)
        assert (x.list(), rate.grad.list()) == ([2.0 ** (count + 1)], [count * 2.0**count])
        tape.zero()


@pytest.mark.parametrize("count", [0, 2])
def test_a_tape_keeps_what_a_later_replay_overwrites(nodes, count):
    left, two, rate, x = wp.full(1, count, int), wp.full(1, 2.0), wp.full(1, 3.0), wp.ones(1, requires_grad=True)
    graph = graph_of(lambda: powers(left, two, rate))
    with wp.Tape() as tape:
        y = x * rate
    wp.capture_launch(graph)
    tape.backward(y)
    assert (x.grad.list(), rate.list()) == ([3.0], [3.0 * 2**count])


def test_another_librarys_capture_is_left_whole(nodes, gpu):
    from capturing import TheirGraph, new_stream

    left, rate, x = wp.full(1, 2, int), wp.full(1, 2.0), wp.ones(1)
    graph, stream = graph_of(lambda: powers(left, rate, x)), wp.Stream(gpu, cuda_stream=new_stream())
    wp.capture_launch(graph)
    with TheirGraph().capturing(stream.cuda_stream) as theirs, wp.ScopedStream(stream):
        with pytest.raises(RuntimeError, match="cannot read a GPU's memory while another library"):
            wp.capture_launch(graph)
        wp.launch(scale, 1, [rate, x])
    theirs.replay(), theirs.destroy()
    assert x.list() == [8.0]


SIZE = 12
LAPLACIAN = 2 * np.eye(SIZE) - np.eye(SIZE, k=1) - np.eye(SIZE, k=-1)
LOAD = np.arange(SIZE) ** 2.0


def dense(values):
    return wp.array(values, wp.float64)


def sparse(values):
    rows, columns = np.nonzero(values)
    return bsr_from_triplets(SIZE, SIZE, wp.array(rows, int), wp.array(columns, int), dense(values[rows, columns]))


def matrix_free(values):
    inner = aslinearoperator(dense(values))
    return LinearOperator(inner.shape, wp.float64, inner.device, lambda *args: inner.matvec(*args))


@pytest.mark.parametrize(("solver", "kind"), [(cg, sparse), (cg, matrix_free), (cr, dense)])
def test_a_solve_is_one_graph_and_waits_for_nothing(nodes, driver, solver, kind):
    A, M, b = kind(LAPLACIAN), dense(np.full(SIZE, 0.5)), dense(np.full(SIZE, np.nan))

    def solve(b):
        solver(A, b, x := wp.zeros_like(b), tol=1e-10, maxiter=50, M=M, check_every=4)
        return x

    compiled = wp.jit(solve)
    with wp.ScopedCapture() as capture:
        x = solve(b)
    compiled(b), wp.capture_launch(capture.graph)
    b.assign(LOAD)
    replay_as_one_graph(driver, capture.graph)
    before = driver.waits, driver.calls["cuGraphLaunch"] + 1
    y = compiled(b)
    assert (driver.waits, driver.calls["cuGraphLaunch"]) == before
    np.testing.assert_allclose([x.numpy(), y.numpy()], [np.linalg.solve(LAPLACIAN, LOAD)] * 2, rtol=1e-9)


SOLVES = {
    "too few iterations": (LAPLACIAN, LOAD, 0.0, {"maxiter": 7, "check_every": 3}),
    "squares": (LAPLACIAN, LOAD, 0.0, {"atol": 1e-3, "maxiter": 5, "check_every": 0}),
    "solved already": (np.eye(SIZE), 1.0, 1.0, {"tol": 1e-3}),
    "no load": (LAPLACIAN, 0.0, LOAD, {"tol": 0.1, "check_every": 1}),
    "stalled": (np.zeros((SIZE, SIZE)), LOAD, 0.0, {"maxiter": 50, "check_every": 2}),
    "not finite": (LAPLACIAN * np.nan, LOAD, 0.0, {}),
    "grown on the way": (np.diag([1.0, -1.000001] * 6), 1.0, 0.0, {"tol": 1e-13, "maxiter": 50, "check_every": 1}),
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_solve_ends_where_it_does_on_the_cpu(nodes, driver, name):
    def outcome(matrix, load, start, options):
        A, b, x = dense(matrix), dense(np.zeros(SIZE) + load), dense(np.zeros(SIZE) + start)
        with wp.ScopedCapture() as capture:
            results = cg(A, b, x, **options)
        wp.capture_launch(capture.graph)
        return np.concatenate([each.numpy() for each in (*results, x)])

    with wp.ScopedDevice("cpu"):
        expected = outcome(*SOLVES[name])
    driver.calls.clear()
    np.testing.assert_allclose(outcome(*SOLVES[name]), expected, rtol=1e-7, atol=1e-7)
    assert driver.calls["cuGraphLaunch"] == 1


def test_a_gradient_passes_only_through_a_solve_that_has_converged(nodes):
    A = dense(LAPLACIAN)
    expected = np.linalg.solve(LAPLACIAN, np.ones(SIZE))

    def loss(b, maxiter):
        cg(A, b, x := wp.zeros_like(b), tol=1e-10, maxiter=maxiter)
        return x.sum()

    function = wp.jit(wp.value_and_grad(loss))
    with pytest.raises(RuntimeError, match="after 3 iterations has not converged"):
        function(dense(LOAD), 3)
    value, gradient = function(dense(LOAD), 50)
    np.testing.assert_allclose([*value.numpy(), *gradient.numpy()], [expected @ LOAD, *expected], rtol=1e-8)


@pytest.mark.parametrize(("dtype", "is_loop"), [(wp.int32, True), (wp.float16, False)])
def test_the_kernel_that_sets_a_condition_assembles(dtype, is_loop):
    ptx = compile_text(setter_text(dtype, is_loop), named_gpu("sm_75"), assembly=True)
    assert ".extern .func cudaGraphSetConditional" in ptx
    assert [stack_size(ptx, arch) for arch in ("sm_75", "sm_90", "sm_120")] == [0, 0, 0]
