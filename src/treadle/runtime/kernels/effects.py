"""How a program uses memory, and what that comes to for the arguments of a particular launch."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from treadle.ir import ops
from treadle.ir.core import NULL, Inst, Program, Value, const
from treadle.passes.accesses import INDIRECT, LOCAL, Access, find_accesses, stored_roots
from treadle.passes.dependences import AliasClass, Dependences, Pass, analyse_dependences
from treadle.passes.footprints import Box, Footprints, IndexSlice
from treadle.runtime.kernels.signatures import Buffers, Signature
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.handles import ADDRESS_MASK, buffers_behind_ids, buffers_in_field, ids_in
from treadle.runtime.memory.references import reachable_buffers
from treadle.runtime.memory.regions import host_elements, overlap
from treadle.types.scalars import int64, is_scalar, pointer, uint64

MAX_SHORT_AXES = 512
"""Bytes."""

Bounds = Mapping[Value, tuple[int, int]]
"""The least and the greatest number in some index arrays."""


class Specialisation(enum.IntEnum):
    """How much of a launch its plan depends on."""

    NOTHING = 0
    SHAPES = 1
    INTEGERS = 2
    """The integer arguments too."""
    INDEX_ARRAYS = 3
    """The bounds of the index arrays too."""


class Invocation(NamedTuple):
    """What the analyses are told of a launch."""

    extents: tuple[int, ...]
    buffers: Buffers
    """The arguments. After those an adjoint may list stored buffers, with the gradients of its pass."""
    packed: bytes
    bounds: Bounds | None
    """With None the launch is about to run, so its index arrays may be read."""


class MemoryEffects:
    """A root is a pointer parameter, or `INDIRECT`. A position is that of an array among the signature's."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program = program
        self.signature = signature
        self.parameters = {
            root: (k, p) for k, p in enumerate(signature.arrays) for root in (p.data, p.grad, p.retained)
        }
        accesses = find_accesses(program, {root: p.strides for root, (_, p) in self.parameters.items()})
        self.accesses = [access for access in accesses if access.root is not LOCAL]
        self.local_accesses = [access for access in accesses if access.root is LOCAL]
        self.roots = list(dict.fromkeys(access.root for access in self.accesses))
        self.read = {access.root for access in self.accesses if access.inst.op is ops.LOAD or access.inst.results}
        self.loaded = self.positions(self.read)
        """The positions whose values flow into the program."""
        self.written = {access.root for access in self.accesses if access.inst.op is not ops.LOAD}
        self.is_indirect = INDIRECT in self.roots
        if any(inst.op is ops.CUSTOM for inst in program.block.walk()):
            # A custom rule may read what the forward pass only writes, or does not touch.
            self.read |= {*self.roots, *(parameter.data for parameter in signature.arrays)}
        stored = stored_roots(program)
        self.stored = self.positions(stored)
        """The arguments whose descriptors the program may store."""
        self.stores_loaded_arrays = INDIRECT in stored
        self.slice = IndexSlice(program, self.accesses)
        shapes = {extent for parameter in signature.arrays for extent in parameter.shape}
        self.integers = [param for param in self.slice.params if param not in shapes]
        self.integers.sort(key=signature.offsets.__getitem__)
        self.read_integers = signature.reader(self.integers)
        unwritten = self.slice.index_arrays - self.written
        self.index_arrays = [p.data for p in signature.arrays if p.data in unwritten and is_scalar(p.type.dtype)]
        self._general: dict[tuple[Pass, int], Dependences] = {}

    def positions(self, roots: set[Value]) -> list[int]:
        return sorted({self.parameters[root][0] for root in roots if root is not INDIRECT})

    def views(self, root: Value, buffers: Buffers) -> list[Buffer]:
        """The memory that accesses through `root` may touch, as far as it can overlap an argument."""
        if root is INDIRECT:
            found = [*reachable_buffers(buffers), *(buffers[k] for k in self.stored), *buffers_behind_ids(buffers)]
            found += buffers[len(self.signature.arrays) :]
            return found + [buffer._grad for buffer in found if buffer._grad is not None]
        position, parameter = self.parameters[root]
        view = buffers[position] if root is parameter.data else buffers[position]._grad
        return [] if view is None or root is parameter.retained else [view]

    @cached_property
    def only_added_to(self) -> list[int]:
        """The positions of the arrays to which the program adds, and does nothing else."""
        others = {access.root for access in self.accesses if access.inst.op is not ops.ACCUMULATE}
        return self.positions(self.written - others)

    @cached_property
    def stored_by_each_thread(self) -> list[int]:
        """The positions of the arrays that are never read, and in which every thread stores its own element."""
        unconditional = set(self.program.block.body)
        roots = set()
        for access in self.accesses:
            if access.inst.op is ops.STORE and access.inst in unconditional and access.indices:
                threads = [index.made_by(ops.TID) for index in access.indices]
                is_whole = len(access.scalars) == len(self.parameters[access.root][1].type.dtype._leaves_)
                if is_whole and all(thread and thread.axis == axis for axis, thread in enumerate(threads)):
                    roots.add(access.root)
        return self.positions(roots - self.read)

    @cached_property
    def written_fields(self) -> set[tuple[int, int]] | None:
        """For the stored arrays that it writes, the position of each one's holder and the offset of its field there."""
        fields = set()
        for access in self.accesses:
            if access.root is INDIRECT and access.inst.op is not ops.LOAD:
                pointer = access.inst.operands[0]
                load = pointer.made_by(ops.LOAD)
                if load is None or load.operands[0] not in self.parameters:
                    return None
                fields.add((self.parameters[load.operands[0]][0], load.field_offsets[load.results.index(pointer)]))
        return fields

    @cached_property
    def unchanged_pointers(self) -> set[Value]:
        """The addresses that it loads and cannot overwrite: all, unless it moves some, and else those in records."""
        moves_some = any(_moves_pointer(a.inst) for a in self.accesses if a.inst.op is ops.STORE)
        loads = [a.inst for a in self.accesses if not moves_some or _is_header(a.inst.operands[0])]
        return {value for load in loads for value in load.results if value.type is pointer}

    @cached_property
    def _written_behind_ids(self) -> set[tuple[Value, int]] | None:
        """The id of each record whose array it writes, and that field's offset. None if it may write others too."""
        fields = set()
        for access in self.accesses:
            if access.root is INDIRECT and access.inst.op is not ops.LOAD:
                data = access.inst.operands[0]
                if (load := data.made_by(ops.LOAD)) is None or not load.operands[0].made_by(ops.CAST):
                    return None
                if (id := _id_of(load.operands[0])) not in self.signature.offsets or id.type not in (int64, uint64):
                    return None
                fields.add((id, load.field_offsets[load.results.index(data)]))
        return fields

    def written_behind_ids(self, packed: bytes) -> set[Buffer] | None:
        """The stored buffers that a launch writes, if it reaches all of those by ids that are its arguments."""
        if (fields := self._written_behind_ids) is None:
            return None
        found: set[Buffer] = set()
        for id, offset in fields:
            [number] = self.signature.reader([id])(packed)
            found.update(buffers_in_field(number, offset))
        return found

    @cached_property
    def searches(self) -> bool:
        """Whether the program loads floats that can have no gradient from an array that it reaches indirectly."""
        loads = [a.inst for a in self.accesses if a.root is INDIRECT and a.inst.op is ops.LOAD]
        return any(inst.operands[1] is NULL and any(x.type.kind == "f" for x in inst.results) for inst in loads)

    def possible_ids(self, buffers: Buffers, packed: bytes, may_read: bool) -> Iterator[int]:
        """The numbers by which a launch may reach a mesh or its like: see `handles`."""
        if not self._follows_ids:
            return
        constants, read = self._wide_integers
        yield from (*constants, *read(packed))
        yield from ids_in(buffers, may_read)

    @cached_property
    def _follows_ids(self) -> bool:
        """Whether it makes a pointer of a number, which may have been folded to a constant."""
        pointers = {value for inst in self.program.block.walk() for value in inst.operands if value.type is pointer}
        return any(map(_is_header, pointers))

    @cached_property
    def _wide_integers(self) -> tuple[list[int], Callable[[bytes], tuple[int, ...]]]:
        """The program's constants of 64 bits, and a reader of such arguments."""
        offsets = self.signature.offsets
        used: set[Value] = set()
        for inst in self.program.block.walk():
            used.update(inst.operands, *(block.yields for block in inst.blocks))
        wide = [value for value in used if value.type in (int64, uint64)]
        params = sorted(offsets.keys() & wide, key=offsets.__getitem__)
        return [value.constant for value in wide if value.constant], self.signature.reader(params)

    def constants(self, buffers: Buffers, unrolled_axis: int | None = None) -> frozenset[tuple[Value, Value]]:
        """The strides and extents for which it pays to compile: those that make neighbouring accesses visibly so.

        They are a last stride of one element, and all about the short last axes that have only constant indices. A
        thread's index along the `unrolled_axis` counts as one.
        """

        def is_fixed(index: Value) -> bool:
            thread = index.made_by(ops.TID)
            return index.constant is not None or (thread is not None and thread.axis == unrolled_axis)

        found: dict[Value, int] = {}
        for parameter, buffer in zip(self.signature.arrays, buffers):
            indices = [a.indices for a in self.accesses if a.root in (parameter.data, parameter.grad)]
            size = buffer.dtype._size_
            for axis in reversed(range(buffer.ndim if indices else 0)):
                if buffer.strides[axis] != size and buffer.shape[axis] > 1:
                    break
                found[parameter.strides[axis]] = size
                size *= buffer.shape[axis]
                is_constant = all(index and is_fixed(index[axis]) for index in indices)
                if axis == 0 or not 0 < size <= MAX_SHORT_AXES or not is_constant:
                    break
                found[parameter.shape[axis]] = buffer.shape[axis]
        return frozenset((param, const(param.type, number)) for param, number in found.items())

    def shift(self, axis: int) -> int:
        """The constant `c` of the program's first write to `[..., tid + c]`, with the thread's index along `axis`."""
        footprints = Footprints(self.slice, [math.inf] * (axis + 1), {})
        forms = (footprints.form(a.indices[-1]) for a in self.accesses if a.indices and a.inst.op is not ops.LOAD)
        return next((int(form.low) for form in forms if form.steps == {axis: 1} and form.low == form.high), 0)

    def overlaps(self, buffers: Buffers) -> tuple[tuple[int, int, bool], ...]:
        """Each pair of roots, one of them written, that share memory, and whether they are the same view of it."""
        found = []
        views = [self.views(root, buffers) for root in self.roots]
        for i, root in enumerate(self.roots):
            for j in range(i):
                if root in self.written or self.roots[j] in self.written:
                    is_direct = root is not INDIRECT and self.roots[j] is not INDIRECT
                    for a in views[i]:
                        for b in views[j]:
                            if overlap(a, b):
                                found.append((j, i, is_direct and a._layout is b._layout and a._address == b._address))
        return tuple(dict.fromkeys(found))

    def facts(self, specialisation: Specialisation, call: Invocation) -> dict[Value, Any]:
        """What is known of a launch at this specialisation, beyond its shapes."""
        known: dict[Value, Any] = {}
        if specialisation >= Specialisation.INTEGERS:
            known.update(zip(self.integers, self.read_integers(call.packed)))
        if specialisation >= Specialisation.INDEX_ARRAYS:
            known.update(self._measure(call.buffers) if call.bounds is None else call.bounds)
        return known

    def _measure(self, buffers: Buffers) -> Bounds:
        outputs = [view for root in self.written for view in self.views(root, buffers)]
        bounds = {}
        for root in self.index_arrays:
            [indices] = self.views(root, buffers)
            if indices.size and indices._memory.host is not None and not any(overlap(indices, y) for y in outputs):
                numbers = host_elements(indices).view(indices.dtype.storage)
                bounds[root] = int(numbers.min()), int(numbers.max())
        return bounds

    def footprints(self, specialisation: Specialisation, call: Invocation) -> Footprints:
        known = self.facts(specialisation, call)
        for parameter, buffer in zip(self.signature.arrays, call.buffers):
            known.update(zip(parameter.shape, buffer.shape))
        return Footprints(self.slice, call.extents, known)

    def accesses_to(self, footprints: Footprints, position: int, writes: bool) -> list[Access]:
        """The writes, or else the loads, that may happen through one argument."""
        root = self.signature.arrays[position].data
        return [
            a
            for a in self.accesses
            if a.root is root and (a.inst.op is not ops.LOAD) == writes and footprints.happens(a)
        ]

    def box(self, call: Invocation, position: int, writes: bool) -> Box | None:
        """The elements of an argument that a launch may write, or else load, or None if there are none."""
        footprints = self.footprints(Specialisation.INDEX_ARRAYS, call)
        box = footprints.box(self.accesses_to(footprints, position, writes), call.buffers[position].shape)
        return box if all(low <= high for low, high in box) else None

    def dependences(
        self, specialisation: Specialisation, kind: Pass, call: Invocation
    ) -> tuple[Dependences, Footprints | None]:
        if specialisation is not Specialisation.NOTHING:
            footprints = self.footprints(specialisation, call)
            regions = self._alias_classes(call.buffers)
            return analyse_dependences(self.accesses, regions, footprints, kind), footprints
        if (key := (kind, len(call.extents))) not in self._general:
            shapes = {root: [math.inf] * p.type.ndim for root, (_, p) in self.parameters.items()}
            regions = {root: AliasClass(frozenset([root]), shapes.get(root)) for root in self.roots}
            footprints = Footprints(self.slice, [math.inf] * len(call.extents), {})
            self._general[key] = analyse_dependences(self.accesses, regions, footprints, kind)
        return self._general[key], None

    def _alias_classes(self, buffers: Buffers) -> dict[Value, AliasClass]:
        classes = {}
        for root in self.roots:
            buffer = None if root is INDIRECT else buffers[self.parameters[root][0]]
            shape = None if buffer is None or buffer._layout.overlaps_itself else buffer.shape
            classes[root] = AliasClass(frozenset([root]), shape)
        for i, j, is_same in self.overlaps(buffers):
            a, b = classes[self.roots[i]], classes[self.roots[j]]
            joined = AliasClass(a.roots | b.roots, a.shape if is_same and a.shape == b.shape else None)
            classes.update(dict.fromkeys(joined.roots, joined))
        return classes


def _moves_pointer(store: Inst) -> bool:
    """Whether a store writes an address anywhere but back to where it was loaded from."""
    for value, offset in zip(store.operands[3:], store.field_offsets):
        if value.type is pointer:
            load = value.made_by(ops.LOAD)
            if load is None or load.operands[:3] != store.operands[:3]:
                return True
            if load.field_offsets[load.results.index(value)] != offset:
                return True
    return False


def _is_header(address: Value) -> bool:
    return bool(address.made_by(ops.CAST) or address.constant)


def _id_of(value: Value) -> Value:
    """The id that the address of a header was made from, by checks and by masking its other bits."""
    while step := value.made_by(ops.CAST) or value.made_by(ops.CHECK) or value.made_by(ops.AND):
        if step.op is ops.AND and step.operands[1].constant != ADDRESS_MASK:
            break
        value = step.operands[1 if step.op is ops.CHECK else 0]
    return value
