"""The fast Fourier transform, in Stockham's form: a pass for each factor of the length, and no reordering."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Value
from treadle.ir.expr import Expr
from treadle.tiles.core import Tile, repeat
from treadle.tiles.elementwise import copy, fill
from treadle.types.composites import scalar_of, vector
from treadle.types.functions import intrinsic
from treadle.types.scalars import float32, float64, int32, int64, is_scalar


def _transform(scope: Scope, inout: Any, sign: int) -> None:
    tile = Tile.of(scope, inout)
    real = scalar_of(tile.dtype)
    length = tile.shape[-1]
    if not is_scalar(real) or real not in (float32, float64) or tile.dtype is not vector(2, real):
        raise CompileError(f"a Fourier transform takes a tile of vec2f or vec2d, not a {tile.type}")

    def root(k: Expr) -> Values:
        angle = k.cast(int32).cast(float64) * (sign * math.tau / length)
        return [angle.apply(op).cast(real).value for op in (ops.COS, ops.SIN)]

    roots = fill(scope.builder, tile.dtype, (length,), root)
    rows = copy(tile).reshaped((tile.size // length, length))
    done = 1
    for radix in _radices(length):
        rows = fill(scope.builder, tile.dtype, rows.shape, partial(_entry, rows, roots, radix, done))
        done *= radix
    copy(rows.reshaped(tile.shape), tile)


def _radices(length: int) -> Iterator[int]:
    for radix in (4, *range(2, length + 1)):
        while length % radix == 0:
            yield radix
            length //= radix


def _entry(rows: Tile, roots: Tile, radix: int, done: int, row: Expr, position: Expr) -> Values:
    """One entry of a pass, which joins `radix` transforms of the length `done` into one."""
    builder = rows.builder
    length = roots.size
    k = position.cast(int32)
    first = k / (done * radix) * done + k.apply(ops.REM, done)
    turn = k.apply(ops.REM, done * radix) * (length // (done * radix))

    def add_term(number: Expr, real: Value, imaginary: Value) -> Values:
        r = number.cast(int32) + 1
        a, b = (Expr(builder, x) for x in rows.load((row, (first + r * (length // radix)).cast(int64))).leaves)
        c, s = replace(roots, has_gradient=False).load([(turn * r).apply(ops.REM, length).cast(int64)]).leaves
        return [(a * c + real - b * s).value, (a * s + imaginary + b * c).value]

    return repeat(builder, radix - 1, add_term, rows.load((row, first.cast(int64))).leaves)


@intrinsic
def tile_fft(scope: Scope, inout: Any) -> None:
    """Replace each row of complex numbers, along the last axis, by its discrete Fourier transform."""
    _transform(scope, inout, -1)


@intrinsic
def tile_ifft(scope: Scope, inout: Any) -> None:
    """The inverse of `tile_fft`, but without the division by the length of a row."""
    _transform(scope, inout, 1)
