import copy
import ctypes
import pickle
from typing import Any

import numpy as np
import pytest

import treadle as wp
from treadle import types


def test_scalars_round_and_wrap():
    assert [wp.int8(200), wp.uint16(-1), wp.float16(0.1), wp.bfloat16(257.0)] == [-56, 65535, 0.0999755859375, 256]
    assert wp.float16(1e6) == wp.inf and wp.float32(-1e300) == -wp.inf
    assert (abs(wp.int8(-3)), round(wp.float64(1.26), 1), f"{wp.float64(1.5):.2f}") == (3, 1.3, "1.50")
    assert {wp.int8(1), 1.0, wp.float64(1)} == {1}


def test_constructors():
    assert wp.vec3() == (0, 0, 0) and wp.vec3(2) == (2, 2, 2) and wp.vec4(wp.vec3(1, 2, 3), 4) == (1, 2, 3, 4)
    assert wp.mat22((1, 2), (3, 4)) == wp.mat22(1, 2, 3, 4) == wp.mat22(np.array([[1, 2], [3, 4]]))
    assert wp.transform() == (0, 0, 0, 0, 0, 0, 1)
    assert wp.transform((1, 2, 3)) == wp.transform(p=(1, 2, 3)) == wp.transform_expand((1, 2, 3, 0, 0, 0, 1))
    source = wp.vec2h(1.5, -2)
    assert wp.vec2h.from_ptr(ctypes.addressof(source)) == (1.5, -2)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: wp.vec3(1, 2), ValueError, "vec3f holds 3 numbers, but was given 2"),
        (lambda: wp.vec3([]), ValueError, "was given 0"),
        (lambda: wp.vec3("1"), TypeError, "expected a number"),
        (lambda: wp.vec3(p=1), TypeError, "no part `p`"),
        (lambda: types.matrix((2, 3), float)(np.ones((3, 2))), TypeError, "rows with the lengths"),
        (lambda: types.vector(Any, float)(), TypeError, "generic"),
        (lambda: types.vector(3, "float"), TypeError, "scalar type"),
        (lambda: types.vector(-1, float), ValueError, "shape"),
        (lambda: wp.vec3()[3], IndexError, "out of bounds"),
        (lambda: wp.mat22()[0, 0, 0], IndexError, "3 indices"),
        (lambda: wp.vec2().z, AttributeError, "no part `z`"),
        (lambda: setattr(wp.vec2(), "z", 1), AttributeError, "no part `z`"),
        (lambda: wp.mat22().set_row(0, (1, 2, 3)), ValueError, "3 numbers to 2"),
        (lambda: wp.vec3.from_ptr(0), RuntimeError, "null"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("dtype", [wp.float16, wp.int64])
@pytest.mark.parametrize("key", [1, -1, (2, -1), np.s_[1:], np.s_[::-1, 1], np.s_[0, 1::2], np.s_[:2, 2:]])
def test_subscripts_follow_numpy(dtype, key):
    twin = np.arange(12).reshape(3, 4)
    matrix = types.matrix((3, 4), dtype)(twin)
    assert matrix[key] == twin[key] and getattr(matrix[key], "_shape_", ()) == twin[key].shape
    matrix[key] = twin[key] = -twin[key]
    assert matrix == twin


def test_rows_and_parts_write_through_but_copies_do_not():
    matrix, xform = wp.mat22(), wp.transform()
    matrix[1][0] = xform.p.y = xform.q.w = 5
    matrix.get_row(0)[0] = wp.mat22(matrix)[0, 1] = 7
    assert matrix == (0, 0, 5, 0) and xform == (0, 5, 0, 0, 0, 0, 5)


def test_a_failed_assignment_changes_nothing():
    vector = wp.vec3(1, 2, 3)
    with pytest.raises(TypeError):
        vector[:] = (7, 8, None)
    assert vector == (1, 2, 3) and vector != "abc" and vector != 1


def test_text_and_copies():
    assert (str(wp.mat22(1, 2, 3, 4)), repr(wp.vec2i(1, 2))) == ("[[1.0, 2.0],\n [3.0, 4.0]]", "vec2i([1, 2])")
    value = types.matrix((1, 5), wp.bfloat16)(1, 2, 3, 4, 5)
    for twin in (pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
        assert twin == value and type(twin) is type(value)


def test_questions_about_types():
    examples = {"int": 1, "float": wp.float16(1), "vector": wp.vec2(), "matrix": wp.mat22(), "quaternion": wp.quat()}
    examples |= {"transformation": wp.transform(), "array": wp.zeros(1)}
    for kind in examples:
        of_value, of_type = getattr(types, f"is_{kind}"), getattr(types, f"type_is_{kind}")
        for name, value in examples.items():
            assert of_value(value) == of_type(type(value)) == (name == kind)
            assert not of_value(type(value)) and not of_type(value)
    assert types.type_is_value(bool) and not types.type_is_scalar(bool)
    assert (types.type_size(wp.mat33), types.type_size(float), types.type_ctype(int)) == (9, 1, ctypes.c_int32)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="NumPy reads `__numpy_dtype__` from 2.4")
def test_scalar_types_are_numpy_dtypes():
    assert [np.dtype(dtype).name for dtype in (wp.bool, wp.uint8, wp.float16)] == ["bool", "uint8", "float16"]


def test_tiles_are_told_from_other_types():
    things = (wp.tile, wp.tile[float, 8], wp.array[float], wp.vec3)
    assert [wp.types.type_is_tile(thing) for thing in things] == [True, False, False, False]
    assert [wp.types.is_tile(thing) for thing in things] == [False, True, False, False]


def test_a_struct_may_name_a_module():
    @wp.struct(module="unique")
    class Pair:
        first: int

    assert Pair(3).first == 3


def test_numpy_numbers_scale_a_vector_and_types_can_be_pickled():
    assert wp.vec2(1, 2) * np.float64(2) == wp.vec2(2, 4) == wp.vec2(4, 8) / np.int64(2)
    assert pickle.loads(pickle.dumps(wp.types.vector(5, float))) is wp.types.vector(5, float)
