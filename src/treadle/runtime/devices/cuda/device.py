"""A GPU behind the interface of devices. Its work is queued in the current stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle import config
from treadle.runtime.devices.cuda import moves, transfers
from treadle.runtime.devices.cuda.base import CudaBase, starting
from treadle.runtime.devices.cuda.conditionals import Conditional
from treadle.runtime.devices.cuda.driver import CONDITIONAL_NODES, CudaError, bindings, call, start
from treadle.runtime.devices.cuda.memory import allocate
from treadle.runtime.devices.cuda.plans import make_plan
from treadle.runtime.devices.cuda.replays import Replay, Step
from treadle.runtime.devices.cuda.streams import CudaEvent, CudaStream
from treadle.runtime.devices.cuda.work import ChangingWork, GpuWork, ScratchWork
from treadle.runtime.devices.device import LEGACY_STREAM, DeviceError
from treadle.runtime.kernels.effects import Invocation, Specialisation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.pinned import Pinned
from treadle.runtime.memory.regions import Allocation, Region, host_elements, opaque_dtype


def find_devices() -> list[CudaDevice]:
    try:
        return [CudaDevice(ordinal) for ordinal in range(start())]
    except CudaError as error:
        raise DeviceError(f"CUDA cannot describe its devices: {error}") from None


class CudaDevice(CudaBase):
    stream_type = CudaStream
    event_type = CudaEvent

    @cached_property
    def default_stream(self) -> CudaStream:
        with starting:
            return vars(self).setdefault("default_stream", CudaStream(self))  # type: ignore[no-any-return]

    @cached_property
    def null_stream(self) -> CudaStream:
        return CudaStream(self, cuda_stream=None)

    def order(self, waiting: int, working: int) -> None:
        if waiting != working:
            self.driver.join(waiting, working)

    def borrow(self, owner: object, stream: int | None) -> object:
        self.loans.return_idle(self.stream)
        if stream == LEGACY_STREAM and self._is_ordered_with_default():
            return self.loans.take(owner, self._is_ordered_with_default)
        if stream == self.stream_handle:
            changes = self.stream_changes
            return self.loans.take(owner, lambda: self.stream_changes == changes)
        if stream is not None:
            self.order(self.stream_handle, stream)
        return self.loans.take(owner, lambda: False)

    def _is_ordered_with_default(self) -> bool:
        """CUDA's default stream follows the streams that were current before, since they have been left."""
        return cast(CudaStream, self.stream).is_blocking

    def ordinal_at(self, address: int) -> int:
        ordinal = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self.driver.call("cuPointerGetAttribute", ordinal, address))

    def allocate(self, size: int, is_zeroed: bool = True) -> Allocation:
        return allocate(self, size, is_zeroed)

    def pin(self, size: int) -> Allocation:
        zeros = self.driver.pinned_zeros(size)
        return Pinned(self.host, zeros.ctypes.data, size, zeros, zeros)

    def host_view(self, low: int, high: int, owners: object) -> None:
        return None

    def read(self, source: Region) -> NDArray[Any]:
        values = np.empty(source._layout.shape, opaque_dtype(source._layout.item_size))
        if values.size:
            transfers.download(self, values, source)
        return values

    def read_later(self, source: Region, use: Callable[[NDArray[np.uint8]], object]) -> None:
        if self.verifies:
            super().read_later(source, use)
        elif not self.is_in_foreign_graph:
            self.late_reads.start(self.stream_handle, source._address, moves.dense_size(source), use)

    def copy(self, target: Region, source: Region) -> None:
        if not target._layout.size:
            return
        self.keep_for_replays((target, source))
        origin = source._memory.device
        if origin is target._memory.device:
            moves.copying(self, target, source).run(self)
        elif origin is not self and isinstance(origin, CudaDevice):
            transfers.between_gpus(self, target, origin, source)
        elif work := transfers.with_pinned(self, target, source):
            with transfers.using_pinned(self, [cast(transfers.PinnedEnds, work.alive).memory]):
                work.run(self)
        elif origin is self:
            transfers.download(self, host_elements(target), source)
        else:
            transfers.upload(self, target, host_elements(source))

    def fill(self, targets: Sequence[Region], element: bytes) -> None:
        self.keep_for_replays(targets)
        works = []
        for target in targets:
            if element and target._layout.size == 1:  # For a large struct, that spares a launch for each word.
                transfers.upload(self, target, np.frombuffer(element, opaque_dtype(len(element))))
            elif target._layout.size:
                works.append(moves.filling(self, target, element))
        for work in moves.with_clears_joined(self, works) if works[1:] else works:
            work.run(self)

    def copying(self, target: Region, source: Region, is_replayed: bool) -> list[GpuWork] | None:
        if not (is_replayed and {target._memory.device, source._memory.device} <= {self, self.host}):
            return None
        if not target._layout.size:
            return []
        if source._memory.is_constant and not self.is_in_foreign_graph:
            self.copy(constant := moves.dense_like(target, self.allocate(moves.dense_size(target), False)), source)
            source = constant
        if target._memory.device is source._memory.device:
            return [moves.copying(self, target, source)]
        return [work] if (work := transfers.with_pinned(self, target, source)) else None

    def filling(self, targets: Sequence[Region], element: bytes, is_replayed: bool) -> list[GpuWork] | None:
        return [moves.filling(self, part, element) for part in targets if part._layout.size] if is_replayed else None

    def with_scratch(self, size: int, prepare: Callable[[Allocation], Sequence[GpuWork | ChangingWork]]) -> ScratchWork:
        return ScratchWork(size, prepare)

    @property
    def has_control_flow(self) -> bool:  # type: ignore[override]
        return config.conditional_nodes and call("cuDriverGetVersion") >= CONDITIONAL_NODES

    def branching(self, condition: Region, then: Sequence[Step], otherwise: Sequence[Step]) -> list[Conditional]:
        return [self._conditional(condition, then, otherwise)]

    def looping(self, condition: Region, body: Sequence[Step]) -> list[Conditional]:
        return [self._conditional(condition, body)]

    def _conditional(self, condition: Region, *bodies: Sequence[Step]) -> Conditional:
        return Conditional(cast(Buffer, condition), [list(moves.with_clears_joined(self, body)) for body in bodies])

    def batch(self, works: Sequence[Step]) -> Callable[[], None]:
        return Replay(self, list(moves.with_clears_joined(self, works))).run

    def plan(
        self, planner: Planner, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
    ) -> tuple[Plan, Specialisation]:
        return make_plan(self, planner, specialisations, call)
