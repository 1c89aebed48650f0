import numpy as np
import pytest

import treadle as wp


def test_results_have_the_types_of_the_arguments():
    results = [wp.sqrt(4.0), wp.sqrt(wp.float64(4)), wp.sqrt(np.float16(4)), wp.abs(-2), wp.abs(wp.int8(-2))]
    assert results == [2] * 5 and list(map(type, results)) == [float, wp.float64, wp.float16, int, wp.int8]
    assert wp.abs(-(2**40)) == 2**40


def test_python_numbers_keep_their_digits_beside_float64():
    assert wp.vec2d(1, 3) * 0.1 == (0.1, 3 * 0.1)
    assert wp.uint8(250) + 10 == 4


def test_keywords_and_static_arguments():
    assert wp.clamp(high=2.0, x=5.0, low=1.0) == 2.0
    assert wp.transform_point(point=wp.vec3(1.0), xform=wp.identity(4)) == (1, 1, 1)
    assert [len(wp.identity(n)) for n in (2, 3, 2)] == [2, 3, 2]
    assert [type(wp.quat_identity(dtype)) for dtype in (None, wp.float64, float)] == [wp.quatf, wp.quatd, wp.quatf]
    assert wp.transform_identity(wp.float16) == (0, 0, 0, 0, 0, 0, 1)


def test_a_reference_changes_a_composite():
    xform = wp.transform()
    wp.transform_set_translation(p=wp.vec3(1, 2, 3), xform=xform)
    assert xform == (1, 2, 3, 0, 0, 0, 1)


def test_legacy_scalar_results(monkeypatch):
    monkeypatch.setattr(wp.config, "legacy_scalar_return_types", True)
    assert type(wp.sqrt(wp.float64(4))) is type(wp.vec2h()[0]) is float


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wp.dot(wp.vec3(), wp.vec3d()), wp.CompileError, r"`dot` takes the arguments \(vec3f, vec3d\)"),
        (lambda: wp.dot(a=wp.vec3(), b=1.0), wp.CompileError, "`dot`"),
        (lambda: wp.quat_identity(wp.int32), wp.CompileError, "float type"),
        (lambda: wp.int32(2) ** wp.int32(3), TypeError, "`pow`"),
        (lambda: wp.vec2i(1, 2) / 0, ZeroDivisionError, "division by zero"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
