"""Pickles and deep copies of arrays, values and types."""

import copy
import gc
import io
import pickle
import sys

import numpy as np
import pytest

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


@wp.struct
class Body:
    mass: wp.float64
    spin: wp.quat
    samples: wp.array[float]


def floats(values):
    return wp.array(values, dtype=float, requires_grad=True)


@pytest.mark.parametrize("dtype", [wp.bool, wp.uint64, wp.bfloat16, wp.transformd, wp.types.matrix((2, 5), wp.int8)])
@pytest.mark.parametrize("shape", [(3,), (0, 2), (2, 1, 2, 2)])
def test_any_dtype_and_shape(duplicate, dtype, shape):
    original = wp.full(shape, 1, dtype)
    twin, type_twin, value, annotation = duplicate((original, dtype, dtype(1), wp.array2d[dtype]))
    expected = original.list()
    original.zero_()
    assert (twin.dtype, twin.shape, twin.device, twin.list()) == (dtype, shape, original.device, expected)
    assert (type_twin, type(value), value, annotation) == (dtype, dtype, dtype(1), wp.array2d[dtype])


def test_views_and_gradients_stay_shared(duplicate):
    x = wp.array(np.arange(6).reshape(2, 3), dtype=float, requires_grad=True, retain_grad=True)
    x.grad.fill_(0.5)
    x.label = "positions"
    view, grad, twin, picked = duplicate((x.transpose()[::-1], x.grad, x, x[wp.array([1], dtype=int)]))
    assert (twin.grad is grad, twin.retain_grad, twin.label) == (True, True, "positions")
    view[0].fill_(9.0)
    with wp.Tape() as tape:
        loss = (view * view)[0].sum() + picked.sum()
    tape.backward(loss)
    assert twin.list() == [0, 1, 9, 3, 4, 9]
    assert grad.list() == [0.5, 0.5, 18.5, 1.5, 1.5, 19.5]
    assert (x.list(), x.grad.list()) == ([0, 1, 2, 3, 4, 5], [0.5] * 6)


def test_a_view_follows_a_gradient_that_its_base_gets_later(duplicate):
    x = wp.zeros(3)
    twin, tail = duplicate((x, x[1:]))
    twin.requires_grad = True
    tail.grad.fill_(1.0)
    assert twin.grad.list() == [0.0, 1.0, 1.0]


def test_borrowed_memory_becomes_the_copys_own(duplicate):
    host = np.arange(5, dtype=np.float32)
    host.flags.writeable = False
    first, second = duplicate([wp.array(part, copy=False, device="cpu") for part in (host[1:4], host[3:])])
    first.fill_(7.0)
    assert (second.list(), host[3]) == ([7.0, 4.0], 3.0)


def test_arrays_in_structs_and_in_arrays_of_structs(duplicate):
    @wp.kernel
    def skip_one(bodies: wp.array[Body]):
        bodies[1].samples = bodies[0].samples[1:]

    @wp.kernel
    def weigh(bodies: wp.array[Body], total: wp.array[float]):
        body = bodies[wp.tid()]
        total[0] += float(body.mass) * body.samples[0] * body.samples[0]

    body = Body(2.0, wp.quat_identity(), floats([3.0, 4.0]))
    bodies = wp.array([body, body])
    wp.launch(skip_one, 1, [bodies])
    twins, twin = duplicate((bodies, body))
    body.samples.zero_()
    del body, bodies
    gc.collect()
    total = floats([0.0])
    with wp.Tape() as tape:
        wp.launch(weigh, 2, [twins, total])
    tape.backward(total)
    assert (float(total), twin.samples.grad.list(), twin.spin) == (50.0, [12.0, 16.0], wp.quat_identity())
    assert twins.list()[0].samples.ptr == twin.samples.ptr


def test_equal_arrays_give_equal_pickles():
    first, second = (wp.array([Body(samples=floats([1.0]))]) for _ in range(2))
    assert pickle.dumps(first) == pickle.dumps(second)


def test_a_struct_that_has_no_name_in_a_module(duplicate):
    @wp.struct
    class Local:
        count: int

        def doubled(self):
            return 2 * self.count

    assert duplicate(wp.array([Local(3)])).item().doubled() == 6


def test_a_struct_that_has_changed_is_refused_and_one_that_is_gone_is_made_again(monkeypatch):
    @wp.struct
    class Changed:
        mass: wp.int64

    stored = pickle.dumps(wp.array([Body(mass=2.0)]))
    monkeypatch.setattr(sys.modules[Body.__module__], "Body", Changed)
    with pytest.raises(pickle.UnpicklingError, match=r"`Body` has changed .* mass: float64"):
        pickle.loads(stored)
    monkeypatch.delattr(sys.modules[Changed.__module__], "Body")
    assert pickle.loads(stored).item().mass == 2.0


def test_a_shallow_copy_shares_memory():
    x = floats([1.0])
    body = Body(samples=x)
    assert (copy.copy(x).ptr, copy.copy(x).grad, copy.copy(body).samples) == (x.ptr, x.grad, x)
    assert copy.copy(wp.array(dtype=wp.vec3, ndim=2)).ndim == 2


def test_a_derivative_that_reaches_a_deep_copy_is_reported():
    x = floats([2.0])
    with wp.Tape() as tape:
        loss = x * copy.deepcopy(x)
    with pytest.warns(wp.GradientWarning, match="deepcopy"):
        tape.backward(loss)
    with pytest.raises(RuntimeError, match="deepcopy"):
        wp.autograd.jvp(lambda: copy.deepcopy(x), [x], [[1.0]])
    with pytest.raises(RuntimeError, match="use `clone`"), wp.ScopedCapture():
        copy.deepcopy(x)


def test_jit_refuses_to_pickle_values_that_it_does_not_have_yet():
    with pytest.raises(RuntimeError, match="Python cannot read an array"):
        wp.jit(lambda x: pickle.loads(pickle.dumps(2.0 * x)))(wp.ones(1))


def test_a_gradient_that_leads_back_to_its_array(duplicate):
    x = floats([1.0])
    x.grad.owner = x
    twin = duplicate(x)
    assert twin.grad.owner is twin


def test_what_is_loaded_in_a_capture_starts_each_replay_anew():
    stored = pickle.dumps(wp.ones(1))
    with wp.ScopedCapture() as capture:
        x = pickle.loads(stored)
        x += 1.0
    wp.capture_launch(capture.graph)
    wp.capture_launch(capture.graph)
    assert float(x) == 2.0


def test_an_array_of_a_gpu_that_is_absent_goes_to_the_cpu():
    stored = pickle.dumps(wp.ones(2, device="cpu", requires_grad=True), 0).replace(b"Vcpu\n", b"Vcuda:99\n")
    with pytest.warns(UserWarning, match="no device 'cuda:99'"):
        x = pickle.loads(stored)
    assert (x.device, x.grad.device, x.list()) == ("cpu", "cpu", [1.0, 1.0])


def test_torch_saves_and_loads():
    torch = pytest.importorskip("torch")
    x = wp.array([[1.0, 2.0]], dtype=wp.vec2, requires_grad=True)
    file = io.BytesIO()
    torch.save({"x": x, "view": x.view(float), "gravity": wp.vec3(1.0), "others": [torch.ones(1), wp.zeros(0)]}, file)
    file.seek(0)
    with torch.serialization.safe_globals(wp.pickles.FOR_ARRAYS):
        loaded = torch.load(file)
    assert (loaded["view"].list(), loaded["view"].grad.ptr) == ([1.0, 2.0], loaded["x"].grad.ptr)
