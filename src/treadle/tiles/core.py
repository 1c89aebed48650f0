"""What a tile is while a kernel is compiled: a view, with a fixed shape, of a piece of its block's memory.

Every operation in this package is Python that emits `foreach` loops over such views, so each gets its derivative and
runs on every back end. Start at `Tile`.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeGuard

from treadle.errors import CompileError
from treadle.frontend.objects import NeedsBlocks, OwnSyntax, Tree, UndefinedAttribute, describe, known, structure
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import NULL, TRUE, Op, Value, const
from treadle.ir.expr import Expr
from treadle.pickles import Reduced, reduced
from treadle.types.arrays import MAX_DIMENSIONS
from treadle.types.datatypes import DataType, ElementType
from treadle.types.generics import Bindings, admits, as_type, is_concrete, is_element, type_name
from treadle.types.scalars import ScalarType, int64, is_scalar, pointer

MAX_TILE_BYTES = 256 * 1024

Shape = tuple[int, ...]
Indices = Sequence[Expr | int]

MEANINGS: dict[str, Callable[..., Any]] = {}
"""What the other modules make of syntax and of builtins that are applied to tiles."""

_NOT_SHARED = ops.Fault(RuntimeError, "the threads of a block give this tile operation different places to work on")


class TileType(OwnSyntax):
    """The leaves of a tile are its `data`, `offset`, `absent` and `strides`. Only an annotation may leave out parts."""

    storage = "register"
    """Warp's name for where a tile is kept. All are kept alike here."""

    dtype: ElementType
    shape: Shape

    def __init__(self, dtype: Any, shape: Any) -> None:
        self.dtype = dtype
        self.shape = self._shape_ = shape
        extents = [] if shape is Any else list(map(str, shape))
        self.__name__ = f"tile[{', '.join([type_name(dtype), *extents])}]"
        if is_concrete(dtype) and shape is not Any and Any not in shape:
            self._leaves_ = ((0, pointer), *[(0, int64)] * (2 + len(shape)))

    def __repr__(self) -> str:
        return self.__name__

    def __reduce__(self) -> Reduced:
        return reduced("dtype", self)

    def _admits_(self, other: DataType, bound: Bindings) -> bool:
        if not isinstance(other, TileType) or not admits(self.dtype, other.dtype, bound):
            return False
        shape = other.shape if self._shape_ is Any else self.shape
        return len(shape) == len(other.shape) and all(own in (Any, extent) for own, extent in zip(shape, other.shape))

    def subscript(self, scope: Scope, value: Tree, key: Sequence[Any], name: str) -> Any:
        return MEANINGS["[]"](scope, value, key, name)

    def attribute(self, name: str) -> Any:
        if name not in ("dtype", "shape", "ndim", "size"):
            raise UndefinedAttribute(f"a tile has no attribute `{name}`")
        return {"dtype": self.dtype, "shape": self.shape, "ndim": len(self.shape), "size": math.prod(self.shape)}[name]

    def assign(self, scope: Scope, view: Tree, value: Any) -> None:
        MEANINGS["="](scope, view, value)

    def assigned(self, builder: Builder, value: Tree) -> Tree:
        return MEANINGS["b = a"](builder, value)  # type: ignore[no-any-return]

    def update(self, scope: Scope, operator: ast.operator, target: Tree, operand: Any) -> None:
        MEANINGS["+="](scope, operator, target, operand)

    def builtin(self, name: str) -> Callable[..., Any] | None:
        return MEANINGS.get(name)

    def adjoint(self, builder: Builder, value: Tree) -> Tree:
        return Tree(self, [builder.apply(ops.GRAD_OF, value.leaves[0]), *value.leaves[1:]])


tile_type = cache(TileType)


