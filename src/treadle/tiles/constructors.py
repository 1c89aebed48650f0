"""New tiles: filled, counted, random, and made of the threads' own values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from treadle.errors import CompileError
from treadle.frontend.calls import call
from treadle.frontend.memory import index_value
from treadle.frontend.objects import Rounded, Tree, describe, is_literal, known, scalar, structure, typed, zeros
from treadle.frontend.places import conformed
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import const
from treadle.ir.expr import Expr
from treadle.library.random import pcg_hash
from treadle.tiles.core import Tile, block_size, constant_shape, element_type, foreach, option, same
from treadle.types.composites import Matrix, Quaternion, Vector, is_composite, matrix, scalar_of, vector
from treadle.types.datatypes import ElementType
from treadle.types.functions import BUILTINS, intrinsic
from treadle.types.generics import type_name
from treadle.types.scalars import ScalarType, float32, float64, int32, int64, is_scalar, uint32


def _filled(scope: Scope, shape: Any, dtype: ElementType, storage: Any, element: Callable[[Any], Values]) -> Tree:
    """`element(k)` gives the scalars of the element at each position, counted row by row."""
    block_size(scope)
    option(storage, "storage", "register", "shared")
    result = Tile.new(scope.builder, dtype, constant_shape(shape))
    steps = [math.prod(result.shape[axis + 1 :]) for axis in range(len(result.shape))]
    foreach(scope.builder, result.shape, lambda *at: result.store(at, element(sum(map(operator.mul, at, steps)))))
    return result.tree


@intrinsic
def tile_zeros(scope: Scope, shape: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """Return a tile of zeros."""
    return _filled(scope, shape, element_type(dtype), storage, lambda k: zeros(element_type(dtype)).leaves)


@intrinsic
def tile_empty(scope: Scope, shape: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """Return a tile that is to be filled. It holds zeros."""
    return tile_zeros.func(scope, shape, dtype, storage)


@intrinsic
def tile_ones(scope: Scope, shape: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """Return a tile in which every component of every element is 1. Of a quaternion only the first is."""
    dtype = element_type(dtype)
    if not is_scalar(scalar_of(dtype)):
        raise CompileError(f"there is no 1 of {type_name(dtype)}", "Use `tile_full`.")
    ones = [const(leaf, int(at == 0 or not issubclass(dtype, Quaternion))) for at, leaf in dtype._leaves_]
    return _filled(scope, shape, dtype, storage, lambda k: ones)


@intrinsic
def tile_full(scope: Scope, shape: Any, value: Any, dtype: Any = None, storage: Any = "register") -> Any:
    """Return a tile in which every element is ``value``. A scalar is converted to ``dtype``."""
    dtype = element_type(structure(typed(value)) if dtype is None else dtype)
    is_number = is_literal(value) or is_scalar(structure(value))
    element = call(scope, dtype, [value]) if is_number and is_scalar(scalar_of(dtype)) else conformed(value, dtype)
    return _filled(scope, shape, dtype, storage, lambda k: element.leaves)


@intrinsic
def tile_arange(scope: Scope, *args: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """Return the numbers from a start up to a stop, in steps, all known at compile time. They are floats by default."""
    dtype = element_type(dtype)
    if not is_scalar(dtype) or dtype.kind == "b" or not 1 <= len(args) <= 3:
        raise CompileError("`tile_arange` takes a stop, or a start, a stop and maybe a step, and makes numbers")
    bounds = [_as_bound(arg, dtype) for arg in args]
    if len(bounds) == 1:
        bounds.insert(0, 0)
    start, stop, step = [*bounds, 1][:3]
    if step == 0 or (steps := (Fraction(stop) - Fraction(start)) / Fraction(step)) <= 0:
        raise CompileError(f"there are no numbers from {start} up to {stop} in steps of {step}")
    # Bounds such as 0.3 and 0.1 are rounded, so their quotient counts only to the precision that they have.
    rounding = float64 if dtype is float64 else float32
    count = max(1, math.ceil(rounding.convert(float(steps)) if dtype.kind == "f" and steps < 2**24 else steps))
    wide = float64 if dtype.kind == "f" else dtype
    return _filled(scope, count, dtype, storage, lambda k: [(k.cast(wide) * step + start).cast(dtype).value])


def _as_bound(bound: Any, dtype: ScalarType) -> Any:
    number = bound.literal if isinstance(bound, Rounded) else known(bound, "a bound of `tile_arange`")
    if type(number) not in (int, float):
        raise CompileError(f"a bound of `tile_arange` must be a number, not {describe(bound)}")
    is_wide_integer = type(number) is int and dtype is float32 and abs(number) < 2**63
    exact = float(np.int64(number).astype(np.float32)) if is_wide_integer else None  # Round once, not twice.
    exact = exact or (dtype.convert(number) if math.isfinite(number) else number)
    if not math.isfinite(exact) or (dtype.kind != "f" and exact != number):
        raise CompileError(f"the bound {number} of `tile_arange` is not a finite {type_name(dtype)}")
    return exact


def _random(scope: Scope, name: str, dtype: ScalarType, shape: Any, rng: Any, bounds: list[Any], storage: Any) -> Tree:
    if isinstance(bounds[0], str):  # Without bounds, `storage` may come third.
        bounds, storage = [None, bounds[1]], bounds[0]
    if bounds.count(None) == 1:
        raise CompileError(f"`tile_{name}` takes both `min` and `max`, or neither")
    seed = conformed(rng, uint32).leaves[0]
    bounds = [conformed(bound, dtype) for bound in bounds if bound is not None]
    if None not in (ends := [bound.leaves[0].constant for bound in bounds]) and ends and not ends[0] < ends[1]:
        raise CompileError(f"`min` must be less than `max`, but they are {ends[0]} and {ends[1]}")

    def draw(k: Expr) -> Values:
        state = call(scope, pcg_hash, [scalar((k.cast(uint32) + seed).value)])
        return call(scope, BUILTINS[name], [state, *bounds]).leaves  # type: ignore[no-any-return]

    return _filled(scope, shape, dtype, storage, draw)


@intrinsic
def tile_randi(scope: Scope, shape: Any, rng: Any, min: Any = None, max: Any = None, storage: Any = "register") -> Any:
    """Return random integers: any, or from ``min`` up to but not including ``max``. ``rng`` does not advance."""
    return _random(scope, "randi", int32, shape, rng, [min, max], storage)


@intrinsic
def tile_randf(scope: Scope, shape: Any, rng: Any, min: Any = None, max: Any = None, storage: Any = "register") -> Any:
    """Return random floats from [0, 1), or from ``min`` to ``max``. ``rng`` does not advance."""
    return _random(scope, "randf", float32, shape, rng, [min, max], storage)


# Between threads and tiles


def lane(scope: Scope) -> Expr:
    return Expr(scope.builder, scope.builder.apply(ops.LANE))


def threads_present(scope: Scope) -> Expr:
    return block_size(scope) - Expr(scope.builder, scope.builder.apply(ops.ABSENT))


def from_threads(scope: Scope, value: Tree[ElementType], parts: tuple[int, ...] = ()) -> Tile:
    """A tile with each thread's value at its lane, or its components along leading axes of the shape `parts`."""
    builder = scope.builder
    size = block_size(scope)
    dtype = value.type.dtype if parts and is_composite(value.type) else value.type
    rows = math.prod(parts)
    absent = Expr(builder, builder.apply(ops.ABSENT))
    result = replace(Tile.new(builder, dtype, (rows, size)), absent=absent.value)
    blank = zeros(dtype).leaves
    builder.branch((absent > 0).value, lambda: foreach(builder, result.shape, lambda *at: result.store(at, blank)))
    for row in range(rows):
        result.store((row, lane(scope)), value.leaves[row * len(blank) :][: len(blank)])
    return result.reshaped((*parts, size))


