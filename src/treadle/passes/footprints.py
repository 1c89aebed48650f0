"""Footprints: which elements a launch may touch, by interval analysis of its indices.

The analysis takes whatever is known of a launch. With nothing known, its conclusions hold for every launch. An integer
argument that is not known stays a symbol, so that `x[t + 1, i]` and `x[t, j]` are seen to be disjoint for every `t`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.ir import ops
from treadle.ir.core import Inst, Op, Program, Value, const
from treadle.ir.folding import evaluate
from treadle.passes.accesses import Access
from treadle.passes.flow import reachable

Bound: TypeAlias = Any
"""An integer, or an infinite float where there is no bound."""
Interval = tuple[Bound, Bound]
"""The least and the greatest value."""
Box = list[Interval]
Outline = list[set[tuple[tuple[tuple[Value, int], ...], Bound, Bound]]]
"""For each axis, the ranges of its indices: each symbol with its factor, and the bounds of what is added to them."""
UNBOUNDED: Interval = (-math.inf, math.inf)


class AffineForm(NamedTuple):
    """The sum of `steps[axis] * tid[axis]` over the axes, plus something between `low` and `high`.

    A key of `steps` that is no axis is a symbol: a parameter of unknown value, which is the same for all threads.
    """

    steps: Mapping[int | Value, int]
    low: Bound
    high: Bound

    @property
    def symbols(self) -> dict[Value, int]:
        return {key: step for key, step in self.steps.items() if type(key) is Value}

    @property
    def axes(self) -> dict[int, int]:
        return {key: step for key, step in self.steps.items() if isinstance(key, int)}

    def without_symbols(self) -> AffineForm:
        return AffineForm({key: step for key, step in self.steps.items() if isinstance(key, int)}, self.low, self.high)

    @property
    def exact(self) -> int | None:
        return self.low if self.low == self.high and not self.steps else None

    def plus(self, other: AffineForm) -> AffineForm:
        steps = {axis: self.steps.get(axis, 0) + other.steps.get(axis, 0) for axis in {*self.steps, *other.steps}}
        return AffineForm(
            {axis: step for axis, step in steps.items() if step}, self.low + other.low, self.high + other.high
        )

    def times(self, factor: int) -> AffineForm:
        if factor == 0:
            return AffineForm({}, 0, 0)
        steps = {axis: step * factor for axis, step in self.steps.items()}
        return AffineForm(steps, *sorted((self.low * factor, self.high * factor)))


class IndexSlice:
    """The part of a program that computes the indices of some accesses."""

    def __init__(self, program: Program, accesses: Iterable[Access]) -> None:
        sources: dict[Value, Sequence[Value]] = {}
        self.limits: dict[Value, Value] = {}
        """The limit of the loop that each iteration number belongs to."""
        for inst in program.block.walk():
            if inst.op is ops.LOOP:
                self.limits[inst.blocks[0].params[0]] = inst.operands[0]
                sources[inst.blocks[0].params[0]] = inst.operands[:1]
            elif inst.op is ops.FOREACH:
                for index, extent in zip(inst.blocks[0].params[1:], inst.space.shape):
                    self.limits[index] = const(index.type, extent)
                    sources[index] = [self.limits[index]]
            elif inst.op is ops.IF:
                for result, a, b in zip(inst.results, inst.blocks[0].yields, inst.blocks[1].yields):
                    sources[result] = (inst.operands[0], a, b)
            elif (inst.op.fold or inst.op in (ops.CHECK, ops.TID)) and all(_is_integer(x) for x in inst.operands):
                sources[inst.results[0]] = inst.operands[1:] if inst.op is ops.CHECK else inst.operands
        ends = [value for a in accesses for value in (*(a.indices or ()), *(condition for condition, _ in a.guards))]
        needed = {value for value in reachable(ends, sources) if _is_integer(value)}
        self.sources = sources
        self.params = [param for param in program.block.params if param in needed]
        """The parameters on which the footprints depend."""
        self.index_arrays = {load.operands[0] for value in needed if (load := value.made_by(ops.LOAD))}
        """The pointers to the arrays from which parts of indices are loaded."""


class Footprints:
    """`known` holds the values of parameters, and for a pointer the interval in which that array's integers lie."""

    def __init__(self, indices: IndexSlice, extents: Sequence[Bound], known: Mapping[Value, Bound | Interval]) -> None:
        self.slice = indices
        self.extents = extents
        self.known = known
        self._forms: dict[Value, AffineForm] = {}

    def happens(self, access: Access) -> bool:
        return all(self.form(condition).exact in (None, truth) for condition, truth in access.guards)

    def box(self, accesses: Iterable[Access], shape: Sequence[Bound]) -> Box:
        """The smallest box within `shape` that holds all the accesses."""
        return fill(self.outline(accesses, len(shape)), shape, {})

    def outline(self, accesses: Iterable[Access], ndim: int) -> Outline:
        found: Outline = [set() for _ in range(ndim)]
        for access in accesses:
            for axis, ranges in enumerate(found):
                form = self.form(access.indices[axis]) if access.indices else AffineForm({}, *UNBOUNDED)
                ranges.add((tuple(form.symbols.items()), *self.interval(form.without_symbols())))
        return found

    def keeps_all_symbols(self, accesses: Iterable[Access]) -> bool:
        """Whether an outline of these accesses, once filled, is as tight as knowing the symbols would have made it."""

        def has_unknowns(value: Value) -> bool:
            params = reachable([value], self.slice.sources).intersection(self.slice.params)
            return any(param not in self.known for param in params)

        return not any(
            any(has_unknowns(condition) for condition, _ in access.guards)
            or any(has_unknowns(index) and not self.form(index).symbols for index in access.indices or ())
            for access in accesses
        )

    def are_disjoint(self, these: Sequence[Access], those: Sequence[Access], shape: Sequence[Bound]) -> bool:
        """Whether two groups of accesses surely have no element in common."""
        if not boxes_overlap(self.box(these, shape), self.box(those, shape)):
            return True
        if any(access.indices is None for access in (*these, *those)):
            return False
        for axis, size in enumerate(shape):
            groups = [[self.form(a.indices[axis]) for a in group if a.indices] for group in (these, those)]
            if all(form.symbols == groups[0][0].symbols for group in groups for form in group):
                ends = [[end for form in group for end in self.interval(form.without_symbols())] for group in groups]
                (low, inner_high), (inner_low, high) = sorted((min(group), max(group)) for group in ends)
                # Indices that are a whole size apart may be one element, since a negative index wraps.
                if inner_high < inner_low and high - low < size < math.inf:
                    return True
        return False

    def interval(self, form: AffineForm) -> Interval:
        low, high = form.low, form.high
        for axis, step in form.steps.items():
            if isinstance(axis, Value):
                return UNBOUNDED
            reach = step * (self.extents[axis] - 1)
            if reach < 0:
                low += reach
            else:
                high += reach
        return low, high

    def form(self, value: Value) -> AffineForm:
        forms = self._forms
        sources = self.slice.sources
        pending = [value]
        while pending:  # Not by recursion: an unrolled loop can make a very long chain.
            top = pending[-1]
            if top in forms:
                pending.pop()
            elif missing := [source for source in sources.get(top, ()) if source not in forms]:
                pending += missing
            else:
                forms[top] = self._within_type(top, self._derive(top, [forms[s] for s in sources.get(top, ())]))
        return forms[value]

    def following_form(self, value: Value, clamps: int = 2) -> AffineForm:
        """Like `form`, but a clamped index still follows its thread, within the distance that the clamp moves it."""
        if clamps and (clamp := value.made_by(ops.MIN) or value.made_by(ops.MAX)):
            for index, limit in (clamp.operands, clamp.operands[::-1]):
                if not (bound := self.form(limit)).steps and (form := self.following_form(index, clamps - 1)).steps:
                    low, high = self.interval(self.form(index))
                    if clamp.op is ops.MIN:
                        return form._replace(low=form.low - max(high - bound.low, 0))
                    return form._replace(high=form.high + max(bound.high - low, 0))
        return self.form(value)

    def _within_type(self, value: Value, form: AffineForm) -> AffineForm:
        """Forget a form whose arithmetic may have wrapped."""
        bits = value.type.bits
        signed = value.type.kind == "i"
        least, greatest = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
        if form.steps and bits >= 32 and form.symbols:
            # Its interval is unbounded anyway, and a wrap moves all the indices that share its symbols alike.
            low, high = self.interval(form.without_symbols())
            return form if low >= -(1 << 31) and high < 1 << 31 else AffineForm({}, least, greatest)
        low, high = self.interval(form)
        unbounded_launch = bits >= 32 and math.inf in self.extents and math.isfinite(form.low + form.high)
        return form if (least <= low and high <= greatest) or unbounded_launch else AffineForm({}, least, greatest)

    def _derive(self, value: Value, operands: list[AffineForm]) -> AffineForm:
        inst = value.inst
        number = self.known.get(value, value.constant)
        if not _is_integer(value):
            return AffineForm({}, *UNBOUNDED)
        if number is not None:
            return AffineForm({}, number, number)
        if value in self.slice.limits:
            return AffineForm({}, 0, max(self.interval(operands[0])[1] - 1, 0))
        if inst is not None and inst.op is ops.LOAD:
            return AffineForm({}, *self.known.get(inst.operands[0], UNBOUNDED))
        if value.type.kind == "i" and value in self.slice.params:
            return AffineForm({value: 1}, 0, 0)
        if inst is None or value not in self.slice.sources:
            return AffineForm({}, *UNBOUNDED)
        if inst.op is ops.TID:
            moves = inst.axis < len(self.extents) and self.extents[inst.axis] > 1
            return AffineForm({inst.axis: 1} if moves else {}, 0, 0)
        return self._combine(inst, operands)

    def _combine(self, inst: Inst, operands: list[AffineForm]) -> AffineForm:
        op = inst.op
        numbers = [operand.exact for operand in operands]
        if op in (ops.SELECT, ops.IF):
            condition, a, b = operands
            if condition.exact is not None:
                return a if condition.exact else b
            ends = [*self.interval(a), *self.interval(b)]
            return AffineForm({}, min(ends), max(ends))
        if op is ops.CHECK or (op is ops.CAST and inst.target_type.kind != "b"):
            return operands[0]
        if None not in numbers:
            source = inst.operands[-1].type
            number = evaluate(op, list(map(source.convert, numbers)), source, inst.results[0].type)
            return AffineForm({}, number, number)
        if op in (ops.ADD, ops.SUB):
            return operands[0].plus(operands[1].times(1 if op is ops.ADD else -1))
        if op is ops.NEG:
            return operands[0].times(-1)
        if op is ops.MUL and numbers[1] is not None:
            return operands[0].times(numbers[1])
        if op is ops.MUL and numbers[0] is not None:
            return operands[1].times(numbers[0])
        return AffineForm({}, *_bound(op, [self.interval(operand) for operand in operands]))


