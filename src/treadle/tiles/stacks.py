"""A stack that the threads of a block share. They push and pop in the order of their lanes, on every device."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.objects import Tree, describe, known, scalar, structure, zeros
from treadle.frontend.places import conformed
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import zero
from treadle.ir.core import Value
from treadle.ir.expr import Expr
from treadle.tiles.constructors import from_threads, lane, threads_present
from treadle.tiles.core import Tile, block_size, constant_integers, dense_strides, either, element_type, foreach, when
from treadle.tiles.elementwise import fill
from treadle.tiles.reductions import scan
from treadle.types.datatypes import DataType, ElementType
from treadle.types.functions import intrinsic
from treadle.types.generics import Bindings, admits, is_concrete, type_name
from treadle.types.layout import TransientType
from treadle.types.scalars import int32, int64, pointer


class StackType(TransientType):
    """The leaves of a stack are the `data` of its items and of its count."""

    dtype: ElementType
    capacity: int

    def __init__(self, dtype: Any, capacity: Any) -> None:
        self.dtype, self.capacity = dtype, capacity
        self.__name__ = f"tile_stack[{type_name(dtype)}, {capacity}]"
        if is_concrete(dtype) and capacity is not Any:
            self._leaves_ = ((0, pointer), (0, pointer))

    def _admits_(self, other: DataType, bound: Bindings) -> bool:
        return (
            isinstance(other, StackType)
            and self.capacity in (Any, other.capacity)
            and admits(self.dtype, other.dtype, bound)
        )


stack_type = cache(StackType)


def _parts(scope: Scope, stack: Any) -> tuple[Tile, Tile]:
    if not isinstance(dtype := structure(stack), StackType):
        raise CompileError(f"this takes what `tile_stack` returns, not {describe(stack)}")

    def row(element: ElementType, size: int, data: Value) -> Tile:
        return Tile(scope.builder, element, (size,), data, zero(int64), dense_strides(element, (size,)))

    items, count = stack.leaves
    return row(dtype.dtype, dtype.capacity, items), row(int32, 1, count)


def _set(count: Tile, value: Expr) -> None:
    foreach(count.builder, (1,), lambda k: count.store([k], [value.value]))


@intrinsic
def tile_stack(scope: Scope, capacity: Any, dtype: Any) -> Any:
    """Return an empty stack for the threads of this block."""
    block_size(scope)
    shape = constant_integers(capacity, "the capacity")
    element = element_type(dtype)
    if len(shape) != 1 or shape[0] < 1:
        raise CompileError(f"the capacity of a stack must be one integer above 0, not {known(capacity)}")
    items = fill(scope.builder, element, shape, lambda k: zeros(element).leaves)
    count = fill(scope.builder, int32, (1,), lambda k: [zero(int32)])
    return Tree(stack_type(element, shape[0]), [items.data, count.data])


@intrinsic
def tile_stack_push(scope: Scope, s: Any, value: Any, has_value: Any) -> Any:
    """Push the value of each thread that has one. Return its slot, or -1 if it has none or the stack is full."""
    items, count = _parts(scope, s)
    has = Expr(scope.builder, scope.truth(has_value))
    element = conformed(value, items.dtype)
    ranks = scan(replace(from_threads(scope, scalar(has.cast(int32).value)), absent=zero(int64)), ops.ADD)
    before = count[0]
    slot = before + ranks[lane(scope)] - 1
    fits = has & (slot < items.size)
    when(fits, lambda: items.store([slot.cast(int64)], element.leaves))
    _set(count, (before + ranks[ranks.size - 1]).apply(ops.MIN, items.size))
    return scalar(fits.where(slot, -1).value)


@intrinsic
def tile_stack_pop(scope: Scope, s: Any) -> Any:
    """Pop an item for each thread. Return it and its slot, or zeros and -1 to a thread for which none is left."""
    items, count = _parts(scope, s)
    before = count[0]
    slot = (before - 1 - lane(scope).cast(int32)).apply(ops.MAX, -1)
    item = either(slot >= 0, lambda: items.load([slot.cast(int64)]).leaves, zeros(items.dtype).leaves)
    _set(count, (before - threads_present(scope).cast(int32)).apply(ops.MAX, 0))
    return Tree(items.dtype, item), scalar(slot.value)


@intrinsic
def tile_stack_clear(scope: Scope, s: Any) -> None:
    """Empty a stack."""
    _set(_parts(scope, s)[1], Expr(scope.builder, zero(int32)))


@intrinsic
def tile_stack_count(scope: Scope, s: Any) -> Any:
    """Return the number of items on a stack. Any thread may ask by itself."""
    return _parts(scope, s)[1].load([0])
