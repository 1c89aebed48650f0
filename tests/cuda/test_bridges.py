"""The bridges to PyTorch and JAX on a GPU, with stand-ins for those libraries' memory and streams."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import treadle as wp
from treadle.interop.operation import Operation
from treadle.interop.traces import Traces

pytest.importorskip("cuda.bindings")
from capturing import TheirGraph, checked, cuda, new_stream


@wp.kernel
def power(x: wp.array[float], scale: float, n: int, y: wp.array[float]):
    i = wp.tid()
    y[i] = scale
    for _ in range(n):
        y[i] *= x[i]


def twice(x: wp.array[float], scale: float, n: int, y: wp.array[float]):
    half = wp.zeros_like(x)
    wp.launch(power, len(x), [x, scale / 2.0, n, half])
    wp.copy(y, half * wp.array([2.0] * len(x), float))


class Memory:
    """Another library's array. Its stream fills it late, and holds the only wait for its values."""

    kept = []  # noqa: RUF012

    def __init__(self, stream, values):
        self.stream, self.shape, self.dtype = stream, values.shape, values.dtype
        self.owner = wp.array(np.frombuffer(values.tobytes(), np.uint8), device=stream.device)
        self.kept.append(self)

    def late(self):
        source, self.owner = self.owner, wp.zeros_like(self.owner)
        self.kept.append(source), wp.synchronize()
        checked(cuda.cuMemcpyDtoDAsync(self.owner.ptr, source.ptr, source.size, self.stream.cuda_stream))
        return self

    def values(self):
        host = np.empty(self.shape, self.dtype)
        checked(cuda.cuMemcpyDtoHAsync(host.ctypes.data, self.owner.ptr, host.nbytes, self.stream.cuda_stream))
        checked(cuda.cuStreamSynchronize(self.stream.cuda_stream))
        return host


@pytest.fixture
def stream(gpu):
    assert gpu.context and wp.zeros(1, device=gpu).size
    yield wp.Stream(gpu, cuda_stream=new_stream())
    wp.synchronize(), Memory.kept.clear()


@pytest.fixture(params=[True, False], ids=["traced", "launch by launch"])
def is_traced(request):
    return request.param


def test_the_traces_of_forward_mode(gpu):
    operation, values = Operation(power, 1, None), np.float32(0.5).tobytes() + np.int32(3).tobytes()
    x, direction, seed, result = (wp.array([1.0, 2.0, 3.0], float, device=gpu) for _ in range(4))
    traces = Traces(operation, operation.sizes([x, 0.5, 3]), gpu)
    traces.tangents(values, (0,), (0,)).run([x.ptr, direction.ptr, result.ptr], values)
    assert result.list() == [1.5 * k**3 for k in (1, 2, 3)]
    traces.gradient_tangents(values, (0,), (0,), (0,)).run([x.ptr, seed.ptr, direction.ptr, result.ptr], values)
    assert result.list() == [3 * k**3 for k in (1, 2, 3)]


def test_an_array_like_cupys_stays_on_the_gpu_and_is_not_awaited(driver, stream):
    class Array(Memory):
        @property
        def __cuda_array_interface__(self):
            described = {"shape": self.shape, "typestr": "<f4", "data": (self.owner.ptr, False), "strides": None}
            return described | {"stream": stream.cuda_stream, "version": 3}

    x, y = Array(stream, np.float32([1, 2, 3])), wp.zeros(3, device=stream.device)
    wp.launch(power, 3, [x, 1.0, 2, y]), x.late()
    before = driver.waits
    (assigned := wp.zeros_like(y)).assign(x)
    wp.launch(power, 3, [x, 2.0, 2, y])
    assert driver.waits == before and (assigned.list(), y.list()) == ([1, 2, 3], [2, 8, 18])


# PyTorch


@pytest.fixture
def tensor(stream, monkeypatch):
    torch = pytest.importorskip("torch")
    from treadle.interop import torch as conversions
    from treadle.interop import torch_calls

    class Tensor(Memory):
        """A contiguous one of floats."""

        is_cuda, is_cpu, layout, device, _base, _version = True, False, torch.strided, "cuda:0", None, 0
        data_ptr = lambda self: self.owner.ptr  # noqa: E731
        numel = lambda self: math.prod(self.shape)  # noqa: E731
        nbytes = lambda self: 4 * self.numel()  # noqa: E731
        detach = contiguous = untyped_storage = lambda self: self
        is_neg = is_inference = lambda self: False
        is_contiguous, element_size, stride = (lambda self: True), (lambda self: 4), (lambda self: (1,))
        requires_grad, is_leaf, grad, storage_offset = False, True, None, lambda self: 0
        new_zeros = lambda self, shape: new(shape).zero_()  # noqa: E731

        def zero_(self):
            checked(cuda.cuMemsetD8Async(self.owner.ptr, 0, self.owner.size, stream.cuda_stream))
            return self

        def values(self):
            return Memory.values(SimpleNamespace(**vars(self) | {"dtype": np.float32}))

    def made(values):
        (result := Tensor(stream, np.float32(values))).dtype = torch.float32
        return result

    def new(shape, **options):
        return made(np.full(shape, np.nan))

    like = lambda other, **options: new(other.shape)  # noqa: E731
    is_tensor = lambda value: isinstance(value, Tensor)  # noqa: E731
    monkeypatch.setattr(torch_calls, "torch", SimpleNamespace(empty=new, empty_like=like, is_tensor=is_tensor))
    torch_calls.torch.contiguous_format = None
    monkeypatch.setattr(torch_calls, "Tensor", Tensor)
    monkeypatch.setattr(conversions, "is_tensor", is_tensor)
    theirs = SimpleNamespace(device=str(stream.device), cuda_stream=stream.cuda_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: theirs)
    return made


