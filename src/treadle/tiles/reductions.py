"""Operations that combine or reorder the elements of a tile: reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.objects import Tree, describe, scalar, structure, typed
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import TRUE, Op, Value
from treadle.ir.expr import Expr
from treadle.tiles.core import Tile, constant_axis, either, foreach, repeat, require_shape, when
from treadle.tiles.elementwise import apply, copy, fill, flat, summed_leaves, update
from treadle.types.composites import scalar_of
from treadle.types.datatypes import ElementType
from treadle.types.functions import BUILTINS, intrinsic
from treadle.types.scalars import ScalarType, float32, int32, is_scalar
from treadle.types.structs import is_struct

PARTIAL_RESULTS = (32, 8)
"""A long reduction makes this many results side by side, stage after stage."""

Combine = Callable[[Tree, Tree], Tree]


def _numbers(scope: Scope, thing: Any, name: str, only_scalars: bool = True) -> Tile:
    tile = Tile.of(scope, thing, f"the argument of `{name}`")
    inner = tile.dtype if only_scalars else scalar_of(tile.dtype)
    if not is_scalar(inner) or inner.kind == "b":
        raise CompileError(f"`{name}` cannot take a {tile.type}: it needs {'scalars' if only_scalars else 'numbers'}")
    return tile


def _present(tile: Tile) -> Expr:
    return tile.shape[-1] - Expr(tile.builder, tile.absent)


def sums(terms: Callable[..., Values], *tiles: Tile) -> list[Value]:
    """Add up what a function gives for the elements at each position. Small types are summed in 32 bits."""
    builder = tiles[0].builder
    types: list[ScalarType] = []

    def body(*at: Expr) -> Values:
        values = terms(*(tile.load(at) for tile in tiles))
        types.extend(x.type for x in values)
        return [x if x.type.bits >= 32 else builder.cast(x, float32 if x.type.kind == "f" else int32) for x in values]

    return list(map(builder.cast, foreach(builder, tiles[0].shape, body), types))


def _single(scope: Scope, value: Tree[ElementType]) -> Tile:
    result = Tile.new(scope.builder, value.type, (1,))
    result.store([0], value.leaves)
    return result


def _fold_along(tile: Tile, axis: int, combine: Combine) -> Tile:
    is_last = axis == len(tile.shape) - 1
    shape = (*tile.shape[:axis], *tile.shape[axis + 1 :])

    def element(*at: Expr) -> Values:
        def load(k: Any) -> Tree:
            return tile.load([*at[:axis], k, *at[axis:]])

        def step(k: Expr, *total: Value) -> Values:
            return combine(Tree(tile.dtype, total), load(k + 1)).leaves

        return repeat(tile.builder, (_present(tile) if is_last else tile.shape[axis]) - 1, step, load(0).leaves)

    result = fill(tile.builder, tile.dtype, shape or (1,), element)
    return result if is_last else replace(result, absent=tile.absent)


def _fold(tile: Tile, combine: Combine) -> Tile:
    while len(tile.shape) > 1:
        tile = flat(tile) if tile.absent.constant == 0 else _fold_along(tile, 0, combine)
    for width in PARTIAL_RESULTS:
        if tile.size >= 2 * width:
            tile = _partial_results(tile, width, combine)
    return _fold_along(tile, 0, combine)


def _partial_results(tile: Tile, width: int, combine: Combine) -> Tile:
    count = _present(tile)
    is_whole = tile.absent.constant == 0 and tile.size % width == 0

    def element(first: Expr) -> Values:
        def step(row: Expr, *total: Value) -> Values:
            k = (row + 1) * width + first
            is_there = Expr(tile.builder, TRUE) if is_whole else k < count
            return either(is_there, lambda: combine(Tree(tile.dtype, total), tile.load([k])).leaves, total)

        return repeat(tile.builder, (tile.size - 1) // width, step, tile.load([first]).leaves)

    partials = fill(tile.builder, tile.dtype, (width,), element)
    return replace(partials, absent=(width - count).apply(ops.MAX, 0).value)


def _by_op(scope: Scope, op: Op) -> Combine:
    return lambda a, b: scalar(scope.builder.apply(op, a.leaves[0], b.leaves[0]))


@intrinsic
def tile_reduce(scope: Scope, op: Any, a: Any, axis: Any = None) -> Any:
    """Combine the elements, or those along an axis, in any order. Without an axis the result has the shape (1,)."""
    tile = Tile.of(scope, a)

    def combine(x: Tree, y: Tree) -> Tree:
        if structure(result := typed(apply(scope, op, x, y), tile.dtype)) is not tile.dtype:
            raise CompileError(f"to reduce a {tile.type}, a function must return an element, not {describe(result)}")
        return result  # type: ignore[no-any-return]

    if axis is None and op is BUILTINS["add"] and getattr(scalar_of(tile.dtype), "kind", "b") != "b":
        return tile_sum.func(scope, a)
    if axis is None:
        return _fold(tile, combine).tree
    return _fold_along(tile, constant_axis(axis, len(tile.shape)), combine).tree


@intrinsic
def tile_sum(scope: Scope, a: Any, axis: Any = None) -> Any:
    """Add up the elements, or those along an axis. Without an axis the result has the shape (1,)."""
    tile = Tile.of(scope, a)
    if not is_struct(tile.dtype):
        _numbers(scope, a, "tile_sum", only_scalars=False)
    if axis is not None:
        return tile_reduce.func(scope, BUILTINS["add"], a, axis)
    chosen = list(summed_leaves(tile.dtype))
    total = list(tile.load([0] * len(tile.shape)).leaves)
    for position, value in zip(chosen, sums(lambda element: [element.leaves[k] for k in chosen], tile)):
        total[position] = value
    return _single(scope, Tree(tile.dtype, total)).tree


@intrinsic
def tile_dot(scope: Scope, a: Any, b: Any) -> Any:
    """Return the sum of the products of all the components of two tiles, in a tile of the shape (1,)."""
    left, right = (_numbers(scope, x, "tile_dot", only_scalars=False) for x in (a, b))
    if left.type is not right.type:
        raise CompileError(f"the tiles do not match: one is a {left.type} and the other a {right.type}")

    def product(x: Tree, y: Tree) -> Values:
        return [reduce(Expr.__add__, (Expr(scope.builder, p) * q for p, q in zip(x.leaves, y.leaves))).value]

    return _single(scope, scalar(*sums(product, left, right))).tree


@intrinsic
def tile_min(scope: Scope, a: Any) -> Any:
    """Return the least element, in a tile of the shape (1,). A NaN counts as missing."""
    return _fold(_numbers(scope, a, "tile_min"), _by_op(scope, ops.MIN)).tree


@intrinsic
def tile_max(scope: Scope, a: Any) -> Any:
    """Return the greatest element, in a tile of the shape (1,). A NaN counts as missing."""
    return _fold(_numbers(scope, a, "tile_max"), _by_op(scope, ops.MAX)).tree


def _position_of(scope: Scope, tile: Tile, op: Op) -> Tree:
    best = _fold(tile, _by_op(scope, op))[0]
    row = flat(tile)

    def candidate(k: Expr) -> Values:
        return [row[k].apply(ops.EQ, best).where(k.cast(int32), tile.size - 1).value]

    found = fill(scope.builder, int32, row.shape, candidate)
    return _fold(replace(found.reshaped(tile.shape), absent=tile.absent), _by_op(scope, ops.MIN)).tree


@intrinsic
def tile_argmin(scope: Scope, a: Any) -> Any:
    """Return the position of the first least element, counted row by row, in a tile of the shape (1,)."""
    return _position_of(scope, _numbers(scope, a, "tile_argmin"), ops.MIN)


@intrinsic
def tile_argmax(scope: Scope, a: Any) -> Any:
    """Return the position of the first greatest element, counted row by row, in a tile of the shape (1,)."""
    return _position_of(scope, _numbers(scope, a, "tile_argmax"), ops.MAX)


# Scans


def scan(tile: Tile, op: Op, shift: int = 0) -> Tile:
    """Each pass combines elements twice as far apart as the last, from one row of a pair into the other."""
    builder = tile.builder
    source = flat(tile)
    passes = (tile.size - 1).bit_length()
    pair = Tile.scratch(builder, tile.dtype, (2, tile.size))
    foreach(builder, source.shape, lambda k: pair.store((0, k), source.load([k]).leaves))

    def step(number: Expr, k: Expr) -> None:
        row = number & 1
        distance = number.like(1) << number
        own = pair[row, k]
        pair.store(
            (1 - row, k), either(k >= distance, lambda: [pair[row, k - distance].apply(op, own).value], [own.value])
        )

    def element(k: Expr) -> Values:
        return either(k >= shift, lambda: [pair[passes % 2, k - shift].value], [zero(tile.scalar_type)])

    repeat(builder, passes, lambda number: foreach(builder, source.shape, partial(step, number)))
    result = fill(builder, tile.dtype, source.shape, element).reshaped(tile.shape)
    return result if tile.absent.constant == 0 else update(replace(result, absent=tile.absent), lambda x: x, result)


@intrinsic
def tile_scan_inclusive(scope: Scope, a: Any) -> Any:
    """Return for each element the sum of those up to and including it, counted row by row."""
    return scan(_numbers(scope, a, "tile_scan_inclusive"), ops.ADD).tree


@intrinsic
def tile_scan_exclusive(scope: Scope, a: Any) -> Any:
    """Return for each element the sum of those before it, counted row by row."""
    return scan(_numbers(scope, a, "tile_scan_exclusive"), ops.ADD, shift=1).tree


@intrinsic
def tile_scan_max_inclusive(scope: Scope, a: Any) -> Any:
    """Return for each element the greatest of those up to and including it, counted row by row."""
    return scan(_numbers(scope, a, "tile_scan_max_inclusive"), ops.MAX).tree


@intrinsic
def tile_scan_min_inclusive(scope: Scope, a: Any) -> Any:
    """Return for each element the least of those up to and including it, counted row by row."""
    return scan(_numbers(scope, a, "tile_scan_min_inclusive"), ops.MIN).tree


# Sorting


@intrinsic
def tile_sort(scope: Scope, keys: Any, values: Any) -> None:
    """Sort ``keys`` in place, row by row and with NaNs last, and move ``values`` alike. Equal keys may change order."""
    builder = scope.builder
    tiles = [_numbers(scope, keys, "tile_sort"), Tile.of(scope, values, "`values`")]
    require_shape(tiles[1], tiles[0].shape, "`values`")
    rows = list(map(flat, tiles))
    levels = (rows[0].size - 1).bit_length()
    count = _present(rows[0])

    # A bitonic network whose comparisons all point the same way, so that those past the end can be left out.
    def compare(level: Expr, step: Expr, pair: Expr) -> None:
        half = level.like(1) << (level - step)
        low = (pair & -half) + pair
        high = low ^ step.apply(ops.EQ, 0).where(2 * half - 1, half)

        def swap() -> None:
            for row, (first, second) in zip(rows, [(row.load([low]), row.load([high])) for row in rows]):
                row.store([low], second.leaves)
                row.store([high], first.leaves)

        when(high < count, lambda: when(_follows(rows[0][low], rows[0][high]), swap))

    def merge(level: Expr) -> None:
        repeat(builder, level + 1, lambda step: foreach(builder, (1 << levels - 1,), partial(compare, level, step)))

    if levels:
        repeat(builder, levels, merge)
    for row, tile in zip(rows, tiles):
        if row.data is not tile.data:
            copy(row.reshaped(tile.shape), tile)


def _follows(a: Expr, b: Expr) -> Expr:
    return (b < a) | a.apply(ops.NE, a)
