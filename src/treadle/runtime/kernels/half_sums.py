"""Launches that add 16-bit floats to one element many times. They sum in float32, and add to the element once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import Any, cast

from treadle.frontend.functions import lower_kernel, parameter_tree
from treadle.frontend.scope import Compilation
from treadle.ir import ops
from treadle.ir.core import Program
from treadle.library.intrinsics import tid
from treadle.passes.accesses import Access
from treadle.passes.dependences import Pass
from treadle.passes.pipeline import optimise
from treadle.passes.wide_sums import Accumulator, Sum, widen_sums
from treadle.runtime.kernels.compiling import remembered
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.plans import Grid, LaunchLog, Plan, Planner
from treadle.runtime.kernels.signatures import ArrayParameter, Buffers, Signature, plan_key
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, MemorySpace, Work, span
from treadle.types.arrays import array_type
from treadle.types.composites import vector
from treadle.types.functions import Definition
from treadle.types.layout import round_up
from treadle.types.scalars import HALVES, ScalarType, float32

MAX_NARROW_ADDS = 2
"""So few adds to one element lose next to nothing."""
_ALIGNMENT = 64


class SummingPlanner(Planner):
    def make_plan(
        self, device: MemorySpace, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
    ) -> tuple[Plan, Specialisation]:
        if not (sums := self._long_sums(call)):
            return super().make_plan(device, specialisations, call, forward)
        wide = remembered(self.analyses.setdefault(_WidePlan, {}), sums, lambda: self._widened(sums))
        accumulators = _Accumulators(self.effects, sums, call.buffers)
        added = accumulators.placed_in(device.allocate(accumulators.size, is_zeroed=False))
        buffers, packed = _with_accumulators(self.effects, added, call.buffers, call.packed)
        inner, reached = wide.make_plan(device, specialisations, call._replace(buffers=buffers, packed=packed), forward)
        return _WidePlan(self, inner, sums), reached

    def _long_sums(self, call: Invocation) -> tuple[Sum, ...]:
        adds: dict[Sum, list[Access]] = defaultdict(list)
        for access in self.effects.accesses:
            if access.inst.op is ops.ACCUMULATE and access.inst.operands[0] is access.root:
                for dtype in (dtype for dtype in HALVES if any(x.type is dtype for x in access.scalars)):
                    adds[access.root, dtype].append(access)
        if not adds:
            return ()
        dependences, _ = self.effects.dependences(Specialisation.SHAPES, self.kind, call)
        contested = {access.root for cluster in dependences.contested for access in cluster}

        def is_long(own: list[Access]) -> bool:
            is_repeated = len(own) > MAX_NARROW_ADDS or any(access.in_loop for access in own)
            return self.has_blocks or is_repeated or own[0].root in contested

        late = {root for root in dependences.deferrable if any(v.size for v in self.effects.views(root, call.buffers))}
        return tuple(key for key, own in adds.items() if key[0] in late and is_long(own))

    def _widened(self, sums: Sequence[Sum]) -> Planner:
        arrays = [self.effects.parameters[root][1] for root, _ in sums]
        added = list(map(_accumulator_for, arrays))
        accumulators = {
            key: Accumulator(new.data, dict(zip(own.strides, new.strides)))
            for key, own, new in zip(sums, arrays, added)
        }

        def widen(program: Program) -> Program:
            return widen_sums(program, accumulators, keep_checks=self.kind is not Pass.ADJOINT)

        signature = self.effects.signature.extended(added)
        signature.arrays[: -len(added)] = self.effects.signature.arrays  # The program has their `retained` pointers.
        effects = MemoryEffects(widen(self.effects.program), signature)
        return Planner(effects, self.kind, lambda log: widen(self._program_for(log)), self._log_for, {}, self.is_serial)


class _WidePlan(Plan):
    def __init__(self, planner: Planner, inner: Plan, sums: Sequence[Sum]) -> None:
        super().__init__(planner, inner.device, inner.grid, inner.read_write, inner.has_log)
        self.inner = inner
        self.sums = sums

    @property
    def failed_at(self) -> int:  # type: ignore[override]
        return self.inner.failed_at

    def run(self, packed: bytes, log: LaunchLog, buffers: Buffers) -> None:
        accumulators = _Accumulators(self.effects, self.sums, buffers)
        for plan, launch in self._launches(accumulators, self.device.allocate(accumulators.size), packed, log):
            plan.run(*launch)

    def work(self, packed: bytes, log: LaunchLog, buffers: Buffers, is_replayed: bool) -> Work | None:
        accumulators = _Accumulators(self.effects, self.sums, buffers)

        def prepare(memory: Allocation) -> list[Work]:
            clear = self.device.filling([memory.region(memory.address, memory.address + accumulators.size)], b"", True)
            launches = self._launches(accumulators, memory, packed, log)
            return [*(clear or ()), *(plan.work(*launch, True) for plan, launch in launches)]

        return self.device.with_scratch(accumulators.size, prepare) if is_replayed else None

    def _launches(
        self, accumulators: _Accumulators, memory: Allocation, packed: bytes, log: LaunchLog
    ) -> Iterator[tuple[Plan, tuple[bytes, LaunchLog, Buffers]]]:
        """The widened launch, and those that add its sums to their targets."""
        added = accumulators.placed_in(memory)
        extended, packed = _with_accumulators(self.effects, added, accumulators.arguments, packed)
        yield self.inner, (packed, log, extended)
        for (_, dtype), accumulator, target in zip(self.sums, added, accumulators.targets):
            sides = _flat(accumulator, float32), _flat(target, dtype)
            call = Invocation(sides[0].shape, sides, b"".join(side._packed for side in sides), {})
            merge = _merging(dtype).find(plan_key(call.extents, sides), call, False, self.device)
            yield merge, (call.packed, None, sides)

    def new_log(self) -> LaunchLog:
        return self.inner.new_log()

    def log_form(self, packed: bytes) -> Hashable:
        return packed


def _accumulator_for(own: ArrayParameter) -> ArrayParameter:
    dtype = array_type(vector(own.type.dtype._size_ // 2, float32), own.type.ndim)
    [made] = Signature("", [own.name], [parameter_tree(own.name, dtype)]).arrays
    return made._replace(shape=own.shape)


class _Accumulators:
    """Those of one launch, in one block of `size` bytes. Each is laid out as its target, at twice the size."""

    def __init__(self, effects: MemoryEffects, sums: Sequence[Sum], arguments: Buffers) -> None:
        self.arguments = arguments
        self.targets = [effects.views(root, arguments)[0] for root, _ in sums]
        self.size = 0
        self._places = []
        for target in self.targets:
            strides = [2 * stride for stride in target.strides]
            layout = layout_of(vector(target.dtype._size_ // 2, float32), target.shape, strides)
            self._places.append((layout, self.size - layout.low))
            self.size += round_up(layout.high - layout.low, _ALIGNMENT)

    def placed_in(self, memory: Allocation) -> list[Buffer]:
        return [Buffer._on(layout, memory, memory.address + offset) for layout, offset in self._places]


def _with_accumulators(
    effects: MemoryEffects, added: Buffers, buffers: Buffers, packed: bytes
) -> tuple[Buffers, bytes]:
    start = effects.signature.values_start
    parts = [packed[:start], *(buffer._packed for buffer in added), packed[start:], bytes(8 * len(added))]
    count = len(effects.signature.arrays)
    return (*buffers[:count], *added, *buffers[count:]), b"".join(parts)


def _flat(buffer: Buffer, dtype: ScalarType) -> Buffer:
    """All the bytes from a buffer's first to its last, as scalars."""
    low, high = span(buffer)
    return Buffer._on(layout_of(dtype, ((high - low) // dtype._size_,)), buffer._memory, low)


def _merge(sums: Any, target: Any) -> None:
    i = tid()
    if sums[i] != 0.0:  # What lies between the elements of a view is not ours to write.
        target[i] = target.dtype(float32(target[i]) + sums[i])


@cache
def _merging(dtype: ScalarType) -> Planner:
    types = [array_type(cast(Any, scalar), 1) for scalar in (float32, dtype)]
    lowered, trees = lower_kernel(Compilation(), Definition(_merge, is_builtin=True), types)
    program = optimise(lowered)
    return Planner(MemoryEffects(program, Signature("merge", ["sums", "target"], trees)), Pass.PLAIN, lambda _: program)