@dataclass(frozen=True)
class Tile:
    builder: Builder
    dtype: ElementType
    shape: Shape
    data: Value
    offset: Value
    strides: tuple[Value, ...]
    absent: Value = zero(int64)  # noqa: RUF009  (Constants are immutable.)
    """How many positions at the end of the last axis stand for threads that the block lacks. They hold zeros."""
    has_gradient: bool = True

    @staticmethod
    def new(builder: Builder, dtype: ElementType, shape: Shape) -> Tile:
        """A tile in memory of its own, which is yet to be filled."""
        if (size := math.prod(shape) * dtype._size_) > MAX_TILE_BYTES:
            fact = f"a tile may take {MAX_TILE_BYTES:,} bytes, but a {tile_type(dtype, shape)} takes {size:,}"
            raise CompileError(fact, "Use smaller tiles, and more blocks or a loop.")
        return Tile.scratch(builder, dtype, shape)

    @staticmethod
    def scratch(builder: Builder, dtype: ElementType, shape: Shape) -> Tile:
        """The same for an operation's own use, which may be larger than a user's tile."""
        data, _ = builder.shared(ops.Storage(math.prod(shape), dtype._size_, tuple(dtype._leaves_)))
        return Tile(builder, dtype, shape, data, zero(int64), dense_strides(dtype, shape))

    @staticmethod
    def view(scope: Scope, thing: Any, role: str = "this argument") -> Tile:
        """A tile as one thread has it."""
        block_size(scope)
        if not is_tile(thing):
            raise CompileError(f"{role} must be a tile, not {describe(thing)}")
        return Tile.from_tree(scope.builder, thing)

    @staticmethod
    def from_tree(builder: Builder, tree: Tree[TileType]) -> Tile:
        data, offset, absent, *strides = tree.leaves
        return Tile(builder, tree.type.dtype, tree.type.shape, data, offset, tuple(strides), absent)

    @staticmethod
    def of(scope: Scope, thing: Any, role: str = "this argument") -> Tile:
        """A tile that the whole block works on."""
        tile = Tile.view(scope, thing, role)
        return replace(tile, offset=same(scope.builder, tile.offset))

    @property
    def type(self) -> TileType:
        return tile_type(self.dtype, self.shape)

    @property
    def tree(self) -> Tree[TileType]:
        return Tree(self.type, [self.data, self.offset, self.absent, *self.strides])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def grad(self) -> Tile:
        return replace(self, data=self.builder.apply(ops.GRAD_OF, self.data), has_gradient=False)

    @property
    def T(self) -> Tile:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1], absent=zero(int64))

    @property
    def is_dense(self) -> bool:
        """Whether the elements are known to follow one another, row by row."""
        pairs = zip(self.shape, self.strides, dense_strides(self.dtype, self.shape))
        return all(extent == 1 or stride is dense for extent, stride, dense in pairs)

    @property
    def is_transposed(self) -> bool:
        """Whether it is a matrix in which neighbours in a column, and not those in a row, are known to be adjacent."""
        are_adjacent = [stride.constant == self.dtype._size_ for stride in self.strides]
        return are_adjacent == [True, False] and min(self.shape) > 1

    def corner(self, shape: Shape) -> Tile:
        """The view of the first elements along each axis."""
        return replace(self, shape=shape)

    def reshaped(self, shape: Shape) -> Tile:
        """For a tile that is dense."""
        absent = self.absent if shape[-1] == self.shape[-1] else zero(int64)
        return replace(self, shape=shape, strides=dense_strides(self.dtype, shape), absent=absent)

    def like(self, dtype: ElementType | None = None) -> Tile:
        return replace(Tile.new(self.builder, dtype or self.dtype, self.shape), absent=self.absent)

    def twin(self) -> Tile:
        """A scratch tile of the same type."""
        return Tile.scratch(self.builder, self.dtype, self.shape)

    def offset_of(self, indices: Indices) -> Value:
        """The byte offset of an element. Constants are added last, so that accesses to neighbours share the rest."""
        offset = Expr(self.builder, self.offset)
        fixed = Expr(self.builder, zero(int64))
        for index, stride in zip(map(offset.like, indices), self.strides):
            if (sum_ := index.value.made_by(ops.ADD)) and sum_.operands[1].constant is not None:
                index = index.like(sum_.operands[0])
                fixed += index.like(sum_.operands[1]) * stride
            offset += index * stride
        return (offset + fixed).value

    def is_present(self, last: Expr) -> Value:
        """Whether a position along the last axis stands for a thread that is there."""
        absent = Expr(self.builder, self.absent)
        return (absent.apply(ops.EQ, 0) | (last < self.shape[-1] - absent)).value

    def access(
        self, op: Op, indices: Indices, fields: Sequence[int], values: Values = (), types: Sequence[ScalarType] = ()
    ) -> Values:
        grad = self.builder.apply(ops.GRAD_OF, self.data) if self.has_gradient else NULL
        return self.builder.effect(op, (self.data, grad, self.offset_of(indices), *values), tuple(fields), types)

    def load(self, indices: Indices) -> Tree[ElementType]:
        fields, types = zip(*self.dtype._leaves_)
        return Tree(self.dtype, self.access(ops.LOAD, indices, fields, (), types))

    def store(self, indices: Indices, values: Values, op: Op = ops.STORE) -> None:
        self.access(op, indices, [at for at, _ in self.dtype._leaves_], values)

    # For tiles of scalars

    @property
    def scalar_type(self) -> ScalarType:
        assert is_scalar(self.dtype)
        return self.dtype

    def __getitem__(self, indices: Any) -> Expr:
        return Expr(self.builder, self.load(indices if isinstance(indices, tuple) else [indices]).leaves[0])

    def __setitem__(self, indices: Any, value: Expr) -> None:
        self.store(indices if isinstance(indices, tuple) else [indices], [value.value])

    def adjacent(self, indices: Indices, count: int) -> list[Expr]:
        """An element and those after it in memory, in one access, so that a back end can transpose in registers."""
        fields = [k * self.dtype._size_ for k in range(count)]
        return [Expr(self.builder, x) for x in self.access(ops.LOAD, indices, fields, (), [self.scalar_type] * count)]

    def store_adjacent(self, indices: Indices, values: Sequence[Expr]) -> None:
        self.access(ops.STORE, indices, [k * self.dtype._size_ for k in range(len(values))], [x.value for x in values])


