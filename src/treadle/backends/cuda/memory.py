"""Memory ops on a GPU. An op is plain where an element belongs to one thread, and atomic where it may not."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.variance import analyse_variance
from treadle.backends.cuda import warps
from treadle.backends.cuda.addresses import WIDEST, Addresses
from treadle.backends.cuda.interface import GpuVariant
from treadle.backends.cuda.target import WARP
from treadle.backends.cuda.text import GENERIC, GLOBAL, GpuWriter
from treadle.backends.llvm.text import Reg, element_type
from treadle.ir import ops
from treadle.ir.core import Block, Inst, Program, Value
from treadle.passes.accesses import INDIRECT, LOCAL, find_accesses
from treadle.passes.flow import storage_of
from treadle.types.scalars import HALVES, ScalarType, float32, float64, uint8

# For floats, signed integers, and everything else
_VERBS = {
    ops.ADD: ("fadd", "add", "add"),
    ops.MIN: ("", "min", "umin"),
    ops.MAX: ("", "max", "umax"),
    **{op: ("", op.name, op.name) for op in (ops.AND, ops.OR, ops.XOR)},
}


class AccessPattern(enum.Enum):
    """How a memory op is done, in the words of a report."""

    PLAIN = "plain"
    CONSTANT = "through the read-only cache"
    VOLATILE = "past the cache, as other threads may write there"
    ATOMIC = "atomic"
    REDUCED = "summed over the warp, then atomic"
    COUNTED = "atomic, once for the warp"


class GpuMemory:
    def __init__(self, out: GpuWriter, lanes: Lanes, program: Program, variant: GpuVariant) -> None:
        self.out = out
        self.lanes = lanes
        self.addresses = Addresses(lanes, variant)
        self.contested = set(variant.contested)
        self.read_write = set(variant.read_write)
        self._only_added_to = variant.deferrable - variant.read_write
        self._target = variant.target
        self.roots: dict[Inst, set[Value]] = defaultdict(set)
        accesses = find_accesses(program, {})
        for access in accesses:
            self.roots[access.inst].add(access.root)
        self._writes_anywhere = any(a.root is INDIRECT and a.inst.op is not ops.LOAD for a in accesses)
        has_signals = any(access.inst.op in ops.ATOMICS for access in accesses)
        self._may_wait_for_others = {access.inst for access in accesses if has_signals or access.in_loop}
        self.in_warp = analyse_variance(program, variant.ndim - 1)
        self._diverged = set(self._where_threads_diverge(program.block))
        self.conflicting: Collection[Inst] = ()
        """The ops of the current `foreach` in which its iterations may conflict."""
        self.tile_space = GLOBAL
        self.patterns: dict[Inst, AccessPattern] = {}

    def _where_threads_diverge(self, block: Block) -> Iterator[Inst]:
        for inst in block.body:
            is_divergent = inst.op in (ops.IF, ops.LOOP) and self.in_warp.diverges(inst)
            for inner in inst.blocks:
                yield from inner.walk() if is_divergent else self._where_threads_diverge(inner)

    @property
    def mixes_buffers(self) -> bool:
        """Whether some pointer may lead to a buffer or to an array. Atomics cannot reach the stack."""
        return any(LOCAL in roots and len(roots) > 1 for roots in self.roots.values())

    @property
    def threads_communicate(self) -> bool:
        return not self.contested.isdisjoint(self.read_write) or any(inst.op is ops.LOAD for inst in self.conflicting)

    def sees_other_threads(self, inst: Inst) -> bool:
        """Whether the results of an instruction may show what another thread has done."""
        if inst.op is ops.LOAD:
            return inst in self.conflicting or not self.roots[inst].isdisjoint(self.contested & self.read_write)
        return inst.op in ops.ATOMICS

    def choose(self, inst: Inst) -> AccessPattern:
        roots = self.roots[inst]
        # An array at a raw address may be any other, so the analysis cannot vouch for it.
        is_contested = INDIRECT in roots or inst in self.conflicting or not roots.isdisjoint(self.contested)
        if inst.op in (ops.LOAD, ops.STORE):
            may_be_written = not roots.isdisjoint(self.contested & self.read_write)
            if inst in self.conflicting or (may_be_written and inst in self._may_wait_for_others):
                return AccessPattern.VOLATILE
            is_constant = inst.op is ops.LOAD and roots and roots.isdisjoint({LOCAL, INDIRECT, *self.read_write})
            return AccessPattern.CONSTANT if is_constant and not self._writes_anywhere else AccessPattern.PLAIN
        if not is_contested:
            return AccessPattern.PLAIN
        terms = inst.operands[3:]
        if self.in_warp.uniform(*inst.operands[:3]) and all(value.type.bits >= 32 for value in terms):
            if inst.op is ops.ACCUMULATE:
                return AccessPattern.REDUCED
            is_step = len(terms) == 1 and terms[0].type.kind != "f" and terms[0].constant is not None
            if inst.op is ops.FETCH_ADD and is_step and not self.threads_communicate:
                return AccessPattern.COUNTED
        return AccessPattern.ATOMIC

    def emit(self, inst: Inst, address: Reg, skipped: Sequence[Reg] = ()) -> list[Reg]:
        """Where a scalar is `skipped`, memory stays as it is, and seems to have held the new value already."""
        out = self.out
        lanes = self.lanes
        pattern = self.patterns[inst] = self.choose(inst)
        values = [lanes.stored(lanes.scalar(value)) for value in inst.operands[3:]]
        if pattern is AccessPattern.REDUCED:
            self._add_over_warp(inst, address, values)
            return []
        if pattern is AccessPattern.COUNTED:
            peers = warps.peers_at(out, address)
            return [warps.take_tickets(out, peers, values[0], lambda n: self._atomic(inst, address, [n], [0])[0])]
        # Threads that pass data to each other signal by an atomic, which must not overtake that data.
        is_signal = pattern is AccessPattern.ATOMIC and inst.op in ops.ATOMICS and self.threads_communicate
        if is_signal:
            out.fence()
        old = list[Reg]()
        for run in self._runs(inst, pattern, skipped):
            if pattern is AccessPattern.ATOMIC:
                access = partial(self._atomic, inst, address, values, run)
            else:
                access = partial(self._plain, inst, pattern, address, values, run)
            unchanged = [values[field] for field in run] if skipped and inst.results else []
            old += out.either(skipped[run[0]], unchanged.copy, access) if skipped else access()
        if is_signal:
            out.fence()
        return [lanes.loaded(reg, result) for reg, result in zip(old, inst.results)]

    def _runs(self, inst: Inst, pattern: AccessPattern, skipped: Sequence[Reg]) -> Iterator[range]:
        """The positions of the scalars, in groups that one instruction can move."""
        offsets = inst.field_offsets
        types = _types(inst)
        adds_vectors = pattern is AccessPattern.ATOMIC and self._adds_floats(inst) and self._target.adds_vectors
        is_wide = adds_vectors or pattern in (AccessPattern.PLAIN, AccessPattern.CONSTANT)
        alignment = self.addresses.alignment(inst) if is_wide else 1

        def is_run(first: int, count: int) -> bool:
            size = types[first]._size_
            run = range(first, min(first + count, len(offsets)))
            is_aligned = count * size <= WIDEST and alignment % (count * size) == offsets[first] % (count * size) == 0
            is_dense = all(types[k] is types[first] and offsets[k] == offsets[first] + (k - first) * size for k in run)
            if adds_vectors:
                is_aligned = types[first] is float32 and (is_aligned or count == 3)
            return len(run) == count and is_aligned and is_dense and len(set(skipped[first : first + count])) <= 1

        first = 0
        while first < len(offsets):
            count = next((count for count in (4, 2, 3)[: 2 + adds_vectors] if is_run(first, count)), 1)
            yield range(first, first + count)
            first += count

    def _space(self, inst: Inst) -> str:
        return self.tile_space if storage_of(inst) else GENERIC if LOCAL in self.roots[inst] else GLOBAL

    def _pointer(self, inst: Inst, address: Reg, field: int) -> Reg:
        return self.out.pointer(address, inst.field_offsets[field], self._space(inst))

    def _adds_floats(self, inst: Inst) -> bool:
        return inst.op is ops.ACCUMULATE and self._space(inst) == GLOBAL and set(_types(inst)) <= {float32, float64}

    def _plain(
        self, inst: Inst, pattern: AccessPattern, address: Reg, values: Sequence[Reg], run: Sequence[int]
    ) -> list[Reg]:
        """A load, a store, or a read-modify-write of scalars that only this thread touches."""
        out = self.out
        dtype = _types(inst)[run[0]]
        pointer = self._pointer(inst, address, run[0])
        is_volatile = pattern is AccessPattern.VOLATILE
        if inst.op is ops.STORE:
            out.write_all([values[field] for field in run], pointer, is_volatile)
            return []
        old = out.read_all(element_type(dtype), len(run), pointer, is_volatile, pattern is AccessPattern.CONSTANT)
        if inst.op is not ops.LOAD:
            out.write_all([self._updated(inst, dtype, was, values[k], values[-1]) for was, k in zip(old, run)], pointer)
        return old if inst.results else []

    def _updated(self, inst: Inst, dtype: ScalarType, old: Reg, new: Reg, expected: Reg) -> Reg:
        out = self.out
        if inst.op is ops.COMPARE_EXCHANGE:
            return out.select(out.binary("icmp eq", out.bits(old), out.bits(expected)), new, old)
        return self.lanes.arithmetic.apply(ops.COMBINER[inst.op], dtype, [old, new]) if inst.op in ops.COMBINER else new

    def _atomic(self, inst: Inst, address: Reg, values: Sequence[Reg], run: Sequence[int]) -> list[Reg]:
        if not self._adds_floats(inst):
            types = _types(inst)
            old = [self.atomically(inst, types[k], self._pointer(inst, address, k), values[k], values[-1]) for k in run]
            return old if inst.results else []
        if len(run) == 3:
            self._add_three(self.out.binary("add", address, inst.field_offsets[run[0]]), *(values[k] for k in run))
        else:
            self.out.add_floats(self._pointer(inst, address, run[0]), [values[k] for k in run])
        return []

    def _add_three(self, address: Reg, x: Reg, y: Reg, z: Reg) -> None:
        """Either the first two are aligned as a pair, or the last two."""
        out = self.out
        skew = out.binary("and", address, 4)
        is_odd = out.binary("icmp ne", skew, 0)
        pair = [out.select(is_odd, y, x), out.select(is_odd, z, y)]
        out.add_floats(out.pointer(out.binary("add", address, skew)), pair)
        single = out.binary("add", address, out.select(is_odd, address.like(0), address.like(8)))
        out.add_floats(out.pointer(single), [out.select(is_odd, x, z)])

    def atomically(self, inst: Inst, dtype: ScalarType, pointer: Reg, new: Reg, expected: Reg) -> Reg:
        out = self.out

        def attempt(guess: Reg) -> list[Reg]:
            old = out.convert("bitcast", guess, new.element)
            desired = out.bits(self.lanes.arithmetic.apply(ops.COMBINER[inst.op], dtype, [old, new]))
            changes = out.binary("icmp ne", desired, guess)
            [found] = out.either(changes, lambda: [out.compare_exchange(pointer, guess, desired)], lambda: [guess])
            return [out.binary("icmp ne", found, guess), found]

        if inst.op is ops.COMPARE_EXCHANGE:
            found = out.compare_exchange(pointer, out.bits(expected), out.bits(new))
        elif inst.op is ops.EXCHANGE:
            found = out.atomic("xchg", pointer, out.bits(new))
        elif dtype not in HALVES and (verb := _VERBS[ops.COMBINER[inst.op]][{"f": 0, "i": 1}.get(dtype.kind, 2)]):
            found = out.atomic(verb, pointer, new)
        else:
            [found] = out.repeat([out.read(f"i{dtype.bits}", pointer, volatile=True)], attempt)
        return out.convert("bitcast", found, new.element)

    def _add_over_warp(self, inst: Inst, address: Reg, values: Sequence[Reg]) -> None:
        """A warp that is here whole has a quicker way than a part of one."""
        out = self.out
        peers = warps.peers_at(out, address)
        [dtype, *others] = _types(inst)
        first = inst.field_offsets[0]
        is_dense = all(other is dtype for other in others) and len(values) <= WARP
        is_dense &= all(at == first + k * dtype._size_ for k, at in enumerate(inst.field_offsets))

        def add(terms: Sequence[Reg]) -> None:
            for run in self._runs(inst, AccessPattern.ATOMIC, ()):
                self._atomic(inst, address, terms, run)

        def whole() -> None:
            lane = out.special("laneid")
            if is_dense:
                total = warps.warp_totals(out, values)
                own = out.binary("add", address, out.binary("mul", lane, dtype._size_))
                out.either(out.binary("icmp ult", lane, len(values)), lambda: self._atomic(inst, own, [total], [0]))
            else:
                totals = [warps.warp_total(out, value) for value in values]
                out.either(out.binary("icmp eq", lane, 0), lambda: add(totals))

        def part() -> None:
            if inst in self._diverged:
                is_first, sums = warps.sum_over_peers(out, peers, values)
                out.either(is_first, lambda: add(sums))
            else:
                add(values)

        out.either(out.binary("icmp eq", peers, -1), whole, part)
        if not (self.roots[inst] and self.roots[inst] <= self._only_added_to) or self.threads_communicate:
            warps.wait_for(out, peers)  # A thread must not get ahead of its own term, which another one adds.


def _types(inst: Inst) -> list[ScalarType]:
    """Those of an op's scalars, as memory holds them."""
    scalars = (inst.results or inst.operands[3:])[: len(inst.field_offsets)]
    return [uint8 if value.type.kind == "b" else value.type for value in scalars]
