"""Which names a function's bytecode uses: globals, variables of enclosing functions, attributes and imports."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_SHUFFLES = ("EXTENDED_ARG", "NOP", "COPY", "SWAP", "DUP_TOP", "ROT_")
_KINDS = {
    "GLOBAL": "variables",
    "NAME": "variables",
    "DEREF": "variables",
    "CLASSDEREF": "variables",
    "ATTR": "attributes",
    "METHOD": "attributes",
    "FROM": "attributes",
}
_COUNTS = (["one", "+=", "store"], ["constant", "item", "one", "+=", "store item"])


class Names(NamedTuple):
    variables: frozenset[str]
    attributes: frozenset[str]
    """Strings count too, since `getattr` may be given them."""
    appended: frozenset[str]
    """Variables and attributes, as far as the code only calls their `append`."""
    modules: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """A variable that the code only increases by one has no bearing on the results and is left out."""
    found: dict[str, set[str]] = {field: set() for field in Names._fields}
    for inner in nested(code):
        found["attributes"].update(constant for constant in inner.co_consts if isinstance(constant, str))
        instructions = [step for step in dis.get_instructions(inner) if not step.opname.startswith(_SHUFFLES)]
        position = 0
        while position < len(instructions):
            instruction = instructions[position]
            position += 1
            following = instructions[position : position + 5]
            if instruction.opname == "IMPORT_NAME":
                found["modules"].add(instruction.argval)
            elif kind := _kind(instruction):
                if kind == "variables" and (length := _count_in(following, instruction)):
                    position += length
                elif following and _kind(following[0]) == "attributes" and following[0].argval == "append":
                    found["appended"].add(instruction.argval)
                else:
                    found[kind].add(instruction.argval)
    return Names(*map(frozenset, found.values()))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _kind(instruction: dis.Instruction) -> str | None:
    words = instruction.opname.split("_")
    return _KINDS.get(words[-1]) if words[0] in ("LOAD", "STORE", "DELETE", "IMPORT") else None


def _count_in(following: Sequence[dis.Instruction], load: dis.Instruction) -> int:
    """How many instructions after a load make up `+= 1` or `[0] += 1`, if they do."""
    roles = [_role(instruction, load) for instruction in following]
    return next((len(pattern) for pattern in _COUNTS if roles[: len(pattern)] == pattern), 0)


def _role(instruction: dis.Instruction, load: dis.Instruction) -> str:
    name = instruction.opname
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return "one" if type(instruction.argval) is int and instruction.argval == 1 else "constant"
    if name == "INPLACE_ADD" or (name, instruction.argrepr) == ("BINARY_OP", "+="):
        return "+="
    if name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
        return "item"
    if name == "STORE_SUBSCR":
        return "store item"
    return "store" if name == load.opname.replace("LOAD", "STORE") and instruction.argval == load.argval else ""
