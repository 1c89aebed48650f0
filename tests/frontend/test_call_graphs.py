"""Call graphs with exponentially many paths compile in time that grows with their text, or are refused."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treadle as wp
from treadle.ir import calls

pytestmark = pytest.mark.timeout(120)

KERNEL = """
@wp.kernel(module="unique")
def run(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = {}
"""


@pytest.fixture
def define(tmp_path):
    def load(first, level, depth, last):
        """`level` is the text of function `k`, which may call `f{one}` and `f{two}`, the two before it."""
        levels = [level.format(k=k, one=k - 1, two=max(k - 2, 0)) for k in range(1, depth + 1)]
        imports = "import treadle as wp\nimport treadle.taichi as ti\n"
        (path := tmp_path / "graph.py").write_text("\n".join([imports, first, *levels, last]))
        return runpy.run_path(str(path))["run"]

    return load


CUBE = "@wp.func\ndef f0(x: float):\n    return x * x * x"
BRANCHING = "@wp.func\ndef f{k}(x: float):\n    if x > 0.0:\n        return f{one}(x - 1.0)\n    return f{two}(x + 2.5)"


def argument_of_the_cube(x, depth, second_step):
    while depth > 0:
        x, depth = (x - 1, depth - 1) if x > 0 else (x + 2.5, depth - second_step)
    return x


@pytest.mark.parametrize("second_step", [1, 2], ids=["a binary tree", "a Fibonacci tree"])
def test_values_and_derivatives_through_pure_functions(define, second_step):
    level = BRANCHING.replace("{two}", "{one}") if second_step == 1 else BRANCHING
    run = define(CUBE, level, 36, KERNEL.format("f36(x[wp.tid()])"))
    starts = [38.0, 5.25, -7.75]
    ends = np.array([argument_of_the_cube(start, 36, second_step) for start in starts])
    x, y = wp.array(starts, dtype=float, requires_grad=True), wp.zeros(3, requires_grad=True)

    def program():
        wp.launch(run, 3, [x, y])
        return y

    with wp.Tape() as tape:
        program()
    tape.backward(grads={y: wp.ones(3)})
    assert_allclose(y.numpy(), ends**3)
    assert_allclose(x.grad.numpy(), 3 * ends**2)
    [tangent] = wp.autograd.jvp(program, [x], [wp.ones(3)])
    assert_allclose(tangent.numpy(), 3 * ends**2)


def test_a_second_derivative_through_pure_functions(define):
    run = define(CUBE, BRANCHING.replace("{two}", "{one}"), 30, KERNEL.format("f30(x[0])"))
    x, y = wp.full(1, 34.0, requires_grad=True), wp.zeros(1, requires_grad=True)
    [product] = wp.autograd.hvp(lambda: wp.launch(run, 1, [x, y]), [x], [wp.ones(1)], y)
    assert product.list() == [6 * 4]


def test_forward_mode_keeps_apart_the_results_of_a_call(define):
    """A tangent of zero, in place of none, would meet the infinite slope of the square root."""
    first = "@wp.func\ndef f0(x: float, c: float):\n    return x * x, c"
    level = "@wp.func\ndef f{k}(x: float, c: float):\n"
    level += "    if x > 0.0:\n        return f{one}(x - 1.0, c)\n    return f{one}(x + 3.0, c)"
    last = "@wp.kernel\ndef run(x: wp.array[float], c: wp.array[float], y: wp.array[float]):\n"
    last += "    square, constant = f30(x[0], c[0])\n    y[0] = square + wp.sqrt(constant)"
    run, x, y = define(first, level, 30, last), wp.full(1, 34.0), wp.zeros(1)
    [tangent] = wp.autograd.jvp(lambda: wp.launch(run, 1, [x, wp.zeros(1), y]), [x], [wp.ones(1)], [y])
    assert tangent.list() == [2 * 4]


def test_a_large_function_that_returns_an_array(define):
    first = "@wp.func\ndef f0(x: float, a: wp.array[float]):\n    return x, a"
    level = "@wp.func\ndef f{k}(x: float, a: wp.array[float]):\n"
    level += "    if x > 0.0:\n        return f{one}(x - 1.0, a)\n    return f{one}(x + 3.0, a)"
    run = define(first, level, 9, KERNEL.format("f9(x[0], x)[1][1] + f9(x[1], x)[0]"))
    y = wp.zeros(1)
    wp.launch(run, 1, [wp.array([30.0, 20.0], dtype=float), y])
    assert y.list() == [20 + 11]


LOADS = "@wp.func\ndef f0(x: float, a: wp.array[float]):\n    return x * a[0]"
PASSES_AN_ARRAY = (
    "@wp.func\ndef f{k}(x: float, a: wp.array[float]):\n"
    "    if x > 0.0:\n        return f{one}(x - 1.0, a)\n    return f{one}(x + 2.5, a)"
)
RULE = "\n@wp.func_grad(f{k})\ndef rule{k}(x: float, d: float):\n    wp.adjoint[x] += d"


@pytest.mark.parametrize(
    "first, level, result",
    [
        (LOADS, PASSES_AN_ARRAY, "f40(x[0], x)"),
        (CUBE, BRANCHING + RULE, "f40(x[0])"),
        (CUBE, BRANCHING, "wp.tile_sum(wp.tile(f40(x[0])))[0]"),
    ],
    ids=["memory", "custom gradients", "tiles"],
)
def test_what_must_be_inlined_is_refused(define, first, level, result):
    run = define(first, level, 40, KERNEL.format(result))
    with pytest.raises(wp.CompileError, match="limit of 1,000,000 operations"):
        wp.launch(run, 1, [wp.ones(1), wp.ones(1)], block_dim=1)


def test_copies_that_were_put_off_are_made(define, monkeypatch):
    monkeypatch.setattr(calls, "MIN_DEFERRED_SIZE", 8)
    monkeypatch.setattr(wp.config, "cache_kernels", False)
    run = define(LOADS, PASSES_AN_ARRAY, 4, KERNEL.format("f4(x[1], x) + f4(x[2], x)"))
    x, y = wp.array([3.0, 9.0, -0.5], dtype=float, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(run, 1, [x, y])
    tape.backward(y)
    total = argument_of_the_cube(9.0, 4, 1) + argument_of_the_cube(-0.5, 4, 1)
    assert (y.list(), x.grad.list()) == ([3 * total], [total, 3, 3])


def test_taichi_refuses_calls_that_emit_nothing_new(define):
    first, level = "@ti.func\ndef f0(): pass", "@ti.func\ndef f{k}():\n    f{one}()\n    f{one}()"
    run = define(first, level, 40, "ti.init()\n@ti.kernel\ndef run(): f40()")
    with pytest.raises(wp.CompileError, match="limit of 50,000 inlined calls"):
        run()
