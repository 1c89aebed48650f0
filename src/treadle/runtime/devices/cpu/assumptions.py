"""What the CPU's code for a launch may assume, given the sizes of the launch and of its arrays."""

from __future__ import annotations

import math
from collections import defaultdict

from treadle.backends.cpu.target import host
from treadle.backends.cpu.variance import analyse_variance
from treadle.ir import ops
from treadle.ir.core import Block, Program, Value
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.signatures import Buffers

MAX_SHORT_SPAN = 1 << 30
ASSUMED_TRIPS = 32
MAX_WIDTH = 32
MAX_WIDENED = 250
"""Instructions. A longer kernel keeps the processor busy with one vector, and has no registers for more."""


class Assumptions:
    """They follow from the shapes alone, and most launches of a kernel share them, so that it is compiled once."""

    def __init__(self, effects: MemoryEffects) -> None:
        self.effects = effects
        self.work = _work(effects.program.block)
        """An estimate of the instructions that one vector of threads runs."""
        self.is_straight = not any(inst.op in (ops.LOOP, ops.CALL, ops.PRINT) for inst in effects.program.block.walk())
        """Whether that is also a bound on its time."""
        sizes = {size for parameter in effects.signature.arrays for size in parameter.shape}
        self.indices: dict[Value, set[Value]] = defaultdict(set)
        """For each size of an array, the indices that are checked against it."""
        for inst in effects.program.block.walk():
            if inst.op is ops.INDEX and inst.operands[2] in sizes:
                self.indices[inst.operands[2]].add(inst.operands[1])
        self._widenings: dict[int, int] = {}

    def about_sizes(self, call: Invocation) -> tuple[frozenset[Value], frozenset[tuple[Value, Value]]]:
        """The sizes that no index leaves, and pairs of others that are equal and have an index in common."""
        footprints = self.effects.footprints(Specialisation.SHAPES, call)
        in_bounds, equal, first = set(), set(), dict[tuple[int, Value], Value]()
        for size, indices in self.indices.items():
            number = footprints.known[size]
            if all(low >= 0 and high < number for low, high in map(footprints.interval, map(footprints.form, indices))):
                in_bounds.add(size)
                continue
            twin = next((other for (n, index), other in first.items() if n == number and index in indices), size)
            first.update({(number, index): twin for index in indices if (number, index) not in first})
            equal.add((size, twin))
        return frozenset(in_bounds), frozenset(pair for pair in equal if pair[0] is not pair[1])

    def roots_with_32_bit_offsets(self, buffers: Buffers) -> frozenset[Value]:
        """The pointers to arrays within which offsets fit in 32 bits."""
        layouts = {root: buffers[position]._layout for root, (position, _) in self.effects.parameters.items()}
        return frozenset(root for root, layout in layouts.items() if layout.high - layout.low < MAX_SHORT_SPAN)

    def widths(self, native: int, lane_axis: int) -> list[int]:
        """How many threads should run together, in order of preference."""
        if lane_axis not in self._widenings:
            self._widenings[lane_axis] = _widening(self.effects.program, lane_axis)
        return [native * k for k in (4, 2, 1) if k <= self._widenings[lane_axis] and native * k <= MAX_WIDTH]


def _widening(program: Program, lane_axis: int) -> int:
    """In a short loop each step waits for the one before, and the lanes share much work. More vectors help both."""
    insts = list(program.block.walk())
    loops = [inst for inst in insts if inst.op is ops.LOOP]
    if not loops or len(insts) > MAX_WIDENED or any(inst.op in (ops.BUFFER, ops.CALL, ops.PRODUCT) for inst in insts):
        return 1
    variance = analyse_variance(program, lane_axis)
    if any(map(variance.diverges, loops)):
        return 1
    inside = [inst for loop in loops for inst in loop.blocks[0].walk()]
    return 1 if any(inst.op is ops.INDEX and variance[inst.operands[1]] is None for inst in inside) else 4


def _work(block: Block, of_functions: dict[Block, int] | None = None) -> int:
    """Estimate one vector's work. `of_functions` remembers callees, since call paths can be exponentially many."""
    of_functions = {} if of_functions is None else of_functions
    total = 1
    for inst in block.body:
        nested = sum([_work(inner, of_functions) for inner in inst.blocks])  # A generator would use up the C stack.
        if inst.op is ops.LOOP:
            limit = inst.operands[0].constant
            total += nested * (limit if limit is not None and 0 <= limit < 2**31 else ASSUMED_TRIPS)
        elif inst.op is ops.PRODUCT:
            total += math.prod(inst.product)
        elif inst.op is ops.FOREACH:
            total += nested * -(-math.prod(inst.space.shape) // host().width)
        elif inst.op is ops.CALL:
            if inst.function not in of_functions:
                of_functions[inst.function] = _work(inst.function, of_functions)
            total += of_functions[inst.function]
        else:
            is_costly = inst.op in (ops.DIV, ops.SQRT, ops.EXP, ops.LOG, ops.SIN, ops.COS, ops.TANH, ops.POW)
            total += nested + (4 + 4 * len(inst.field_offsets) if inst.op in ops.MEMORY else 10 if is_costly else 1)
    return min(total, 2**62)  # The scheduler multiplies this by floats, which must not overflow.
