"""Between arrays and tiles. Elements of a tile that fall outside the array read as zeros, and are not written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.memory import index_value, is_array
from treadle.frontend.objects import Tree, describe, scalar, structure
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import FALSE, NULL, TRUE, Op, Value
from treadle.ir.expr import Expr
from treadle.tiles.core import (
    Shape,
    Tile,
    block_size,
    constant_axis,
    constant_shape,
    foreach,
    option,
    require_shape,
    same,
)
from treadle.tiles.elementwise import summed_leaves
from treadle.types.composites import is_composite, scalar_of
from treadle.types.functions import intrinsic
from treadle.types.scalars import int32, int64, is_scalar, uint32

_OUTSIDE = ops.Fault(IndexError, "this tile does not lie within the array, and `bounds_check` is false")

Access = Callable[[Op, Sequence[int], Values], Values]
"""Carries out a memory op on some scalars of an array's element. Outside the array it gives zeros."""


def offsets(offset: Any, ndim: int) -> list[Value]:
    """One integer for each axis."""
    if offset is None:
        return [zero(int32)] * ndim
    offset = tuple(map(scalar, offset.leaves)) if is_composite(structure(offset)) else offset
    parts = offset if isinstance(offset, tuple) else (offset,)
    if len(parts) != ndim:
        raise CompileError(f"the offset must have one integer for each of {ndim} dimensions, but has {len(parts)}")
    return list(map(index_value, parts))


class Window:
    """The part of an array that a tile covers. Along one axis, a tile of indices may say where its rows are."""

    def __init__(self, scope: Scope, array: Any, shape: Shape, offset: Any, indices: Any = None, axis: Any = 0) -> None:
        block_size(scope)
        if not is_array(array):
            raise CompileError(f"a tile is loaded from or stored to an array, not {describe(array)}")
        if array.type.ndim != len(shape):
            raise CompileError(f"the shapes do not match: a tile of the shape {shape} is no part of {describe(array)}")
        self.builder = scope.builder
        self.array = array
        self.shape = shape
        self.start = same(self.builder, array.leaves[2])
        self.sizes, self.strides = ([self.shared(x) for x in array.field(name).leaves] for name in ("shape", "strides"))
        self.offsets = [_as_int32(self.shared(value)) for value in offsets(offset, len(shape))]
        self.axis = constant_axis(axis, len(shape))
        self.indices = None
        if indices is not None:
            self.indices = Tile.of(scope, indices, "`indices`")
            require_shape(self.indices, (shape[self.axis],), "`indices`")
            if not is_scalar(self.indices.dtype) or self.indices.dtype.kind not in "iu":
                raise CompileError(f"`indices` must hold integers, but is a {describe(indices)}")

    def shared(self, value: Value) -> Expr:
        return Expr(self.builder, same(self.builder, value))

    def visit(self, body: Callable[[Sequence[Expr], Access], Any], bounds_check: Any = True) -> None:
        """Call `body` for each position in the tile, with the access to the array's element there."""
        builder = self.builder
        data = self.array.leaves[0]
        exists = Expr(builder, builder.apply(ops.NE, data, NULL) if self.array.type.may_be_absent else TRUE)
        fits = [(first >= 0) & (first <= size - n) for first, size, n in zip(self.offsets, self.sizes, self.shape)]
        is_whole = reduce(Expr.__and__, fits)

        if not option(bounds_check, "bounds_check", True, False):
            is_whole.apply(ops.CHECK, TRUE, attr=_OUTSIDE)
            is_whole = is_whole.like(TRUE)
        is_whole &= exists if self.indices is None else FALSE

        def visit_element(*at: Expr) -> None:
            body(at, partial(self.access, at, exists, is_whole))

        foreach(builder, self.shape, visit_element)

    def access(
        self, at: Sequence[Expr], inside: Expr, is_whole: Expr, op: Op, chosen: Sequence[int], values: Values
    ) -> Values:
        coordinates = [first + index.cast(int32) for first, index in zip(self.offsets, at)]
        if self.indices is not None:
            coordinates[self.axis] = self.offsets[self.axis] + _as_int32(self.indices[at[self.axis]])
        for coordinate, size in zip(coordinates, self.sizes):
            inside &= coordinate.cast(uint32) < size.cast(uint32)
        fields = [self.array.type.dtype._leaves_[position] for position in chosen]
        types = [] if op is ops.STORE else [dtype for _, dtype in fields]

        def emit() -> Values:
            offset = Expr(self.builder, self.start)
            for coordinate, size, stride in zip(coordinates, self.sizes, self.strides):
                offset = offset.apply(ops.INDEX, coordinate, size, stride, attr=ops.PROVED)
            operands = (*self.array.leaves[:2], offset.value, *values)
            return self.builder.effect(op, operands, tuple(at for at, _ in fields), types)

        # The first condition implies the second, but lets a back end leave that out for most blocks.
        return self.builder.branch((is_whole | inside).value, emit, lambda: list(map(zero, types))) if chosen else ()


