"""Treadle's work inside a CUDA graph that another library captures."""

import gc

import numpy as np
import pytest

import treadle as wp

pytest.importorskip("cuda.bindings")
from capturing import TheirGraph, checked, cuda, new_stream


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


@pytest.fixture(params=["theirs", "lent"])
def stream(request, gpu):
    """One of the other library's, or one of Treadle's, during whose capture the default stream cannot be used."""
    assert gpu.context and wp.zeros(1, device=gpu).size
    if request.param == "theirs":
        return wp.Stream(gpu, cuda_stream=new_stream())
    (own := wp.Stream(gpu)).__cuda_stream__()
    return own


def test_a_tape_a_graph_and_a_jit_function_are_captured(gpu, stream):
    x, y, z = (wp.ones(3, device=gpu, requires_grad=True) for _ in range(3))
    pinned, shifted = wp.zeros(3, pinned=True), wp.jit(lambda x: x * x + 1.0)
    with wp.ScopedCapture() as inner:
        wp.launch(square, 3, [x, z])

    def work():
        x.grad.zero_()
        with wp.Tape() as tape:
            wp.launch(square, 3, [x * 2.0, y])
            wp.launch(square, 3, [y, y])
        tape.backward(grads={y: wp.array([1.0, 2.0, 3.0], float, device=gpu)})
        wp.capture_launch(inner.graph)
        wp.copy(z[::-1], z), wp.copy(z[::-1], z)
        wp.copy(pinned, shifted(z))

    work()
    with TheirGraph().capturing(stream.cuda_stream) as graph, wp.ScopedStream(stream, sync_exit=True):
        work()
    inner = shifted = None
    gc.collect(), wp.synchronize()
    for value in (2.0, 3.0):
        x.fill_(value)
        graph.replay(), wp.synchronize()
        assert x.grad.list() == [64 * value**3 * k for k in (1, 2, 3)] and pinned.list() == [value**4 + 1] * 3


def test_memory_lives_as_long_as_the_graph_and_no_longer(driver, gpu, stream):
    y = wp.zeros(3, device=gpu)
    wp.launch(square, 3, [y, y]), gc.collect(), wp.synchronize()
    before = set(driver.unfreed)
    x, unrelated = wp.full(3, 2.0, device=gpu), wp.zeros(1, device=gpu)
    with wp.ScopedStream(stream), TheirGraph().capturing(stream.cuda_stream) as graph:
        driver.calls.clear()
        waits = driver.waits
        wp.launch(square, 3, [x, between := wp.zeros(3, device=gpu)])
        wp.launch(square, 3, [between, y])
        del between, unrelated
        assert driver.waits == waits and not (driver.calls["cuEventRecord"] or driver.calls["cuMemFreeAsync"])
    del x
    wp.synchronize()
    graph.replay(), graph.destroy()
    assert y.list() == [16] * 3
    wp.synchronize()
    assert driver.unfreed == before


def test_what_cannot_be_captured_raises_and_leaves_the_capture_whole(driver, gpu, stream, monkeypatch):
    @wp.kernel
    def cold(x: wp.array[float]):
        x[0] = 7.0

    x, other, host = wp.full(2, 3.0, device=gpu), wp.Stream(gpu), wp.zeros(2)
    wp.launch(square, 2, [x, y := wp.zeros(2, device=gpu)])
    far, earlier = wp.zeros(2, device="cuda:1"), other.record_event()
    monkeypatch.setattr(wp.config, "verify_cuda", True)
    with TheirGraph().capturing(stream.cuda_stream) as graph:
        with wp.ScopedStream(stream):
            for attempt in [
                x.numpy,
                wp.synchronize,
                stream.synchronize,
                lambda: stream.is_complete,
                lambda: stream.record_event().synchronize(),
                lambda: stream.wait_event(earlier),
                wp.ScopedStream(other).__enter__,
                x.__dlpack__,
                lambda: wp.copy(x, host),
                lambda: x.assign(np.ones(2, np.float32)),
                lambda: wp.copy(far, x),
                lambda: wp.launch(cold, 1, [x]),
            ]:
                with pytest.raises(RuntimeError, match="while another library, such as PyTorch, is capturing"):
                    attempt()
        x.__dlpack__(stream=stream.cuda_stream)
        wp.launch(square, 2, [y, y], stream=stream)
    graph.replay()
    assert y.list() == [81] * 2


