"""Streams, events, CUDA graphs, and sharing memory with other libraries in the right order."""

import threading

import numpy as np
import pytest

import treadle as wp
from treadle.runtime.api.capsules import relabel
from treadle.runtime.memory.regions import outline


@wp.kernel
def double(x: wp.array[float]):
    x[wp.tid()] *= 2.0


@wp.kernel
def scatter_powers(x: wp.array[float], places: wp.array[int], y: wp.array[float]):
    i = wp.tid()
    for _ in range(places[i]):
        x[i] *= 1.01
    y[places[i]] = x[i] * x[i]


def test_streams_wait_for_events(gpu):
    x, first, second = wp.ones(4, device=gpu), wp.Stream(gpu), wp.Stream(gpu, priority=-1)
    first.wait_stream(gpu.stream)
    start = first.record_event(wp.Event(gpu, enable_timing=True))
    wp.launch(double, 4, [x], stream=first)
    second.wait_event(end := first.record_event(wp.Event(gpu, enable_timing=True)))
    wp.copy(host := wp.zeros(4), x, stream=second)
    assert host.list() == [2] * 4 and end.is_complete and wp.get_event_elapsed_time(start, end) >= 0
    with pytest.raises(RuntimeError, match="enable_timing"):
        wp.get_event_elapsed_time(start, first.record_event())
    with pytest.raises(RuntimeError, match="cannot record an event of 'cpu'"):
        first.record_event(wp.Event("cpu"))


def test_the_double_notices_a_missing_wait(gpu, driver):
    x, other = wp.ones(4, device=gpu), wp.Stream(gpu)
    wp.synchronize()
    wp.launch(double, 4, [x], stream=other)
    assert x.list() == [1] * 4
    assert not other.is_complete
    wp.synchronize_stream(other)
    assert x.list() == [2] * 4


def test_a_scoped_stream_chooses_its_device_too(gpu):
    x, stream, before = wp.ones(4, device=gpu), wp.Stream(gpu), gpu.stream
    with wp.ScopedStream(stream, sync_exit=True):
        assert wp.get_stream() is stream and wp.get_device() is gpu
        wp.launch(double, 4, [x])
    assert gpu.stream is before and wp.get_device().is_cpu and x.list() == [2] * 4


def test_other_python_threads_get_the_context(gpu):
    x = wp.ones(4, device=gpu)
    (thread := threading.Thread(target=wp.launch, args=(double, 4, [x]))).start()
    thread.join()
    assert x.list() == [2] * 4


def test_a_forward_and_a_backward_pass_are_one_cuda_graph(gpu, driver):
    x, y = (wp.ones(4, device=gpu, requires_grad=True) for _ in range(2))
    with wp.ScopedCapture(gpu) as capture:
        with wp.Tape() as tape:
            wp.copy(y, x * x)
            wp.launch(double, 4, [x])
        tape.backward(grads={y: wp.full(4, 1.0, device=gpu)})
    driver.calls.clear()
    wp.capture_launch(capture.graph)
    assert set(driver.calls) == {"cuCtxGetCurrent", "cuGraphLaunch"} and driver.calls["cuGraphLaunch"] == 1
    assert (x.list(), x.grad.list(), capture.graph.device) == ([2] * 4, [2] * 4, gpu)


def test_a_graph_holds_speculative_launches_and_copies_from_the_host(gpu):
    places, results = wp.zeros(3, int), []
    for device in ("cpu", gpu):
        x, y = (wp.zeros(50, device=device, requires_grad=True) for _ in range(2))
        with wp.ScopedCapture() as capture:
            x.fill_(1.5), x.grad.zero_(), y.zero_()
            there = wp.clone(places, device)
            with wp.Tape() as tape:
                wp.launch(scatter_powers, 3, [x, there, y])
            tape.backward(grads={y: wp.ones(50, device=device)})
        for chosen in ([0, 1, 2], [45, 3, 45], [2, 2, 1]):
            places.assign(chosen)
            wp.capture_launch(capture.graph)
            results.append([y.list(), x.grad.list()])
    np.testing.assert_allclose(results[3:], results[:3], rtol=1e-6)


class Foreign:
    """Another library's array, whose values a stream of its own is still computing."""

    def __init__(self, gpu):
        self.stream, self.array = wp.Stream(gpu), wp.ones((2, 3), device=gpu)
        with wp.ScopedStream(self.stream):
            wp.launch(double, 6, [self.array.flatten()])


