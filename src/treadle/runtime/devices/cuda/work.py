"""Work for a GPU, which can go into a stream at once or into a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import MappingProxyType
from typing import NamedTuple

from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.driver import NON_BLOCKING, bindings
from treadle.runtime.devices.cuda.memory import Block
from treadle.runtime.devices.cuda.status import Reporters
from treadle.runtime.memory.regions import Allocation


class GpuWork(NamedTuple):
    """`enqueue(stream, scratch)` may neither allocate nor wait. It gets the address of `scratch` bytes for its use."""

    enqueue: Callable[[int, int], object]
    alive: object
    """The memory that it uses."""
    scratch: int = 0
    reporters: Reporters = MappingProxyType({})
    cleared: range | None = None
    """The addresses of some bytes, if all it does is set those to zero."""

    def run(self, device: CudaBase) -> None:
        stream = device.stream_handle
        scratch = Block(device, self.scratch) if self.scratch else None
        self.enqueue(stream, scratch.address if scratch else 0)
        if scratch:
            scratch.free_in(stream)


class ChangingWork(NamedTuple):
    """A launch whose room for loops may grow between the replays of a graph, or which may find other stored arrays."""

    version: Callable[[], Hashable]
    """What `prepare` depends on, or None while the launch has to `run` from Python."""
    prepare: Callable[[], GpuWork]
    run: Callable[[], None]


class ScratchWork(NamedTuple):
    """Steps that can be prepared once they have `size` bytes, which other steps of their batch use too."""

    size: int
    prepare: Callable[[Allocation], Sequence[GpuWork | ChangingWork]]


def capture(device: CudaBase, works: Sequence[GpuWork], scratch: int, into: int = 0) -> object:
    """Return a new graph of some work, or fill one that exists.

    Other threads go on using the default stream meanwhile: hence this stream's flag and the capture's mode.
    """
    driver = device.driver
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    stream = int(driver.call("cuStreamCreateWithPriority", NON_BLOCKING, 0))
    try:
        if into:
            driver.call("cuStreamBeginCaptureToGraph", stream, into, None, None, 0, int(relaxed))
        else:
            driver.call("cuStreamBeginCapture", stream, relaxed)
        try:
            for work in works:
                work.enqueue(stream, scratch)
        finally:
            graph = driver.call("cuStreamEndCapture", stream)
    finally:
        driver.call("cuStreamDestroy", stream)
    return graph


class CudaGraph:
    """Work in a fixed order. All that Python decides has been decided, so the capture is brief and private."""

    def __init__(self, device: CudaBase, works: Sequence[GpuWork]) -> None:
        self.device = device
        self.works = list(works)
        self.reporters = {number: reporter for work in works for number, reporter in work.reporters.items()}
        self.scratch = Block(device, max((work.scratch for work in works), default=0))
        device.wait_for_stream()  # Any stream may use the scratch now.
        driver = device.driver
        with driver.undisturbed():
            graph = capture(device, works, self.scratch.address)
        try:
            self.handle = int(driver.call("cuGraphInstantiate", graph, 0))
        finally:
            driver.call("cuGraphDestroy", graph)
        driver.destroy_with(self, "cuGraphExecDestroy", self.handle)

    def launch(self) -> None:
        self.device.status.expect(self.reporters)
        self.device.driver.call("cuGraphLaunch", self.handle, self.device.stream_handle)
        self.device.verify()
