"""A program as it is away from the edges of its launch, where no index is clamped, wraps around or is out of bounds.

Each test of a thread's index against a fixed number is replaced by its likely answer. The threads for which all those
answers are right are the interior, which in each row of the launch is one range. A poor guess only makes it smaller.

A flat grid, whose threads divide their index by the length of a row, has a range for each quotient: each *segment*.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import FALSE, Block, Effect, Inst, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.types.scalars import int32, int64

NEAR_START = 8
"""Most threads lie above a constant up to this, and below any other limit."""
MIN_SEGMENT = 48
_LEAST, _GREATEST = -(2**31), 2**31 - 1


class Interior(NamedTuple):
    program: Program
    bounds: Block
    """It yields the first and the last thread of the interior in a row, and uses no index along the row.

    In a flat grid, that is within the segment of a thread, its last parameter, whose ends it yields too.
    """
    tests: int
    """How many were replaced, other than checks of bounds."""


class _Kind(enum.Enum):
    FIXED = "the same for all threads"
    ROW = "the same along a row"
    ACROSS = "the index along another axis, plus something fixed"
    ALONG = "the index along the row, plus something that is the same along it"


def find_interior(program: Program, axis: int) -> Interior:
    """Rows run along `axis`."""
    guesser = _Guesser(program, axis)
    inner = guesser.run(program)
    inner.block.params = [*inner.block.params, *guesser.quotients.values()]
    ends = [guesser.first, guesser.last, *(guesser.segment if guesser.quotients else ())]
    return Interior(inner, guesser.row.finish([end.value for end in ends]), guesser.tests)


class _Guesser(Rewriter):
    def __init__(self, program: Program, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.row = Builder([*program.block.params, Value(int64)])
        self.tests = 0
        self.first, self.last = (Expr(self.row, const(int64, end)) for end in (0, _GREATEST))
        self.segment = self.first, self.last
        self.divisions = {_division(inst) for inst in program.block.walk() if inst.op in (ops.DIV, ops.SHR)}
        self.periods = {_unchecked(divisor) for _, divisor in filter(None, self.divisions)}
        self.quotients: dict[tuple[Value, Value], Value] = {}
        self.kinds: dict[Value, _Kind] = dict.fromkeys(program.block.params, _Kind.FIXED)
        self.starts: dict[Value, Value] = {}
        """What each value that has a kind is for the row's first thread, in terms of `row`."""

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if (
            inst.op is ops.INDEX
            and inst.fault is not ops.PROVED
            and self.is_test(operands[1], operands[2], _Kind.ALONG)
        ):
            self.require(operands[1], 0, self.wide(operands[2]) - 1)
            return (self.builder.apply(ops.INDEX, *operands, attr=ops.PROVED),)
        answer = self.guess(inst, *operands) if len(operands) == 2 else None
        self.tests += answer is not None
        results = super().rewrite(inst, operands) if answer is None else (answer,)
        for result in results:
            self.classify(result)
        return results

    def guess(self, inst: Inst, a: Value, b: Value) -> Value | None:
        op = inst.op
        if (division := _division(inst)) and division in self.divisions:
            [period] = self.current(division[1:])
            if self.is_test(a, period, _Kind.ALONG):
                return self.divided(a, period)[op in (ops.REM, ops.AND)]
        if op is ops.LT and b.constant == 0 and _unchecked(inst.operands[0]) in self.periods:
            if self.kind(a) is _Kind.FIXED:
                self.last = (self.wide(a) < 0).where(-1, self.last)
                return FALSE
        if op in (ops.REM, ops.AND) and self.is_test(a, b):
            return self.unwrapped(a, b if op is ops.REM else const(int32, (b.constant or 0) + 1), op is ops.AND)
        x, limit = (a, b) if self.is_test(a, b) else (b, a)
        if op not in (ops.EQ, ops.NE, ops.LT, ops.LE, ops.MIN, ops.MAX) or not self.is_test(x, limit):
            return None
        side = 1 if limit.constant is not None and limit.constant <= NEAR_START else -1
        assert op.fold is not None
        answer = op.fold(*((side, 0) if x is a else (0, side)))
        is_strict = op.result is not None and answer != op.fold(0, 0)
        nearest = self.wide(limit) + (side if is_strict else 0)
        if side > 0:
            self.require(x, nearest, _GREATEST)
        else:
            self.require(x, _LEAST, nearest)
        if op.result:
            return const(op.result, answer)
        return x if answer else limit

    def divided(self, x: Value, period: Value) -> tuple[Value, Value]:
        """The quotient that the segment has, and the remainder."""
        if (x, period) not in self.quotients:
            start = self.wide(x)
            length = self.wide(period)
            probed = start + self.row.block.params[-1]
            quotient = probed / length
            first = quotient * length - start
            last = first + (length - 1)
            holds = (length >= MIN_SEGMENT) & (probed >= 0)
            self.require(x, first + start, (last + start).apply(ops.MIN, _GREATEST))
            self.last = holds.where(self.last, -1)
            before, after = self.segment
            self.segment = (
                holds.where(before.apply(ops.MAX, first), before),
                holds.where(after.apply(ops.MIN, last), after),
            )
            self.quotients[x, period] = quotient.cast(int32).value
            self.kinds[self.quotients[x, period]] = _Kind.ROW
        self.classify(whole := self.builder.apply(ops.MUL, self.quotients[x, period], period))
        return self.quotients[x, period], self.builder.apply(ops.SUB, x, whole)

    def unwrapped(self, x: Value, period: Value, is_mask: bool) -> Value | None:
        """`(i + 1) % n` is likely `i + 1`, and `(i + n - 1) % n` is `i - 1`."""
        if (n := period.constant) is not None and (n <= NEAR_START or (is_mask and n & (n - 1))):
            return None
        x = self.without(x, period)
        self.require(x, 0, self.wide(period) - 1)
        # With `period` added back, the sum must not have overflowed.
        self.last = (self.wide(period) < 2**24).where(self.last, -1)
        return x

    def without(self, x: Value, period: Value, depth: int = 4) -> Value:
        """Drop from a sum a few whole periods."""
        if depth == 0 or (addition := x.made_by(ops.ADD)) is None:
            return x
        a, b = addition.operands
        if period.constant is not None and b.constant is not None and 0 < b.constant < 4 * period.constant:
            b = const(int32, b.constant - round(b.constant / period.constant) * period.constant)
        if _unchecked(period) in (a, b) and period.constant is None:
            return self.without(a if b is _unchecked(period) else b, period, depth - 1)
        self.classify(shorter := self.builder.apply(ops.ADD, self.without(a, period, depth - 1), b))
        return shorter

    # What is known of values

    def kind(self, value: Value) -> _Kind | None:
        return _Kind.FIXED if value.constant is not None else self.kinds.get(value)

    def is_test(self, x: Value, limit: Value, *kinds: _Kind) -> bool:
        moves = self.kind(x) in (kinds or (_Kind.ALONG, _Kind.ACROSS))
        return moves and x.type is int32 and self.kind(limit) is _Kind.FIXED

    def classify(self, value: Value) -> None:
        inst = value.inst
        if inst is None or value in self.kinds or value.type is not int32 or inst.blocks:
            return
        op = inst.op
        operands = inst.operands[-1:] if inst.op is ops.CHECK else inst.operands
        if op is ops.ADD:
            for operand in operands:
                self.classify(operand)  # The builder may have made it just now, in merging two sums.
        kinds = [self.kind(operand) for operand in operands]
        if None in kinds or (op.effect is not Effect.NONE and op is not ops.CHECK):
            return
        moving = [kind for kind in kinds if kind is not _Kind.FIXED]
        keeps_step = op in (ops.ADD, ops.CHECK) or (op is ops.SUB and kinds[1] is not _Kind.ALONG)
        starts = [self.starts.get(operand, operand) for operand in operands]
        if op is ops.TID:
            kind = _Kind.ALONG if inst.axis == self.axis else _Kind.ACROSS
        elif not moving:
            kind = _Kind.FIXED
        elif _Kind.ALONG not in kinds:
            kind = _Kind.ACROSS if moving == [_Kind.ACROSS] and keeps_step else _Kind.ROW
        elif keeps_step and kinds.count(_Kind.ALONG) == 1:
            kind = _Kind.ALONG
        else:
            return
        self.kinds[value] = kind
        if op is ops.CHECK or (op is ops.TID and kind is _Kind.ALONG):
            self.starts[value] = starts[0] if starts else const(int32, 0)
        else:
            self.starts[value] = self.row.apply(op, *starts, attr=inst.attr)

    def wide(self, value: Value) -> Expr:
        return Expr(self.row, self.starts.get(value, value)).cast(int64)

    def require(self, x: Value, least: Expr | int, greatest: Expr | int) -> None:
        """Keep to the threads for which `x` lies within these, and so has not overflowed either."""
        start = self.wide(x)
        first, last = least - start, greatest - start
        if self.kind(x) is _Kind.ALONG:
            self.first, self.last = self.first.apply(ops.MAX, first), self.last.apply(ops.MIN, last)
        else:
            self.last = ((first <= 0) & (last >= 0)).where(self.last, -1)


def _division(inst: Inst) -> tuple[Value, Value] | None:
    """The dividend and the divisor of a quotient or a remainder, unless the divisor is small."""
    if inst.op not in (ops.DIV, ops.REM, ops.SHR, ops.AND) or inst.results[0].type is not int32:
        return None
    x, y = inst.operands
    if y.constant is None:
        return (x, y) if inst.op in (ops.DIV, ops.REM) else None
    divisor = 1 << (y.constant & 31) if inst.op is ops.SHR else y.constant + (inst.op is ops.AND)
    is_division = inst.op is not ops.AND or divisor.bit_count() == 1
    return (x, const(int32, divisor)) if is_division and MIN_SEGMENT <= divisor <= _GREATEST else None


def _unchecked(value: Value) -> Value:
    return check.operands[1] if (check := value.made_by(ops.CHECK)) else value
