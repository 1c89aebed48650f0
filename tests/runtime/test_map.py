"""`map`, and the operators of arrays."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp


def floats(data):
    return wp.array(data, dtype=float, requires_grad=True)


def test_shapes_broadcast_and_gradients_add_up():
    def program(a, b):
        return wp.map(lambda x, y, k: wp.sin(x) * y + k, a, b, 0.5)

    check_gradient(program, lambda a, b: np.sin(a) * b + 0.5, floats([[0.1], [0.7]]), floats([1.0, 2.0, 3.0]))


def test_operators_are_differentiated_even_in_place():
    def program(a, b):
        c = 2.0 * a - b / a
        c *= -b
        return c**2.0

    check_gradient(program, program, floats([1.0, 2.0]), floats([0.5, -3.0]))


def test_several_results_go_to_the_given_arrays():
    def split(v):
        return wp.length(v), wp.normalize(v)

    out = [wp.zeros(1), wp.zeros(1, wp.vec2)]
    assert wp.map(split, wp.array([[0, 4]], dtype=wp.vec2), out=out) is out
    assert (out[0].list(), out[1].list()) == ([4.0], [wp.vec2(0, 1)])


def test_numbers_take_the_type_of_the_array():
    assert (wp.array([1.0], dtype=wp.float64) * 0.1).numpy()[0] == 0.1
    assert (wp.array([255], dtype=wp.uint8) + 2).numpy()[0] == 1


def test_a_lambda_is_compiled_again_only_if_what_it_reads_has_changed():
    def scaled(k, **options):
        return wp.map(lambda x: k * x, wp.ones(1), **options)

    assert [scaled(k).list() for k in (2.0, 3.0)] == [[2.0], [3.0]]
    assert scaled(2.0, return_kernel=True) is scaled(2.0, return_kernel=True)


class Settings:
    gain = 0.0


def test_a_lambda_sees_changes_within_what_it_reads():
    table, numbers, objects, vector = {"gains": [0.0]}, np.zeros(2, np.float32), [Settings()], wp.vec2()

    def gain():
        return table["gains"][0]

    @wp.func
    def scale(x: float):
        return x * table["gains"][0]

    functions = [
        lambda x: x * table["gains"][0],
        lambda x: x * numbers[1],
        lambda x: x * objects[0].gain,
        lambda x: x * vector[1],
        lambda x: x * wp.static(gain()),
        lambda x: scale(x),
        lambda x: sum([x * numbers[k] for k in range(2)]),
        lambda x: x * wp.static(Settings().gain),
    ]
    for value in (2.0, 3.0, 2.0):
        table["gains"][0] = numbers[1] = Settings.gain = vector[1] = value
        assert [wp.map(function, wp.ones(1)).list()[0] for function in functions] == [value] * len(functions)


def test_equal_containers_share_code_but_not_their_later_changes():
    def scaled(table, dtype, **options):
        return wp.map(lambda x: x * table["gain"], wp.ones(1, dtype), **options)

    first = {"gain": 7.0}
    assert scaled(first, float, return_kernel=True) is scaled({"gain": 7.0}, float, return_kernel=True)
    first["gain"] = 8.0
    assert scaled({"gain": 7.0}, wp.float64).list() == [7.0]


@pytest.mark.parametrize(
    "call, error, reason",
    [
        (lambda: wp.map(wp.sin, 1.0), ValueError, "at least one array"),
        (lambda: wp.zeros(2) + wp.zeros(3), ValueError, "cannot broadcast"),
        (lambda: wp.map(wp.sin, wp.zeros(2), out=wp.zeros(2, int)), TypeError, "`out`"),
        (lambda: wp.map("sin", wp.zeros(2)), TypeError, "expected a builtin"),
        (lambda: wp.zeros(2) + wp.zeros(2, int), wp.CompileError, "float32, int32"),
    ],
)
def test_mistakes_are_named(call, error, reason):
    with pytest.raises(error, match=reason):
        call()


def test_an_operand_that_overlaps_the_output_is_read_as_it_was():
    values = np.arange(1.0, 10.0).reshape(3, 3)
    matrix, row = wp.array(values, dtype=float), wp.array(values[0], dtype=float)
    matrix += matrix.transpose()
    row -= row[:1]
    assert matrix.numpy().tolist() == (values + values.T).tolist()
    assert row.list() == [0, 1, 2]
    wp.copy(row[::-1], row)
    assert row.list() == [2, 1, 0]


def test_builtins_map_over_arrays():
    def program(a, b):
        return wp.where(wp.isnan(b), 0.0, wp.atan2(wp.sin(a), x=2.0)) + wp.clamp(a, 0.0, b)

    check_gradient(
        program, lambda a, b: np.arctan2(np.sin(a), 2.0) + np.clip(a, 0.0, b), floats([0.1, 0.7]), floats([0.5])
    )
    assert wp.length(wp.array([[3.0, 4.0]], dtype=wp.vec2)).list() == [5.0]
    assert wp.len(floats([1.0, 2.0])) == 2
    with pytest.raises(wp.CompileError, match=r"no overload of `sin` takes the arguments \(int32\)"):
        wp.sin(wp.zeros(2, int))


def test_what_is_remembered_of_one_call_does_not_serve_another():
    a, b = floats([1.0, 2.0]), wp.array([3.0, 4.0], dtype=float)
    assert [(b * k).list() for k in (2.0, 3.0, 2, 3)] == [[6.0, 8.0], [9.0, 12.0]] * 2
    assert [(x + b).requires_grad for x in (b, a, b)] == [False, True, False]
    assert wp.map(wp.neg, a, out=b).list() == [-1.0, -2.0]
    with pytest.raises(wp.CompileError, match="no overload of `neg`"):
        wp.map(wp.neg, a, b)
    with pytest.raises(TypeError, match="unsupported operand"):
        a + "b"
