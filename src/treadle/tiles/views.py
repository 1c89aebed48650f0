"""Parts of tiles: views, which share their memory, and single elements, which each thread reads and writes alone."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.errors import CompileError
from treadle.frontend import places
from treadle.frontend.calls import COMPILE_TIME
from treadle.frontend.memory import Element, index_value
from treadle.frontend.objects import Tree, describe, known
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import TRUE, Value, const
from treadle.ir.expr import Expr
from treadle.tiles.core import (
    MEANINGS,
    Tile,
    TileType,
    constant_axis,
    constant_integers,
    constant_shape,
    dense_strides,
    is_tile,
    require_shape,
    same,
    when,
)
from treadle.tiles.elementwise import copy, fill, is_temporary, summed_leaves, unaliased, update
from treadle.tiles.transfers import offsets
from treadle.types.arrays import array_type
from treadle.types.composites import is_composite, scalar_of
from treadle.types.functions import intrinsic
from treadle.types.scalars import int32, int64, is_scalar
from treadle.types.structs import is_struct

COMPILE_TIME.add(slice)


class _TileElement(Element):
    def own_update(self, place: places.Place, operator: ast.operator) -> Any:
        if not is_struct(place.type) or not isinstance(operator, ast.Add | ast.Sub):
            return None
        return lambda scope, operand: _add_to(scope, place, operand, negate=isinstance(operator, ast.Sub))


def _add_to(scope: Scope, place: places.Place, value: Any, negate: bool = False) -> None:
    """Add to an element or a part of one, atomically. A struct's fields are added as `summed_leaves` says."""
    if getattr(scalar_of(place.type), "kind", None) == "b":
        raise CompileError("truth values cannot be added")
    assert isinstance(place.root, Element)
    scalars = places.conformed(value, place.type).leaves
    chosen = list(summed_leaves(place.type))
    [(_, positions)] = place.choices
    terms = [scope.builder.apply(ops.NEG, scalars[k]) if negate else scalars[k] for k in chosen]
    if terms:
        place.root.access(scope.builder, ops.ACCUMULATE, [positions[k] for k in chosen], terms)


def _subscript(scope: Scope, value: Tree, key: Sequence[Any], name: str) -> Any:
    tile = Tile.view(scope, value)
    ndim = len(tile.shape)
    if any(map(is_tile, key)):
        return _gathered(scope, Tile.of(scope, value), key).tree
    if len(key) < ndim or any(isinstance(part, slice) for part in key[:ndim]):
        return _sliced(tile, key, name).tree
    sizes = [const(int32, extent) for extent in tile.shape]
    array = Tree(array_type(tile.dtype, ndim), [tile.data, tile.grad.data, tile.offset, *sizes, *tile.strides])
    element = _TileElement(array, list(map(index_value, key[:ndim])), name)
    if key[ndim:] and not is_composite(tile.dtype):
        raise CompileError(f"`{name}` is a {tile.type}, but is given {len(key)} indices")
    return places.index(scope, element, tuple(key[ndim:])) if key[ndim:] else element


def _step(tile: Tile, offset: Expr, axis: int, index: Value, name: str) -> Expr:
    extent = tile.shape[axis]
    message = f"is out of bounds for axis {axis} of `{name}`, whose size is"
    if index.constant is not None and not -extent <= index.constant < extent:
        raise CompileError(f"index {index.constant} {message} {extent}")
    index = tile.builder.cast(index, int32) if index.type.bits < 32 else index
    fault = ops.Fault(IndexError, f"index {{value}} {ops.escaped(message)} {{size}}")
    return offset.apply(ops.INDEX, index, const(int32, extent), tile.strides[axis], attr=fault)


def _sliced(tile: Tile, key: Sequence[Any], name: str) -> Tile:
    if len(key) > len(tile.shape):
        raise CompileError(f"`{name}` is a {tile.type}, but is given {len(key)} indices")
    offset = Expr(tile.builder, tile.offset)
    shape, strides = [], []
    key = [*key, *[slice(None)] * (len(tile.shape) - len(key))]
    for axis, (part, extent, stride) in enumerate(zip(key, tile.shape, tile.strides)):
        if not isinstance(part, slice):
            offset = _step(tile, offset, axis, index_value(part), name)
            continue
        try:
            chosen = range(extent)[places.known_index(part)]
        except (TypeError, ValueError) as error:
            raise error if isinstance(error, CompileError) else CompileError(f"cannot slice a tile: {error}") from None
        if not chosen:
            raise CompileError(f"this slice of axis {axis} of `{name}` is empty, which a tile cannot be")
        offset += offset.like(stride) * chosen.start
        shape.append(len(chosen))
        strides.append((offset.like(stride) * chosen.step).value)
    absent = tile.absent if key[-1] == slice(None) else zero(int64)
    shape, strides = shape or [1], strides or [zero(int64)]
    return replace(tile, shape=tuple(shape), offset=offset.value, strides=tuple(strides), absent=absent)