def _bound(op: Op, intervals: list[Interval]) -> Interval:
    if len(intervals) != 2:
        return UNBOUNDED
    (a, b), (c, d) = intervals
    if op in (ops.MIN, ops.MAX):
        choose = min if op is ops.MIN else max
        return choose(a, c), choose(b, d)
    if op is ops.LT:
        return int(b < c), int(a < d)
    if op is ops.REM and c > 0:
        return (0 if a >= 0 else 1 - d), d - 1
    if op is ops.AND and c >= 0:
        return 0, d
    if op is ops.MUL and math.isfinite(a + b + c + d):
        corners = [a * c, a * d, b * c, b * d]
        return min(corners), max(corners)
    if op is ops.DIV and a >= 0 and c > 0 and math.isfinite(b + d):
        return a // d, b // c
    return UNBOUNDED


def _is_integer(value: Value) -> bool:
    return value.type.kind in "iub"


def fill(outline: Outline, shape: Sequence[Bound], numbers: Mapping[Value, int]) -> Box:
    """The box within `shape` that an outline has where its symbols are these numbers. Any others may be anything."""
    box = []
    for ranges, size in zip(outline, shape):
        first, last = math.inf, -math.inf
        for symbols, low, high in ranges:
            for symbol, factor in symbols:
                shift = numbers[symbol] * factor if symbol in numbers else math.inf
                low, high = (low + shift, high + shift) if abs(shift) < 1 << 30 else UNBOUNDED
            if high < 0 and size < math.inf:
                low, high = low + size, high + size
            elif low < 0:
                low, high = UNBOUNDED
            first, last = min(first, max(low, 0)), max(last, min(high, size - 1))
        box.append((first, last))
    return box


def boxes_overlap(a: Box, b: Box) -> bool:
    return all(max(p[0], q[0]) <= min(p[1], q[1]) for p, q in zip(a, b))
