"""Printing a tile: once for the block, a row to a line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.frontend.objects import typed
from treadle.frontend.scope import Scope
from treadle.ir.expr import Expr
from treadle.library.printing import _emit, _show
from treadle.tiles.core import MEANINGS, Tile, foreach, is_tile, repeat, when


def _print(scope: Scope, *values: Any) -> None:
    builder, things = scope.builder, [Tile.of(scope, value) if is_tile(value) else typed(value) for value in values]

    def show(tile: Tile, at: Sequence[Expr]) -> None:
        if len(at) == len(tile.shape):
            return _emit(builder, list(_show(builder, tile.load(at))))
        separator = " " if len(at) == len(tile.shape) - 1 else "\n" + " " * (len(at) + 1)

        def item(k: Expr) -> None:
            when(k > 0, lambda: _emit(builder, [separator]))
            show(tile, [*at, k])

        _emit(builder, ["["])
        repeat(builder, tile.shape[len(at)], item)
        _emit(builder, ["]"])

    def line(_: Expr) -> None:
        for position, thing in enumerate(things, 1):
            if isinstance(thing, Tile):
                show(thing, [])
            pieces = [f" = {thing.type}"] if isinstance(thing, Tile) else _show(builder, thing)
            _emit(builder, [*pieces, " " if position < len(things) else "\n"])

    foreach(builder, (1,), line)


MEANINGS["print"] = _print
