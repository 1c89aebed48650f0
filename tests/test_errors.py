"""Errors point at the user's code, and the next launch works."""

from pathlib import Path

import numpy as np
import pytest

import treadle as wp


def assert_points_at(error, marked):
    """The message ends its trail with a line of this file, and carets under `marked`."""
    lines = str(error).splitlines()
    last = max(k for k, line in enumerate(lines) if line.strip() and not line.strip(" ^"))
    heading, text, carets = lines[last - 2 : last + 1]
    assert f'File "{__file__}"' in heading
    number = int(heading.split(", line ")[1].split(",")[0])
    assert Path(__file__).read_text("utf-8").splitlines()[number - 1].strip() == text.strip()
    assert text[carets.index("^") : len(carets)] == marked


def mixed_precision(x: wp.array[float]):
    größe = wp.float64(2.0)
    x[0] = float(größe) + (wp.vec3(x[0]) * größe)[0]


def unknown_name(x: wp.array[float]):
    x[0] = 1.0 + missing  # noqa: F821


def no_such_overload(x: wp.array[float]):
    x[0] = 2.0 * wp.dot(wp.vec3(), wp.vec2())


def float_as_index(x: wp.array[float]):
    x[0] = x[x[1]]


@wp.func
def last_of(v: wp.vec2):
    return v.z


def mistake_in_a_callee(x: wp.array[float]):
    x[0] = last_of(wp.vec2())


@pytest.mark.parametrize(
    "function, marked, words",
    [
        (mixed_precision, "wp.vec3(x[0]) * größe", ["vec3f", "float64"]),
        (unknown_name, "missing", ["`missing`"]),
        (no_such_overload, "wp.dot(wp.vec3(), wp.vec2())", ["dot", "vec3f", "vec2f"]),
        (float_as_index, "x[x[1]]", ["float32"]),
        (mistake_in_a_callee, "v.z", ["vec2f", "x[0] = last_of(wp.vec2())"]),
    ],
)
def test_a_mistake_is_reported_with_its_place_and_its_types(function, marked, words):
    kernel = wp.kernel(function)
    for _ in range(2):
        with pytest.raises(wp.CompileError) as caught:
            wp.launch(kernel, 1, [wp.zeros(2)])
        assert_points_at(caught.value, marked)
        assert all(word in str(caught.value) for word in words)


@wp.kernel
def shifted(x: wp.array[float], shift: int, out: wp.array[float]):
    i = wp.tid()
    out[i + shift] = x[i]


@pytest.mark.parametrize("shift, index", [(1, 40), (-41, -41), (2**31 - 1, 2**31 - 1)])
def test_a_store_out_of_bounds_raises_and_writes_nothing_outside(shift, index):
    x, memory = wp.ones(40), wp.zeros(120)
    with pytest.raises(IndexError, match=f"(?s){index}.*40.*shifted") as caught:
        wp.launch(shifted, 40, [x, shift, memory[40:80]])
    assert_points_at(caught.value, "out[i + shift]")
    wp.launch(shifted, 40, [x, 0, memory[40:80]])
    np.testing.assert_array_equal(memory.numpy(), np.repeat([0, 1, 0], 40))


def test_negative_indices_count_from_the_end():
    x, out = wp.array(np.arange(40), dtype=float), wp.zeros(40)
    wp.launch(shifted, 40, [x, -5, out])
    np.testing.assert_array_equal(out.numpy(), np.roll(x.numpy(), -5))


def test_each_axis_is_checked_by_itself():
    @wp.kernel
    def past_the_row(x: wp.array2d[float]):
        i, j = wp.tid()
        x[i, j] = x[0, i * j]

    with pytest.raises(IndexError, match=r"thread \(2, 2\)") as caught:
        wp.launch(past_the_row, (3, 3), [wp.zeros((3, 3))])
    assert_points_at(caught.value, "x[0, i * j]")


def test_a_wrong_argument_names_the_kernel_and_both_types():
    with pytest.raises((TypeError, RuntimeError)) as caught:
        wp.launch(shifted, 1, [wp.zeros(1, dtype=wp.float64), 0, wp.zeros(1)])
    assert all(word in str(caught.value) for word in ("shifted", "`x`", "float32", "float64"))


def test_a_kernel_whose_source_python_has_not_kept():
    exec("@wp.kernel\ndef lost(x: wp.array[float]):\n    x[0] = 1.0", names := {"wp": wp, "__name__": __name__})
    with pytest.raises(wp.CompileError, match="cannot find the source of `lost`"):
        wp.launch(names["lost"], 1, [wp.zeros(1)])
