"""Kernels that treat the edges of a grid in many ways, against the same source run as Python on NumPy arrays."""

import random
import runpy

import numpy as np
import pytest

import treadle as wp


def random_index(pick, axis):
    own, size = f"{'ij'[axis]} + {pick([-9, -2, -1, 0, 1, 3])}", pick([f"x.shape[{axis}]", str((5, 32)[axis]), "n"])
    forms = [
        f"min(max({own}, 0), {size} - 1)",
        f"({own} + {size} + {size} + {size}) % {size}",
        f"({own} + 4 * {size}) % {size}",
        f"({own} + 32) & {(3, 31)[axis]}",
        f"({own} if 0 <= {own} and {own} < {size} else 0)",
        f"min({own}, {size} - 1) // 2" if "-" not in own else f"max({size} - 1 - {'ij'[axis]}, 0)",
        f"min({own}, {size} - 1)" if "-9" not in own else "-1",
    ]
    return pick(forms)


def random_body(seed):
    pick, lines = random.Random(seed).choice, ["total = 0.0"]
    for term in range(1, 5):
        left, right = pick(["i", "j", "j + 1", "j - i"]), pick(["0", "2", "19", "n", "x.shape[1] - 1"])
        test = f" {pick(['<', '<=', '==', '!=', '>', '>='])} ".join(pick([(left, right), (right, left)]))
        load = f"x[{random_index(pick, 0)}, {random_index(pick, 1)}]"
        lines += [f"if {pick([test, 'True'])}:", f"    total += {term}.0 * {load}"]
    return "\n    ".join([*lines, "out[i, j] = total"])


class Counter:
    """Stands for `x`. An element reads as the unit vector that picks it."""

    def __init__(self, shape):
        self.shape, self.units = shape, np.eye(shape[0] * shape[1]).reshape(*shape, -1)

    def __getitem__(self, index):
        return self.units[index]


def check(source, function, shape, n, tmp_path):
    (script := tmp_path / "edges.py").write_text(source)
    names, rows = runpy.run_path(str(script)), {}
    for i, j in np.ndindex(shape):
        names[function](Counter(shape), n, rows, i, j)
    matrix = np.array([np.broadcast_to(rows.get(at, 0), shape[0] * shape[1]) for at in np.ndindex(shape)])
    values, seed = np.random.default_rng(1).integers(-9, 9, (2, *shape)).astype(np.float32)
    x, out = wp.array(values, requires_grad=True), wp.zeros(shape, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(names["kernel"], shape, [x, n, out])
    tape.backward(grads={out: wp.array(seed)})
    np.testing.assert_array_equal(out.numpy().ravel(), matrix @ values.ravel(), source)
    np.testing.assert_array_equal(x.grad.numpy().ravel(), seed.ravel() @ matrix, source)


def source_for(body):
    heading = "import treadle as wp\n@wp.kernel\ndef kernel(x: wp.array2d[float], n: int, out: wp.array2d[float]):"
    return f"{heading}\n    i, j = wp.tid()\n    {body}\ndef python(x, n, out, i, j):\n    {body}\n"


def test_random_treatments_of_the_edges(program_seed, tmp_path):
    for variation in range(3):
        shape = 6, (32, 45, 67)[variation]
        check(source_for(random_body(3 * program_seed + variation)), "python", shape, 4 + variation, tmp_path)


@pytest.mark.parametrize("n", [3, 16, 21])
def test_a_grid_that_is_flattened_into_one_axis(n, tmp_path):
    body = """row, column = j // n, j % n
    if 0 < row < x.shape[1] // n - 1 and column > 0:
        out[i, j] = x[i, (row - 1) * n + column] + 2.0 * x[i, row * n + column - 1] + 3.0 * x[i, j + n]"""
    check(source_for(body), "python", (2, 150), n, tmp_path)


@wp.kernel
def beyond(x: wp.array[float], shift: int, out: wp.array[float]):
    i = wp.tid()
    if i + shift > 3:
        out[i] = x[i + shift]


@pytest.mark.parametrize("shift, thread", [(1, 99), (40, 60), (2**31 - 20, 0)])
def test_an_index_past_the_interior_is_still_checked(shift, thread):
    with pytest.raises(IndexError, match=f"thread {thread}\\)"):
        wp.launch(beyond, 100, [wp.zeros(100), shift, wp.zeros(100)])
