"""Vectors, workers and private buffers change nothing: random launches agree with one thread at a time, in order.

The kernels index two-dimensional views at random, and an output may be an input too.
"""

import random
import runpy

import numpy as np
import pytest

import treadle as wp
from treadle.backends.cpu.pool import worker_count
from treadle.runtime.devices.cpu import plans, schedules

SIDE = 48
SOURCE = """
import treadle as wp

@wp.kernel
def kernel(a: wp.array2d[{dtype}], b: wp.array2d[{dtype}], out: wp.array2d[{dtype}], table: wp.array[int], n: int):
    i, j = wp.tid()
    x = a[{0}] * wp.float64(0.3)
    for k in range({trips}):
        x += b[{1}] * wp.float64(0.1)
    if {condition}:
        x = wp.cw_mul(x, b[{2}]) if wp.static({is_vector}) else wp.sin(x) * b[{2}]
    {write}
"""


@pytest.fixture(autouse=True)
def eager_workers(monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", "4")
    monkeypatch.setattr(plans, "WORK_FOR_A_WORKER", 1)
    monkeypatch.setattr(schedules, "WORK_FOR_A_WORKER", 1)
    monkeypatch.setattr(schedules, "WORK_WORTH_MARKING", 0)
    monkeypatch.setattr(schedules, "WORK_TO_MERGE_A_BYTE", 0)
    worker_count.cache_clear()
    yield
    worker_count.cache_clear()


def random_source(rng, is_vector):
    def index(*more):
        rows = ["i", "i", "i + 1", "i - 1", "i + n", "n", "j", "i // 2", "table[i]", "-1 - i", *more]
        columns = ["j", "j", "j + 1", "j - 2", "0", "i", "(i + j) % 5", "table[j]", "n - j", *more]
        return f"{rng.choice(rows)}, {rng.choice(columns)}"

    own = rng.choice(["i, j", "i, j", "j, i", "i + n, j - 1", "i - 1, -1 - j"])
    writes = [f"out[{own}] = x", f"wp.atomic_add(out, {index()}, x * wp.float64(0.01))"]
    writes.append(f"{writes[1]}; wp.atomic_sub(out, {index()}, x * wp.float64(0.02))")
    return SOURCE.format(
        index(),
        index("k", "i + k"),
        index(),
        dtype="wp.vec3d" if is_vector else "wp.float64",
        is_vector=is_vector,
        trips=rng.choice(["0", "2", "n", "j % 3"]),
        condition=rng.choice(["n > 1", "i < j", "(i + j) % 3 == 0"]),
        write=rng.choice(writes),
    )


def run(path, seed, is_vector):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype, shape = (wp.vec3d, (2 * SIDE, 2 * SIDE, 3)) if is_vector else (wp.float64, (2 * SIDE, 2 * SIDE))
    memory = [wp.array(numbers.uniform(-0.5, 0.5, shape), dtype=dtype, requires_grad=True) for _ in range(3)]
    views = [
        lambda x: x,
        lambda x: x,
        lambda x: x[1:, :SIDE],
        lambda x: x[::2, ::2],
        lambda x: x[::-1, 3:],
        lambda x: x.transpose(),
    ]
    table, kernel = wp.array(numbers.integers(-5, SIDE, SIDE), dtype=int), runpy.run_path(str(path))["kernel"]
    with wp.Tape() as tape:
        for _ in range(3):
            arrays = [
                rng.choice(views)(x)
                for x in (rng.sample(memory, 3) if rng.random() < 0.6 else rng.choices(memory, k=3))
            ]
            wp.launch(kernel, rng.choice([(40, 37), (41, 2), (1, 35), (33, 16)]), [*arrays, table, rng.randrange(4)])
    tape.backward(grads={x: wp.array(numbers.uniform(-1, 1, shape), dtype=dtype) for x in memory})
    return [x.numpy() for x in memory] + [x.grad.numpy() for x in memory]


def test_a_launch_agrees_with_its_serial_run(program_seed, tmp_path, monkeypatch):
    is_vector = program_seed % 3 == 0
    (path := tmp_path / "kernel.py").write_text(random_source(random.Random(program_seed), is_vector))
    actual = run(path, program_seed, is_vector)
    monkeypatch.setattr(wp.config, "serial", True)
    np.testing.assert_allclose(actual, run(path, program_seed, is_vector), rtol=1e-9, atol=1e-9)