@intrinsic
def block_dim(scope: Scope) -> Any:
    """Return the number of threads in a block. It is known at compile time."""
    return scalar(const(int32, block_size(scope)))


@intrinsic
def tile(scope: Scope, x: Any, preserve_type: Any = False) -> Any:
    """Return a tile with one value from each thread, along its last axis.

    The components of a vector or a matrix go along axes before that, unless ``preserve_type`` is true.
    """
    value = typed(x)
    dtype = element_type(structure(value))
    if not option(preserve_type, "preserve_type", True, False) and issubclass(dtype, Vector | Matrix):
        return from_threads(scope, value, dtype._shape_).tree
    return from_threads(scope, value).tree


@intrinsic
def untile(scope: Scope, a: Any) -> Any:
    """Return this thread's part of a tile whose last axis has ``block_dim`` elements: the inverse of `tile`."""
    source = Tile.of(scope, a)
    *parts, last = source.shape
    if last != block_size(scope):
        raise CompileError(
            f"the last axis of a {describe(a)} does not match the {block_size(scope)} threads of a block"
        )
    if len(parts) > 2 or (parts and not is_scalar(source.dtype)):
        raise CompileError(f"a thread's part of a {describe(a)} is neither an element, a vector nor a matrix")
    dtype = source.dtype
    if parts:
        dtype = matrix(tuple(parts), dtype) if parts[1:] else vector(parts[0], dtype)
    return Tree(dtype, [leaf for at in np.ndindex(*parts) for leaf in source.load((*at, lane(scope))).leaves])


@intrinsic
def tile_from_thread(scope: Scope, shape: Any, value: Any, thread_idx: Any, storage: Any = "register") -> Any:
    """Return a tile in which every element is the ``value`` of one thread of the block."""
    builder = scope.builder
    dtype = element_type(structure(typed(value)))
    values = from_threads(scope, typed(value))
    chosen = Expr(builder, same(builder, index_value(thread_idx))).cast(int64)
    fault = ops.Fault(IndexError, "the block has no thread {value}")
    element = values.load([((chosen >= 0) & (chosen < threads_present(scope))).apply(ops.CHECK, chosen, attr=fault)])
    return _filled(scope, shape, dtype, storage, lambda k: element.leaves)
