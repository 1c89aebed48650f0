"""The state of one function while it is lowered: its variables, and how they merge where control flow does."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import config
from treadle.errors import CompileError
from treadle.frontend.memory import Element
from treadle.frontend.objects import (
    OwnSyntax,
    Rounded,
    Tree,
    UndefinedName,
    captured,
    describe,
    leaves,
    rebuild,
    scalar,
    structure,
    typed,
)
from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import FALSE, TRUE, Block, Value
from treadle.types import named, scalars
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.datatypes import DataType, ElementType, StoredType
from treadle.types.functions import BUILTINS, Definition
from treadle.types.generics import type_name

if TYPE_CHECKING:
    from treadle.frontend.inputs import Inputs

Variables = dict[str, Any]

# The front end's own variables have names that Python's cannot.
RETURNED, BROKE, SKIPPING, RESULT = "$returned", "$broke", "$skipping", "$result"
EXITS = (RETURNED, BROKE, SKIPPING)

TYPES_BY_NAME = {name: getattr(named, name) for name in named.__all__} | {t.__name__: t for t in scalars.SCALARS}
"""Like the builtins, these need no import."""


def set_flag(name: str) -> str:
    """The variable that says whether a thread has assigned `name`. It is absent where every thread has."""
    return f"?{name}"


def adjoint_of(name: str) -> str:
    return f"adjoint[{name}]"


@dataclass(frozen=True)
class Conflict:
    """A variable whose type depends on the path taken. It is an error only to read one."""

    message: str


@dataclass(frozen=True, eq=False)
class InMemory:
    """What a variable holds whose value lies in memory: a large one in a buffer, or a reference to an element."""

    element: Element
    type: StoredType
    positions: Sequence[int]
    """Where its scalars are among the element's."""


BY_ADDRESS = object()
"""Begins the tuple that is passed for a reference to memory: the array, the indices, the type and the positions."""


def is_by_address(argument: Any) -> bool:
    return isinstance(argument, tuple) and argument[:1] == (BY_ADDRESS,)


class NeedsMemory(Exception):
    """A large variable is given an index that is not constant. Its function is lowered again with it in memory."""

    def __init__(self, name: str, dtype: ElementType) -> None:
        self.name, self.type = name, dtype


class Lowered(NamedTuple):
    """A function for one signature. The block yields the leaves of the pair (result, final values of the outputs)."""

    block: Block
    returns: Any


@dataclass
class Compilation:
    """What the functions of one kernel share."""

    is_debug: bool = False
    lowered: dict[Any, Lowered] = field(default_factory=dict)
    stack: list[tuple[Definition, Any]] = field(default_factory=list)
    used: set[Any] = field(default_factory=set)
    """The user's functions that were called."""
    unrolled: int = 0
    block_dim: int | None = None
    inputs: Inputs | None = None
    """It must be told of all that is taken from Python, if the IR is to be kept on disk."""


