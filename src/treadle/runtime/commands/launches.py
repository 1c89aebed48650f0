"""The commands that run a kernel, and its adjoint."""

from __future__ import annotations

import copy
import math
import struct
from collections.abc import Iterable, Mapping, Sequence

from treadle.passes.accesses import INDIRECT
from treadle.runtime.commands.command import Command, Prepared
from treadle.runtime.kernels.compiled import Activity, Compiled
from treadle.runtime.kernels.effects import Invocation, MemoryEffects
from treadle.runtime.kernels.forms import with_form_of
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.kernels.packers import native
from treadle.runtime.kernels.plans import LaunchLog, Plan
from treadle.runtime.kernels.signatures import Buffers, plan_key
from treadle.runtime.memory import handles
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import Layout, holds_arrays, layout_of
from treadle.runtime.memory.references import References, reachable_buffers, references_to
from treadle.runtime.memory.regions import Allocation, MemorySpace, Region, boxed, contents
from treadle.types.scalars import uint64

Arguments = tuple[Kernel, Sequence[object], int]
"""The kernel, the arguments and the number of inputs that the user gave."""


class StoredBuffers:
    """What a launch may find through descriptors in memory and through ids, as they are now. It keeps them alive."""

    def __init__(self, effects: MemoryEffects, buffers: Buffers, packed: bytes, may_read: bool) -> None:
        in_structs = reachable_buffers(buffers)
        ids = effects.possible_ids([*buffers, *in_structs], packed, may_read) if handles.headers else ()
        self.records = {header: handles.record_in(header) for id in ids if (header := handles.headers.get(id))}
        self.headers = [header.whole for header in self.records]
        behind_ids = [buffer for header in self.records for buffer in handles.buffers_behind(header)]
        self.buffers = list(dict.fromkeys([*in_structs, *behind_ids, *(buffers[k] for k in effects.stored)]))
        self.only_searched = {buffer for record in self.records.values() for buffer in record.only_searched}
        self.written = effects.written_behind_ids(packed) or None
        """None if any of them may be written."""