def _as_int32(index: Expr) -> Expr:
    """An index too large for this type stays outside every array."""
    if index.type.bits >= 32 and index.type is not int32:
        index = (index.apply(ops.MAX, -(2**31)) if index.type is int64 else index).apply(ops.MIN, 2**31 - 1)
    return index.cast(int32)


def _load(window: Window, storage: Any, bounds_check: Any = True) -> Tree:
    option(storage, "storage", "register", "shared")
    result = Tile.new(window.builder, window.array.type.dtype, window.shape)
    everything = range(len(result.dtype._leaves_))
    window.visit(lambda at, access: result.store(at, access(ops.LOAD, everything, ())), bounds_check)
    return result.tree


def _source(scope: Scope, a: Any, t: Any, *where: Any) -> tuple[Tile, Window]:
    source = Tile.of(scope, t, "`t`")
    window = Window(scope, a, source.shape, *where)
    if a.type.dtype is not source.dtype:
        raise CompileError(f"the types do not match: a {describe(t)} cannot go into an {describe(a)}")
    return source, window


def _store(source: Tile, window: Window, bounds_check: Any = True) -> None:
    def body(at: Sequence[Expr], access: Access) -> None:
        values = source.load(at).leaves
        source.builder.branch(source.is_present(at[-1]), lambda: access(ops.STORE, range(len(values)), values))

    window.visit(body, bounds_check)


def _add(source: Tile, window: Window, bounds_check: Any = True) -> Tree:
    if getattr(scalar_of(source.dtype), "kind", None) == "b":
        raise CompileError(f"a {source.type} cannot be added")
    before = replace(source.like(), absent=zero(int64))
    added = list(summed_leaves(source.dtype))
    others = [position for position in range(len(source.dtype._leaves_)) if position not in added]

    def body(at: Sequence[Expr], access: Access) -> None:
        values = source.load(at).leaves
        old = dict(zip(others, access(ops.LOAD, others, ())))
        old.update(zip(added, access(ops.FETCH_ADD, added, [values[position] for position in added])))
        before.store(at, [old[position] for position in sorted(old)])

    window.visit(body, bounds_check)
    return before.tree


@intrinsic
def tile_load(
    scope: Scope,
    a: Any,
    shape: Any,
    offset: Any = None,
    storage: Any = "register",
    bounds_check: Any = True,
    aligned: Any = False,
) -> Any:
    """Return the part of an array that starts at ``offset``. Without ``bounds_check``, it must lie within the array."""
    return _load(Window(scope, a, constant_shape(shape), offset), storage, bounds_check)


@intrinsic
def tile_load_indexed(
    scope: Scope, a: Any, indices: Any, shape: Any, offset: Any = None, axis: Any = 0, storage: Any = "register"
) -> Any:
    """Like `tile_load`, but along ``axis`` each row comes from ``offset`` plus its entry in the tile ``indices``."""
    return _load(Window(scope, a, constant_shape(shape), offset, indices, axis), storage)


@intrinsic
def tile_store(
    scope: Scope, a: Any, t: Any, offset: Any = None, bounds_check: Any = True, aligned: Any = False
) -> None:
    """Write a tile to the part of an array that starts at ``offset``."""
    _store(*_source(scope, a, t, offset), bounds_check)


@intrinsic
def tile_store_indexed(scope: Scope, a: Any, indices: Any, t: Any, offset: Any = None, axis: Any = 0) -> None:
    """Like `tile_store`, but along ``axis`` each row goes to ``offset`` plus its entry in the tile ``indices``."""
    _store(*_source(scope, a, t, offset, indices, axis))


@intrinsic
def tile_atomic_add(scope: Scope, a: Any, t: Any, offset: Any = None, bounds_check: Any = True) -> Any:
    """Add a tile, once for the block, to the part of an array that starts at ``offset``. Return what was there."""
    return _add(*_source(scope, a, t, offset), bounds_check)


@intrinsic
def tile_atomic_add_indexed(scope: Scope, a: Any, indices: Any, t: Any, offset: Any = None, axis: Any = 0) -> Any:
    """Like `tile_atomic_add`, but along ``axis`` each row goes to ``offset`` plus its entry in the tile ``indices``."""
    return _add(*_source(scope, a, t, offset, indices, axis))