@pytest.mark.parametrize("target", [power, twice])
@pytest.mark.parametrize("is_captured", [False, True])
def test_an_operation_on_tensors(driver, stream, tensor, target, is_traced, is_captured):
    from treadle.interop.torch_calls import Call

    operation = Operation(target, 1, None)
    operation.is_traceable = is_traced
    x, seed = tensor([1.0, 2.0, 3.0]), tensor([1.0, 10.0, 100.0])
    traces = Traces(operation, operation.sizes([x, 0.5, 3]), stream.device)
    if not is_traced:
        traces._guards = []

    def run():
        calls = [Call(traces, "cuda:0", is_recorded=True) for _ in range(2)]
        outputs = [call.outputs([x, scale, 3])[0] for call, scale in zip(calls, (0.5, 2.0))]
        assert (calls[0].run is not None) == is_traced
        with ThreadPoolExecutor(1) as autograd:  # Its thread has no context, and none of Treadle's choices.
            return outputs[0], autograd.submit(calls[0].gradients, [x, 0.5, 3], [seed], (0,)).result()[0]

    run(), x.late()
    count, before = operation.trace_count, driver.waits
    with TheirGraph().capturing(stream.cuda_stream) if is_captured else contextlib.nullcontext() as graph:
        y, gradient = run()
    assert driver.waits == before + is_captured and operation.trace_count == count
    if is_captured:
        graph.replay(), graph.replay(), wp.synchronize()
    assert y.values().tolist() == [0.5, 4, 13.5] and gradient.values().tolist() == [1.5, 60, 1350]


def test_a_launch_waits_for_the_current_stream_of_its_tensors(stream, tensor):
    x, y = tensor([1.0, 2.0, 3.0]), wp.zeros(3, device=stream.device)
    wp.launch(power, 3, [x.late(), 2.0, 2, y])
    assert y.list() == [2, 8, 18]


@pytest.mark.parametrize("dialect", ["Warp", "Taichi"])
def test_a_launch_that_pytorchs_graph_would_miss_is_refused(stream, tensor, dialect, monkeypatch, request):
    import treadle.taichi as ti

    def cube(x: ti.types.ndarray(ti.f32, ndim=1), y: ti.types.ndarray(ti.f32, ndim=1)):
        for i in x:
            y[i] = x[i] ** 3

    x, y = tensor([1.0, 2.0, 3.0]), tensor([0.0] * 3)
    run = partial(wp.launch, power, 3, [x, 1.0, 3, y])
    if dialect == "Taichi":
        monkeypatch.setattr("treadle.taichi.parameters.is_tensor", lambda value: isinstance(value, Memory))
        ti.init(arch=ti.cuda), request.addfinalizer(partial(ti.init, arch=ti.cpu))
        run = partial(ti.kernel(cube), x, y)
    run(), wp.synchronize(), y.zero_()
    with TheirGraph().capturing(stream.cuda_stream) as graph:
        with pytest.raises(TypeError, match="which would miss this launch"):
            run()
        with wp.ScopedStream(wp.stream_from_torch()):
            run()
    assert y.values().tolist() == [0] * 3
    graph.replay(), wp.synchronize()
    assert y.values().tolist() == [1, 8, 27]


def test_cudas_default_stream_goes_back_to_pytorch_as_its_own(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    theirs = SimpleNamespace(device=str(gpu), cuda_stream=0)
    for name in ("current_stream", "default_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda device: theirs)
    assert wp.stream_to_torch(wp.stream_from_torch()) is wp.stream_to_torch(gpu.null_stream) is theirs


# JAX


@pytest.fixture
def xla(stream, monkeypatch):
    """JAX's transforms run as they are. Each callback gets copies of its buffers on the GPU."""
    jax = pytest.importorskip("jax")
    from treadle.interop import jax_bridge

    class Buffer(Memory):
        __cuda_array_interface__ = property(lambda self: {"data": (self.owner.ptr, False)})

        def __dlpack_device__(self):
            return 2, stream.device.ordinal

    def through_gpu(callback, *args, real=jax_bridge.buffer_callback, **options):
        def moved(context, outputs, *inputs):
            results = [Buffer(stream, np.full_like(np.asarray(output), np.nan)) for output in outputs]
            operands = [Buffer(stream, np.asarray(operand)) for operand in inputs]
            operands[0].late()
            callback(SimpleNamespace(stream=stream.cuda_stream), results, *operands)
            for output, result in zip(outputs, results):
                np.asarray(output)[...] = result.values()

        return real(moved, *args, **options)

    monkeypatch.setattr(jax_bridge, "buffer_callback", through_gpu)
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.parametrize("target", [power, twice])
@pytest.mark.parametrize("shares_stream", [False, True])
def test_an_operation_of_jax(xla, target, is_traced, shares_stream, monkeypatch):
    from treadle.interop.jax_bridge import JaxFunction

    monkeypatch.setattr(wp.config, "share_jax_stream", shares_stream)
    function = JaxFunction(Operation(target, 1, None), False)
    function.operation.is_traceable = is_traced
    loss = xla.value_and_grad(lambda x, scale: function(x, scale, 3)[0].sum())
    x, scales = np.float32([[1, 2, 3], [2, 1, -1]]), np.float32([0.5, 2.0])
    value, gradient = xla.jit(loss)(x[0], 0.5)
    assert value == 18 and gradient.tolist() == [1.5, 6, 13.5]
    value, gradient = xla.jit(xla.vmap(loss))(x, scales)
    assert value.tolist() == [18, 16] and gradient.tolist() == (3 * scales[:, None] * x**2).tolist()
    assert bool(function.operation.trace_count) == is_traced