def test_the_cuda_array_interface_is_taken_after_its_stream(gpu):
    class Offer(Foreign):
        @property
        def __cuda_array_interface__(self):
            with wp.ScopedStream(self.stream, sync_enter=False):
                return self.array.__cuda_array_interface__

    shared = wp.array(offer := Offer(gpu), wp.vec3, copy=False)
    assert (shared.ptr, shared.device, shared.numpy().tolist()) == (offer.array.ptr, gpu, [[2] * 3] * 2)
    assert offer.__cuda_array_interface__ == {
        "shape": (2, 3),
        "typestr": "<f4",
        "data": (shared.ptr, False),
        "strides": (12, 4),
        "stream": offer.stream.cuda_stream,
        "version": 3,
    }

    @wp.kernel
    def corner(x: wp.array2d[float], out: wp.array[float]):
        out[0] = x[1, 2]

    wp.launch(corner, 1, [Offer(gpu), out := wp.zeros(1, device=gpu)])
    assert out.list() == [2]
    with pytest.raises(TypeError, match="expected elements of vec2f"):
        wp.array(offer, wp.vec2)
    assert not hasattr(shared, "__array_interface__") and not hasattr(wp.zeros(1), "__cuda_array_interface__")


def test_dlpack_orders_the_consumer_after_the_producer(gpu):
    class Offer(Foreign):
        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, **options):
            with wp.ScopedStream(self.stream, sync_enter=False):
                return self.array[:, ::2].__dlpack__(**options)

    shared = wp.from_dlpack(offer := Offer(gpu))
    assert (shared.ptr, shared.device, shared.strides) == (offer.array.ptr, gpu, (12, 8))
    assert offer.__dlpack_device__() == (2, gpu.ordinal)
    del offer
    assert shared.list() == [2] * 4
    assert wp.from_dlpack(wp.to_dlpack(wp.ones(2, wp.bfloat16, gpu))).dtype is wp.bfloat16
    assert wp.from_dlpack(shared.__dlpack__(dl_device=(1, 0))).device.is_cpu
    assert wp.from_dlpack(shared.__dlpack__(copy=True)).ptr != shared.ptr
    with pytest.raises(TypeError, match="handle of a CUDA stream"):
        shared.__dlpack__(stream="default")


def test_a_graph_holds_work_on_empty_arrays_and_overlapping_copies(gpu):
    x = wp.array([1.0, 2.0, 3.0], float, device=gpu)
    with wp.ScopedCapture(gpu) as capture:
        x[:0].zero_(), x[:0].fill_(5.0)
        wp.copy(x[::-1], x)
    for expected in ([3, 2, 1], [1, 2, 3]):
        wp.capture_launch(capture.graph)
        assert x.list() == expected
    assert x[:0].list() == []


@pytest.mark.parametrize("protocol", ["its stream", "no stream", "array interface"])
def test_exported_memory_outlives_the_work_of_a_stream_that_does_not_block(driver, protocol):
    gpu = wp.get_device("cuda:0")
    x, result = wp.full(4, 3.0, device=gpu), wp.zeros(4, device=gpu)
    wp.synchronize()
    stream = int(gpu.driver.call("cuStreamCreateWithPriority", 1, 0))
    if protocol == "array interface":
        assert x[1:].__cuda_array_interface__["shape"] == (3,)
    else:
        x.__dlpack__(stream=stream if protocol == "its stream" else -1)
    gpu.driver.call("cuMemcpyDtoDAsync", result.ptr, x.ptr, 16, stream)
    gpu.driver.call("cuStreamDestroy", stream)
    address = x.ptr
    driver.calls.clear()
    del x
    assert wp.full(4, 5.0, device=gpu).list() == [5] * 4 and not driver.calls["cuCtxSynchronize"]
    wp.synchronize()
    assert result.list() == [3] * 4 and address not in driver.memory.blocks


def test_exported_memory_is_freed_in_a_program_that_never_waits(driver):
    gpu = wp.get_device("cuda:0")
    wp.synchronize()
    before, size = len(driver.unfreed), gpu.total_memory // 200
    for _ in range(12):
        wp.to_dlpack(wp.empty(size, wp.uint8, gpu))
        assert len(driver.unfreed) - before <= 4


