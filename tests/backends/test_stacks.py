"""Kernels that need more stack than their caller has. Each test runs in a process of its own, in case it crashes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treadle as wp
from treadle.backends.cpu.target import host

LENGTH = 16_000
Big = wp.types.matrix((40, 40), wp.float64)


@wp.func
def look_up(x: float, k: int):
    table = wp.zeros(shape=LENGTH, dtype=float)
    for j in range(LENGTH):
        table[j] = x * float(j)
    return table[k]


@wp.kernel
def look_up_all(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = look_up(x[i], i)


def local_arrays():
    x, y = wp.full(512, 2.0, requires_grad=True), wp.zeros(512, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(look_up_all, 512, [x, y])
    tape.backward(grads={y: wp.ones(512)})
    assert_allclose([y.numpy(), x.grad.numpy()], [2 * np.arange(512), np.arange(512)])


def a_call_from_python():
    assert look_up(3.0, 5) == 15


@wp.kernel
def transpose_tile(x: wp.array2d[float], y: wp.array2d[float]):
    tile = wp.tile_load(x, shape=(256, 256))
    wp.tile_store(y, wp.tile_transpose(tile) + tile)


def tiles():
    x, y = np.random.default_rng(0).random((256, 256), np.float32), wp.zeros((256, 256))
    wp.launch_tiled(transpose_tile, 1, [wp.array(x), y], block_dim=64)
    assert_allclose(y.numpy(), x + x.T)


@wp.kernel
def cube(x: wp.array[Big], y: wp.array[Big]):
    i = wp.tid()
    y[i] = x[i] @ x[i] @ x[i]


def large_matrices():
    x, y = np.random.default_rng(0).random((32, 40, 40)), wp.zeros(32, dtype=Big)
    wp.launch(cube, 32, [wp.array(x, dtype=Big), y])
    assert_allclose(y.numpy(), x @ x @ x)


def a_failed_check():
    with pytest.raises(IndexError, match="index 9 is out of bounds for `y`"):
        wp.launch(look_up_all, 10, [wp.ones(10), wp.zeros(9)])


def on_a_small_thread(name):
    # Other versions of Python need more for themselves, and Linux on Arm allows no less than 128 KiB.
    is_frugal = (3, 11) <= sys.version_info < (3, 14) and not host().is_arm
    threading.stack_size((64 if is_frugal else 128) * 1024)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(globals()[name]).result()


def run_apart(call):
    script = f"import runpy; runpy.run_path({__file__!r})['{call[0]}'](*{call[1:]})"
    settings = {"TREADLE_NUM_THREADS": "3", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True, timeout=280)


@pytest.mark.parametrize("name", ["local_arrays", "a_call_from_python", "tiles", "large_matrices", "a_failed_check"])
def test_a_thread_with_a_small_stack(name):
    run_apart(["on_a_small_thread", name])


@wp.kernel
def reverse_tiles(x: wp.array3d[float], y: wp.array3d[float]):
    a, b = wp.tile_load(x[0], shape=(50, 1024)), wp.tile_load(x[1], shape=(50, 1024))
    c, d = wp.tile_load(x[2], shape=(50, 1024)), wp.tile_load(x[3], shape=(50, 1024))
    e, f = wp.tile_load(x[4], shape=(50, 1024)), wp.tile_load(x[5], shape=(50, 1024))
    g, h = wp.tile_load(x[6], shape=(50, 1024)), wp.tile_load(x[7], shape=(50, 1024))
    for k in range(8):
        wp.tile_store(y[k], (h, g, f, e, d, c, b, a)[k])


def the_largest_tiles():
    x, y = np.random.default_rng(0).random((8, 50, 1024), np.float32), wp.zeros((8, 50, 1024))
    wp.launch_tiled(reverse_tiles, 1, [wp.array(x), y], block_dim=64)
    assert_allclose(y.numpy(), x[::-1])


def test_the_main_thread_whose_stack_is_small_on_windows():
    run_apart(["the_largest_tiles"])


@wp.kernel
def spin(forever: wp.array[int], y: wp.array[float]):
    while forever[0] != 0:
        y[wp.tid()] = look_up(y[wp.tid()], forever[0])


def interrupt_with_little_stack():
    import resource

    forever, y = wp.zeros(1, dtype=int), wp.zeros(64)
    resource.setrlimit(resource.RLIMIT_STACK, (512 * 1024, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    wp.launch(spin, 64, [forever, y])
    forever.fill_(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        wp.launch(spin, 64, [forever, y])
    local_arrays()


@pytest.mark.skipif(sys.platform != "linux", reason="needs to shrink the main thread's stack")
def test_ctrl_c_ends_a_launch_that_has_moved_to_another_thread():
    run_apart(["interrupt_with_little_stack"])
