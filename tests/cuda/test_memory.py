"""Arrays on a GPU: making, copying and freeing them."""

import gc

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.struct
class Holder:
    values: wp.array[float]


@wp.kernel
def first_values(holders: wp.array[Holder], out: wp.array[float]):
    out[wp.tid()] = holders[wp.tid()].values[0]


def random_slices(rng, shape, lengths):
    chosen = []
    for size, length in zip(shape, lengths):
        step = int(rng.choice([1, 1, -1, 2, -2]))
        first = int(rng.integers(size - abs(step) * (length - 1)))
        indices = range(first, first + abs(step) * (length - 1) + 1, abs(step))[:: 1 if step > 0 else -1]
        chosen.append(slice(indices[0], None if indices.stop < 0 else indices.stop, step))
    return tuple(chosen)


@pytest.mark.parametrize("dtype", [wp.uint8, wp.vec3h, wp.float32, wp.vec3, wp.mat22d])
def test_strided_copies_and_fills_are_those_of_the_cpu(gpu, dtype):
    rng, shape = np.random.default_rng(1), (6, 7, 8)
    pairs = [[wp.zeros(shape, dtype, device) for device in ("cpu", gpu)] for _ in range(2)]
    for host, device in pairs:
        host.numpy()[...] = rng.integers(200, size=host.numpy().shape)
        device.assign(host.numpy())
    for _ in range(12):
        lengths, (target, source) = rng.integers(1, 4, 3), rng.integers(2, size=2)
        into, out_of, filled = (random_slices(rng, shape, lengths) for _ in range(3))
        value = dtype(*rng.integers(100, size=getattr(dtype, "_length_", 1)).tolist())
        for side in (0, 1):
            wp.copy(pairs[target][side][into], pairs[source][side][out_of])
            pairs[source][side][filled].fill_(value)
        for host, device in pairs:
            np.testing.assert_array_equal(device.numpy(), host.numpy())
            np.testing.assert_array_equal(device[into].transpose().numpy(), host[into].transpose().numpy())


def test_strided_copies_between_the_host_and_a_gpu(gpu):
    host, device = wp.array(np.arange(12.0).reshape(3, 4), float), wp.zeros((4, 6), float, gpu)
    wp.copy(device[:, ::2], host.transpose())
    wp.copy(host[::-1], device.transpose()[::2])
    np.testing.assert_array_equal(host.numpy(), np.arange(12.0).reshape(3, 4)[::-1])


def test_arrays_say_where_they_are(gpu):
    x = wp.ones(3, device=gpu, requires_grad=True)
    assert x.device is x.grad.device is x[1:].device is wp.zeros_like(x).device is (x + x).device is gpu
    assert x.to(gpu) is x and x.to("cpu").device.is_cpu and wp.get_device().is_cpu
    assert repr(x) == f"array(shape=(3,), dtype=float32, device='{gpu}')"
    x.numpy()[0] = 5
    assert x.list() == [1, 1, 1]
    with wp.ScopedDevice(gpu):
        assert wp.zeros(1).device is wp.get_device("cuda") is gpu


def test_pinned_memory_is_host_memory(gpu):
    pinned = wp.array([1.0, 2.0], float, pinned=True)
    device = pinned.to(gpu)
    pinned.numpy()[:] = 0
    wp.copy(pinned, device * 2.0)
    assert pinned.pinned and not device.pinned and pinned.list() == [2, 4]


def test_memory_is_freed_only_after_the_work_that_uses_it(gpu):
    y = wp.zeros(100, device=gpu)
    with wp.ScopedStream(wp.Stream(gpu), sync_exit=True):
        wp.launch(square, 100, [wp.full(100, 3.0, device=gpu), y])
    wp.full(100, 7.0, device=gpu)
    assert y.list() == [9] * 100


def test_nothing_leaks(gpu, driver):
    def work():
        x, y = (wp.ones(1000, device=gpu, requires_grad=True) for _ in range(2))
        with wp.ScopedCapture() as capture:
            with wp.Tape() as tape:
                wp.launch(square, 1000, [x, y])
                x.zero_()
            tape.backward(grads={y: y})
        wp.capture_launch(capture.graph, stream=wp.Stream(gpu)), wp.zeros(5, pinned=True), wp.Event(gpu)

    def in_use():
        work()
        gc.collect()
        wp.synchronize()
        return gpu.free_memory, len(driver.objects), len(driver.pinned)

    assert in_use() == in_use()


def test_running_out_of_memory_is_an_error_that_says_so(gpu):
    with pytest.raises(MemoryError, match=rf"cannot allocate 8,796,093,022,208 bytes on '{gpu}', where .* are free"):
        wp.zeros((2**20, 2**21), device=gpu)
    assert wp.ones(1, device=gpu).list() == [1]


