"""Launches that are large enough to be shared out. Every sum is of whole numbers, so one lost add would show."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from running import target_for

import treadle as wp
from treadle.backends.cpu.pool import worker_count
from treadle.backends.cpu.target import compile_text, host, link

needs_posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


@pytest.fixture(params=[1, 2, 8])
def workers(request, monkeypatch):
    """A plan is remembered for its launch's size, so each test adds this number to its sizes."""
    monkeypatch.setenv("TREADLE_NUM_THREADS", str(request.param))
    worker_count.cache_clear()
    yield request.param
    worker_count.cache_clear()


def whole_numbers(*shape):
    return np.random.default_rng(3).integers(-3, 4, shape).astype(np.float32)


def backward(kernel, dim, inputs, out, seed):
    with wp.Tape() as tape:
        wp.launch(kernel, dim, inputs, [out])
    tape.backward(grads={out: wp.array(seed, dtype=out.dtype)})


@wp.kernel
def count_visits(visits: wp.array3d[int]):
    i, j, k = wp.tid()
    visits[i, j, k] += 1


@wp.kernel
def scatter(x: wp.array[wp.vec3], source: wp.array[int], target: wp.array[int], out: wp.array[wp.vec3]):
    i = wp.tid()
    wp.atomic_add(out, target[i], x[source[i]] * 2.0)


def check_scatter(count, bins):
    source, target = np.random.default_rng(count).integers(0, bins, (2, count), np.int32)
    values, seed = whole_numbers(2, bins, 3)
    x, out = wp.array(values, dtype=wp.vec3, requires_grad=True), wp.zeros(bins, dtype=wp.vec3, requires_grad=True)
    backward(scatter, count, [x, wp.array(source), wp.array(target)], out, seed)
    for actual, terms, places in ((out, values[source], target), (x.grad, seed[target], source)):
        expected = np.stack([np.bincount(places, 2 * column, bins) for column in terms.T], axis=1)
        np.testing.assert_array_equal(actual.numpy(), expected)