def test_a_replay_names_its_failure_however_many_launches_came_since(gpu, stream, monkeypatch):
    @wp.kernel
    def pick(index: wp.array[int], y: wp.array[float]):
        y[index[0]] = 1.0

    monkeypatch.setattr("treadle.runtime.devices.cuda.status._MOST_EXPECTED", 0)
    monkeypatch.setattr(wp.config, "verify_cuda", False)
    index, y = wp.zeros(1, int, gpu), wp.zeros(2, device=gpu)
    wp.launch(pick, 1, [index, y])
    with TheirGraph().capturing(stream.cuda_stream) as graph, wp.ScopedStream(stream):
        wp.launch(pick, 1, [index, y])
    wp.launch(square, 2, [y, y])
    index.fill_(5), gc.collect(), wp.synchronize()
    graph.replay()
    with pytest.raises(IndexError, match="pick"):
        wp.synchronize()


def test_a_capture_of_which_treadle_knows_nothing_survives_its_finalisers(gpu):
    dropped = [wp.zeros(2, device=gpu), wp.zeros(2, pinned=True), wp.Stream(gpu), wp.Event(gpu)]
    with wp.ScopedCapture() as capture:
        dropped[0].fill_(1.0)
    with TheirGraph().capturing(new_stream()):
        del dropped, capture
        gc.collect()


@pytest.mark.parametrize("call", ["a wait", "an allocation", "an event", "the default stream"])
def test_the_double_spoils_a_capture(driver, gpu, call):
    stream = wp.Stream(gpu)
    event, handle = stream.record_event(), stream.cuda_stream
    attempt = {
        "a wait": cuda.cuCtxSynchronize,
        "an allocation": lambda: cuda.cuMemAlloc(16),
        "an event": lambda: cuda.cuStreamWaitEvent(handle, event.cuda_event, 0),
        "the default stream": lambda: cuda.cuEventRecord(event.cuda_event, 1),
    }[call]
    with pytest.raises(AssertionError, match=r"CAPTURE_INVALIDATED|901"), TheirGraph().capturing(handle):
        assert int(attempt()[0]) in (900, 905, 906)
    checked(cuda.cuCtxSynchronize())


@wp.struct
class Cell:
    values: wp.array[float]


@wp.kernel
def double_and_count(cells: wp.array[Cell], places: wp.array[int], count: wp.array[wp.float16]):
    k = wp.atomic_add(places, wp.tid() % 2, 0)
    if wp.tid() < 3:
        cells[0].values[k] = 2.0 * cells[0].values[k]
    count[0] += wp.float16(1.0)


@pytest.mark.parametrize("is_in_own_graph", [False, True])
def test_a_rollback_of_stored_arrays_and_a_long_sum_of_halves_are_captured(gpu, stream, is_in_own_graph):
    def work():
        with wp.Tape():
            wp.launch(double_and_count, 1000, [cells, places, count])

    with wp.ScopedDevice(gpu):
        y, places, count = wp.ones(2), wp.zeros(2, int), wp.zeros(1, wp.float16)
        cells = wp.array([Cell(y)], Cell)
        with wp.ScopedCapture() as inner:
            work()
        run = (lambda: wp.capture_launch(inner.graph)) if is_in_own_graph else work
        run()
        with TheirGraph().capturing(stream.cuda_stream) as graph, wp.ScopedStream(stream, sync_exit=True):
            run()
    for _ in range(3):
        graph.replay(), wp.synchronize()
    assert (y.list(), count.list()) == ([8**4, 1], [4000])


def test_what_the_run_before_a_capture_has_reported_keeps_its_own_words(gpu, stream, monkeypatch):
    """The other library waits for that run, so Treadle first sees the report during the capture."""

    @wp.kernel
    def multiply(x: wp.array[float], places: wp.array[int], y: wp.array[float]):
        y[places[wp.tid()]] *= x[wp.tid()]

    monkeypatch.setattr(wp.config, "verify_cuda", False)
    x, y = (wp.ones(1024, device=gpu, requires_grad=True) for _ in range(2))
    places = wp.zeros(1024, int, gpu)

    def work():
        x.grad.zero_(), y.fill_(3.0)
        with wp.Tape() as tape:
            wp.launch(multiply, 1024, [x, places, y])
        tape.backward(grads={y: wp.ones_like(y)})

    with pytest.warns(RuntimeWarning, match="one thread at a time"):
        work(), wp.synchronize(), work()
        with TheirGraph().capturing(stream.cuda_stream) as graph, wp.ScopedStream(stream):
            work()
        x[:1].fill_(2.0)
        graph.replay(), wp.synchronize()
    assert x.grad.list() == [3] + [6] * 1023
    wp.launch(square, 1025, [x, y])
    with TheirGraph().capturing(stream.cuda_stream), wp.ScopedStream(stream), pytest.raises(IndexError, match="square"):
        wp.launch(square, 1024, [x, y])
    with pytest.raises(IndexError, match="square"):
        wp.synchronize()