class Launch(Command):
    """It holds its arguments by value, but for the gradients of its buffers, which each backward pass looks up."""

    __slots__ = (  # `forms.ll` fills them in this order.
        "_args",
        "_input_count",
        "buffers",
        "compiled",
        "dual",
        "kernel",
        "log",
        "packed",
        "plan",
        "reached",
        "stored",
    )

    def __init__(
        self, compiled: Compiled, plan: Plan, buffers: Buffers, packed: bytes, arguments: Arguments | None = None
    ) -> None:
        self.compiled = compiled
        self.plan = plan
        self.buffers = self.reached = buffers
        self.packed = packed
        self.log: LaunchLog = plan.new_log() if plan.has_log else None
        self.stored: StoredBuffers | None = None
        self.dual: Launch | None = None
        """What forward mode has launched in its place."""
        self.kernel: Kernel | None
        self._args: Sequence[object]
        self.kernel, self._args, self._input_count = arguments or (None, (), 0)

    @staticmethod
    def planned(
        compiled: Compiled,
        extents: tuple[int, ...],
        buffers: Buffers,
        scalars: bytes,
        device: MemorySpace,
        is_recorded: bool,
        is_deferred: bool,
        arguments: Arguments | None = None,
    ) -> Launch:
        """A launch whose arguments have been checked."""
        planner = compiled.recorded if is_recorded else compiled.plain
        key = plan_key(extents, buffers)
        packed = b"".join([*[buffer._packed for buffer in buffers], scalars])
        plan = planner.plans.get(key)
        if plan is None or plan.device is not device:
            invocation = Invocation(extents, buffers, packed, {} if is_deferred else None)
            plan = planner.find(key, invocation, not key[1], device)
        return Launch(compiled, plan, buffers, packed, arguments)

    def on(self, buffers: Buffers) -> Launch:
        """The same launch, with the same log, on buffers that are laid out and overlap as its own do."""
        twin = copy.copy(self)
        twin.buffers = twin.reached = buffers
        twin.packed = b"".join([*[buffer._packed for buffer in buffers], self.scalars])
        twin.kernel = twin.dual = None
        twin._args = ()
        return twin

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"kernel `{self.compiled.name}`"

    @property
    def scalars(self) -> bytes:
        return self.packed[self.compiled.signature.values_start :]

    @property
    def arguments(self) -> Arguments | None:
        return None if self.kernel is None else (self.kernel, self._args, self._input_count)

    @property
    def inputs(self) -> Sequence[object]:
        return self.buffers if self.kernel is None else self._args[: self._input_count]

    @property
    def outputs(self) -> Sequence[object]:
        return self._args[self._input_count :]

    @property
    def dim(self) -> tuple[int, ...]:
        return self.plan.grid.extents

    @property
    def stored_buffers(self) -> Sequence[Buffer]:
        return self.reached[len(self.buffers) :]

    def resolve(self, may_read: bool) -> None:
        """Find the stored buffers. Unless it `may_read` memory, an array of 64-bit integers may hold any id."""
        if self.plan.moves_arrays:
            self.stored = self.find_stored(may_read)
            self.reached = (*self.buffers, *self.stored.buffers)

    def find_stored(self, may_read: bool) -> StoredBuffers:
        return StoredBuffers(self.plan.effects, self.buffers, self.packed, may_read)

    def reads(self) -> Sequence[Region]:
        found: list[Region] = [self.buffers[k] for k in self.plan.read]
        if self.plan.moves_arrays:
            stored = self.stored or self.find_stored(may_read=False)
            found += [*stored.buffers, *stored.headers]
        return found

    def writes(self) -> Sequence[Region]:
        found = [self.buffers[k] for k in self.plan.written]
        found += [grad for k in self.plan.written_gradients if (grad := self.buffers[k]._grad) is not None]
        if INDIRECT in self.plan.effects.written:
            stored = self.stored or self.find_stored(may_read=False)
            found += [
                b for b in stored.buffers if b._layout.is_writable and (not stored.written or b in stored.written)
            ]
        return found

    def may_write_stored(self, buffer: Buffer) -> bool:
        """Whether a stored buffer can be one that it writes, as far as the fields from which it loads them tell."""
        if self.stored and self.stored.written:
            return buffer in self.stored.written
        if (fields := self.plan.effects.written_fields) is None:
            return True
        for position, offset in fields:
            holder = self.buffers[position]
            layout = layout_of(uint64, holder.shape, holder.strides)
            if buffer._address in contents(Region(holder._memory, holder._address + offset, layout)):
                return True
        return False

    def replaces(self, target: Region) -> bool:
        return any(self.buffers[k] is target for k in self.plan.replaced)

    def only_adds_to(self, target: Region) -> bool:
        sums = self.plan.effects.only_added_to
        if not sums or any(buffer._memory is target._memory for buffer in self.stored_buffers):
            return False
        positions = {k for k, buffer in enumerate(self.buffers) if buffer is target or buffer._root is target}
        return bool(positions) and positions.issubset(sums)

    def footprints(self, target: Region, may_read: bool) -> Iterable[Region]:
        plan = self.plan
        for k in plan.replaced:
            if self.buffers[k] is target:
                return (target,)
        effects = plan.effects
        if not plan.is_direct and (plan.written_gradients or INDIRECT in effects.written):
            return (target,)
        found = []
        for k in plan.written:
            if self.buffers[k] is target and (part := plan.footprint(effects, k, self.buffers, self.packed)):
                # Reading an index array pays only if it can spare a copy of far more.
                if effects.index_arrays and may_read and part[1].size > 8 * math.prod(self.dim):
                    box = effects.box(Invocation(self.dim, self.buffers, self.packed, None), k, writes=True)
                    found += [boxed(target, box)] if box else []
                else:
                    found.append(_part(target, *part))
        return found

    def needs(self, memory: Allocation) -> Iterable[Region]:
        plan = self.plan
        if (adjoint := plan.adjoint_effects) is None:
            adjoint = self.compiled.derivative(plan.read_write).all_active
            plan.needed = [k for k in plan.read if adjoint.signature.arrays[k].data in adjoint.roots]
            plan.adjoint_effects = adjoint
        found: list[Region] = []
        for k in plan.needed:
            buffer = self.buffers[k]
            if buffer._memory is memory:
                if k in plan.needed_whole:
                    found.append(buffer)
                elif part := plan.footprint(adjoint, k, self.buffers, self.packed):
                    found.append(_part(buffer, *part))
        if self.stored and adjoint.is_indirect:
            unread = set() if adjoint.searches else self.stored.only_searched
            regions = (*self.stored.buffers, *self.stored.headers)
            found += [region for region in regions if region._memory is memory and region not in unread]
        return found

    def run(self) -> None:
        self.plan.run(self.packed, self.log, self.buffers)

    def prepare(self, is_replayed: bool) -> Prepared | None:
        work = self.plan.work(self.packed, self.log, self.buffers, is_replayed)
        return None if work is None else (self.plan.device, (work,))

    def moved_references(self) -> Sequence[tuple[Region, References, bool]]:
        effects = self.plan.effects
        if not (effects.stored or effects.stores_loaded_arrays):
            return ()
        moved = [self.buffers[k] for k in effects.stored]
        if effects.stores_loaded_arrays:
            moved += reachable_buffers(self.buffers)
        holders = [target for target in self.writes() if holds_arrays(target._layout.type.dtype)]
        return [(holder, references_to(moved), False) for holder in holders]


