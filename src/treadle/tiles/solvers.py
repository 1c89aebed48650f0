"""The Cholesky factorisation and triangular solves. Each works in place on a copy, and has a tile-level gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Value
from treadle.ir.expr import Expr
from treadle.tiles.core import Tile, foreach, option, repeat, require_shape, when
from treadle.tiles.elementwise import apply, copy, fill
from treadle.tiles.matmul import float_matrix, multiply, snapshot, with_gradient, working_type
from treadle.types.functions import BUILTINS, intrinsic

MIN_COLUMNS_AT_ONCE = 4
"""With fewer right-hand sides than this, a solve shares out rows instead."""


def _square(scope: Scope, thing: Any, role: str) -> Tile:
    tile = float_matrix(scope, thing, role)
    require_shape(tile, (tile.shape[0],) * 2, role)
    return tile


def _widened(tile: Tile) -> Tile:
    """A copy to work on."""
    return copy(tile, tile.like(working_type(tile)))


def _flipped(tile: Tile, *axes: int) -> Tile:
    offset = tile.offset_of([extent - 1 if axis in axes else 0 for axis, extent in enumerate(tile.shape)])
    strides = [(Expr(tile.builder, step) * (-1 if axis in axes else 1)).value for axis, step in enumerate(tile.strides)]
    return replace(tile, offset=offset, strides=tuple(strides))


def _minus_products(start: Expr, count: Expr, product: Callable[[Expr], Expr]) -> Expr:
    def step(k: Expr, total: Value) -> Values:
        return [(start.like(total) - product(k)).value]

    return start.like(repeat(start.builder, count, step, [start.value])[0])


def _substitute(matrix: Tile, x: Tile, is_lower: bool) -> None:
    """Replace `x` by the solution for one triangle of `matrix`. An upper one is a lower one, read from the far end."""
    if not is_lower:
        matrix, x = _flipped(matrix, 0, 1), _flipped(x, 0)
    builder = x.builder
    n, columns = x.shape

    def entry(i: Expr, column: Expr) -> None:
        x[i, column] = _minus_products(x[i, column], i, lambda k: matrix[i, k] * x[k, column]) / matrix[i, i]

    def eliminate(k: Expr) -> None:
        solved = [x[k, column] / matrix[k, k] for column in range(columns)]

        def row(i: Expr) -> None:
            for column, value in enumerate(solved):
                x[i, column] = i.apply(ops.EQ, k).where(value, x[i, column] - matrix[i, k] * value)

        foreach(builder, (n,), lambda i: when(i >= k, lambda: row(i)))

    if columns >= MIN_COLUMNS_AT_ONCE:
        foreach(builder, (columns,), lambda column: repeat(builder, n, lambda i: entry(i, column)))
    else:
        repeat(builder, n, eliminate)


def _solve(matrix: Tile, x: Tile, is_lower: bool) -> None:
    builder = x.builder
    before = snapshot(matrix)
    solution = replace(x.like(), has_gradient=False)

    def body() -> None:
        _substitute(matrix, x, is_lower)
        copy(x, solution)

    def gradient() -> None:
        _substitute(before.T, x.grad, not is_lower)
        multiply(x.grad, solution.T, change := matrix.like(), -1.0, 0.0)

        def add(i: Expr, j: Expr) -> None:
            matrix.grad.store((i, j), [change[i, j].value], ops.ACCUMULATE)

        foreach(builder, matrix.shape, lambda i, j: when(j <= i if is_lower else i <= j, lambda: add(i, j)))

    with_gradient(builder, body, gradient)


def _solved(scope: Scope, matrix: Any, y: Any, *steps: tuple[bool, bool]) -> Tile:
    """Solve with one triangle after another. Each step says whether to transpose, and whether that is then lower."""
    triangle = _square(scope, matrix, "the matrix")
    rhs = float_matrix(scope, y, "the right-hand side", (1, 2))
    require_shape(rhs, (triangle.shape[0], *rhs.shape[1:]), "the right-hand side")
    if rhs.dtype is not triangle.dtype:
        raise CompileError(
            f"the types do not match: the matrix is a {triangle.type}, and the right-hand side a {rhs.type}"
        )
    x = _widened(rhs)
    triangle = triangle if triangle.dtype is x.dtype else _widened(triangle)
    for is_transposed, is_lower in steps:
        _solve(triangle.T if is_transposed else triangle, x.reshaped((*x.shape, 1)[:2]), is_lower)
    return x if x.dtype is rhs.dtype else copy(x, rhs.like())


def _factorise(u: Tile) -> None:
    """Replace an upper triangle by its Cholesky factor, a row at a time."""
    builder = u.builder
    n = u.shape[0]
    factor = replace(u.like(), has_gradient=False)

    def row(i: Expr) -> None:
        def reduce(j: Expr) -> None:
            u[i, j] = _minus_products(u[i, j], i, lambda k: u[k, i] * u[k, j])

        def scale(j: Expr) -> None:
            u[i, j] = j.apply(ops.EQ, i).where(pivot, u[i, j] / pivot)

        foreach(builder, (n,), lambda j: when(j >= i, lambda: reduce(j)))
        pivot = u[i, i].apply(ops.SQRT)
        foreach(builder, (n,), lambda j: when(j >= i, lambda: scale(j)))

    def gradient() -> None:
        """With `P` the lower triangle of `U @ grad.T`, halved on the diagonal, fold `inv(U) @ P @ inv(U).T` upward."""
        multiply(factor, u.grad.T, product := u.like(), 1.0, 0.0)
        half = _entries(u, lambda i, j: _below_diagonal(i, j, product[i, j]))
        _substitute(factor, half, is_lower=False)
        _substitute(factor, whole := copy(half.T), is_lower=False)
        copy(_entries(u, lambda i, j: _below_diagonal(j, i, whole[i, j] + whole[j, i])), u.grad)

    with_gradient(builder, lambda: (repeat(builder, n, row), copy(u, factor)), gradient)


def _below_diagonal(i: Expr, j: Expr, entry: Expr) -> Expr:
    """All of an entry below the diagonal, half of one on it, and nothing above."""
    return (j < i).where(entry, (i < j).where(0.0, entry * 0.5))


def _entries(like: Tile, entry: Callable[[Expr, Expr], Expr]) -> Tile:
    return fill(like.builder, like.dtype, like.shape, lambda i, j: [entry(i, j).value])


def _cholesky(scope: Scope, matrix: Any, fill_mode: Any, in_place: bool = False) -> Tile:
    source = _square(scope, matrix, "`A`")
    is_lower = _is_lower(fill_mode)
    full = _widened(source.T if is_lower else source)
    upper = _entries(full, lambda i, j: (i <= j).where(full[i, j], 0.0))
    _factorise(upper)
    return copy(upper.T if is_lower else upper, source if in_place else source.like())


def _is_lower(fill_mode: Any) -> bool:
    return bool(option(fill_mode, "fill_mode", "lower", "upper") == "lower")


@intrinsic
def tile_cholesky(scope: Scope, A: Any, fill_mode: Any = "lower") -> Any:
    """Return ``L`` with ``L @ L.T == A``, or the upper ``U`` with ``U.T @ U == A``. Only that triangle of ``A`` counts.

    If ``A`` is not positive definite, the result has NaNs.
    """
    return _cholesky(scope, A, fill_mode).tree


@intrinsic
def tile_cholesky_inplace(scope: Scope, A: Any, fill_mode: Any = "lower") -> None:
    """Replace ``A`` by what `tile_cholesky` returns."""
    _cholesky(scope, A, fill_mode, in_place=True)


@intrinsic
def tile_cholesky_solve(scope: Scope, L: Any, y: Any, fill_mode: Any = "lower") -> Any:
    """Return ``x`` with ``A @ x == y``, given the factor of ``A``. ``y`` has one or two dimensions."""
    is_lower = _is_lower(fill_mode)
    return _solved(scope, L, y, (not is_lower, True), (is_lower, False)).tree


@intrinsic
def tile_cholesky_solve_inplace(scope: Scope, L: Any, y: Any, fill_mode: Any = "lower") -> None:
    """Replace ``y`` by what `tile_cholesky_solve` returns."""
    copy(Tile.of(scope, tile_cholesky_solve.func(scope, L, y, fill_mode)), Tile.of(scope, y))


@intrinsic
def tile_lower_solve(scope: Scope, L: Any, y: Any) -> Any:
    """Return ``z`` with ``L @ z == y``, for the lower triangle of ``L``. ``y`` has one or two dimensions."""
    return _solved(scope, L, y, (False, True)).tree


@intrinsic
def tile_lower_solve_inplace(scope: Scope, L: Any, y: Any) -> None:
    """Replace ``y`` by what `tile_lower_solve` returns."""
    copy(_solved(scope, L, y, (False, True)), Tile.of(scope, y))


@intrinsic
def tile_upper_solve(scope: Scope, U: Any, z: Any) -> Any:
    """Return ``x`` with ``U @ x == z``, for the upper triangle of ``U``. ``z`` has one or two dimensions."""
    return _solved(scope, U, z, (False, False)).tree


@intrinsic
def tile_upper_solve_inplace(scope: Scope, U: Any, z: Any) -> None:
    """Replace ``z`` by what `tile_upper_solve` returns."""
    copy(_solved(scope, U, z, (False, False)), Tile.of(scope, z))


@intrinsic
def tile_diag_add(scope: Scope, a: Any, d: Any) -> Any:
    """Return a copy of a square tile with the elements of ``d`` added along its diagonal."""
    matrix, diagonal = Tile.of(scope, a, "`a`"), Tile.of(scope, d, "`d`")
    require_shape(diagonal, matrix.shape[:1], "`d`")
    require_shape(matrix, diagonal.shape * 2, "`a`")
    if matrix.dtype is not diagonal.dtype:
        raise CompileError(f"the types do not match: `a` is a {matrix.type}, and `d` a {diagonal.type}")
    result = copy(matrix)

    def add(k: Expr) -> None:
        result.store((k, k), apply(scope, BUILTINS["add"], matrix.load((k, k)), diagonal.load([k])).leaves)

    foreach(scope.builder, diagonal.shape, add)
    return result.tree
