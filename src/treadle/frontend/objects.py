"""What expressions evaluate to while a kernel is compiled.

A `Tree` is a run-time value. Everything else is known at compile time and stands for itself: a type, a function, a
string, or a literal, which is a Python number that takes its type from where it is used. Tuples may mix them all.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeGuard, TypeVar, cast

import numpy as np

from treadle.errors import CompileError
from treadle.ir.core import Value, const
from treadle.types import scalars
from treadle.types.arrays import ArrayLikeType
from treadle.types.composites import CompositeType, is_composite
from treadle.types.datatypes import D, DataType, StoredType
from treadle.types.generics import type_name
from treadle.types.layout import TransientType
from treadle.types.scalars import ScalarType, is_scalar
from treadle.types.structs import StructType, array_fields
from treadle.types.values import to_leaves, type_of

if TYPE_CHECKING:
    import ast

    import typing_extensions

    from treadle.frontend.scope import Scope
    from treadle.ir.builder import Builder

    T = typing_extensions.TypeVar("T", bound=DataType, default=DataType, covariant=True)
else:
    T = TypeVar("T", covariant=True)  # Defaults came with Python 3.13.


class Tree(Generic[T]):
    """An immutable value of any kernel type, as the list of its scalars."""

    __slots__ = ("leaves", "type")

    def __init__(self, dtype: T, leaves: Sequence[Value]) -> None:
        self.type = dtype
        self.leaves = leaves

    def field(self, name: str) -> Tree[StoredType]:
        dtype, _, positions = cast("StructType | ArrayLikeType", self.type)._fields_[name]
        return Tree(dtype, self.leaves[positions.start : positions.stop])


class ThreadIndex(Tree[ScalarType]):
    """What `tid()` returns: the index along the first axis, which also unpacks into one index for each axis."""


class Shape(Tree[CompositeType]):
    """What `array.shape` is: a vector of sizes, in which the axes that the array lacks read as 0."""


class Rounded(Tree):
    """A variable that was set to a float literal. A conversion starts from the literal, and so keeps its digits."""

    def __init__(self, tree: Tree, literal: float) -> None:
        super().__init__(tree.type, tree.leaves)
        self.literal = literal


class Folded(Rounded):
    """The result of arithmetic on literals. It takes another type of its kind where its use asks for one."""


class OwnSyntax(TransientType, ABC):
    """A type from outside the front end that gives its own meaning to what is done with its values, as tiles do."""

    @abstractmethod
    def subscript(self, scope: Scope, value: Tree, key: Sequence[Any], name: str) -> Any: ...

    @abstractmethod
    def attribute(self, name: str) -> Any: ...

    @abstractmethod
    def assign(self, scope: Scope, view: Tree, value: Any) -> None:
        """`view = value`, where the view is a subscript."""

    @abstractmethod
    def assigned(self, builder: Builder, value: Tree) -> Tree:
        """What `b` is after `b = a`."""

    @abstractmethod
    def update(self, scope: Scope, operator: ast.operator, target: Tree, operand: Any) -> None:
        """`target += operand`, and its like."""

    @abstractmethod
    def builtin(self, name: str) -> Callable[..., Any] | None:
        """The intrinsic, if any, that stands for a builtin or an operator which is given such a value."""

    @abstractmethod
    def adjoint(self, builder: Builder, value: Tree) -> Tree:
        """`adjoint[value]`, in a custom gradient."""


@dataclass(frozen=True)
class Range:
    start: Value
    stop: Value
    step: Value


@dataclass(frozen=True)
class RangeOf:
    """In a structure, a range of integers of one type."""

    dtype: ScalarType


@dataclass(frozen=True, eq=False)
class Fixed:
    """In a structure, a part that is known at compile time."""

    content: Any

    def _key(self) -> object:
        content = self.content
        if isinstance(content, float):
            return type(content), content.hex()  # As numbers, 0.0 equals -0.0 and a NaN equals nothing.
        return (type(content), content) if isinstance(content, int | str) else id(content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class NotConstant(CompileError):
    """Something must be known at compile time, and is not. Unrolling an enclosing loop may make it so."""


class NeedsBlocks(CompileError):
    """Code depends on the number of threads in a block, and is being compiled without one."""


class UndefinedName(CompileError, KeyError):
    """A name that is neither a variable, nor defined around the function, nor a builtin."""


class UndefinedAttribute(CompileError, AttributeError):
    """An attribute that a value, a type or a module does not have."""


def scalar(value: Value) -> Tree[ScalarType]:
    return Tree(value.type, (value,))


def zeros(dtype: D) -> Tree[D]:
    return Tree(dtype, [const(leaf, 0) for _, leaf in dtype._leaves_])


def is_scalar_value(thing: object) -> TypeGuard[Tree[ScalarType]]:
    return isinstance(thing, Tree) and is_scalar(thing.type)


def is_composite_value(thing: object) -> TypeGuard[Tree[CompositeType]]:
    return isinstance(thing, Tree) and is_composite(thing.type)


def is_literal(thing: Any) -> bool:
    return type(thing) in (bool, int, float)


def fits(literal: bool | int | float, dtype: object) -> TypeGuard[ScalarType]:
    """Whether a literal can take a type without being written as a conversion."""
    if not is_scalar(dtype):
        return False
    return dtype.kind in ("b" if isinstance(literal, bool) else "f" if isinstance(literal, float) else "fiu")


def adapts(folded: Folded, dtype: object) -> bool:
    """Whether it can take another type. An integer stays one, since `1 / 2` is 0."""
    kinds = "f" if isinstance(folded.literal, float) else "iu"
    return is_scalar(dtype) and dtype is not folded.type and dtype.kind in kinds


def default_type(literal: bool | int | float) -> ScalarType:
    if type(literal) is not int:
        return scalars.PYTHON_TYPES[type(literal)]
    for dtype in (scalars.int32, scalars.int64, scalars.uint64):
        if dtype.convert(literal) == literal:
            return dtype
    raise CompileError(f"the integer {literal} does not fit in 64 bits")


def typed(thing: Any, wanted: Any = None) -> Any:
    """Give literals the `wanted` type or structure if they fit it, and their default types otherwise."""
    if is_literal(thing):
        return scalar(const(wanted if fits(thing, wanted) else default_type(thing), thing))
    if isinstance(thing, Folded) and adapts(thing, wanted):
        return scalar(const(wanted, thing.literal))
    if isinstance(thing, tuple):
        parts = wanted if isinstance(wanted, tuple) and len(wanted) == len(thing) else [None] * len(thing)
        return tuple(map(typed, thing, parts))
    return Tree(thing.type, thing.leaves) if isinstance(thing, ThreadIndex) else thing


def captured(thing: Any) -> Any:
    """What a Python object from around a kernel is inside it."""
    if isinstance(thing, enum.Enum):
        thing = thing.value
    if isinstance(thing, float):
        return float(thing)
    if isinstance(thing, int) and not isinstance(thing, bool):
        return int(thing)
    if is_literal(thing) or isinstance(thing, Tree):
        return thing
    if isinstance(thing, tuple):
        return tuple(map(captured, thing))
    if (dtype := type_of(thing)) is None:
        return thing
    if any(array_fields(dtype)):
        raise CompileError("a kernel cannot capture an array", "Pass it as an argument.")
    numbers = to_leaves(thing.item() if isinstance(thing, np.generic) else thing, dtype)
    return Tree(dtype, [const(leaf, number) for (_, leaf), number in zip(dtype._leaves_, numbers)])


def known(thing: Any, role: str = "this value") -> Any:
    """The Python object that `thing` is at compile time."""
    if isinstance(thing, tuple):
        return tuple(known(part, role) for part in thing)
    if not isinstance(thing, Tree):
        return thing
    numbers = [leaf.constant for leaf in thing.leaves]
    if None not in numbers:
        if is_scalar(thing.type):
            return numbers[0]
        if is_composite(thing.type):
            return thing.type(*numbers)
    raise NotConstant(f"{role} must be known at compile time")


def structure(thing: Any) -> Any:
    """Everything about `thing` but its run-time scalars."""
    if isinstance(thing, Tree):
        return thing.type
    if isinstance(thing, Range):
        return RangeOf(thing.start.type)
    return tuple(map(structure, thing)) if isinstance(thing, tuple) else Fixed(thing)


def leaves(thing: Any) -> list[Value]:
    if isinstance(thing, Tree):
        return list(thing.leaves)
    if isinstance(thing, Range):
        return [thing.start, thing.stop, thing.step]
    return [leaf for part in thing for leaf in leaves(part)] if isinstance(thing, tuple) else []


def rebuild(shape: Any, values: Iterator[Value]) -> Any:
    """The inverse of `structure` and `leaves`."""
    if isinstance(shape, tuple):
        return tuple(rebuild(part, values) for part in shape)
    if isinstance(shape, RangeOf):
        return Range(next(values), next(values), next(values))
    return shape.content if isinstance(shape, Fixed) else Tree(shape, [next(values) for _ in shape._leaves_])


def describe(thing: Any) -> str:
    if isinstance(thing, Tree):
        return type_name(thing.type)
    if isinstance(thing, tuple):
        return f"({', '.join(map(describe, thing))})"
    if is_literal(thing):
        return type_name(default_type(thing))
    if thing is None:
        return "None"
    kind = "type" if isinstance(thing, type) else type(thing).__name__
    name = getattr(thing, "__name__", None)
    return f"the {kind} `{name}`" if name else f"the {kind}"