@pytest.mark.parametrize("shape", [(1, 1, 300_001), (37, 41, 203), (90_001, 2, 1), (3, 50_000, 2)])
def test_every_thread_runs_once(workers, shape):
    visits = wp.zeros((*shape[:1], shape[1] + workers // 2, shape[2]), dtype=int)
    wp.launch(count_visits, visits.shape, [visits])
    assert (visits.numpy() == 1).all()


@pytest.mark.parametrize("bins", [1, 37, 7001])
def test_scattered_adds_and_their_gradient(workers, bins):
    check_scatter(300_000 + workers, bins)


@wp.kernel
def stencil(x: wp.array2d[float], out: wp.array2d[float]):
    i, j = wp.tid()
    out[i, j] = x[i, j + 1] + 2.0 * x[i + 2, j + 1] + 3.0 * x[i + 1, j] + 4.0 * x[i + 1, j + 2]


@pytest.mark.parametrize("rows, columns", [(400, 333), (17, 9000), (40_000, 3)])
def test_the_gradient_of_a_stencil(workers, rows, columns):
    shape = rows + workers, columns
    x, seed = wp.zeros(np.add(shape, 2), dtype=float, requires_grad=True), whole_numbers(*shape)
    backward(stencil, shape, [x], wp.zeros(shape, dtype=float, requires_grad=True), seed)
    expected = np.zeros(x.shape)
    for weight, (down, right) in enumerate([(0, 1), (2, 1), (1, 0), (1, 2)], 1):
        expected[down : down + shape[0], right : right + shape[1]] += weight * seed
    np.testing.assert_array_equal(x.grad.numpy(), expected)


@wp.kernel
def running_sum(x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i + 1] = out[i] + x[i]


def test_threads_that_depend_on_each_other_run_in_order(workers):
    count = 100_000 + workers
    values, seed = whole_numbers(2, count + 1)
    x, out = wp.array(values[1:], requires_grad=True), wp.zeros(count + 1, requires_grad=True)
    backward(running_sum, count, [x], out, seed)
    np.testing.assert_array_equal(out.numpy()[1:], np.cumsum(values[1:]))
    np.testing.assert_array_equal(x.grad.numpy(), np.cumsum(seed[::-1])[-2::-1])


@wp.kernel
def take_tickets(x: wp.array[float], counter: wp.array[int], out: wp.array[float]):
    i = wp.tid()
    out[wp.atomic_add(counter, 0, 1)] = x[i]


def test_each_thread_gets_a_ticket_of_its_own_and_the_gradient_follows_it(workers):
    order = np.arange(100_000 + workers, dtype=np.float32)
    x, out = wp.array(order, requires_grad=True), wp.zeros(len(order), requires_grad=True)
    backward(take_tickets, len(order), [x, wp.zeros(1, dtype=int)], out, order)
    np.testing.assert_array_equal(x.grad.numpy()[out.numpy().astype(int)], order)


def test_a_failed_launch_leaves_nothing_in_the_private_buffers(workers):
    count = 300_000 + workers
    target = np.zeros(count, np.int32)
    target[-count // 3] = 37
    arrays = [wp.ones(37, dtype=wp.vec3), wp.zeros(count, dtype=int), wp.array(target), wp.zeros(37, dtype=wp.vec3)]
    with pytest.raises(IndexError, match="37"):
        wp.launch(scatter, count, arrays)
    check_scatter(count, 37)


def test_a_deterministic_launch_sums_as_one_worker_does(monkeypatch):
    monkeypatch.setattr(wp.config, "deterministic", wp.DeterministicMode.RUN_TO_RUN)
    random, count = np.random.default_rng(5), 400_000
    source, target = random.integers(0, 9, (2, count), np.int32)
    values, expected = random.random((9, 3), np.float32), np.zeros((9, 3), np.float32)
    np.add.at(expected, target, 2 * values[source])
    out = wp.zeros(9, dtype=wp.vec3)
    wp.launch(scatter, count, [wp.array(values, dtype=wp.vec3), wp.array(source), wp.array(target), out])
    np.testing.assert_array_equal(out.numpy(), expected)


@wp.kernel
def halve(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = x[wp.tid()] * 0.5


# Each flips the bits of the calling thread that flush subnormals, as `torch.set_flush_denormal` does.
FLIP_ON_X86 = """
define void @flip() {
  %room = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %room)
  %mode = load i32, ptr %room
  %flipped = xor i32 %mode, u0x8040
  store i32 %flipped, ptr %room
  call void @llvm.x86.sse.ldmxcsr(ptr %room)
  ret void
}
"""
FLIP_ON_ARM = """
define void @flip() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %flipped = xor i64 %mode, u0x1000000
  call void @llvm.aarch64.set.fpcr(i64 %flipped)
  ret void
}
"""


@pytest.mark.cpu_only("it sets a mode of the CPU")
def test_subnormals_survive_a_caller_that_flushes_them(workers):
    library = link(compile_text(FLIP_ON_X86 if host().is_x86 else FLIP_ON_ARM, host()), ["flip"], {})
    flip = ctypes.CFUNCTYPE(None)(library["flip"])
    values = np.full(300_000 + workers, 2e-38, np.float32)
    x, out = wp.array(values), wp.zeros(len(values))
    wp.launch(halve, len(x), [x, out])
    flip()
    try:
        wp.launch(halve, len(x), [x, out])
        still_flushes = not (values[:1] * np.float32(0.5)).view(np.uint32).any()
    finally:
        flip()
    assert still_flushes
    np.testing.assert_array_equal(out.numpy(), values * np.float32(0.5))


def test_python_threads_launch_and_differentiate_at_once(workers):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_scatter, [200_000 + workers] * 8, [11, 12] * 4))


@needs_posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_pool_of_its_own(workers):
    check_scatter(300_000 + workers, 37)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            check_scatter(300_000 + workers, 37)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@wp.kernel
def spin(forever: wp.array[int], out: wp.array[float]):
    i = wp.tid()
    x = float(i)
    while forever[i] != 0:
        x = wp.sin(x)
    out[i] = x


@needs_posix
@pytest.mark.parametrize("endless", [0, -1], ids=["first thread", "last thread"])
def test_ctrl_c_ends_an_endless_launch(workers, endless):
    count = 50_000 + workers
    forever, out = wp.zeros(count, dtype=int), wp.zeros(count, dtype=float)
    wp.launch(spin, count, [forever, out])
    forever.numpy()[endless] = 1
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            wp.launch(spin, count, [forever, out])
    finally:
        signal.signal(signal.SIGINT, handler)
    check_scatter(300_000 + workers, 37)


@pytest.mark.parametrize("value", ["0", "257", "many"])
def test_a_bad_number_of_workers_is_refused(value, monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", value)
    with pytest.raises(ValueError, match="TREADLE_NUM_THREADS"):
        worker_count.__wrapped__()


@pytest.mark.parametrize("level", ["avx2", "x86-64"])
def test_the_pool_at_a_lower_level_of_the_instruction_set(level):
    width = target_for(level).width
    script = f"import runpy; runpy.run_path({__file__!r})['check_scatter'](300_000, 7001)\n"
    script += "from treadle.backends.cpu.target import host; print(host().width)"
    settings = {"TREADLE_CPU": level, "TREADLE_NUM_THREADS": "3", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)) == width
