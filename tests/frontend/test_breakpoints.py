"""With `config.interpret`, `breakpoint()` stops a kernel in a frame that looks like the user's."""

import os
import subprocess
import sys

import numpy as np
import pytest

import treadle as wp

pytestmark = pytest.mark.cpu_only("a GPU cannot stop")
GRAVITY = 9.81


@wp.struct
class Body:
    mass: float
    path: wp.array[wp.vec2]


@wp.kernel
def cube(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    square = x[i] * x[i]
    if i > 0:
        breakpoint()
    y[i] = square * x[i] + square


BREAK_LINE = cube.func.__code__.co_firstlineno + 5


@pytest.fixture
def stops(monkeypatch):
    """The frames in which the debugger is called, each as its function, its line and its variables."""
    found = []

    def hook():
        frame = sys._getframe(1)
        assert frame.f_code.co_filename == __file__ and frame.f_globals["GRAVITY"] == GRAVITY
        found.append((frame.f_code.co_name, frame.f_lineno, dict(frame.f_locals)))

    monkeypatch.setattr(wp.config, "interpret", True)
    monkeypatch.setattr(sys, "breakpointhook", hook)
    return found


def test_threads_stop_in_order_and_only_in_the_forward_pass(stops):
    x = wp.array([1.0, 2.0, 3.0], dtype=float, requires_grad=True)
    y = wp.zeros_like(x)
    with wp.Tape() as tape:
        wp.launch(cube, 3, [x, y])
    assert y.list() == [2, 12, 36]
    tape.backward(grads={y: wp.ones(3)})
    assert x.grad.list() == [5, 16, 33]
    assert [(name, line, seen["i"], seen["square"], seen["y"].tolist()) for name, line, seen in stops] == [
        ("cube", BREAK_LINE, 1, 4, [2, 0, 0]),
        ("cube", BREAK_LINE, 2, 9, [2, 12, 0]),
    ]


def test_values_of_each_kind_in_a_function(stops):
    offset = 7

    @wp.func
    def look(body: Body, table: wp.array2d[int], missing: wp.array[float]):
        point, row, flag, half = body.path[1], table[1], body.mass > 1.0, wp.float16(body.mass) + wp.float16(0.5)
        local = wp.zeros(shape=2, dtype=int)
        for step in range(row[0]):
            local[1] += offset
            if step == 5:
                never = 1  # noqa: F841
            if flag:
                unused = wp.mat22(float(step))  # noqa: F841
        wp.breakpoint()
        return point[0] + float(half)

    @wp.kernel
    def outer(body: Body, table: wp.array2d[int]):
        look(body, table, wp.array(ptr=wp.uint64(0), shape=(0,), dtype=float))

    body = Body(2.0, wp.array([(1, 2), (3, 4)], dtype=wp.vec2))
    wp.launch(outer, 1, [body, wp.array([[0, 1], [2, 3]], dtype=int)])
    [(name, _, seen)] = stops
    assert name == "look" and "never" not in seen and seen["missing"] is None
    assert (seen["point"], seen["flag"], seen["half"], seen["offset"]) == (wp.vec2(3, 4), True, 2.5, 7)
    assert (seen["row"].tolist(), seen["local"].tolist(), seen["unused"]) == ([2, 3], [0, 14], wp.mat22(1.0))
    assert (seen["body"].mass, seen["body"].path.tolist()) == (2, [[1, 2], [3, 4]])


def test_a_breakpoint_changes_no_bit(stops):
    def results(is_stopped):
        @wp.kernel
        def residue(x: wp.array[float]):
            product = wp.sin(x[wp.tid()]) * x[wp.tid()]
            if wp.static(is_stopped):
                breakpoint()
            x[wp.tid()] = product - 0.5

        wp.launch(residue, 50, [x := wp.array(np.linspace(0.5, 1, 50), dtype=float)])
        return x.list()

    assert results(True) == results(False)
    assert len(stops) == 50


def test_a_kernel_with_tiles(stops):
    @wp.kernel
    def add_up(total: wp.array[int]):
        _, lane = wp.tid()
        part = wp.tile_sum(wp.tile(lane))
        first = part[0]
        breakpoint()
        total[lane] = first

    wp.launch_tiled(add_up, [1], [wp.zeros(3, dtype=int)], block_dim=3)
    assert [(seen["lane"], seen["first"]) for _, _, seen in stops] == [(0, 3), (1, 3), (2, 3)]


def test_an_exception_in_the_debugger_ends_the_launch(stops, monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", lambda: {}["quit"])
    y = wp.zeros(3)
    with pytest.raises(KeyError, match="quit"):
        wp.launch(cube, 3, [wp.ones(3), y])
    assert y.list() == [2, 0, 0]


def test_without_the_setting_the_error_names_it():
    with pytest.raises(wp.CompileError, match=rf"(?s)line {BREAK_LINE},.*wp\.config\.interpret = True"):
        wp.launch(cube, 1, [wp.ones(1), wp.zeros(1)])


SCRIPT = """
import treadle as wp

@wp.kernel
def stretch(x: wp.array[wp.vec2]):
    v = x[wp.tid()] * 2.0
    breakpoint()
    x[wp.tid()] = v

wp.config.interpret = True
wp.launch(stretch, 1, [x := wp.array([(3, 4)], dtype=wp.vec2)])
print("result", x.numpy().tolist())
"""


def test_pdb_shows_the_line_and_can_call_builtins(tmp_path):
    (script := tmp_path / "stretch.py").write_text(SCRIPT)
    commands = "p 'length', wp.length(v), x[0].tolist()\ncontinue\n"
    settings = os.environ | {"PYTHONBREAKPOINT": ""}
    run = subprocess.run([sys.executable, script], input=commands, env=settings, capture_output=True, text=True)
    assert "('length', 10.0, [3.0, 4.0])" in run.stdout and "result [[6.0, 8.0]]" in run.stdout, run.stderr
    assert "stretch.py(7)stretch()" in run.stdout or "stretch.py(8)stretch()" in run.stdout


@pytest.mark.parametrize(("function", "advice"), [(np.arcsin, "wp.asin"), (np.linalg.norm, "wp.length")])
def test_a_function_of_numpy_is_answered_with_its_builtin(function, advice):
    @wp.kernel
    def apply(x: wp.array[float]):
        x[0] = function(x[0])

    with pytest.raises(wp.CompileError, match=f"cannot run `numpy`. Use `{advice}`"):
        wp.launch(apply, 1, [wp.ones(1)])


def test_taichi_kernels_are_told_what_to_use():
    ti = wp.taichi
    ti.init(arch=ti.cpu)
    x = ti.field(float, 1)

    @ti.kernel
    def with_numpy():
        x[0] = np.sin(x[0])

    @ti.kernel
    def with_breakpoint():
        breakpoint()

    with pytest.raises(wp.CompileError, match=r"Use `ti\.sin`"):
        with_numpy()
    with pytest.raises(wp.CompileError, match="Use `print`"):
        with_breakpoint()


def test_dir_lists_the_lazy_names():
    assert {"Mesh", "autograd", "launch", "launch_tiled", "tile_bvh_query_aabb", "tile_sum"} <= set(dir(wp))
    assert all(hasattr(wp, name) for name in dir(wp))
