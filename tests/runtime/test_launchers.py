"""A launch that is like an earlier one takes a native way, and must come to just what the first would have."""

import gc
import sys
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from gradients.support import Reals, variable

import treadle as wp
from treadle.runtime.kernels.forms import MAX_FORMS

WARM = 3
"""Launches, after which the native way is taken."""


@wp.kernel
def scale(x: wp.array[float], factor: float, shift: int, y: wp.array[float]):
    i = wp.tid()
    y[i] = factor * x[i] + float(shift)


@wp.kernel
def square(x: Reals, y: Reals):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def sine(x: Reals, y: Reals):
    i = wp.tid()
    y[i] = wp.sin(x[i])


@wp.kernel
def pick(x: Reals, index: int, y: Reals):
    y[wp.tid()] = x[index]


def warmed():
    x, y = wp.ones(4), wp.zeros(4)
    for _ in range(WARM):
        wp.launch(scale, 4, [x, 2.0, 1], [y])
    return x, y


@pytest.mark.parametrize("kind", [complex, np.complex64])
def test_a_complex_number_is_no_float(kind):
    x, y = warmed()
    with pytest.raises(TypeError, match="`factor`"):
        wp.launch(scale, 4, [x, kind(2j), 1], [y])


def storing(dtype):
    @wp.kernel
    def store(flag: wp.int8, value: dtype, out: wp.array[dtype]):
        if flag == wp.int8(-3):
            out[0] = value

    return store


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_arrive_whole(name):
    dtype, limits = getattr(wp, name), np.iinfo(name)
    store, out = storing(dtype), wp.zeros(1, dtype=dtype)
    for value in [1] * WARM + [limits.min, limits.max, limits.max // 2 + 1, True, np.int16(7), dtype(9)]:
        wp.launch(store, 1, [-3, value, out])
        assert out.numpy()[0] == int(value)


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
def test_floats_arrive_rounded(name):
    dtype = getattr(wp, name)
    store, out = storing(dtype), wp.zeros(1, dtype=dtype)
    for value in [1.0] * WARM + [0.1, -np.inf, 3, np.float32(0.3), np.float64(0.7), dtype(1.5)]:
        wp.launch(store, 1, [-3, value, out])
        assert out.numpy()[0] == np.dtype(name).type(float(value))


def test_bools_arrive():
    store, out = storing(bool), wp.zeros(1, dtype=bool)
    for value in [True] * WARM + [False, np.True_, wp.bool(False), True]:
        wp.launch(store, [1], [-3, value, out])
        assert out.numpy()[0] == bool(value)


class Impostor:
    __class__ = wp.array


BAD_ARRAYS = {
    "number": lambda: 1.0,
    "text": lambda: "x",
    "bytes": lambda: bytes(64),
    "list": lambda: [1.0] * 4,
    "dtype": lambda: wp.ones(4, dtype=int),
    "dimensions": lambda: wp.ones((4, 4)),
    "annotation": lambda: wp.array(dtype=wp.Float),
    "unmade": lambda: object.__new__(wp.array),
    "mock": lambda: Mock(spec=wp.array),
    "impostor": Impostor,
}


@pytest.mark.parametrize("kind", BAD_ARRAYS)
def test_what_is_not_the_array_is_refused(kind):
    _, y = warmed()
    with pytest.raises((TypeError, AttributeError)):
        wp.launch(scale, 4, [BAD_ARRAYS[kind](), 5.0, 1], [y])
    assert y.list() == [3.0] * 4


@pytest.mark.parametrize("values", [("2", 1), (None, 1), (2.0, "1"), (2.0, None), ([2.0], 1), (2.0,), (2.0, 1, 1)])
def test_wrong_values_are_refused(values):
    x, y = warmed()
    with pytest.raises(TypeError, match="kernel `scale`"):
        wp.launch(scale, 4, [x, *values], [y])


def test_an_interrupt_while_packing_is_not_swallowed():
    class Interrupting:
        @property
        def real(self):
            raise KeyboardInterrupt

    x, y = warmed()
    with pytest.raises(KeyboardInterrupt):
        wp.launch(scale, 4, [x, Interrupting(), 1], [y])


def test_more_layouts_than_are_remembered():
    whole = np.arange(200.0, dtype=np.float32)
    x, y = wp.array(whole), wp.zeros(4)
    for step in [*range(1, MAX_FORMS + 4)] * 2:
        wp.launch(scale, 4, [x[::step][:4], 1.0, 0], [y])
        assert y.list() == whole[::step][:4].tolist()


@pytest.mark.cpu_only("threads that conflict run in order")
@pytest.mark.parametrize("is_recorded", [False, True])
def test_views_that_move_over_each_other(is_recorded):
    """Each has the same layouts as the last, and only some of them overlap."""
    size = 40
    start = np.linspace(0.1, 1.0, 3 * size)
    for offset in [0, 2 * size, size, size + 1, 1, 2 * size - 1, size - 1, size + 5] * 2:
        whole = variable(start)
        with wp.Tape() as tape:
            wp.launch(sine, size, [whole[size : 2 * size], whole[offset:][:size]], record_tape=is_recorded)
        values, jacobian = start.copy(), np.eye(3 * size)
        for i in range(size):
            jacobian[offset + i] = np.cos(values[size + i]) * jacobian[size + i]
            values[offset + i] = np.sin(values[size + i])
        np.testing.assert_allclose(whole.numpy(), values)
        if is_recorded:
            tape.backward(grads={whole: wp.ones_like(whole)})
            np.testing.assert_allclose(whole.grad.numpy(), jacobian.sum(0))


def test_gradients_that_differ_from_those_of_the_last_pass():
    """The launches are alike. Their gradients are apart, missing, attached late, or one and the same."""
    for case in ["apart", "apart", "missing", "late", "shared", "apart", "shared", "late"]:
        x, y = variable([1.0, 2.0]), variable([0.0, 0.0])
        x.requires_grad = case in ("apart", "shared")
        with wp.Tape() as tape:
            wp.launch(square, 2, [x, y])
        if case == "late":
            x.requires_grad = True
        if case == "shared":
            x.grad = y.grad
        tape.backward(grads={y: wp.full_like(y, 3.0)})
        assert x.grad is None if case == "missing" else x.grad.list() == [6.0, 12.0]


def test_a_failure_spoils_the_tape():
    x, y = variable([1.0, 2.0]), variable([0.0])
    with wp.Tape() as tape:
        for _ in range(WARM):
            wp.launch(pick, 1, [x, 1, y])
        with pytest.raises(IndexError, match="kernel `pick`"):
            wp.launch(pick, 1, [x, 2, y])
            wp.synchronize()
    with pytest.raises(RuntimeError, match="did not finish"):
        tape.backward(y)


def test_a_tape_that_is_reset_or_paused_on_the_way():
    x, y = variable([1.0, 2.0]), variable([0.0, 0.0])
    with wp.Tape() as tape:
        for _ in range(WARM):
            wp.launch(square, 2, [x, y])
        tape.reset()
        for is_recorded in [True] * WARM + [False, True]:
            wp.launch(square, 2, [x], [y], record_tape=is_recorded)
    assert [(launch.kernel, launch.inputs, launch.outputs) for launch in tape.launches] == [(square, (x,), (y,))] * (
        WARM + 1
    )


def test_no_reference_is_lost_or_left():
    x, y = (wp.ones(4, requires_grad=True) for _ in range(2))
    factor = float("2.5")

    def run():
        wp.launch(scale, 4, [x, factor, 1], [y])
        with pytest.raises(TypeError):
            wp.launch(scale, 4, [x, factor, "1"], [y])
        with wp.Tape() as tape:
            for _ in range(WARM):
                wp.launch(scale, 4, [x, factor, 1], [y])
        tape.backward(grads={y: wp.ones(4)})
        tape.zero()

    def counts():
        run()
        gc.collect()
        return [sys.getrefcount(each) for each in (x, y, x.grad, x._memory, factor, scale, scale.only)]

    run()
    assert counts() == counts()
    alive = weakref.ref(x)
    x = None
    assert alive() is None