def _part(buffer: Region, offset: int, layout: Layout) -> Region:
    return buffer if layout is buffer._layout else Region(buffer._memory, buffer._address + offset, layout)


def _retained_address(grad: Buffer | None, retained: Mapping[Allocation, Allocation]) -> int:
    if grad is None or grad._memory not in retained:
        return 0
    return retained[grad._memory].address + grad._address - grad._memory.address


class Adjoint(Command):
    """The adjoint of a launch. Its `buffers` are those of the launch, with the gradients that this pass uses."""

    __slots__ = ("buffers", "forward", "packed", "plan", "retained", "stored")
    is_internal = True

    def __init__(
        self,
        forward: Launch,
        buffers: Buffers,
        retained: Mapping[Allocation, Allocation],
        stored: Mapping[Buffer, Buffer],
    ) -> None:
        """`retained` gives the twin of a gradient's memory, in which stores leave a copy of what they take.

        `stored` gives each of the launch's stored buffers with this pass's gradient.
        """
        self.forward = forward
        self.buffers = buffers
        self.retained = retained
        self.stored = stored
        self.packed = forward.compiled.signature.repack(buffers, forward.packed)
        copies = [_retained_address(buffer._grad, retained) for buffer in buffers] if retained else []
        kept = tuple(map(bool, copies)) if any(copies) else ()
        if kept:
            self.packed += struct.pack(f"{len(copies)}Q", *copies)
        plan = forward.plan
        is_usual = not (kept or plan.moves_arrays) and plan.has_log == (forward.log is not None)
        known = native("plan_for")(plan.adjoint_forms, tuple(buffers), self.packed) if is_usual else None
        self.plan: Plan | None = known or self._find_plan(kept)
        """It is None if the adjoint would do nothing."""
        if (
            is_usual
            and known is None
            and self.plan is not None
            and self.plan.is_ready
            and not self.plan.depends_on_values
        ):
            plan.adjoint_forms = with_form_of(self.plan, forward.compiled, buffers, plan.adjoint_forms)

    def _find_plan(self, kept: tuple[bool, ...]) -> Plan | None:
        forward = self.forward.plan
        gradients = [buffer._grad for buffer in self.buffers]
        touched = [*self.buffers, *[grad for grad in gradients if grad is not None]]
        if len(touched) == len(self.buffers) and not forward.moves_arrays:
            return None
        activity = Activity(tuple([grad is not None for grad in gradients]), kept)
        planner = self.forward.compiled.derivative(forward.read_write).planner(activity, self.forward.log is not None)
        if not planner.effects.written:
            return None
        key = plan_key(forward.grid, touched)
        memories = {buffer._memory for buffer in self.buffers} if self.stored else ()
        aliases = [buffer for buffer in self.stored.values() if buffer._memory in memories]
        invocation = Invocation(forward.grid.extents, (*self.buffers, *aliases), self.packed, forward.bounds)
        return planner.plans.get(key) or planner.find(key, invocation, not key[1], forward.device, forward.grid)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"the adjoint of {self.forward.name}"

    @property
    def _with_stored(self) -> Buffers:
        return (*self.buffers, *self.stored.values()) if self.stored else self.buffers

    def reads(self) -> Sequence[Region]:
        return [*self.forward.reads(), *self.writes()]

    def writes(self) -> Sequence[Region]:
        if self.plan is None:
            return ()
        gradients = [buffer._grad for buffer in self._with_stored if buffer._grad is not None]
        return gradients + [self.buffers[k] for k in self.plan.written]

    def run(self) -> None:
        if self.plan is not None:
            self.plan.run(self.packed, self.forward.log, self._with_stored)

    def prepare(self, is_replayed: bool) -> Prepared | None:
        if (plan := self.plan) is None:
            return self.forward.plan.device, ()
        work = plan.work(self.packed, self.forward.log, self._with_stored, is_replayed)
        return None if work is None else (plan.device, (work,))