class Scope(ABC):
    def __init__(self, compilation: Compilation, definition: Definition, builder: Builder, in_rule: bool) -> None:
        self.compilation = compilation
        self.definition = definition
        self.builder = builder
        self.in_rule = in_rule
        """Whether this is part of a custom derivative rule, which is itself never differentiated."""
        self.names = definition.source.names()
        self.node: ast.AST = definition.source.tree
        """The syntax that an error would be about."""
        self.variables: Variables = dict.fromkeys(EXITS, scalar(FALSE))
        self.homes: dict[tuple[str, DataType], InMemory] = {}
        """By name and type, the variables that live in memory."""
        self.outputs: list[str] = []
        """The variables whose final values go back to the caller."""
        self.loops: list[ast.stmt] = []
        self.doubtful_reads: list[tuple[str, Any]] = []
        """The variables that were read where a thread may not have assigned them, with their values."""
        self._last_reads: dict[str, tuple[int, int]] | None = None

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Any: ...

    @abstractmethod
    def items(self, thing: Any) -> list[Any]: ...

    @abstractmethod
    def lower(self, definition: Definition, arguments: dict[str, Any], in_rule: bool, adjoints: int = 0) -> Lowered:
        """Lower another function for the structure of `arguments`, the first `adjoints` of which have adjoints."""

    def focus(self, node: ast.AST) -> None:
        self.node = node
        if not self.definition.is_builtin:
            self.builder.where = self.definition.source.position(node)

    def first_argument(self) -> ast.expr | None:
        """The syntax of the first argument of the call that is being lowered, by which messages name it."""
        return self.node.args[0] if isinstance(self.node, ast.Call) and self.node.args else None

    def read(self, name: str) -> Any:
        if name not in self.variables:
            return self.read_outer(name)
        value = self.assigned(name)
        if not isinstance(value, InMemory):
            return value
        return Tree(value.type, value.element.access(self.builder, ops.LOAD, value.positions))

    def assigned(self, name: str) -> Any:
        """What a variable holds, with a check that this thread has assigned it."""
        value = self.variables[name]
        if isinstance(value, Conflict):
            raise CompileError(value.message, "A variable keeps one type. Convert the value, or use another name.")
        if flag := self.variables.pop(set_flag(name), None):
            self.doubtful_reads.append((name, value))
            fault = ops.Fault(UnboundLocalError, f"`{name}` is read before this thread has assigned it")
            self.builder.apply(ops.CHECK, flag.leaves[0], TRUE, attr=fault)
        return value

    def read_outer(self, name: str) -> Any:
        if name in self.definition.source.local_names:
            raise CompileError(f"`{name}` is read before it is assigned")
        if name in self.names:
            return captured(self.names[name])
        if name in BUILTINS:
            return BUILTINS[name]
        if name in TYPES_BY_NAME:
            return TYPES_BY_NAME[name]
        raise UndefinedName(f"the name `{name}` is not defined")

    def bind(self, name: str, value: Any) -> None:
        old = self.variables.get(name)
        tree = typed(value, old.type if isinstance(old, InMemory) else structure(old))
        if self.homes and (home := self.homes.get((name, structure(tree)))):
            home.element.access(self.builder, ops.STORE, home.positions, tree.leaves)
            self.variables[name] = home
        elif isinstance(old, InMemory):
            raise CompileError(f"cannot assign {describe(value)} to `{name}`, which is a {type_name(old.type)}")
        else:
            number = value.literal if isinstance(value, Rounded) else value
            tree = Tree(tree.type, tree.leaves) if isinstance(tree, Rounded) else tree
            self.variables[name] = Rounded(tree, number) if type(number) is float else tree
        self.variables.pop(set_flag(name), None)

    def rounded(self, values: Sequence[Value]) -> list[Value]:
        """Round 16-bit floats as a user's operation does. A builtin counts as one operation."""
        return list(values) if self.definition.is_builtin else self.builder.rounded(values)

    def flag(self, name: str) -> Value:
        return self.variables[name].leaves[0]  # type: ignore[no-any-return]

    def truth(self, thing: Any) -> Value:
        if not isinstance(thing, Tree):
            return TRUE if thing else FALSE
        if scalars.is_scalar(thing.type):
            return self.builder.cast(thing.leaves[0], scalars.bool)
        if isinstance(thing.type, ArrayType | IndexedArrayType):
            return self.builder.apply(ops.NE, thing.leaves[0], zero(scalars.pointer))
        raise CompileError(f"a {describe(thing)} cannot be a condition")

    def is_read_after(self, name: str, node: ast.stmt) -> bool:
        """Whether the value that a variable has at the end of the statement `node` might still be wanted."""
        if config.interpret:  # A debugger may ask for any.
            return True
        if self._last_reads is None:
            self._last_reads = {}
            for part in ast.walk(self.definition.source.tree):
                target = part.target if isinstance(part, ast.AugAssign) else part
                if isinstance(target, ast.Name) and (target is not part or isinstance(target.ctx, ast.Load)):
                    here = (target.lineno, target.col_offset)
                    self._last_reads[target.id] = max(here, self._last_reads.get(target.id, here))
        start = (self.loops[0].lineno, 0) if self.loops else (node.end_lineno or 0, node.end_col_offset or 0)
        return name[0] == "$" or name in self.outputs or self._last_reads.get(name, (0, 0)) >= start

    def fork(
        self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any], last: ast.stmt | None = None
    ) -> None:
        """Lower two alternatives and merge their variables. `last` is the statement after which they join."""
        if condition.constant is not None:
            (then if condition.constant else otherwise)()
            return
        before = self.variables
        node = self.node
        blocks = []
        endings = []
        for arm in (then, otherwise):
            self.variables = dict(before)
            with self.builder.nested() as block:
                arm()
            blocks.append(block)
            endings.append(self.variables)
        self.focus(node)
        self.variables = {}
        pairs: dict[str, tuple[Any, Any]] = {}
        for name in endings[0] | endings[1]:
            if name[0] != "?" and (last is None or self.is_read_after(name, last)):
                pairs |= self._reconcile(name, *endings)
        for side, block in enumerate(blocks):
            block.yields = leaves(tuple(pair[side] for pair in pairs.values()))
        merged = iter(self.builder.join(condition, blocks[0], blocks[1]))
        self.variables |= {name: rebuild(structure(pair[0]), merged) for name, pair in pairs.items()}

    def _reconcile(self, name: str, *endings: Variables) -> dict[str, tuple[Any, Any]]:
        """What each arm must yield for `name` and its flag. What needs no merging goes straight to the variables."""
        flag = set_flag(name)
        values = [ending.get(name, _UNSET) for ending in endings]
        flags = [
            scalar(FALSE) if value is _UNSET else ending.get(flag, _ALWAYS) for value, ending in zip(values, endings)
        ]
        if values[0] is values[1] and flags[0] is flags[1]:
            self.variables |= {key: endings[0][key] for key in (name, flag) if key in endings[0]}
            return {}
        for side, ending in enumerate(endings):
            has_left = name[0] == "$" or ending[RETURNED].leaves[0] is TRUE
            if has_left:
                flags[side] = _ALWAYS
            if values[side] is _UNSET or (has_left and name[0] != "$" and structure(values[0]) != structure(values[1])):
                values[side] = values[1 - side] if values[1 - side] is _UNSET else placeholder(values[1 - side])
        if values[0] is _UNSET:
            return {}
        if conflict := next((value for value in values if isinstance(value, Conflict)), None):
            self.variables[name] = conflict
        elif structure(values[0]) != structure(values[1]):
            types = f"{describe(values[0])} on one path and {describe(values[1])} on another"
            self.variables[name] = Conflict(f"the type of `{name}` is {types}")
        else:
            return {name: (values[0], values[1])} | ({} if flags == [_ALWAYS] * 2 else {flag: (flags[0], flags[1])})
        return {}


_UNSET: Any = object()
_ALWAYS = scalar(TRUE)


def placeholder(like: Any) -> Any:
    """A value of the same structure, for threads that will not read it."""
    if isinstance(like, Conflict):
        return like
    if isinstance(structure(like), OwnSyntax):  # A tile's strides should still be known where the paths join.
        return Tree(like.type, [zero(leaf.type) if leaf.constant is None else leaf for leaf in like.leaves])
    return rebuild(structure(like), (zero(leaf.type) for leaf in leaves(like)))
