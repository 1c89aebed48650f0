"""When a decomposition needs neighbours, and where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from treadle.autodiff.spectral.rules import LEAST_GAP, Factors, Matrix, Plane, flattened, matrix_of, planes, product
from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import FALSE, Inst, Op, Value, const
from treadle.ir.expr import Expr
from treadle.ir.matmul import entries, in_rows, transposed
from treadle.types.scalars import float32, float64, int32, int64

# Rounding costs a derivative of order n about epsilon / gap**n. Each pair is for the first order and for the second.
NEAR = {float32: (1e-3, 3e-2), float64: (1e-4, 3e-3)}
"""The relative gap below which neighbours are evaluated."""
LOST = {float32: (1e-4, 1e-2), float64: (1e-11, 3e-6)}
"""The relative gap below which the factors' own derivatives cannot be trusted."""
STEP = (4e-6, 1e-4)
"""The least relative gap of a neighbour, which balances that rounding against the square of the distance."""
CLOSE_STEPS = 20.0
"""Values that are fewer steps apart may be moved so far that it matters to a function that is not smooth there."""
MAX_STEPS = 16
NEGLIGIBLE = 1e-60
"""A smaller matrix counts as zero, which has no scale of its own."""
LEAST_UNIT_SCALE = 0.03
PROBE_ANGLE = 0.5


class Nearby(NamedTuple):
    """What a float comes to near the thread's own matrix, in float64."""

    above: Value
    below: Value
    probe: Value
    """Its value for another choice of the vectors of close values, to which a smooth function is indifferent."""
    control: Value
    """Its value for the thread's own choice. In both, what meets the vectors is disturbed: see `Uses.partners`."""
    size: Value
    """A bound on its terms, by which to judge the probe."""


class Gaps(NamedTuple):
    """What is known at run time of the decompositions on which a float depends. A mask has a bit for each pair."""

    near: Value = FALSE
    """Whether the float has a `Nearby`."""
    close: Value = const(int32, 0)
    lost: Value = const(int32, 0)
    tolerance: Value = const(float64, 0)
    """By how much of its size the probe of a smooth function may differ."""

    def merged(self, builder: Builder, other: Gaps) -> Gaps:
        if self == Gaps() or self == other:
            return other
        combiners = (ops.OR, ops.OR, ops.OR, ops.MAX)
        return Gaps(*(a if a is b else builder.apply(op, a, b) for op, a, b in zip(combiners, self, other)))


def pair_bit(i: int, j: int) -> int:
    return 1 << (i + j - 1)


class Usage(NamedTuple):
    """What the code that follows does with the values, which tells over what distance it is smooth."""

    has_pole: bool
    """It may be singular where a value is zero, as a logarithm is."""
    has_kink: bool
    has_unit: bool
    """It does not scale with the matrix. `exp` rounds as if a value were one, however small that is."""
    has_partners: bool


