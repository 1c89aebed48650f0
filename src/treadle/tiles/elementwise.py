"""Operations that treat each element alone: copies, maps and operators."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from treadle.errors import CompileError
from treadle.frontend import operators
from treadle.frontend.calls import call
from treadle.frontend.objects import Tree, describe, leaves, structure, typed, zeros
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import Block, Value
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.tiles.core import MEANINGS, Shape, Tile, element_type, foreach, is_tile, require_shape
from treadle.types.composites import scalar_of
from treadle.types.datatypes import DataType, ElementType
from treadle.types.functions import BUILTINS, intrinsic
from treadle.types.generics import is_element, type_name
from treadle.types.scalars import int64, is_scalar
from treadle.types.structs import is_struct

LANES = 8
"""A run of this many elements fills a vector."""
TRANSPOSED_AT_ONCE = 4


def fill(builder: Builder, dtype: ElementType, shape: Shape, element: Callable[..., Sequence[Value]]) -> Tile:
    """A new tile. `element(*indices)` gives the scalars of each element."""
    result = Tile.new(builder, dtype, shape)
    foreach(builder, shape, lambda *at: result.store(at, element(*at)))
    return result


def update(target: Tile, function: Callable[..., Tree], *sources: Tile) -> Tile:
    """Set each element of `target` to a function of the elements of `sources` at the same position."""
    builder = target.builder

    def body(*at: Expr) -> None:
        def compute() -> Sequence[Value]:
            return function(*(source.load(at) for source in sources)).leaves

        target.store(at, builder.branch(target.is_present(at[-1]), compute, lambda: zeros(target.dtype).leaves))

    foreach(builder, target.shape, body)
    return target


def mapped(function: Callable[..., Any], *sources: Tile) -> Tile:
    """A new tile, of whatever type the function returns."""
    builder = sources[0].builder
    for source in sources:
        require_shape(source, sources[0].shape, "each tile")
    arguments = [Tree(source.dtype, [Value(dtype) for _, dtype in source.dtype._leaves_]) for source in sources]
    with builder.nested(leaves(tuple(arguments))) as block:
        result = typed(function(*arguments))
    if not isinstance(result, Tree) or not is_element(result.type):
        raise CompileError(f"a tile cannot hold what this function returns: {describe(result)}")
    body = Block(block.params, block.body, result.leaves)
    absent = reduce(partial(builder.apply, ops.MAX), dict.fromkeys(source.absent for source in sources))
    target = replace(sources[0].like(result.type), absent=absent)
    by_rows = [copy(tile) if tile.is_transposed and _has_groups_of_rows(tile) else tile for tile in sources]
    return update(
        target, lambda *elements: Tree(result.type, Rewriter(builder).inline(body, leaves(elements))), *by_rows
    )


def copy(source: Tile, target: Tile | None = None) -> Tile:
    """Copy a tile, converting its scalars, into a new tile or one that it does not overlap."""
    builder = source.builder
    into = target or source.like()

    def converted(element: Tree) -> Tree:
        return Tree(into.dtype, [builder.cast(x, dtype) for x, (_, dtype) in zip(element.leaves, into.dtype._leaves_)])

    def plainly() -> Sequence[Value]:
        update(replace(into, absent=zero(int64)), converted, source)
        return ()

    def down_columns(group: Expr, column: Expr) -> None:
        first = group * TRANSPOSED_AT_ONCE
        for k, value in enumerate(source.adjacent((first, column), TRANSPOSED_AT_ONCE)):
            into[first + k, column] = value.cast(into.scalar_type)

    if _has_groups_of_rows(source):
        is_transposed = Expr(builder, source.strides[0]).apply(ops.EQ, source.dtype._size_).value
        shape = (source.shape[0] // TRANSPOSED_AT_ONCE, source.shape[1])
        builder.branch(is_transposed, lambda: foreach(builder, shape, down_columns), plainly)
    else:
        plainly()
    return into


def _has_groups_of_rows(tile: Tile) -> bool:
    if len(tile.shape) != 2 or not is_scalar(tile.dtype):
        return False
    return tile.shape[0] % TRANSPOSED_AT_ONCE == 0 and tile.shape[1] >= TRANSPOSED_AT_ONCE


def flat(tile: Tile) -> Tile:
    """The elements in one dimension, row by row. This is a copy unless they are known to lie that way."""
    return tile if len(tile.shape) == 1 else (tile if tile.is_dense else copy(tile)).reshaped((tile.size,))


def is_temporary(scope: Scope, tile: Tile) -> bool:
    """Whether a tile is the result of an expression, in memory that no variable holds."""
    is_held = any(tile.data in leaves(variable) for variable in scope.variables.values())
    return tile.data.made_by(ops.SHARED) is not None and not is_held


def unaliased(scope: Scope, source: Tile, target: Tile) -> Tile:
    """`source`, or a copy of it if writing to `target` might change it."""
    are_known = source.data.made_by(ops.SHARED) and target.data.made_by(ops.SHARED)
    return source if source.data is not target.data and (are_known or is_temporary(scope, source)) else copy(source)


def summed_leaves(dtype: DataType, start: int = 0) -> Iterator[int]:
    """The positions of the scalars that adding changes. In a struct, truth values, small integers and arrays stay."""
    if not is_struct(dtype):
        yield from range(start, start + len(dtype._leaves_))
        return
    for field in dtype._fields_.values():
        scalar = scalar_of(field.type)
        if is_struct(field.type) or (is_scalar(scalar) and (scalar.kind == "f" or scalar.bits >= 32)):
            yield from summed_leaves(field.type, start + field.leaves.start)


def apply(scope: Scope, function: Any, *args: Any) -> Any:
    """Call a function on elements. `add`, `sub` and `neg` work on structs too, field by field."""
    op = next((op for op in (ops.ADD, ops.SUB, ops.NEG) if function is BUILTINS[op.name]), None)
    if op is None or not is_struct(dtype := structure(args[0])) or structure(args) != (dtype,) * (op.arity or 0):
        return call(scope, function, args)
    result = list(args[0].leaves)
    for position in summed_leaves(dtype):
        result[position] = scope.builder.apply(op, *(arg.leaves[position] for arg in args))
    return Tree(dtype, result)


def _over_elements(scope: Scope, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, ...]:
    """A function of the elements of the tiles among `args`, followed by those tiles. The others are passed whole."""

    def on_elements(*elements: Tree) -> Any:
        remaining = iter(elements)
        return function(*(next(remaining) if is_tile(arg) else arg for arg in args))

    return on_elements, *(Tile.of(scope, arg) for arg in args if is_tile(arg))


@intrinsic
def tile_map(scope: Scope, op: Any, a: Any, *args: Any, **named: Any) -> Any:
    """Apply a function to each element of one or more tiles of one shape. Other arguments go with every element."""
    Tile.view(scope, a, "the first argument after the function")
    if named.keys() - {"b"}:
        raise CompileError(f"`tile_map` has no parameter `{min(named.keys() - {'b'})}`")
    return mapped(*_over_elements(scope, partial(apply, scope, op), [a, *args, *named.values()])).tree


@intrinsic
def tile_astype(scope: Scope, t: Any, dtype: Any) -> Any:
    """Return a copy of a tile of scalars, converted to another scalar type."""
    source = Tile.of(scope, t)
    dtype = element_type(dtype)
    if not is_scalar(source.dtype) or not is_scalar(dtype):
        raise CompileError(f"`tile_astype` converts between scalar types, not from {describe(t)} to {type_name(dtype)}")
    return copy(source, source.like(dtype)).tree


@intrinsic
def tile_axpy(scope: Scope, alpha: Any, src: Any, dest: Any) -> None:
    """Add ``alpha * src`` to ``dest``, in place."""
    Tile.view(scope, src, "`src`")
    _in_place(scope, lambda y, x: _binary(scope, ast.Add(), y, _binary(scope, ast.Mult(), x, alpha)), dest, src)


def _binary(scope: Scope, operator: ast.operator, left: Any, right: Any) -> Any:
    name = operators.BINARY[type(operator)][1]
    if is_struct(structure(left)) and name in ("add", "sub") and not operators.users_operator(scope, name, left, right):
        return apply(scope, BUILTINS[name], left, right)
    return operators.binary(scope, operator, left, right)


def _operator(operator: ast.operator, scope: Scope, left: Any, right: Any) -> Tree:
    return mapped(*_over_elements(scope, partial(_binary, scope, operator), [left, right])).tree


def _in_place(scope: Scope, function: Callable[..., Any], target: Any, operand: Any) -> None:
    tile = Tile.of(scope, target, "what is changed in place")
    if is_tile(operand):
        require_shape(source := Tile.of(scope, operand), tile.shape, "the operand")
        operand = operand if leaves(operand) == leaves(target) else unaliased(scope, source, tile).tree
    on_elements, *sources = _over_elements(scope, function, [target, operand])

    def checked(*elements: Tree) -> Tree:
        if structure(result := typed(on_elements(*elements))) is not tile.dtype:
            raise CompileError(f"the result is a {describe(result)}, which cannot be kept in a {describe(target)}")
        return result  # type: ignore[no-any-return]

    update(tile, checked, *sources)


def _augmented(scope: Scope, operator: ast.operator, target: Tree, operand: Any) -> None:
    if isinstance(operator, ast.MatMult):
        return MEANINGS["="](scope, target, MEANINGS["matmul"](scope, target, operand))  # type: ignore[no-any-return]
    _in_place(scope, partial(_binary, scope, operator), target, operand)


def _unary(name: str, scope: Scope, operand: Any) -> Tree:
    return mapped(partial(apply, scope, BUILTINS[name]), Tile.of(scope, operand)).tree


MEANINGS["+="] = _augmented
MEANINGS.update({name: partial(_unary, name) for _, name in operators.UNARY.values()})
MEANINGS.update({name: partial(_operator, kind()) for kind, (_, name) in operators.BINARY.items() if name != "matmul"})