def _gathered(scope: Scope, tile: Tile, key: Sequence[Any]) -> Tile:
    axis, *others = [axis for axis, part in enumerate(key) if not (isinstance(part, slice) and part == slice(None))]
    if others or len(key) > len(tile.shape):
        raise CompileError("beside a tile of indices, a subscript may only have `:`, once for each other axis")
    indices = Tile.of(scope, key[axis])
    if len(indices.shape) > 1 or not is_scalar(indices.dtype) or indices.dtype.kind not in "iu":
        raise CompileError(f"a tile of indices must have one dimension and hold integers, unlike a {indices.type}")

    def element(*at: Expr) -> Sequence[Value]:
        row = _step(tile, Expr(tile.builder, tile.offset), axis, indices[at[axis]].value, "tile")
        return replace(tile, offset=row.value).load([*at[:axis], 0, *at[axis + 1 :]]).leaves

    return fill(tile.builder, tile.dtype, (*tile.shape[:axis], *indices.shape, *tile.shape[axis + 1 :]), element)


def _part(tile: Tile, offset: Any, shape: Sequence[int]) -> Tile:
    """The view of a shape that starts at an offset."""
    if len(shape) != len(tile.shape):
        raise CompileError(f"the shapes do not match: {tuple(shape)} is no part of {tile.shape}")
    starts = []
    for axis, (index, inner, outer) in enumerate(zip(offsets(offset, len(shape)), shape, tile.shape)):
        start = Expr(tile.builder, index).cast(int64)
        fits = (start >= 0) & (start <= outer - inner)
        message = f"{inner} elements from {{value}} on do not fit in axis {axis} of a {tile.type}"
        if (fits.value.constant is not None and not fits.value.constant) or inner > outer:
            raise CompileError(f"the shapes do not match: {message.replace('{value}', str(index.constant or 0))}")
        starts.append(fits.apply(ops.CHECK, start, attr=ops.Fault(IndexError, message)))
    return replace(tile, shape=tuple(shape), offset=tile.offset_of(starts), absent=zero(int64))


def _broadcast(tile: Tile, shape: tuple[int, ...]) -> Tile:
    added = len(shape) - len(tile.shape)
    if added < 0 or any(own not in (1, wanted) for own, wanted in zip(tile.shape, shape[added:])):
        raise CompileError(f"the shapes do not match: {tile.shape} cannot be broadcast to {shape}")
    strides = [stride if own > 1 else zero(int64) for own, stride in zip(tile.shape, tile.strides)]
    absent = tile.absent if tile.shape[-1] == shape[-1] else zero(int64)
    return replace(tile, shape=shape, strides=(*[zero(int64)] * added, *strides), absent=absent)


def _assign(scope: Scope, view: Tree, value: Any) -> None:
    target = Tile.of(scope, view)
    if is_temporary(scope, target):
        raise CompileError("cannot assign to this: it is a copy, not a view of a tile")
    if not is_tile(value):
        element = places.conformed(value, target.dtype)
        update(target, lambda: element)
        return
    source = Tile.of(scope, value)
    require_shape(source, target.shape, "what is assigned")
    _copy_into(scope, source, target)


def _copy_into(scope: Scope, source: Tile, target: Tile) -> None:
    if source.dtype is not target.dtype and not (is_scalar(source.dtype) and is_scalar(target.dtype)):
        raise CompileError(f"the types do not match: a {source.type} cannot be assigned to a {target.type}")
    copy(unaliased(scope, source, target), target)


def _assigned(builder: Builder, value: Tree[TileType]) -> Tree:
    """A whole tile is a value, which `b = a` copies. What is known to be a view stays one."""
    tile = Tile.from_tree(builder, value)
    is_part = (made := tile.data.made_by(ops.SHARED)) and made.storage.length != tile.size
    is_rearranged = None not in [stride.constant for stride in tile.strides] and not tile.is_dense
    return value if is_part or is_rearranged else copy(replace(tile, offset=same(builder, tile.offset))).tree


MEANINGS.update({"[]": _subscript, "=": _assign, "b = a": _assigned, "len": lambda scope, a: a.type.shape[0]})


@intrinsic
def tile_view(scope: Scope, t: Any, offset: Any, shape: Any = None) -> Any:
    """Return the view that starts at ``offset`` and has a ``shape``. Without a shape, this is ``t[offset]``."""
    tile = Tile.view(scope, t)
    key = offset if isinstance(offset, tuple) else (offset,)
    if shape is None:
        return _sliced(tile, key, "tile").tree
    if any(isinstance(part, slice) for part in key):
        raise CompileError("a view takes slices or a shape, not both")
    return _part(tile, (*key, *[0] * (len(tile.shape) - len(key))), constant_shape(shape)).tree


@intrinsic
def tile_slice_indexed(scope: Scope, t: Any, indices: Any) -> Any:
    """Return ``t[indices]``, where one axis has a tile of indices. The result is a copy."""
    key = indices if isinstance(indices, tuple) else (indices,)
    if not any(map(is_tile, key)):
        raise CompileError(f"`indices` must have a tile among them, but are {describe(indices)}")
    return _gathered(scope, Tile.of(scope, t), key).tree