def test_a_full_device_first_collects_garbage(driver):
    small = wp.get_device("cuda:1")
    cycle = [wp.zeros(small.total_memory * 5 // 8, wp.uint8, small)]
    with pytest.raises(MemoryError, match="drop the arrays"):
        wp.zeros(small.total_memory // 2, wp.uint8, small)
    cycle.append(cycle)
    del cycle
    assert wp.zeros(small.total_memory // 2, wp.uint8, small)[-1:].list() == [0]


def test_arrays_on_the_wrong_device(gpu):
    host, device = wp.zeros(2), wp.zeros(2, device=gpu)
    wp.launch(square, 2, [host, host]), wp.launch(square, 2, [device, device])
    with pytest.raises(RuntimeError, match=rf"runs on 'cpu', where its argument `x` is, but .* `y` is on '{gpu}'"):
        wp.launch(square, 2, [host, device])
    for given, named in ((host, gpu), (device, "cpu")):
        with pytest.raises(RuntimeError, match=rf"as it was told to, but .* `x` .* with `.to\('{named}'\)`"):
            wp.launch(square, 2, [given, given], device=named)
    for inner, outer in ((host, device), (device, host)):
        with pytest.raises(RuntimeError, match="an array within its argument `holders` is on"):
            wp.launch(first_values, 1, [wp.array([Holder(inner)], Holder, device=outer.device), outer])
    with pytest.raises(ValueError, match="must be on the device of its array"):
        host.grad = device
    with pytest.raises(RuntimeError, match="cannot follow a pointer"):
        device.cptr()
    with pytest.raises(ValueError, match="multiples of 4"):
        wp.array(dtype=float, shape=3, strides=[6], device=gpu)


def test_gradients_cross_between_devices(gpu):
    x, out = wp.array([1.0, 2.0, 3.0], float, requires_grad=True), wp.zeros(3, requires_grad=True)
    y = wp.zeros(3, device=gpu, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(square, 3, [x[::-1].to(gpu), y])
        wp.launch(square, 3, [y.to("cpu"), out])
    for passes in (1, 2):
        tape.backward(grads={out: wp.array([1.0, 1.0, 0.0], float)})
        assert x.grad.list() == [0, passes * 32, passes * 108]


def test_a_gradient_that_is_attached_after_the_copy_crosses_too(gpu):
    x, y = wp.ones(1), wp.zeros(1, device=gpu, requires_grad=True)
    with wp.Tape() as tape:
        wp.copy(y, x)
    x.requires_grad = True
    tape.backward(y)
    assert x.grad.list() == [1]


def test_two_gpus(driver):
    first = wp.array([2.0, 3.0], float, device="cuda:0")
    present = driver.stack[-1]
    wp.launch(square, 2, [first.to("cuda:1"), second := wp.zeros(2, device="cuda:1")])
    assert second.to("cuda:0").list() == [4, 9] and driver.stack == [present]
    with pytest.raises(RuntimeError, match="is on 'cuda:1'"):
        wp.launch(square, 2, [first, second])
    with pytest.raises(RuntimeError, match=r"no device 'cuda:2': the devices are \['cpu', 'cuda:0', 'cuda:1'\]"):
        wp.get_device("cuda:2")


def test_an_id_on_the_wrong_device(gpu):
    @wp.kernel
    def corner(mesh: wp.uint64, out: wp.array[wp.vec3]):
        out[0] = wp.mesh_eval_position(mesh, 0, 1.0, 0.0)

    mesh = wp.Mesh(wp.array(np.eye(3), wp.vec3), wp.array([0, 1, 2], int))
    with pytest.raises(RuntimeError, match=f"the object with the id {mesh.id} is on 'cpu'"):
        wp.launch(corner, 1, [mesh.id, wp.zeros(1, wp.vec3, gpu)])


@pytest.mark.parametrize("is_captured", [False, True])
def test_many_arrays_are_cleared_by_few_kernels(gpu, driver, is_captured):
    sizes = [2, 8192, 8194, 20_000, 3, 3, *[2] * 150]
    starts = np.cumsum([0, *sizes[:-1]]) + 2 * np.arange(len(sizes))
    memory = wp.ones(starts[-1] + 4, wp.float16, gpu)
    expected = np.ones(len(memory))
    parts = [memory[start : start + size] for start, size in zip(starts, sizes)]
    for start, size in zip(starts, sizes):
        expected[start : start + size] = 0
    if is_captured:
        with wp.ScopedCapture(gpu) as capture:
            for part in parts:
                part.zero_()
    wp.synchronize()
    driver.launches.clear()
    if is_captured:
        wp.capture_launch(capture.graph)
    else:
        gpu.fill(parts, b"")
    np.testing.assert_array_equal(memory.numpy(), expected)
    assert [name for name, *_ in driver.launches] == ["clear"] * 3
