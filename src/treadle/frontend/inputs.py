"""What the lowering of a kernel took from Python, so that another process can tell that it would get the same IR.

The front end learns of Python's objects in three ways, and each is noted as a *question*: it enters a function, whose
text and dotted names are then read; it asks an object for an attribute; or it evaluates a static expression. The
answers go into a hash. To ask the questions again takes neither the front end nor the syntax.
"""

from __future__ import annotations

import ast
import enum
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

from treadle.frontend.operators import BINARY, UNARY
from treadle.frontend.scope import TYPES_BY_NAME
from treadle.frontend.static import Outcome, RunTimeValue, outcome_of
from treadle.ir.encoding import plain_bytes
from treadle.types.composites import Composite
from treadle.types.descriptions import PLAIN_TYPES, Describer, Indescribable, is_ours
from treadle.types.functions import BUILTINS, Definition, Function
from treadle.types.source import Span, among, dotted_name
from treadle.types.values import type_of

Question = tuple[Any, ...]
"""The name of a method of `Inputs`, the position of an object among those described so far, and plain data."""

_ABSENT = object()
_OPERATORS = {name for _, name in (*BINARY.values(), *UNARY.values())}
"""An operator may mean a function of the user's that has such a name."""


class Inputs:
    """`outcomes` are those of the static expressions so far. Attempts share them, so that none is evaluated twice."""

    def __init__(self, definition: Definition, types: Sequence[Any], options: Any, outcomes: list[Outcome]) -> None:
        self.questions: list[Question] = []
        self.is_complete = True
        """Whether the answers hold all that the IR depends on."""
        self._describer = Describer()
        self._hash = hashlib.sha256()
        self._outcomes = outcomes
        self._evaluated = 0
        self._asked: set[tuple[int, str]] = set()
        self._note(lambda: (self._describer.describe((definition, *types)), options, self._text(definition)))

    def digest(self) -> bytes:
        return self._hash.digest()

    def functions(self) -> list[Function]:
        return [thing for thing in self._describer.objects if type(thing) is Function and not thing.is_builtin]

    def ask_again(self, questions: Sequence[Question]) -> bool:
        """Return whether they all have answers here."""
        for method, position, *details in questions:
            self._note(lambda: _ANSWERS[method](self, self._describer.objects[position], *details))  # noqa: B023
        return self.is_complete

    def enter(self, definition: Definition) -> None:
        if self._is_new(definition, ""):
            if id(definition) in self._describer.positions:
                self._ask(Inputs._body, definition, lambda: [_names_read_by(definition)])
            elif not is_ours(definition):
                self.is_complete = False

    def take_attribute(self, base: Any, name: str) -> None:
        """One that has not been described is part of a dotted name, or follows from what has been."""
        if id(base) in self._describer.positions and self._is_new(base, name):
            self._ask(Inputs._attribute, base, lambda: [name])

    def evaluate(self, definition: Definition, node: ast.expr, variables: Mapping[str, Any]) -> Outcome:
        """Evaluate a static expression, given the variables of the kernel that it names."""
        if id(definition) not in self._describer.positions:
            return outcome_of(definition.source, node, variables)
        ordinal, before = self._evaluated, self.digest()
        if ordinal == len(self._outcomes):
            self._outcomes.append(outcome_of(definition.source, node, variables))
        span = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
        self._ask(Inputs._static, definition, lambda: [before, span, self._pack(tuple(variables.items()))])
        self._evaluated = ordinal + 1
        return self._outcomes[ordinal]

    def _is_new(self, thing: Any, name: str) -> bool:
        count = len(self._asked)
        self._asked.add((id(thing), name))
        return len(self._asked) > count

    def _ask(self, method: Callable[..., Any], thing: Any, find_details: Callable[[], list[Any]]) -> None:
        def answer() -> Any:
            details = find_details()
            self.questions.append((method.__name__, self._describer.positions[id(thing)], *details))
            return method(self, thing, *details)

        self._note(answer)

    def _note(self, answer: Callable[[], Any]) -> None:
        if self.is_complete:
            try:
                self._hash.update(plain_bytes(answer()))
            except Exception:  # The user's objects may raise anything. The front end reports it, if it matters.
                self.is_complete = False

    def _text(self, definition: Definition) -> Any:
        source = definition.source
        statics = [(node.lineno, node.col_offset) for node in source.static_values]
        return source.origin(), statics, self._describer.describe(tuple(source.static_values.values()))

    def _body(self, definition: Definition, paths: Sequence[Sequence[str]]) -> Any:
        names = definition.source.names()
        found = [self._follow(names.get(path[0], _ABSENT), path[1:]) for path in paths]
        operators = [(name, x) for name in among(names, _OPERATORS) if isinstance(x := names[name], Function)]
        return self._text(definition), paths, found, self._describer.describe(tuple(operators))

    def _attribute(self, base: Any, name: str) -> Any:
        return self._describer.positions[id(base)], name, self._follow(base, [name])

    def _follow(self, thing: Any, attributes: Sequence[str]) -> Any:
        """The objects on the way need no description, since the front end only takes these attributes of them."""
        for attribute in attributes:
            if thing is _ABSENT or _becomes_a_constant(thing):
                break
            if (part := getattr(thing, attribute, _ABSENT)) is _ABSENT:
                return "lacks", thing.__name__ if isinstance(thing, ModuleType) else self._describer.describe(thing)
            thing = part
        return ("absent",) if thing is _ABSENT else self._describer.describe(thing)

    def _static(self, definition: Definition, before: bytes, span: Span, packed: Any) -> Any:
        source = definition.source
        # With other answers so far the front end might never get here, and the expression may have effects.
        if before != self.digest() or source.transformers:
            raise Indescribable
        if self._evaluated == len(self._outcomes):
            self._outcomes.append(outcome_of(source, source.expression_at(span), dict(self._unpack(packed))))
        result, error = self._outcomes[self._evaluated]
        self._evaluated += 1
        is_known = error is None and not isinstance(result, RunTimeValue)
        return span, packed, is_known, self._describer.describe(result) if is_known else None

    def _pack(self, thing: Any) -> Any:
        """A variable as plain data. It raises if that holds an object which another process could not find."""
        if type(thing) in PLAIN_TYPES:
            return thing
        if type(thing) is tuple:
            return tuple(map(self._pack, thing))
        if isinstance(thing, RunTimeValue):
            return ["unknown", self._pack(thing.type)]
        if isinstance(thing, Composite):
            return ["composite", self._pack(type(thing)), bytes(thing)]
        if isinstance(thing, type) and TYPES_BY_NAME.get(name := thing.__name__) is thing:
            return ["type", name]
        return ["described", self._describer.positions[id(thing)]]

    def _unpack(self, packed: Any) -> Any:
        if type(packed) is not list:
            return tuple(map(self._unpack, packed)) if type(packed) is tuple else packed
        match packed:
            case ["unknown", dtype]:
                return RunTimeValue(self._unpack(dtype))
            case ["composite", dtype, content]:
                return self._unpack(dtype).from_buffer_copy(content)
            case ["type", name]:
                return TYPES_BY_NAME[name]
        return self._describer.objects[packed[1]]


_ANSWERS: dict[str, Callable[..., Any]] = {m.__name__: m for m in (Inputs._body, Inputs._attribute, Inputs._static)}


def _names_read_by(definition: Definition) -> list[tuple[str, ...]]:
    """Those within a static expression do not count, since that is evaluated again."""
    source = definition.source
    names = source.names()

    def is_static(call: ast.Call) -> bool:
        path = dotted_name(call.func)
        if len(call.args) != 1 or path[-1:] != ("static",) or path[0] in source.local_names:
            return False
        return reduce(lambda x, name: getattr(x, name, None), path[1:], names.get(path[0])) is BUILTINS["static"]

    return source.dotted_names_outside(is_static)


def _becomes_a_constant(thing: Any) -> bool:
    """Whether `captured` converts it, and so looks at more than one attribute."""
    if isinstance(thing, ModuleType | type):
        return False
    return isinstance(thing, enum.Enum | tuple) or type_of(thing) is not None
