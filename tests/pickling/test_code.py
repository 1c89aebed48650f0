"""Pickles of kernels and functions."""

import copy
import pickle
import subprocess
import sys
from typing import Any

import pytest

import treadle as wp
import treadle.taichi as ti


def through_a_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


@wp.func
def halved(x: float):
    return 0.5 * x


@wp.kernel
def halve(x: wp.array[Any]):
    x[wp.tid()] *= x.dtype(0.5)


@ti.kernel
def nothing():
    pass


@pytest.mark.parametrize("thing", [halved, halve, nothing, wp.sin, wp.tile_sum, wp.mesh_get])
def test_what_can_be_imported_is_pickled_by_name(thing):
    assert through_a_pickle(thing) is thing is copy.deepcopy(thing)
    assert copy.copy(thing) is not thing


def test_a_local_kernel_brings_what_it_names():
    Five, factor, offsets = wp.types.vector(5, float), 3.0, [1.0]

    @wp.func
    def rounded(x: float, scale: float = 2.0):
        return wp.round(x * scale)

    @wp.func_grad(rounded)
    def straight_through(x: float, scale: float, adjoint: float):
        wp.adjoint[x] += adjoint * rounded(1.0, scale)

    @wp.func
    def mul(a: wp.vec2, b: wp.vec2):
        return wp.cw_mul(a, b)

    @wp.kernel(name="local")
    def kernel(x: wp.array(dtype=wp.Float), y: wp.array[float]):
        pair = mul(wp.vec2(factor), wp.vec2(Five(rounded(x[0]))[4]))
        y[0] = halved(pair.x) + wp.static(offsets[0])

    offsets[0] = 100.0
    twin = through_a_pickle(kernel)
    x, y = wp.full(1, 1.2, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(twin, 1, [x, y])
    tape.backward(y)
    assert (twin.key, float(y), float(x.grad)) == ("local", 4.0, 3.0)
    assert through_a_pickle(rounded)(1.2) == 2.0


def test_a_kernel_is_shared_by_loads_only_while_it_means_the_same():
    def filling(value):
        @wp.kernel(enable_backward=False)
        def fill(x: wp.array[float]):
            x[0] = value

        return fill

    first, second, third = (through_a_pickle(filling(value)) for value in (1.0, 1.0, 2.0))
    x = wp.zeros(1)
    wp.launch(third, 1, [x])
    assert (first is second, float(x), first.option("enable_backward")) == (True, 2.0, False)


def test_overloads_and_the_kernels_of_maps():
    x = wp.ones(1, wp.float64)
    wp.launch(through_a_pickle(wp.overload(halve, [wp.array[wp.float64]])), 1, [x])
    wp.launch(through_a_pickle(wp.map(lambda a: wp.sqrt(a + a) + a, x, return_kernel=True)), 1, [x, x])
    assert float(x) == 1.5


def test_a_local_taichi_kernel_brings_its_fields():
    ti.init(arch=ti.cpu)
    total, root = ti.field(float, ()), ti.sqrt

    @ti.func
    def power(x, n: ti.template()):
        result = x
        if ti.static(n > 1):
            result *= power(x, n - 1)
        return result

    @ti.kernel
    def add(x: float, v: ti.math.vec2, n: ti.template() = 3):
        total[None] += power(root(x), n) + v.y

    twin_add, twin_total = through_a_pickle((add, total))
    twin_add(4.0, [0.0, 1.0])
    assert (twin_total[None], total[None]) == (9.0, 0.0)


SCRIPT = """
import joblib
import treadle as wp
import treadle.taichi as ti

Five = wp.types.vector(5, float)
ti.init(default_fp=ti.f64)
total = ti.field(float, ())


@wp.struct
class Settings:
    gain: float
    bias: Five


@wp.func
def scaled(x: float, settings: Settings):
    return settings.gain * x * x + settings.bias[4]


@wp.kernel
def apply(x: wp.array[float], settings: wp.array[Settings], y: wp.array[float]):
    y[0] = scaled(x[0], settings[0])


@ti.kernel
def add_a_third(x: int):
    total[None] += x / 3.0


def task(x, given):
    y = wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        for settings in (given, wp.array([Settings(1.0, Five(2.0))])):
            wp.launch(apply, 1, [x, settings, y])
    tape.backward(y)
    add_a_third(int(x))
    return x, given, total[None]


if __name__ == "__main__":
    given = wp.array([Settings(3.0)])
    for start in (0.0, 10.0):
        total[None] = start
        inputs = [wp.full(1, float(k), requires_grad=True) for k in range(3)]
        results = joblib.Parallel(2, batch_size=1)(joblib.delayed(task)(x, given) for x in inputs)
        for k, (x, settings, found) in enumerate(results):
            assert (float(x.grad), settings.dtype, found) == (2.0 * k, Settings, start + k / 3.0), (k, found)
"""


def test_joblib_sends_the_kernels_of_a_script_to_its_workers(tmp_path):
    pytest.importorskip("joblib")
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


@pytest.mark.parametrize("dtype", [wp.tile[wp.vec2, 4, 2], wp.tile[Any, Any]])
def test_the_type_of_a_tile_is_stored_by_its_constructor(dtype):
    assert through_a_pickle(dtype) is dtype
    assert b"treadle.tiles" not in pickle.dumps(dtype)


def test_the_annotation_of_an_ndarray_is_stored_without_its_attributes():
    annotation = ti.types.ndarray(ti.f64, 2, needs_grad=False, boundary="clamp")
    assert vars(through_a_pickle(annotation)) == vars(annotation)
    assert b"boundary" not in pickle.dumps(annotation)