@intrinsic
def tile_transpose(scope: Scope, a: Any) -> Any:
    """Return the view of a tile of two dimensions in which they are swapped."""
    if len((tile := Tile.view(scope, a)).shape) != 2:
        raise CompileError(f"only a tile of two dimensions has a transpose, not a {tile.type}")
    return tile.T.tree


@intrinsic
def tile_broadcast(scope: Scope, a: Any, shape: Any) -> Any:
    """Return a view that repeats a tile along new leading axes, and along those of size 1."""
    return _broadcast(Tile.view(scope, a), constant_shape(shape)).tree


@intrinsic
def tile_reshape(scope: Scope, t: Any, shape: Any) -> Any:
    """Return a view of a contiguous tile in another shape, one size of which may be -1."""
    tile = Tile.view(scope, t)
    sizes = constant_integers(shape, "the shape of a tile")
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes = tuple(max(tile.size // -math.prod(sizes), 1) if size == -1 else size for size in sizes)
    if math.prod(constant_shape(sizes)) != tile.size:
        raise CompileError(f"the shapes do not match: {tile.shape} cannot be reshaped to {known(shape)}")
    is_dense = Expr(tile.builder, TRUE)
    for extent, stride, dense in zip(tile.shape, tile.strides, dense_strides(tile.dtype, tile.shape)):
        is_dense &= tile.builder.apply(ops.EQ, stride, dense) if extent > 1 else TRUE
    fact = "only a contiguous tile can be reshaped"
    advice = "Copy it first, with `tile_assign`."
    if is_dense.value.constant is not None and not is_dense.value.constant:
        raise CompileError(fact, advice)
    is_dense.apply(ops.CHECK, TRUE, attr=ops.Fault(ValueError, f"{fact}. {advice}"))
    return tile.reshaped(sizes).tree


@intrinsic
def tile_squeeze(scope: Scope, t: Any, axis: Any = None) -> Any:
    """Return a view without the axes of size 1, or without those among them that are named. One axis always stays."""
    tile = Tile.view(scope, t)
    dropped = [k for k, extent in enumerate(tile.shape) if extent == 1]
    if axis is not None:
        dropped = [constant_axis(k, len(tile.shape)) for k in constant_integers(axis, "the axis")]
        if any(tile.shape[k] > 1 for k in dropped):
            raise CompileError(f"only axes of size 1 can be squeezed, but the shape is {tile.shape}")
    return _sliced(tile, [0 if k in dropped else slice(None) for k in range(len(tile.shape))], "tile").tree


@intrinsic
def tile_assign(scope: Scope, dst: Any, src: Any, offset: Any = None) -> None:
    """Copy ``src`` into the part of ``dst`` that starts at ``offset``. They may overlap, and scalars are converted."""
    source = Tile.of(scope, src, "`src`")
    _copy_into(scope, source, Tile.of(scope, _part(Tile.view(scope, dst, "`dst`"), offset, source.shape).tree))


def _element(scope: Scope, a: Any, indices: Sequence[Any]) -> Any:
    if len(indices) < len(Tile.view(scope, a).shape) or any(isinstance(x, slice) or is_tile(x) for x in indices):
        raise CompileError(f"an element of a {describe(a)} needs an integer for each axis, not {describe(indices)}")
    found = places.index(scope, a, tuple(indices), scope.first_argument())
    return places.whole(found, found.type) if isinstance(found, Element) else found


def _in_order(args: Sequence[Any], named: dict[str, Any], *names: str) -> list[Any]:
    if unknown := named.keys() - {*"ijklmn", *names}:
        raise CompileError(f"there is no parameter `{min(unknown)}`")
    return [*args, *(named[name] for name in (*"ijklmn", *names) if name in named)]


@intrinsic
def tile_extract(scope: Scope, a: Any, *indices: Any, **named: Any) -> Any:
    """Return ``a[i, j, ...]``. Indices beyond the tile's own choose a part of the element."""
    return places.read(scope, _element(scope, a, tuple(_in_order(indices, named))))


@intrinsic
def tile_scatter_add(scope: Scope, a: Any, *indices_value_and_has_value: Any, **named: Any) -> None:
    """Add a value to an element, in each thread that has one: ``tile_scatter_add(a, i, j, value, has_value)``."""
    args = _in_order(indices_value_and_has_value, named, "value", "has_value", "atomic")
    ndim = len(Tile.view(scope, a).shape)
    _scatter(scope, a, args[:-1] if len(args) == ndim + 3 else args, _add_to)


@intrinsic
def tile_scatter_masked(scope: Scope, a: Any, *indices_value_and_has_value: Any, **named: Any) -> None:
    """Set an element, in each thread that has a value: ``tile_scatter_masked(a, i, j, value, has_value)``."""
    _scatter(scope, a, _in_order(indices_value_and_has_value, named, "value", "has_value"), places.write)


def _scatter(scope: Scope, a: Any, args: list[Any], write: Any) -> None:
    if len(args) != len(Tile.view(scope, a).shape) + 2:
        raise CompileError(f"a {describe(a)} takes an index for each axis, a value, and whether the thread has one")
    *indices, value, has_value = args
    when(Expr(scope.builder, scope.truth(has_value)), lambda: write(scope, _element(scope, a, tuple(indices)), value))
