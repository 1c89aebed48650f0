"""Memory ops on a GPU. An op is plain where an element belongs to one thread, and atomic where it may not."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.variance import analyse_variance
from treadle.backends.cuda.target import WARP
from treadle.backends.cuda.text import GENERIC, GLOBAL, GpuWriter, i32, size_of
from treadle.backends.llvm.text import Reg, element_type
from treadle.ir import ops
from treadle.ir.core import Inst, Program, Value
from treadle.passes.accesses import INDIRECT, LOCAL, find_accesses
from treadle.passes.flow import storage_of
from treadle.types.scalars import HALVES, ScalarType, uint8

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


class GpuMemory:
    def __init__(
        self,
        out: GpuWriter,
        lanes: Lanes,
        program: Program,
        ndim: int,
        contested: Collection[Value],
        read_write: Collection[Value],
    ) -> None:
        """`Dependences` defines the `contested` and the `read_write` roots."""
        self.out = out
        self.lanes = lanes
        self.contested = set(contested)
        self.read_write = set(read_write)
        self.roots: dict[Inst, set[Value]] = defaultdict(set)
        for access in find_accesses(program, {}):
            self.roots[access.inst].add(access.root)
        self.in_warp = analyse_variance(program, ndim - 1)
        self.conflicting: Collection[Inst] = ()
        """The ops of the current `foreach` in which its iterations may conflict."""
        self.tile_space = GLOBAL
        self.patterns: dict[Inst, AccessPattern] = {}

    @property
    def mixes_buffers(self) -> bool:
        """Whether some pointer may lead to a buffer or to an array. Atomics cannot reach the stack."""
        return any(LOCAL in roots and len(roots) > 1 for roots in self.roots.values())

    @property
    def threads_communicate(self) -> bool:
        return not self.contested.isdisjoint(self.read_write) or any(inst.op is ops.LOAD for inst in self.conflicting)

    def choose(self, inst: Inst) -> AccessPattern:
        roots = self.roots[inst]
        # An array at a raw address may be any other, so the analysis cannot vouch for it.
        is_contested = INDIRECT in roots or inst in self.conflicting or not roots.isdisjoint(self.contested)
        if inst.op in (ops.LOAD, ops.STORE):
            if inst in self.conflicting or not roots.isdisjoint(self.contested & self.read_write):
                return AccessPattern.VOLATILE
            is_constant = inst.op is ops.LOAD and roots and roots.isdisjoint({LOCAL, INDIRECT, *self.read_write})
            return AccessPattern.CONSTANT if is_constant else AccessPattern.PLAIN
        if not is_contested:
            return AccessPattern.PLAIN
        is_summed = inst.op is ops.ACCUMULATE and all(value.type.bits >= 32 for value in inst.operands[3:])
        return AccessPattern.REDUCED if is_summed and self.in_warp.uniform(*inst.operands[:3]) else AccessPattern.ATOMIC

    def address(self, inst: Inst) -> Reg:
        return self.out.binary("add", self.lanes.scalar(inst.operands[0]), self.lanes.scalar(inst.operands[2]))

    def emit(self, inst: Inst, address: Reg, skipped: Mapping[int, Reg]) -> list[Reg]:
        """Where a scalar is `skipped`, memory stays as it is, and seems to have held the new value already."""
        out = self.out
        lanes = self.lanes
        pattern = self.patterns[inst] = self.choose(inst)
        values = [lanes.stored(lanes.scalar(value)) for value in inst.operands[3:]]
        if pattern is AccessPattern.REDUCED:
            adds, *totals = self.sum_over_warp(address, values)
            return out.either(adds, lambda: self.for_each_scalar(inst, AccessPattern.ATOMIC, address, totals, {})[:0])
        # Threads that pass data to each other signal by an atomic, which must not overtake that data.
        is_signal = pattern is AccessPattern.ATOMIC and inst.op in ops.ATOMICS and self.threads_communicate
        if is_signal:
            out.fence()
        old = self.for_each_scalar(inst, pattern, address, values, skipped)
        if is_signal:
            out.fence()
        return [lanes.loaded(reg, result) for reg, result in zip(old, inst.results)]

    def for_each_scalar(
        self, inst: Inst, pattern: AccessPattern, address: Reg, values: Sequence[Reg], skipped: Mapping[int, Reg]
    ) -> list[Reg]:
        out = self.out
        old = list[Reg]()
        space = GENERIC if LOCAL in self.roots[inst] else GLOBAL
        if storage_of(inst):
            space = self.tile_space

        def access(field: int, dtype: ScalarType) -> list[Reg]:
            pointer = out.pointer(address, inst.field_offsets[field], space)
            if inst.op is ops.LOAD:
                is_volatile = pattern is AccessPattern.VOLATILE
                return [out.read(element_type(dtype), pointer, is_volatile, constant=pattern is AccessPattern.CONSTANT)]
            if inst.op is ops.STORE:
                out.write(values[field], pointer, pattern is AccessPattern.VOLATILE)
                return []
            update = self.atomically if pattern is AccessPattern.ATOMIC else self.alone
            return [update(inst, dtype, pointer, values[field], values[-1])]

        for field, value in enumerate((inst.results or inst.operands[3:])[: len(inst.field_offsets)]):
            run = partial(access, field, uint8 if value.type.kind == "b" else value.type)
            if field in skipped:
                old += out.either(skipped[field], partial(list, [values[field]] if inst.results else []), run)
            else:
                old += run()
        return old

    def bits(self, value: Reg) -> Reg:
        return self.out.convert("bitcast", value, f"i{8 * size_of(value.element)}")

    def alone(self, inst: Inst, dtype: ScalarType, pointer: Reg, new: Reg, expected: Reg) -> Reg:
        """A non-atomic read-modify-write, for an element that only this thread touches."""
        out = self.out
        old = out.read(new.element, pointer)
        if inst.op is ops.COMPARE_EXCHANGE:
            new = out.select(out.binary("icmp eq", self.bits(old), self.bits(expected)), new, old)
        elif inst.op in ops.COMBINER:
            new = self.lanes.arithmetic.apply(ops.COMBINER[inst.op], dtype, [old, new])
        out.write(new, pointer)
        return old

    def atomically(self, inst: Inst, dtype: ScalarType, pointer: Reg, new: Reg, expected: Reg) -> Reg:
        out = self.out

        def attempt(guess: Reg) -> list[Reg]:
            old = out.convert("bitcast", guess, new.element)
            desired = self.bits(self.lanes.arithmetic.apply(ops.COMBINER[inst.op], dtype, [old, new]))
            changes = out.binary("icmp ne", desired, guess)
            [found] = out.either(changes, lambda: [out.compare_exchange(pointer, guess, desired)], lambda: [guess])
            return [out.binary("icmp ne", found, guess), found]

        if inst.op is ops.COMPARE_EXCHANGE:
            found = out.compare_exchange(pointer, self.bits(expected), self.bits(new))
        elif inst.op is ops.EXCHANGE:
            found = out.atomic("xchg", pointer, self.bits(new))
        elif dtype not in HALVES and (verb := _VERBS[ops.COMBINER[inst.op]][{"f": 0, "i": 1}.get(dtype.kind, 2)]):
            found = out.atomic(verb, pointer, new)
        else:
            [found] = out.repeat([out.read(f"i{dtype.bits}", pointer, volatile=True)], attempt)
        return out.convert("bitcast", found, new.element)

    def sum_over_warp(self, address: Reg, values: Sequence[Reg]) -> list[Reg]:
        """Return whether this thread must add, and what. If a whole warp is here with one address, one thread does."""
        out = self.out
        present = out.call("i32", 0, "llvm.nvvm.activemask")
        match = out.call("{i32, i1}", 0, "llvm.nvvm.match.all.sync.i64p", present, address)
        agrees = out.binary("and", out.let("i1", 0, f"extractvalue {match}, 1"), out.binary("icmp eq", present, -1))
        return out.either(
            agrees,
            lambda: [out.binary("icmp eq", out.special("laneid"), 0), *map(self.warp_total, values)],
            lambda: [agrees.like(1), *values],
        )

    def warp_total(self, value: Reg) -> Reg:
        for step in range(WARP.bit_length() - 1):
            other = self.from_other_lane(value, 1 << step)
            value = self.out.binary("add" if value.element[0] == "i" else "fadd", value, other)
        return value

    def from_other_lane(self, value: Reg, distance: int) -> Reg:
        """The value of the lane whose number differs from this one's by the bit `distance`."""
        out = self.out
        bits = self.bits(value)

        def shuffled(shift: int) -> Reg:
            part = out.convert("trunc", out.binary("lshr", bits, shift), "i32")
            part = out.call("i32", 0, "llvm.nvvm.shfl.sync.bfly.i32", i32(-1), part, i32(distance), i32(WARP - 1))
            return out.binary("shl", out.convert("zext", part, bits.element), shift)

        whole = shuffled(0) if bits.element == "i32" else out.binary("or", shuffled(0), shuffled(32))
        return out.convert("bitcast", whole, value.element)
