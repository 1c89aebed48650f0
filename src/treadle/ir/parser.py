"""Text to IR: the inverse of `printer`. Tests of passes are written in this syntax.

    program scale(x: pointer, n: int64, factor: float32):
      %0: int64, %1: float32 = loop n, 1.0                  # results = op[attribute] operands
        body(%i: int64, %power: float32):                   # The blocks of a region are indented below it.
          %next: float32 = mul %power, factor
          yield True, %next
      %2: bool = lt %1, inf
      %3: float32 = check[fault0] %2, %1
      store[0] x, null, 0, %3
    fault0 = stop OverflowError 'too large'

A value that starts with `%` has no name of its own. A bare number is an int64 or a float32, except that in arithmetic
it has the type of the other operands; any other is written like `int32(7)`. An empty block may be left out.

Called functions follow the program, as `name(parameters):` and a block. So do the definitions of other attributes:

    name = stop Error 'message'       a fault that ends the launch, or with `report`, one that lets it go on
    name = buffer 64
    name = table in parent            `log` and `scratch` are the roots
    name = slot float32 in table

The text holds no source positions. Which values are non-negative is inferred again, as the builder infers it. The
parser checks syntax and scopes, and leaves types to the verifier.
"""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

from treadle import errors
from treadle.ir import ops
from treadle.ir.core import FALSE, NULL, TRUE, Block, Inst, Op, Program, Value, const
from treadle.ir.folding import is_non_negative
from treadle.ir.printer import BLOCK_LABELS, DEFAULT_FAULTS, NAME, PREDEFINED, Definition, implied_type
from treadle.types import scalars
from treadle.types.scalars import ScalarType

_T = TypeVar("_T")

_STRING = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_NUMBER = r"-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)(?![\w.\[])"
_INTEGER = r"-?\d+(?![\w.])"
_WORD = r"[^\W\d]\w*"
_VALUE = rf"%\w+|{NAME}"

_TYPES = {dtype.__name__: dtype for dtype in (*scalars.SCALARS, scalars.pointer)}
_CONSTANTS = {"True": TRUE, "False": FALSE, "null": NULL}
_HINTS = {hint.value: hint for hint in ops.Hint}
_ERRORS = {
    name: found
    for name, found in (vars(builtins) | vars(errors)).items()
    if isinstance(found, type) and issubclass(found, Exception)
}

Scope = dict[str, Value]


class ParseError(ValueError):
    """A mistake in the text of a program. The message gives the line and marks the place."""


def parse(text: str) -> Program:
    """Return the program that a text describes, exactly as it is written: nothing is folded or reused."""
    sections = _outline(text)
    if not sections:
        raise ParseError("the text is empty: it should start with `program name(parameters):`")
    main, *others = sections
    parser = _Parser()
    functions = [line for line in others if parser.define(line)]
    main.expect(r"program\b", "`program`")
    name = main.string() if main.peek(_STRING) else main.expect(_WORD, "the program's name")
    program = Program(name, parser.block(main, Block(), {}))
    for line, function in zip(functions, parser.functions):
        parser.block(line, function, {})
    return program


