"""One variant of a program for a GPU, how much room its loops need for saved values, and the logs that it leaves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

from treadle.backends.cuda.emission import emit_kernel
from treadle.backends.cuda.interface import GpuVariant
from treadle.backends.cuda.target import MAX_ARGUMENTS
from treadle.ir import ops
from treadle.ir.core import TRUE, Program, Value
from treadle.passes.flow import reachable
from treadle.passes.footprints import Footprints, IndexSlice
from treadle.runtime.kernels.signatures import ArgumentError
from treadle.runtime.memory.regions import Allocation

Capacities = dict[ops.Table, int]


class GpuCode:
    def __init__(
        self, program: Program, variant: GpuVariant, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
    ) -> None:
        self.variant = variant
        self.text, self.entry, self.sites, _, self.frames, self.needs, _ = emit_kernel(program, variant, offsets, log)
        self.has_log = bool(log)
        if (size := self.needs.arguments + self.needs.setup) > MAX_ARGUMENTS:
            raise ArgumentError(
                f"kernel `{program.name}` has {size:,} bytes of arguments, but a GPU takes at most {MAX_ARGUMENTS:,}: "
                "pass the large ones in arrays"
            )
        saves = [inst.operands[0] for inst in program.block.walk() if inst.op is ops.SAVE]
        frames = {inst.results[0]: inst for inst in program.block.walk() if inst.op is ops.FRAME and inst.operands}
        filled = reachable(saves, {frame: inst.operands[:1] for frame, inst in frames.items()})
        self._filled = [(inst.table, inst.operands[1]) for frame, inst in frames.items() if frame in filled]
        """The tables to which the program saves, each with an iteration that it saves."""
        self._loops = {inst.blocks[0].params[0]: inst for inst in program.block.walk() if inst.op is ops.LOOP}
        shapes = {i.blocks[0].params[0]: i.space.shape for i in program.block.walk() if i.op is ops.FOREACH}
        self._rounds = {index: -(-math.prod(shape) // self.needs.team) for index, shape in shapes.items()}
        self._slice = IndexSlice(program, ())
        sources = reachable([iteration for _, iteration in self._filled], self._slice.sources)
        self.integers = [p for p in sorted(offsets, key=offsets.__getitem__) if p in sources and p.type.kind in "iub"]
        """The parameters on which the numbers of iterations depend."""
        self.filled_tables = {table for table, _ in self._filled}
        self.bounds = lru_cache(maxsize=64)(self._bounds)

    def _bounds(self, extents: tuple[int, ...], integers: tuple[int, ...]) -> tuple[Capacities, Capacities]:
        """For each table, how many frames a launch is known to need, and how many it may need, if that is bounded."""
        footprints = Footprints(self._slice, extents, dict(zip(self.integers, integers)))
        least = dict.fromkeys(self.filled_tables, 1)
        most = dict.fromkeys(self.filled_tables, 1)
        for table, iteration in self._filled:
            loop = self._loops.get(iteration)
            rounds = self._rounds.get(iteration)
            count = rounds or footprints.interval(footprints.form(iteration))[1] + 1
            most[table] = max(most[table], count)
            if rounds or (loop and loop.blocks[0].yields[0] is TRUE and footprints.form(loop.operands[0]).exact):
                least[table] = max(least[table], count)
        return least, {table: count for table, count in most.items() if count < 2**31}


class GpuLog:
    """A launch's log. The launch allocates it, once it knows how many frames each table needs."""

    def __init__(self) -> None:
        self.memory: Allocation | None = None
        self.lanes = 0
        self.capacities: Capacities = {}
        self.may_move = False
        """Whether each replay of a graph may allocate it anew."""