def test_a_tensor_whose_interface_names_no_stream_is_awaited_all_the_same(gpu):
    class Tensor(Foreign):
        """It offers what PyTorch's do."""

        requires_grad = False

        @property
        def __cuda_array_interface__(self):
            if self.requires_grad:
                raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad.")
            return {"typestr": "<f4", "shape": (2, 3), "strides": None, "data": (self.array.ptr, False), "version": 2}

        def __dlpack__(self, **options):
            with wp.ScopedStream(self.stream, sync_enter=False):
                return self.array.__dlpack__(**options)

    tensor = Tensor(gpu)
    assert wp.array(tensor).list() == [2] * 6
    tensor.requires_grad = True
    with pytest.raises(RuntimeError, match=r"use `wp.from_torch\(tensor\)`"):
        wp.array(tensor)


def test_a_thread_keeps_the_device_that_other_libraries_would_take(driver):
    def work():
        wp.launch(double, 2, [x := wp.ones(2, device="cuda:1")])
        found.extend([x.list(), list(driver.stack)])

    found = []
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert found == [[2, 2], [0]]


def test_the_handle_of_a_dropped_stream_stays_valid_and_is_used_again(gpu):
    handle, x = wp.Stream(gpu, priority=-1).cuda_stream, wp.ones(2, device=gpu)
    with wp.ScopedStream(wp.Stream(gpu, cuda_stream=handle), sync_exit=True):
        wp.launch(double, 2, [x])
    assert x.list() == [2, 2] and wp.Stream(gpu).cuda_stream != handle == wp.Stream(gpu, priority=-1).cuda_stream


def test_a_stream_that_its_library_has_destroyed_is_never_named_again(gpu, driver, monkeypatch):
    """NVIDIA's driver may crash at such a handle."""
    shifted = wp.jit(lambda x: x + 1.0)
    handle = int(gpu.driver.call("cuStreamCreateWithPriority", 1, 0))
    with wp.ScopedStream(wp.Stream(gpu, cuda_stream=handle), sync_exit=True):
        x = shifted(wp.array([1.0, 2.0], float))
    gpu.driver.call("cuStreamDestroy", handle)
    named, find = [], driver.find
    monkeypatch.setattr(driver, "find", lambda handle, *fields: named.append(handle) or find(handle, *fields))
    with wp.ScopedDevice(gpu):
        assert shifted(x).list() == [3, 4]
    wp.synchronize()
    assert named and handle not in named


def new_stream(gpu):
    """It does not block."""
    return int(gpu.driver.call("cuStreamCreateWithPriority", 1, 0))


def temporary(gpu, theirs, returned):
    """Four threes of another library's, which uses their memory again at once, in its own stream."""
    address = int(gpu.driver.call("cuMemAlloc", 16))
    gpu.driver.call("cuMemsetD32Async", address, 3, 4, theirs)
    gpu.driver.call("cuStreamSynchronize", theirs)

    class Temporary:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (4,), "typestr": "<i4", "data": (address, False), "stream": theirs, "version": 3}

        def __del__(self):
            gpu.driver.call("cuMemsetD8Async", address, 0, 16, theirs)
            gpu.driver.call("cuStreamSynchronize", theirs)
            returned.append(True)

    return Temporary()


@pytest.mark.parametrize("protocol", ["array interface", "DLPack"])
def test_borrowed_memory_is_not_given_back_while_a_launch_needs_it(gpu, protocol):
    owner = temporary(gpu, new_stream(gpu), returned := [])
    if protocol == "DLPack":
        capsule = outline(owner.__cuda_array_interface__["data"][0], (4,), (4,), np.dtype("i4"), owner).__dlpack__()
        relabel(capsule, (2, gpu.ordinal))
        borrowed = wp.from_dlpack(capsule)
    else:
        borrowed = wp.array(owner, copy=False)
    result = borrowed * 2
    del borrowed, owner
    assert result.list() == [6] * 4
    wp.synchronize()
    assert returned


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("is_used_elsewhere", [False, True])
def test_borrowed_memory_goes_back_at_once_only_if_its_stream_follows_the_work(gpu, is_default, is_used_elsewhere):
    theirs = wp.Stream(gpu, cuda_stream=None if is_default else new_stream(gpu))
    with wp.ScopedStream(theirs):
        borrowed = wp.array(temporary(gpu, theirs.cuda_stream, returned := []), copy=False)
    with wp.ScopedStream(wp.Stream(gpu, cuda_stream=new_stream(gpu)) if is_used_elsewhere else theirs):
        result = borrowed * 2
        del borrowed
        assert bool(returned) != is_used_elsewhere and result.list() == [6] * 4
    wp.synchronize()
    assert returned
