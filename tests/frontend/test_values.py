"""Constructors, conversions, tuples and structs."""

import struct

import numpy as np
import pytest

import treadle as wp


@wp.struct
class Packed:
    half: wp.float16
    flag: bool
    small: wp.int8
    word: wp.uint32


def test_generic_constructors_infer_their_types(results):
    def compute(out: wp.array[bool], x: wp.float64):
        out[0] = wp.vector(x, 2.0) == wp.vec2d(0.5, 2.0)
        out[1] = wp.types.vector(7, length=3) == wp.vec3i(7)
        out[2] = wp.matrix(1, 2, 3, 4, shape=(2, 2), dtype=float) == wp.mat22(1.0, 2.0, 3.0, 4.0)
        out[3] = wp.quaternion(wp.vec3d(x), 1.0) == wp.quatd(x, x, x, 1.0)
        out[4] = wp.transformation(p=wp.vec3d(x)) == wp.transformd(x, x, x, 0.0, 0.0, 0.0, 1.0)
        out[5] = wp.vector(length=2, dtype=wp.uint8) == wp.vec2ub(0)

    assert results(compute, 6, 0.5, dtype=bool) == [True] * 6


def test_generic_constructors_do_not_guess(refused):
    def mixed(x: float, i: int):
        wp.vector(x, i)  # here

    def shapeless():
        wp.matrix(1.0, 2.0)  # here

    refused(mixed, "must have one scalar type", 1.0, 1)
    refused(shapeless, "needs `shape")


def test_a_named_literal_keeps_its_digits_until_it_may_change(results):
    def compute(out: wp.array[wp.float64], n: int):
        x = 0.1
        out[0] = wp.float64(x)
        for k in range(n):
            out[1 + k] = wp.float64(x)
            x = 2.0

    assert results(compute, 3, 2, dtype=wp.float64) == [0.1, np.float32(0.1), 2]


def test_cast_keeps_the_bytes(results):
    def compute(out: wp.array[wp.uint64], packed: Packed, word: wp.uint64):
        out[0] = wp.cast(packed, wp.uint64)
        back = wp.cast(word, Packed)
        out[1] = wp.uint64(back.half == 2.0 and back.flag and back.small == -3 and back.word == 99)

    [word] = struct.unpack("Q", struct.pack("e?bI", 2.0, True, -3, 99))
    assert results(compute, 2, Packed(2.0, True, -3, 99), word, dtype=wp.uint64) == [word, 1]


def test_unpacking(results):
    def compute(out: wp.array[float], a: wp.array[float]):
        v = wp.vec4(*a[1:5:2], *wp.vec3(7.0, 8.0, 9.0)[1:])
        for k, x in enumerate(v):
            out[k] = x

    assert results(compute, 4, wp.array(np.arange(5.0), dtype=float)) == [1, 3, 8, 9]
    with pytest.raises(IndexError, match="index 3 is out of bounds for `a`"):
        results(compute, 4, wp.zeros(3))


def test_struct_fields_in_python():
    packed = Packed(word=7)
    assert (type(packed.half), type(packed.word), packed.small) == (wp.float16, int, 0)
    packed.small = 200
    assert packed.small == -56
    assert isinstance(packed.to("cpu"), Packed.cls)
    with pytest.raises(TypeError, match="field `word`"):
        packed.word = 1.5
    with pytest.raises(AttributeError, match="no field `other`"):
        packed.other = 1


def test_a_struct_that_is_defined_again_is_the_same_type():
    def make(dtype):
        @wp.struct
        class Box:
            content: dtype

        return Box

    box = make(float)
    assert make(wp.float32) is box
    assert make(int) is not box


def test_each_component_of_an_atomic_minimum_has_its_own_winner():
    @wp.kernel
    def bounds(points: wp.array[wp.vec3], box: wp.array[wp.vec3]):
        wp.atomic_min(box, 0, points[wp.tid()])
        wp.atomic_max(box, 1, points[wp.tid()])

    points = wp.array([[1, 5, 9], [2, 6, 7], [3, 4, 8]], dtype=wp.vec3, requires_grad=True)
    box = wp.array([[10, 10, 0], [0, 0, 0]], dtype=wp.vec3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(bounds, 3, [points, box])
    tape.backward(grads={box: wp.array([[1, 2, 3], [4, 5, 6]], dtype=wp.vec3)})
    assert points.grad.numpy().tolist() == [[1, 0, 6], [0, 5, 0], [4, 2, 0]]
    assert box.grad.numpy().tolist() == [[0, 0, 3], [0, 0, 0]]


def test_a_chain_does_not_compare_a_number_with_a_truth_value(refused):
    def compute(i: int, flag: bool):
        print(i == 1 == flag)  # here

    refused(compute, "chain compares int32 with bool", 1, True)


def test_a_subclass_of_a_vector_type_is_that_type(results):
    class Five(wp.types.vector(5, float)):
        """Only a name."""

    class Colour(wp.vec3):
        def brightness(self):
            return max(self)

    def compute(out: wp.array[float], fives: wp.array[Five], colour: Colour, plain: wp.vec3):
        chosen, mixed = Five(), Colour()
        if out[0] == 0.0:
            chosen, mixed = wp.max(fives[0], Five(2.0)), colour + plain
        out[0], out[1] = chosen[4], mixed.z

    fives, colour = wp.ones(1, Five), Colour(1, 2, 3)
    assert results(compute, 2, fives, colour, colour) == [2.0, 6.0]
    assert (fives.dtype, colour.brightness(), wp.dot(colour, wp.vec3(1.0))) == (Five, 3.0, 6.0)


@pytest.mark.parametrize("index", [wp.int64(2**32), wp.uint32(2**32 - 1), wp.int8(-4)])
def test_the_index_of_a_component_is_checked_in_its_own_type(index):
    with pytest.raises(IndexError, match=f"index {index} is out of bounds for vec3f"):
        wp.func(lambda v, k: v[k])(wp.vec3(), index)