def foreach(builder: Builder, shape: Shape, body: Callable[..., Values | None]) -> Values:
    """Run `body(*indices)` for each index, and return the sums of what it returns."""

    def run(_: Value, *indices: Value) -> Values:
        return body(*(Expr(builder, index) for index in indices)) or ()

    return builder.foreach(ops.IterationSpace(shape), run)


def repeat(builder: Builder, count: Expr | int, body: Callable[..., Values | None], initial: Values = ()) -> Values:
    """Run `body(iteration, *carried)`, which returns what it carries on, a number of times."""

    def run(iteration: Value, *carried: Value) -> Values:
        return [TRUE, *(body(Expr(builder, iteration), *carried) or ())]

    return builder.loop(count.value if isinstance(count, Expr) else const(int64, count), initial, run)[1:]


def when(condition: Expr, body: Callable[[], Any]) -> None:
    condition.builder.branch(condition.value, lambda: (body(), ())[1])


def either(condition: Expr, then: Callable[[], Values], otherwise: Values) -> Values:
    return condition.builder.branch(condition.value, then, lambda: otherwise)


def same(builder: Builder, value: Value) -> Value:
    return builder.apply(ops.SAME, value, attr=_NOT_SHARED)


def dense_strides(dtype: ElementType, shape: Shape) -> tuple[Value, ...]:
    return tuple(const(int64, dtype._size_ * math.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def is_tile(thing: object) -> TypeGuard[Tree[TileType]]:
    return isinstance(structure(thing), TileType)


def block_size(scope: Scope) -> int:
    if scope.compilation.block_dim is None:
        raise NeedsBlocks("tiles and blocks exist only in a kernel that `launch` or `launch_tiled` runs")
    return scope.compilation.block_dim


def constant_integers(thing: Any, role: str) -> tuple[int, ...]:
    value = known(thing, role)
    numbers = tuple(value) if hasattr(value, "__len__") and not isinstance(value, str) else (value,)
    if not all(hasattr(number, "__index__") and not isinstance(number, bool) for number in numbers):
        raise CompileError(f"{role} must be made of integers, but is {describe(thing)}")
    return tuple(map(int, numbers))


def constant_shape(thing: Any) -> Shape:
    shape = constant_integers(thing, "the shape of a tile")
    if not 1 <= len(shape) <= MAX_DIMENSIONS or min(shape) < 1:
        raise CompileError(f"a tile has 1 to {MAX_DIMENSIONS} dimensions, each of 1 or more, so {shape} is not a shape")
    return shape


def constant_axis(thing: Any, ndim: int) -> int:
    axis, *others = constant_integers(thing, "the axis") or [ndim]
    if others or not -ndim <= axis < ndim:
        dimensions = "1 dimension" if ndim == 1 else f"{ndim} dimensions"
        raise CompileError(f"a tile of {dimensions} has no axis {known(thing)}")
    return axis % ndim


def option(thing: Any, name: str, *choices: Any) -> Any:
    if (value := known(thing, f"`{name}`")) not in choices:
        raise CompileError(f"`{name}` must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def element_type(dtype: Any) -> ElementType:
    if not is_element(element := as_type(dtype)):
        raise CompileError(f"a tile cannot have elements of {type_name(dtype)}")
    return element


def require_shape(tile: Tile, shape: Shape, role: str) -> None:
    if tile.shape != shape:
        raise CompileError(f"the shapes do not match: {role} must have the shape {shape}, but has {tile.shape}")
