"""How a program uses memory, and what that comes to for the arguments of a particular launch."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from treadle.ir import ops
from treadle.ir.core import NULL, Program, Value, const
from treadle.passes.accesses import INDIRECT, LOCAL, Access, find_accesses, stored_roots
from treadle.passes.dependences import Dependences, Pass, Region, analyse_dependences
from treadle.passes.footprints import Box, Footprints, IndexSlice
from treadle.runtime.arrays.array import array
from treadle.runtime.launches.arguments import Arrays, Signature, reachable_arrays
from treadle.runtime.launches.handles import arrays_behind_ids, ids_in
from treadle.runtime.memory.spans import overlap
from treadle.runtime.recording import current
from treadle.types.scalars import int64, is_scalar, uint64

MAX_SHORT_AXES = 512
"""Bytes."""


class Specialisation(enum.IntEnum):
    NOTHING = 0
    SHAPES = 1
    INTEGERS = 2
    """The integer arguments too."""
    INDEX_ARRAYS = 3
    """The least and the greatest number in each array of indices too."""


class MemoryEffects:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.parameters = {
            root: (k, p) for k, p in enumerate(signature.arrays) for root in (p.data, p.grad, p.retained)
        }
        accesses = find_accesses(program, {root: p.strides for root, (_, p) in self.parameters.items()})
        self.accesses = [access for access in accesses if access.root is not LOCAL]
        self.local_accesses = [access for access in accesses if access.root is LOCAL]
        self.roots = list(dict.fromkeys(access.root for access in self.accesses))
        self.read = {access.root for access in self.accesses if access.inst.op is ops.LOAD or access.inst.results}
        self.written = {access.root for access in self.accesses if access.inst.op is not ops.LOAD}
        self.is_indirect = INDIRECT in self.roots
        if any(inst.op is ops.CUSTOM for inst in program.block.walk()):
            # A custom rule may read what the forward pass only writes, or does not touch.
            self.read |= {*self.roots, *(parameter.data for parameter in signature.arrays)}
        stored = stored_roots(program)
        self.stored, self.stores_loaded_arrays = self.positions(stored), INDIRECT in stored
        """The arguments whose descriptors the program may store, and whether it may store ones that it has loaded."""
        self.slice = IndexSlice(program, self.accesses)
        shapes = {extent for parameter in signature.arrays for extent in parameter.shape}
        self.integers = [param for param in self.slice.params if param not in shapes]
        self.integers.sort(key=signature.offsets.__getitem__)
        self.read_integers = signature.reader(self.integers)
        self.index_arrays = [
            p.data
            for p in signature.arrays
            if p.data in self.slice.index_arrays - self.written and is_scalar(p.type.dtype)
        ]
        self._general: dict[Any, Dependences] = {}

    def positions(self, roots: set[Value]) -> list[int]:
        return sorted({self.parameters[root][0] for root in roots if root is not INDIRECT})

    def array_of(self, root: Value, arrays: Arrays) -> Any:
        position, parameter = self.parameters[root]
        return arrays[position] if root is parameter.data else arrays[position]._grad

    def views(self, root: Value, arrays: Arrays) -> list[array[Any]]:
        """The memory that accesses through `root` may touch."""
        if root is not INDIRECT:
            return [self.array_of(root, arrays)] * (root is not self.parameters[root][1].retained)
        found = [*reachable_arrays(arrays), *(arrays[k] for k in self.stored), *arrays_behind_ids(arrays)]
        return found + [each._grad for each in found if each._grad is not None]

    @cached_property
    def searches(self) -> bool:
        """Whether the program loads floats that can have no gradient from an array that it reaches indirectly."""
        loads = [a.inst for a in self.accesses if a.root is INDIRECT and a.inst.op is ops.LOAD]
        return any(inst.operands[1] is NULL and any(x.type.kind == "f" for x in inst.results) for inst in loads)

    def possible_ids(self, arrays: Arrays, packed: bytes) -> Iterator[int]:
        """The numbers by which a launch may reach a mesh or its like: see `handles`."""
        constants, read = self._wide_integers
        yield from (*constants, *read(packed))
        yield from ids_in([*arrays, *reachable_arrays(arrays)])

    @cached_property
    def _wide_integers(self) -> tuple[list[int], Any]:
        """The program's constants of 64 bits, and a reader of such arguments."""
        offsets, used = self.signature.offsets, set[Value]()
        for inst in self.program.block.walk():
            used.update(inst.operands, *(block.yields for block in inst.blocks))
        wide = [value for value in used if value.type in (int64, uint64)]
        params = sorted(offsets.keys() & wide, key=offsets.__getitem__)
        return [value.constant for value in wide if value.constant], self.signature.reader(params)

    def constants(self, arrays: Arrays) -> frozenset[tuple[Value, Value]]:
        """The strides and extents for which it pays to compile: those that make neighbouring accesses visibly so.

        They are a last stride of one element, and all about the short last axes that have only constant indices.
        """
        found: dict[Value, int] = {}
        for parameter, given in zip(self.signature.arrays, arrays):
            indices = [a.indices for a in self.accesses if a.root in (parameter.data, parameter.grad)]
            size = given.dtype._size_
            for axis in reversed(range(given.ndim if indices else 0)):
                if given.strides[axis] != size and given.shape[axis] > 1:
                    break
                found[parameter.strides[axis]] = size
                size *= given.shape[axis]
                if (
                    axis == 0
                    or not 0 < size <= MAX_SHORT_AXES
                    or not all(i and i[axis].constant is not None for i in indices)
                ):
                    break
                found[parameter.shape[axis]] = given.shape[axis]
        return frozenset((param, const(param.type, number)) for param, number in found.items())

    def shift(self, axis: int) -> int:
        """The constant `c` of the program's first write to `[..., tid + c]`, with the thread's index along `axis`."""
        footprints = Footprints(self.slice, [math.inf] * (axis + 1), {})
        forms = (footprints.form(a.indices[-1]) for a in self.accesses if a.indices and a.inst.op is not ops.LOAD)
        return next((int(form.low) for form in forms if form.steps == {axis: 1} and form.low == form.high), 0)

    def overlaps(self, arrays: Arrays) -> tuple[tuple[int, int, bool], ...]:
        """Each pair of roots, one of them written, that share memory, and whether they are the same view of it."""
        found, views = [], [self.views(root, arrays) for root in self.roots]
        for i, root in enumerate(self.roots):
            for j in range(i):
                if root in self.written or self.roots[j] in self.written:
                    for a in views[i]:
                        for b in views[j]:
                            same = a._layout is b._layout and a.ptr == b.ptr and INDIRECT not in (root, self.roots[j])
                            if a._memory is b._memory and a.size and (same or overlap(a, b)):
                                found.append((j, i, same))
        return tuple(dict.fromkeys(found))

    def facts(self, level: Specialisation, arrays: Arrays, packed: bytes) -> dict[Value, Any]:
        """What is known of a launch at this level, beyond its shapes."""
        known: dict[Value, Any] = {}
        if level >= Specialisation.INTEGERS:
            known.update(zip(self.integers, self.read_integers(packed)))
        if level >= Specialisation.INDEX_ARRAYS and current.graph is None:  # A graph is replayed with other indices.
            outputs = [view for root in self.written for view in self.views(root, arrays)]
            for root in self.index_arrays:
                table = self.array_of(root, arrays)
                if table.size and table.device.is_cpu and not any(overlap(table, output) for output in outputs):
                    known[root] = int(table.numpy().min()), int(table.numpy().max())
        return known

    def footprints(
        self,
        level: Specialisation,
        extents: Sequence[int],
        arrays: Arrays,
        packed: bytes,
        index_arrays: Mapping[Value, Any] | None = None,
    ) -> Footprints:
        known = {**(index_arrays or {}), **self.facts(level, arrays, packed)}
        for parameter, given in zip(self.signature.arrays, arrays):
            known.update(zip(parameter.shape, given.shape))
        return Footprints(self.slice, extents, known)

    def box(self, footprints: Footprints, target: array[Any], arrays: Arrays, writes: bool) -> Box | None:
        """The elements of `target` that the launch may write, or else load, or None if there are none."""
        box = footprints.box(self.accesses_to(footprints, target, arrays, writes), target.shape)
        return box if all(low <= high for low, high in box) else None

    def accesses_to(self, footprints: Footprints, target: array[Any], arrays: Arrays, writes: bool) -> list[Access]:
        roots = {p.data for p, given in zip(self.signature.arrays, arrays) if given is target}
        reached = self.views(INDIRECT, [*arrays, target]) if self.is_indirect else ()
        if any(target is view or overlap(target, view) for view in reached):
            roots.add(INDIRECT)
        return [
            a
            for a in self.accesses
            if a.root in roots and (a.inst.op is not ops.LOAD) == writes and footprints.happens(a)
        ]

    def dependences(
        self, level: Specialisation, kind: Pass, outermost: int, extents: Sequence[int], arrays: Arrays, packed: bytes
    ) -> tuple[Dependences, Footprints | None]:
        if level is Specialisation.NOTHING:
            if (key := (kind, outermost, len(extents))) not in self._general:
                shapes = {root: [math.inf] * p.type.ndim for root, (_, p) in self.parameters.items()}
                regions = {root: Region(frozenset([root]), shapes.get(root)) for root in self.roots}
                footprints = Footprints(self.slice, [math.inf] * len(extents), {})
                self._general[key] = analyse_dependences(self.accesses, regions, footprints, kind, outermost)
            return self._general[key], None
        footprints = self.footprints(level, extents, arrays, packed)
        return analyse_dependences(self.accesses, self._regions(arrays), footprints, kind, outermost), footprints

    def _regions(self, arrays: Arrays) -> dict[Value, Region]:
        regions = {}
        for root in self.roots:
            given = None if root is INDIRECT else arrays[self.parameters[root][0]]
            regions[root] = Region(
                frozenset([root]), None if given is None or given._layout.overlaps_itself else given.shape
            )
        for i, j, same in self.overlaps(arrays):
            a, b = regions[self.roots[i]], regions[self.roots[j]]
            joined = Region(a.roots | b.roots, a.shape if same and a.shape == b.shape else None)
            regions.update(dict.fromkeys(joined.roots, joined))
        return regions
