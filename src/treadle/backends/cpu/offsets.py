"""`index` on a vector of threads: checking and wrapping the indices, and the forms of the offset for memory ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.variance import likely_step
from treadle.backends.llvm.text import Reg, integers
from treadle.ir import ops
from treadle.ir.core import Inst, Value


class Wrap(NamedTuple):
    """The lanes in which a linear index is negative, and how many bytes further on their elements are."""

    lanes: Reg
    shift: Reg


class Run(NamedTuple):
    """Elements that lie side by side, but in the lanes that are `strays`, as those of `a[min(i + 1, last)]` do."""

    strays: Reg
    start: Reg
    """The offset that lane 0 has, unless it strays."""
    stride: int


class Scaled(NamedTuple):
    """The offsets `start + indices * stride`. Only the indices vary. They have 32 bits, and 0 is within bounds."""

    start: Reg
    indices: Reg
    stride: Reg


class Offsets:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.out, self.variance = lanes, lanes.out, lanes.variance
        self.wraps: dict[Value, Wrap] = {}
        self.runs: dict[Value, Run] = {}
        self.low_halves: dict[Value, Reg] = {}
        """The low 32 bits of varying offsets. They cost half as much, and within a small array they are enough."""
        self.scaled: dict[Value, Scaled] = {}
        self._checked: dict[tuple[Value, Value], tuple[Reg, Reg | None]] = {}
        self._in_line: dict[Reg, tuple[Reg, Reg]] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is worked out here is not available afterwards."""
        known = self._checked, self._in_line, self.wraps
        self._checked, self._in_line, self.wraps = dict(known[0]), dict(known[1]), dict(known[2])
        yield
        self._checked, self._in_line, self.wraps = known

    def emit(self, inst: Inst, fail_where: Callable[[Reg], None]) -> list[Reg]:
        lanes, out, variance = self.lanes, self.out, self.variance
        [result], (offset, index, size, stride) = inst.results, inst.operands
        if (index, size) not in self._checked:
            self._checked[index, size] = self._check(inst, fail_where)
        checked, negative = self._checked[index, size]
        position = out.convert("zext", checked, "i64")
        if variance[result] != 0:
            product = out.binary("mul", self._spread(position), lanes.vector(stride))
            lanes.define([result], [out.binary("add", lanes.vector(offset), product)])
            narrow = self._spread(out.convert("trunc" if index.type.bits > 32 else "zext", checked, "i32"))
            product = out.binary("mul", narrow, self.low_half(stride))
            self.low_halves[result] = out.binary("add", self.low_half(offset), product)
            if variance[result] is None:
                if variance.uniform(offset, size, stride):
                    self.scaled[result] = Scaled(lanes.scalar(offset), narrow, lanes.scalar(stride))
                    self._look_for_run(inst, checked)
                return []
        if position.lanes:
            position = out.convert("sext", lanes.scalar(index), "i64")
        if negative and negative.lanes:
            shift = out.binary("mul", out.convert("sext", lanes.scalar(size), "i64"), lanes.scalar(stride))
            self.wraps[result] = Wrap(negative, shift)
        elif offset in self.wraps:
            self.wraps[result] = self.wraps[offset]
        return [out.binary("add", lanes.scalar(offset), out.binary("mul", position, lanes.scalar(stride)))]

    def low_half(self, value: Value) -> Reg:
        if value in self.low_halves:
            return self.low_halves[value]
        return self._spread(self.out.convert("trunc", self.lanes.get(value, self.variance[value] != 0), "i32"))

    def _spread(self, reg: Reg) -> Reg:
        return reg if reg.lanes else self.out.splat(reg, self.lanes.width)

    def _check(self, inst: Inst, fail_where: Callable[[Reg], None]) -> tuple[Reg, Reg | None]:
        """The index as it is once checked and wrapped, and where it was negative."""
        lanes, out, (_, index, size, _) = self.lanes, self.out, inst.operands
        as_vector = not self.variance.uniform(index, size)
        given, negative = lanes.get(index, as_vector), None
        if inst.fault is ops.PROVED:
            return given, None
        extent = out.convert("sext", lanes.get(size, as_vector), given.element)
        # A product that overflows is negative too, so `non_negative` is trusted only of a thread's own index.
        if index.type.kind == "i" and not (index.non_negative and (self.variance[index] or index.constant is not None)):
            negative = out.binary("icmp slt", given, 0)
            given = out.select(negative, out.binary("add", given, extent), given)
        fail_where(out.binary("icmp uge", given, extent))
        return given, negative

    def _look_for_run(self, inst: Inst, checked: Reg) -> None:
        lanes, out, (offset, index, _, stride) = self.lanes, self.out, inst.operands
        if not (stride.constant and likely_step(index, self.variance) == 1):
            return
        if checked not in self._in_line:
            firsts = out.binary("sub", checked, integers(checked.element, range(lanes.width)))
            first = out.let(checked.element, 0, f"extractelement {firsts}, i32 {lanes.width // 2}")
            strays = out.binary("icmp ne", firsts, out.splat(first, lanes.width))
            self._in_line[checked] = strays, out.convert("sext", first, "i64")
        strays, first = self._in_line[checked]
        start = out.binary("add", lanes.scalar(offset), out.binary("mul", first, stride.constant))
        self.runs[inst.results[0]] = Run(strays, start, stride.constant)
