"""Values, instructions, blocks and programs.

A program describes one thread, or one block of threads if it has tiles. Each value is defined once, and is visible in
the rest of its block and in the blocks nested there. `ops` says what each instruction means.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from treadle.errors import Position
from treadle.types import scalars
from treadle.types.scalars import Number, ScalarType

if TYPE_CHECKING:
    from treadle.ir import ops
    from treadle.ir.expr import Expr


class Effect(enum.IntEnum):
    """What keeps an instruction from being moved or removed. Each level includes the restrictions of the one before."""

    NONE = 0
    """It may run anywhere that its operands exist, even for threads that would not have reached it."""
    READS = 1
    """It may only run where it was placed, or in fewer cases."""
    FAILS = 2
    """It may stop the launch, which counts even if its result is not used."""
    WRITES = 3


@dataclass(frozen=True, eq=False)
class Op:
    """An entry of the op table."""

    name: str
    arity: int | None = None
    kinds: str = ""
    """The kinds of scalar that the operands may have, which all have one type. Empty for ops with other rules."""
    result: ScalarType | None = None
    """The result's type, if it is not that of the operands."""
    fold: Callable[..., Number] | None = None
    partials: Sequence[Callable[..., Expr] | None] = ()
    """One function `(d, y, *operands)` for each operand, linear in `d`, where `y` is the result."""
    effect: Effect = Effect.NONE
    attribute: type | None = None
    """The class of its instructions' `attr`, if they have one."""

    def __repr__(self) -> str:
        return self.name


class Value:
    """A scalar. `inst` is None for a constant and for a block's parameter."""

    __slots__ = ("constant", "inst", "name", "non_negative", "type")

    def __init__(self, dtype: ScalarType, name: str = "", non_negative: bool = False) -> None:
        self.type = dtype
        self.name = name
        self.non_negative = non_negative
        """Whether this integer is never negative, short of overflow, so that as an index it does not wrap."""
        self.inst: Inst | None = None
        self.constant: Any = None
        """None, or the bool, int or float that `type` calls for."""

    def made_by(self, op: Op) -> Inst | None:
        return self.inst if self.inst is not None and self.inst.op is op else None


class Inst:
    """`attr` holds what is fixed at compile time, and `where` the user's code that the instruction came from.

    The op decides the type of `attr`. Code that knows the op reads it through one of the typed aliases below, which all
    name that one slot, like the members of a C union. The verifier checks that it holds what the op declares.
    """

    __slots__ = ("attr", "blocks", "op", "operands", "results", "where")

    axis: int
    buffer: ops.Buffer
    callback: ops.Callback
    decomposition: ops.Decomposition
    descending: bool
    fault: ops.Fault
    field_offsets: tuple[int, ...]
    format: str
    function: Block
    hint: ops.Hint | None
    library_op: Op
    product: ops.Product
    rules: ops.Rules
    slot: ops.Slot
    space: ops.IterationSpace
    storage: ops.Storage
    table: ops.Table
    target_type: ScalarType

    def __init__(
        self,
        op: Op,
        operands: Sequence[Value],
        results: Sequence[Value],
        attr: ops.Attribute = None,
        blocks: Sequence[Block] = (),
        where: Position | None = None,
    ) -> None:
        self.op = op
        self.operands = operands
        self.results = results
        self.attr = attr
        self.blocks = blocks
        self.where = where
        for result in results:
            result.inst = self

    @property
    def effect(self) -> Effect:
        if not self.blocks:
            return self.op.effect
        return max([self.op.effect, *(inst.op.effect for block in self.blocks for inst in block.walk())])


# Sharing the slot's descriptor makes an alias as fast as `attr` itself, which a property would not be.
for _alias in Inst.__annotations__:
    setattr(Inst, _alias, vars(Inst)["attr"])


@dataclass(eq=False)
class Block:
    params: Sequence[Value] = ()
    body: list[Inst] = field(default_factory=list)
    yields: Sequence[Value] = ()

    def walk(self) -> Iterator[Inst]:
        """Every instruction in the block and in those nested in it, each before its own blocks."""
        pending = self.body[::-1]
        while pending:
            inst = pending.pop()
            yield inst
            for block in reversed(inst.blocks):
                pending += block.body[::-1]

    def free_values(self) -> list[Value]:
        """The values from outside that the block uses, other than constants."""
        defined = set(self.params)
        used = list(self.yields)
        for inst in self.walk():
            defined.update(inst.results)
            used += inst.operands
            for block in inst.blocks:
                defined.update(block.params)
                used += block.yields
        return [value for value in dict.fromkeys(used) if value.constant is None and value not in defined]


@dataclass(eq=False)
class Program:
    """A kernel or a function. Passes share the parameters between a program and its rewritten copies."""

    name: str
    block: Block


_constants: dict[tuple[object, ...], Value] = {}


def const(dtype: ScalarType, number: Number) -> Value:
    """The one value of this type that stands for `number`."""
    key = (dtype, number if number == number else "nan", number == 0 and math.copysign(1, number))
    if (value := _constants.get(key)) is None:
        exact = dtype.convert(number)
        if exact == exact and exact != number:
            value = const(dtype, exact)
        elif exact == 0 and dtype.kind != "f" and key[2] == -1:
            value = const(dtype, 0)
        else:
            value = Value(dtype, non_negative=dtype.kind != "f" and exact >= 0)
            value.constant = exact
        value = _constants.setdefault(key, value)
    return value


TRUE, FALSE = const(scalars.bool, True), const(scalars.bool, False)
NULL = const(scalars.pointer, 0)