class _Line:
    """A line that is read from left to right, and the lines that are indented below it."""

    def __init__(self, number: int, text: str) -> None:
        self.number = number
        self.text = text
        self.indent = len(text) - len(text.lstrip())
        self.children: list[_Line] = []
        self.position = self.indent
        self.token_start = self.indent

    def fail(self, fact: str) -> NoReturn:
        """Raise an error that marks the last token that was read or looked for."""
        marker = " " * (self.token_start - self.indent) + "^"
        raise ParseError(f"line {self.number}: {fact}\n    {self.text.strip()}\n    {marker}")

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(rf"\s*({pattern})").match(self.text, self.position)

    def accept(self, pattern: str) -> str | None:
        if (found := self.peek(pattern)) is None:
            return None
        self.token_start, self.position = found.span(1)
        return found[1]

    def expect(self, pattern: str, description: str) -> str:
        if (token := self.accept(pattern)) is None:
            self.accept("")
            self.fail(f"expected {description}")
        return token

    def symbol(self, symbol: str) -> None:
        self.expect(re.escape(symbol), f"`{symbol}`")

    def is_over(self) -> bool:
        return self.peek("#|$") is not None

    def finish(self) -> None:
        self.expect("#|$", "the end of the line")

    def refuse_children(self) -> None:
        if self.children:
            self.children[0].fail("this line is indented below one that has no blocks")

    def integer(self) -> int:
        return int(self.expect(_INTEGER, "an integer"))

    def string(self) -> str:
        literal = self.expect(_STRING, "a string in quotes")
        try:
            return str(ast.literal_eval(literal))
        except (SyntaxError, ValueError):
            self.fail("this string has an invalid escape")

    def one_of(self, choices: Mapping[str, _T], kind: str) -> _T:
        word = self.expect(_WORD, f"the name of the {kind}")
        if word not in choices:
            self.fail(f"there is no {kind} `{word}`")
        return choices[word]

    def separated(self, item: Callable[[], _T]) -> list[_T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items


def _outline(text: str) -> list[_Line]:
    """The outermost lines, each with those that are indented below it."""
    outermost: list[_Line] = []
    enclosing: list[_Line] = []
    for number, content in enumerate(text.split("\n"), start=1):
        line = _Line(number, content)
        if line.is_over():
            continue
        while enclosing and enclosing[-1].indent >= line.indent:
            enclosing.pop()
        siblings = enclosing[-1].children if enclosing else outermost
        if siblings and siblings[-1].indent != line.indent:
            line.fail("the indentation matches that of no enclosing block")
        siblings.append(line)
        enclosing.append(line)
    return outermost


class _Parser:
    def __init__(self) -> None:
        self.definitions = dict(PREDEFINED)
        self.functions: list[Block] = []

    # Definitions

    def define(self, line: _Line) -> bool:
        """Read a definition. Return whether it is a function, whose block is read once all names are known."""
        name = line.expect(_WORD, "the name of a function or of an attribute")
        if name in self.definitions:
            line.fail(f"`{name}` is defined already")
        if line.peek(r"\("):
            self.definitions[name] = function = Block()
            self.functions.append(function)
            return True
        line.symbol("=")
        self.definitions[name] = self.definition(line)
        line.finish()
        line.refuse_children()
        return False

    def definition(self, line: _Line) -> Definition:
        kind = line.expect(r"(?:stop|report|buffer|table|slot)\b", "`stop`, `report`, `buffer`, `table` or `slot`")
        if kind == "buffer":
            return ops.Buffer(line.integer())
        if kind == "table":
            return ops.Table(self.owner(line))
        if kind == "slot":
            dtype = line.one_of(_TYPES, "type")
            return ops.Slot(self.owner(line), dtype)
        return ops.Fault(line.one_of(_ERRORS, "exception"), line.string(), stops=kind == "stop")

    def owner(self, line: _Line) -> ops.Table:
        line.expect(r"in\b", "`in`")
        return self.reference(line, ops.Table)

    def reference(self, line: _Line, kind: type[_T]) -> _T:
        choices = {name: found for name, found in self.definitions.items() if isinstance(found, kind)}
        return line.one_of(choices, "function" if kind is Block else kind.__name__.lower())

    # Blocks and instructions

    def block(self, heading: _Line, block: Block, outer: Scope, region: Op | None = None) -> Block:
        """Fill `block` from the rest of its heading and from the lines below that."""
        scope = dict(outer)
        params: Scope = {}
        if heading.accept(r"\(") and not heading.accept(r"\)"):
            params = _declarations(heading, scope)
            heading.symbol(")")
        heading.symbol(":")
        heading.finish()
        scope.update(params)
        block.params = list(params.values())
        for position, param in enumerate(block.params):
            param.non_negative = region is ops.FOREACH or (region is ops.LOOP and position == 0)
        for line in heading.children:
            if block.yields:
                line.fail("nothing may follow the `yield` of a block")
            if not line.peek(rf"(?:{_VALUE})\s*:") and line.accept(r"yield\b"):
                block.yields = _operands(line, scope, None)
                line.refuse_children()
            else:
                block.body.append(self.instruction(line, scope))
        return block

    def instruction(self, line: _Line, scope: Scope) -> Inst:
        results: Scope = {}
        if line.peek(rf"%|{NAME}\s*[:=]"):
            results = _declarations(line, scope)
            line.symbol("=")
        op = line.one_of(ops.TABLE, "op")
        attribute = self.attribute(line, op, list(results.values()))
        operands = [] if line.is_over() else _operands(line, scope, op)
        inst = Inst(op, operands, list(results.values()), attribute, self.region(line, op, scope))
        _infer_signs(inst)
        scope.update(results)
        return inst

    def region(self, line: _Line, op: Op, scope: Scope) -> list[Block]:
        if op not in BLOCK_LABELS:
            line.refuse_children()
            return []
        labels = BLOCK_LABELS[op]
        blocks: dict[str, Block] = {}
        for heading in line.children:
            label = heading.expect(rf"(?:{'|'.join(labels)})\b", f"a block of `{op}`: {', '.join(labels)}")
            if label in blocks:
                heading.fail(f"this `{op}` has a block `{label}` already")
            blocks[label] = self.block(heading, Block(), scope, op)
        return [blocks.get(label) or Block() for label in labels]

    # Attributes

    def attribute(self, line: _Line, op: Op, results: list[Value]) -> ops.Attribute:
        if op.attribute is type:
            if len(results) != 1:
                line.fail(f"`{op}` needs one result, whose type it converts to")
            return results[0].type
        if line.accept(r"\["):
            attribute = self.bracketed(line, op)
            line.symbol("]")
            return attribute
        if op is ops.LOOP:
            return False
        if op is ops.CUSTOM:
            return ops.Rules(replay=False, gradient=False)
        if op.attribute not in (None, ops.Hint, ops.Fault):
            line.fail(f"`{op}` needs an attribute in brackets")
        return DEFAULT_FAULTS.get(op)

    def bracketed(self, line: _Line, op: Op) -> ops.Attribute:
        match op:
            case ops.TID:
                return line.integer()
            case ops.PRINT:
                return line.string()
            case ops.LIBM:
                return line.one_of(ops.TABLE, "op")
            case ops.IF:
                return line.one_of(_HINTS, "hint")
            case ops.LOOP:
                return bool(line.expect(r"descending\b", "`descending`"))
            case ops.FOREACH:
                shape, flags = _integers_and_flags(line, "descending", "serial", "threads")
                return ops.IterationSpace(shape, *flags)
            case ops.CUSTOM:
                return ops.Rules(*_integers_and_flags(line, "replay", "gradient", "exact")[1])
            case ops.FACTORS:
                sizes, flags = _integers_and_flags(line, "symmetric", "split")
                if len(sizes) != 1:
                    line.fail("a decomposition has one size")
                return ops.Decomposition(sizes[0], *flags)
            case ops.PRODUCT:
                if len(lengths := line.separated(line.integer)) != len(ops.Product._fields):
                    line.fail("a product has three sizes: rows, inner and columns")
                return ops.Product(*lengths)
            case ops.SHARED:
                return _storage(line)
        if op in ops.MEMORY:
            return tuple(line.separated(line.integer))
        if op.attribute is None:
            line.fail(f"`{op}` takes no attribute")
        definition: Definition = self.reference(line, op.attribute)
        return definition


def _integers_and_flags(line: _Line, *flags: str) -> tuple[tuple[int, ...], list[bool]]:
    pattern = rf"{_INTEGER}|(?:{'|'.join(flags)})\b"
    items = line.separated(lambda: line.expect(pattern, f"an integer or one of {', '.join(flags)}"))
    return tuple(int(item) for item in items if item not in flags), [flag in items for flag in flags]


def _storage(line: _Line) -> ops.Storage:
    """`length x pitch, type at offset, ...`"""
    length = line.integer()
    line.symbol("x")
    pitch = line.integer()
    fields = []
    while line.accept(","):
        dtype = line.one_of(_TYPES, "type")
        line.expect(r"at\b", "`at`")
        fields.append((line.integer(), dtype))
    return ops.Storage(length, pitch, tuple(fields))


def _declarations(line: _Line, scope: Scope) -> Scope:
    declared: Scope = {}

    def declare() -> None:
        name = line.expect(_VALUE, "the name of a value")
        if name in _CONSTANTS or re.fullmatch(_NUMBER, name):
            line.fail(f"`{name}` is a constant")
        if name in scope or name in declared:
            line.fail(f"`{name}` is defined already")
        line.expect(":", "`:` and a type")
        declared[name] = Value(line.one_of(_TYPES, "type"), "" if name.startswith("%") else name)

    line.separated(declare)
    return declared


def _operands(line: _Line, scope: Scope, op: Op | None) -> list[Value]:
    """Read the rest of a line."""
    operands = line.separated(lambda: line.accept(_NUMBER) or _typed_operand(line, scope))
    variables = [operand for operand in operands if isinstance(operand, Value) and operand.constant is None]

    def bare(number: str) -> Value:
        return _number(line, implied_type(op, variables, is_float=not re.fullmatch(_INTEGER, number)), number)

    values = [operand if isinstance(operand, Value) else bare(operand) for operand in operands]
    line.finish()
    return values


def _typed_operand(line: _Line, scope: Scope) -> Value:
    if line.peek(rf"{_WORD}\("):
        dtype = line.one_of(_TYPES, "type")
        line.symbol("(")
        value = _number(line, dtype, line.expect(_NUMBER, "a number"))
        line.symbol(")")
        return value
    name = line.expect(_VALUE, "an operand")
    return _CONSTANTS.get(name) or scope.get(name) or line.fail(f"`{name}` is not defined here")


def _number(line: _Line, dtype: ScalarType, text: str) -> Value:
    if dtype.kind == "f":
        return const(dtype, float(text))
    if not re.fullmatch(_INTEGER, text) or dtype.convert(int(text)) != int(text):
        line.fail(f"{text} is not a value of the type {dtype.__name__}")
    return const(dtype, int(text))


def _infer_signs(inst: Inst) -> None:
    if inst.op is ops.IF:
        for result, a, b in zip(inst.results, inst.blocks[0].yields, inst.blocks[1].yields):
            result.non_negative = a.non_negative and b.non_negative
    elif inst.op is ops.LOOP and inst.results:
        inst.results[0].non_negative = True
    elif not inst.blocks and inst.op not in (ops.CALL, ops.PRODUCT, ops.FACTORS, *ops.MEMORY):
        for result in inst.results:
            result.non_negative = is_non_negative(inst.op, inst.operands, result.type)
