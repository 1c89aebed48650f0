"""Printing a tile: once for the block, a row to a line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.frontend.objects import typed
from treadle.frontend.scope import Scope
from treadle.ir.expr import Expr
from treadle.library.printing import emit_print, pieces_of
from treadle.tiles.core import MEANINGS, Tile, foreach, is_tile, repeat, when


def _print(scope: Scope, *values: Any) -> None:
    builder = scope.builder
    things = [Tile.of(scope, value) if is_tile(value) else typed(value) for value in values]

    def show(tile: Tile, at: Sequence[Expr]) -> None:
        if len(at) == len(tile.shape):
            return emit_print(builder, list(pieces_of(builder, tile.load(at))))
        separator = " " if len(at) == len(tile.shape) - 1 else "\n" + " " * (len(at) + 1)

        def item(k: Expr) -> None:
            when(k > 0, lambda: emit_print(builder, [separator]))
            show(tile, [*at, k])

        emit_print(builder, ["["])
        repeat(builder, tile.shape[len(at)], item)
        emit_print(builder, ["]"])

    def line(_: Expr) -> None:
        for position, thing in enumerate(things, 1):
            if isinstance(thing, Tile):
                show(thing, [])
            pieces = [f" = {thing.type}"] if isinstance(thing, Tile) else pieces_of(builder, thing)
            emit_print(builder, [*pieces, " " if position < len(things) else "\n"])

    foreach(builder, (1,), line)


MEANINGS["print"] = _print
