"""The derivatives of `factors`. They are written in terms of its results, and so can be differentiated again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations
from typing import Generic, NamedTuple, TypeVar

from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import Inst, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.matmul import Rows, entries, in_rows, transposed
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.types.scalars import float32, float64

Entry = TypeVar("Entry")
Matrix = Rows[Expr]

LEAST_GAP = {float32: 1e-15, float64: 1e-100}
"""Second derivatives divide by its square, which must not overflow."""


class Factors(Generic[Entry]):
    """The results of `factors`, or something for each. Of a symmetric matrix, `right` is `left`."""

    def __init__(self, shape: ops.Decomposition, listed: Sequence[Entry]) -> None:
        n = shape.size
        self.left = in_rows(listed[: n * n], n)
        self.values = listed[n * n : n * n + n]
        self.right = self.left if shape.is_symmetric else in_rows(listed[n * n + n :], n)


def flattened(shape: ops.Decomposition, left: Rows[Entry], values: Sequence[Entry], right: Rows[Entry]) -> list[Entry]:
    return [*entries(left), *values, *(() if shape.is_symmetric else entries(right))]


class Plane(NamedTuple):
    """Two columns, whose vectors may turn together (`sign` is 1) or in opposite senses (-1)."""

    i: int
    j: int
    sign: float

    def gap(self, values: Sequence[Expr]) -> Expr:
        """What resists that turn."""
        return values[self.j] - values[self.i] * self.sign


def planes(shape: ops.Decomposition) -> Iterator[Plane]:
    for i, j in combinations(range(shape.size), 2):
        yield from (Plane(i, j, sign) for sign in ((1.0,) if shape.is_symmetric else (1.0, -1.0)))


def matrix_of(inst: Inst, operands: Sequence[Entry]) -> Sequence[Entry]:
    return operands[: inst.decomposition.size**2]


def factor_tangents(builder: Builder, shape: ops.Decomposition, results: Values, tangents: Values) -> Values:
    """Given the tangents of the matrix."""
    n = shape.size
    at = Factors(shape, [Expr(builder, value) for value in results])
    change = in_rows([Expr(builder, value) for value in tangents], n)
    core = product(product(transposed(at.left), change), at.right)
    left, right = _zeros(at.left), _zeros(at.left)
    for plane in planes(shape):
        i, j, sign = plane
        angle = _per_gap(core[i][j] + core[j][i] * sign, plane, at.values)
        for turn, term in ((left, angle), (right, angle * sign)):
            turn[i][j] = _sum(turn[i][j], term)
            turn[j][i] = -turn[i][j]
    found = flattened(shape, product(at.left, left), [core[i][i] for i in range(n)], product(at.right, right))
    return [tangent.value for tangent in found]


def matrix_adjoints(builder: Builder, shape: ops.Decomposition, results: Values, seeds: Values) -> Values:
    """The transpose of `factor_tangents`."""
    at = Factors(shape, [Expr(builder, value) for value in results])
    seed = Factors(shape, [Expr(builder, value) for value in seeds])
    left, right = product(transposed(at.left), seed.left), product(transposed(at.right), seed.right)
    core = _zeros(at.left)
    for i, value in enumerate(seed.values):
        core[i][i] = value
    has_vectors = not all(map(_is_zero, entries([*seed.left, *seed.right])))
    for plane in planes(shape) if has_vectors else ():
        i, j, sign = plane
        torque = left[i][j] - left[j][i]
        if not shape.is_symmetric:
            torque += (right[i][j] - right[j][i]) * sign
        term = _per_gap(torque, plane, at.values)
        core[i][j], core[j][i] = _sum(core[i][j], term), _sum(core[j][i], term * sign)
    return [entry.value for entry in entries(product(product(at.left, core), transposed(at.right)))]


def _per_gap(amount: Expr, plane: Plane, values: Sequence[Expr]) -> Expr:
    """Half of `amount` over the gap, or zero if that is lost in rounding."""
    gap = plane.gap(values)
    is_resolved = abs(gap) > abs(values[plane.i]) * gap.type.epsilon + LEAST_GAP[gap.type]
    return amount * is_resolved.where(0.5 / is_resolved.where(gap, 1.0), 0.0)


def product(a: Matrix, b: Matrix) -> Matrix:
    return [[_dot(row, column) for column in transposed(b)] for row in a]


def _dot(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    pairs = [(x, y) for x, y in zip(a, b) if not (_is_zero(x) or _is_zero(y))]
    if not pairs:
        return a[0].like(0.0)
    (x, y), *others = pairs
    return reduce(lambda total, pair: pair[0].apply(ops.FMA, pair[1], total), others, x * y)


def _sum(total: Expr, term: Expr) -> Expr:
    return term if _is_zero(total) else total + term


def _is_zero(x: Expr) -> bool:
    return x.value is zero(x.type)


def _zeros(like: Matrix) -> list[list[Expr]]:
    return [[Expr(entry.builder, zero(entry.type)) for entry in row] for row in like]


_MARKERS = (ops.FACTORS, ops.BORROW, ops.DOUBT)


def without_markers(program: Program, keep_checks: bool = True) -> Program:
    """Remove the ops that only guide derivatives, from a program of which no more are taken."""
    if not any(inst.op in _MARKERS for inst in program.block.walk()):
        return program
    return remove_dead_code(_Unmarker().run(program), keep_checks)


class _Unmarker(Rewriter):
    def rewrite(self, inst: Inst, operands: Values) -> Sequence[Value]:
        return operands[-len(inst.results) :] if inst.op in _MARKERS else super().rewrite(inst, operands)