class Neighbourhood:
    def __init__(self, builder: Builder, inst: Inst, operands: Values, order: int, usage: Usage) -> None:
        self.builder = builder
        self.shape = inst.decomposition._replace(is_split=True)
        self.matrix = matrix_of(inst, operands)
        self.factors = operands[len(self.matrix) :]
        self.dtype = operands[0].type
        self.level = min(order, 2) - 1
        self.usage = usage

    def is_near(self) -> Value:
        """This is all that other threads pay."""
        values = Factors(self.shape, [Expr(self.builder, value) for value in self.factors]).values
        ordered = values if self.shape.is_symmetric else [abs(value) for value in values]
        least = _reduced(ops.MIN, (a - b for a, b in pairwise(ordered)))
        reach = self._reach(abs(values[0]).apply(ops.MAX, abs(values[-1])))
        return (least <= reach * NEAR[self.dtype][self.level] + LEAST_GAP[self.dtype]).value

    def emit(self, near: Value) -> tuple[list[Nearby], list[Nearby], Gaps]:
        """Return what stands nearby for the matrix and for the factors."""
        shape = self.shape
        at = Factors(shape, [Expr(self.builder, value).cast(float64) for value in self.factors])
        left, right = self._orthogonal(at.left), self._orthogonal(at.right)
        largest = _reduced(ops.MAX, map(abs, at.values))
        largest = (largest > NEGLIGIBLE).where(largest, 1.0)
        scales = [self._scale(value, largest) for value in at.values]
        steps = [self._step(scale, self._reach(largest)) for scale in scales]
        shifts = self._shifts(at.values, steps)

        matrices, neighbours = [], []
        for sign in (1.0, -1.0):
            values = [value + shift * sign for value, shift in zip(at.values, shifts)]
            matrices.append(self._multiplied(left, values, right))
            factors = [entry.value for entry in flattened(shape, left, values, right)]
            results = [Value(float64) for _ in factors]
            neighbours.append(self.builder.append(ops.FACTORS, [*matrices[-1], *factors], results, shape))

        gaps, turned = self._probe(near, [left, right], at.values, largest, scales, steps)
        probes = flattened(shape, turned[0], at.values, turned[1])
        controls = flattened(shape, left, at.values, right) if self.usage.has_partners else probes
        ones = [[largest.like(1.0)] * shape.size] * shape.size
        sizes = flattened(shape, ones, scales, ones)
        own = self._multiplied(left, at.values, right)
        return (
            [Nearby(above, below, probe, probe, largest.value) for above, below, probe in zip(*matrices, own)],
            list(map(Nearby, *neighbours, *([x.value for x in part] for part in (probes, controls, sizes)))),
            gaps,
        )

    def _reach(self, largest: Expr) -> Expr:
        """The size in proportion to which a function of the values is rounded."""
        return largest.apply(ops.MAX, 1.0) if self.usage.has_unit else largest

    def _scale(self, value: Expr, largest: Expr) -> Expr:
        """The least distance over which a function of this value is taken to change by much."""
        if self.usage.has_pole:
            return (abs(value) > largest * (8.0 * self.dtype.epsilon)).where(abs(value), largest)
        if self.usage.has_unit and not self.usage.has_kink:
            return largest.apply(ops.MAX, LEAST_UNIT_SCALE)
        return largest

    def _step(self, scale: Expr, reach: Expr) -> Expr:
        mean = (scale * reach).apply(ops.SQRT) if self.level else (scale * scale * reach).apply(ops.CBRT)
        return (mean * STEP[self.level]).apply(ops.MIN, 0.01 * scale)

    def _orthogonal(self, axes: Matrix) -> Matrix:
        """A step of Newton's iteration, which doubles the digits to which the axes are orthogonal."""
        if self.dtype is float64:
            return axes
        gram = product(transposed(axes), axes)
        return product(axes, [[1.5 * (i == j) - 0.5 * x for j, x in enumerate(row)] for i, row in enumerate(gram)])

    def _shifts(self, values: Sequence[Expr], steps: Sequence[Expr]) -> list[Expr]:
        """Move each value as little as keeps it a step from those before it, in both neighbours."""
        shifts = [values[0].like(0.0)]
        for j, step in list(enumerate(steps))[1:]:

            def attempt(count: Value, _: Value, j: int = j, step: Expr = step) -> Values:
                shift = step.like(count).cast(float64) * 1.25 * step
                own = [plane for plane in planes(self.shape) if plane.j == j]
                room = _reduced(ops.MIN, (abs(abs(p.gap(values)) - abs(p.gap([*shifts, shift]))) for p in own))
                return (room < step).value, shift.value

            _, shift = self.builder.loop(const(int64, MAX_STEPS), [shifts[0].value], attempt)
            shifts.append(step.like(shift))
        return shifts

    def _multiplied(self, left: Matrix, values: Sequence[Expr], right: Matrix) -> list[Value]:
        """The matrix that has these factors, with the derivatives of the thread's own."""
        own = in_rows([Expr(self.builder, entry).cast(float64) for entry in self.matrix], self.shape.size)
        found = entries(product([[x * value for x, value in zip(row, values)] for row in left], transposed(right)))
        if self.shape.is_symmetric:
            found = [x + 0.5 * (a - b) for x, a, b in zip(found, entries(own), entries(transposed(own)))]
        return [entry.apply(ops.BORROW, x).value for entry, x in zip(entries(own), found)]

    def _probe(
        self,
        near: Value,
        sides: list[Matrix],
        values: Sequence[Expr],
        largest: Expr,
        scales: Sequence[Expr],
        steps: Sequence[Expr],
    ) -> tuple[Gaps, list[Matrix]]:
        """Turn the vectors of close values."""
        close = lost = Expr(self.builder, const(int32, 0))
        width = values[0].like(0.0)
        for plane in planes(self.shape):
            distance = abs(plane.gap(values))
            gap, step = distance / scales[plane.j], steps[plane.j] / scales[plane.j]
            resolution = scales[plane.j].apply(ops.MIN, largest) * LOST[self.dtype][self.level]
            is_close = (distance < resolution) | (gap < step * CLOSE_STEPS)
            is_lost = distance < resolution + LEAST_GAP[self.dtype]
            bit = close.like(pair_bit(plane.i, plane.j))
            close, lost = close | is_close.where(bit, 0), lost | is_lost.where(bit, 0)
            width = width.apply(ops.MAX, is_close.where(gap + (8.0 * step) * (8.0 * step), 0.0))
            cosine = is_close.where(gap.like(math.cos(PROBE_ANGLE)), 1.0)
            sine = is_close.where(gap.like(math.sin(PROBE_ANGLE)), 0.0)
            sides = [_turned(sides[0], plane, cosine, sine), _turned(sides[1], plane, cosine, sine * plane.sign)]
        tolerance = (4.0 * width + 16.0 * self.dtype.epsilon).apply(ops.MIN, 0.05)
        return Gaps(near, close.value, lost.value, tolerance.value), sides


def _turned(axes: Matrix, plane: Plane, cosine: Expr, sine: Expr) -> Matrix:
    turned = [list(row) for row in axes]
    for row in turned:
        a, b = row[plane.i], row[plane.j]
        row[plane.i], row[plane.j] = a.apply(ops.FMA, cosine, -(b * sine)), a.apply(ops.FMA, sine, b * cosine)
    return turned


def _reduced(op: Op, terms: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: a.apply(op, b), terms)
