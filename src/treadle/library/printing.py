"""Output from kernels: `print`, `printf` and the expectations.

The C format that reaches the back end is always written here, from the types of the arguments, so a user's format
cannot make C read an argument that is not there, or write to memory.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from treadle.errors import CompileError
from treadle.frontend.objects import Tree, describe, is_literal, structure, typed
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import TRUE, Value
from treadle.ir.expr import Expr
from treadle.types import scalars
from treadle.types.composites import Matrix, is_composite, scalar_of
from treadle.types.functions import intrinsic
from treadle.types.generics import type_name
from treadle.types.scalars import float64, int32, int64, is_scalar, uint64
from treadle.types.structs import is_struct

MAX_PRINTF_ARGUMENTS = 32

_CONVERSION = re.compile(r"%(?P<layout>[-+ #0]*\d{0,4}(?:\.\d{0,4})?)(?:hh|h|ll|l|j|z|t|L)?(?P<letter>.?)", re.DOTALL)


class Number(NamedTuple):
    """A piece of output that is not text: a value, and the C conversion that takes its type."""

    conversion: str
    value: Value


Piece = str | Number | Value
"""Text, a number, or a truth value to spell out."""


@intrinsic
def print(scope: Scope, *values: Any) -> None:
    """Print values and strings, with spaces between them, and end the line."""
    shown = [list(pieces_of(scope.builder, typed(value))) for value in values]
    emit_print(scope.builder, [*_joined(" ", shown), "\n"])


@intrinsic
def printf(scope: Scope, fmt: Any, *args: Any) -> None:
    """Print numbers and strings by a C format, which is checked against them when the kernel is compiled."""
    if not isinstance(fmt, str):
        raise CompileError(f"the format of `printf` must be a string, not {describe(fmt)}")
    if len(args) > MAX_PRINTF_ARGUMENTS:
        raise CompileError(f"`printf` takes at most {MAX_PRINTF_ARGUMENTS} values, not {len(args)}")
    wanted = sum(match[0] != "%%" for match in _CONVERSION.finditer(fmt))
    if wanted > len(args):
        raise CompileError(f"the format {fmt!r} needs {wanted} values, but is given {len(args)}")
    pieces: list[Piece] = []
    remaining = iter(args)
    end = 0
    for match in _CONVERSION.finditer(fmt):
        piece = "%" if match[0] == "%%" else _convert(scope.builder, match, next(remaining))
        pieces += [fmt[end : match.start()], piece]
        end = match.end()
    emit_print(scope.builder, [*pieces, fmt[end:]])


@intrinsic
def expect_eq(scope: Scope, a: Any, b: Any) -> None:
    """Print an error unless two values are equal."""
    a, b = _pair(a, b)
    _report_unless(scope, _all_equal(scope.builder, a, b), "to equal", a, b)


@intrinsic
def expect_neq(scope: Scope, a: Any, b: Any) -> None:
    """Print an error if two values are equal."""
    a, b = _pair(a, b)
    _report_unless(scope, scope.builder.apply(ops.NOT, _all_equal(scope.builder, a, b)), "to differ from", a, b)


@intrinsic
def expect_near(scope: Scope, a: Any, b: Any, tolerance: Any = 1e-6) -> None:
    """Print an error if any component of two values differs by more than `tolerance`, or is a NaN."""
    builder = scope.builder
    a, b = _pair(a, b)
    limit = typed(tolerance, scalar_of(a.type))
    if any(leaf.type.kind != "f" for leaf in a.leaves) or not is_scalar(structure(limit)):
        raise CompileError(f"`expect_near` takes floats and a tolerance, not {describe((a, b, tolerance))}")
    checks = []
    for x, y in zip(builder.rounded(a.leaves), builder.rounded(b.leaves)):
        distance = abs(Expr(builder, x) - y).cast(float64)
        checks.append(((distance <= builder.cast(limit.leaves[0], float64)) | builder.apply(ops.EQ, x, y)).value)
    _report_unless(scope, reduce(partial(builder.apply, ops.AND), checks, TRUE), "to be near", a, b)


def _pair(a: Any, b: Any) -> tuple[Tree, Tree]:
    a = typed(a, structure(typed(b)))
    b = typed(b, structure(a))
    if not isinstance(a, Tree) or structure(b) is not a.type:
        raise CompileError(f"an expectation compares two values of one type, not {describe(a)} and {describe(b)}")
    return a, b


def _all_equal(builder: Builder, a: Tree, b: Tree) -> Value:
    equal = [builder.apply(ops.EQ, x, y) for x, y in zip(builder.rounded(a.leaves), builder.rounded(b.leaves))]
    return reduce(partial(builder.apply, ops.AND), equal, TRUE)


def _report_unless(scope: Scope, holds: Value, relation: str, a: Tree, b: Tree) -> None:
    builder = scope.builder
    where = f"{builder.where.file}:{builder.where.line}: " if builder.where else ""

    def exactly(tree: Tree) -> list[Piece]:
        numbers = [[_plainly(builder, leaf, digits=17 if leaf.type is float64 else 9)] for leaf in tree.leaves]
        return [f"{type_name(tree.type)}(", *_joined(", ", numbers), ")"]

    def report() -> list[Value]:
        emit_print(builder, [f"{where}Error: expected ", *exactly(a), f" {relation} ", *exactly(b), "\n"])
        return []

    builder.branch(holds, list, report)


def pieces_of(builder: Builder, thing: Any) -> Iterator[Piece]:
    dtype = structure(thing)
    if isinstance(thing, tuple):
        yield from ("(", *_joined(", ", [list(pieces_of(builder, part)) for part in thing]), ")")
    elif not isinstance(thing, Tree):
        yield getattr(thing, "__name__", None) or str(thing)
    elif is_scalar(dtype):
        yield thing.leaves[0] if dtype.kind == "b" else _plainly(builder, thing.leaves[0])
    elif is_composite(dtype):
        for position, leaf in enumerate(thing.leaves):
            starts_row = issubclass(dtype, Matrix) and position and position % dtype._shape_[1] == 0
            yield from ("\n" if starts_row else "", _plainly(builder, leaf), " ")
    elif is_struct(dtype):
        fields = [[f"{name}=", *pieces_of(builder, thing.field(name))] for name in dtype._fields_]
        yield from (f"{dtype.__name__}(", *_joined(", ", fields), ")")
    else:
        yield f"<{type_name(dtype)}>"


def _joined(separator: str, groups: Sequence[Sequence[Piece]]) -> list[Piece]:
    return [piece for group in groups for piece in (separator, *group)][1:]


def _plainly(builder: Builder, value: Value, digits: int = 6) -> Number:
    if value.type.kind == "f":
        return Number(f"%.{digits}g", value)
    is_signed = value.type.kind == "i"
    return Number("%lld" if is_signed else "%llu", builder.cast(value, int64 if is_signed else uint64))


def _convert(builder: Builder, conversion: re.Match[str], thing: Any) -> Piece:
    layout, letter = conversion["layout"], conversion["letter"]
    if not letter or letter not in "diuoxXcfFeEgGaAs":
        raise CompileError(f"`printf` does not support the conversion {conversion[0]!r}")
    if letter == "s" and isinstance(thing, str):
        return f"%{layout}s" % thing
    wants_float = letter in "fFeEgGaA"
    tree = typed(thing, float64 if wants_float and is_literal(thing) else None)
    if letter == "s" or not is_scalar(structure(tree)) or (tree.type.kind == "f") != wants_float:
        raise CompileError(f"the conversion {conversion[0]!r} of `printf` cannot print {describe(thing)}")
    value = tree.leaves[0]
    if wants_float or letter == "c":
        return Number(f"%{layout}{letter}", value if wants_float else builder.cast(value, int32))
    # C widens to at least 32 bits, and then reads those bits as the conversion says.
    read_as = (scalars.SIGNED if letter in "di" else scalars.UNSIGNED)[max(value.type.bits, 32)]
    return Number(f"%{layout}ll{letter}", builder.cast(builder.cast(value, read_as), int64))


def emit_print(builder: Builder, pieces: Sequence[Piece]) -> None:
    """Print the pieces by one call, so that the output of other threads does not come between them."""
    truths = [position for position, piece in enumerate(pieces) if isinstance(piece, Value)]
    # Each truth value that is spelled out doubles the code, so a line with many has numbers in their place.
    if 0 < len(truths) <= 3:
        position = truths[0]

        def spelled(word: str) -> list[Value]:
            emit_print(builder, [*pieces[:position], word, *pieces[position + 1 :]])
            return []

        builder.branch(pieces[position], lambda: spelled("True"), lambda: spelled("False"))  # type: ignore[arg-type]
        return
    plain = [_plainly(builder, piece) if isinstance(piece, Value) else piece for piece in pieces]
    text = "".join(_escaped(piece) if isinstance(piece, str) else piece.conversion for piece in plain)
    builder.effect(ops.PRINT, [piece.value for piece in plain if isinstance(piece, Number)], text)


def _escaped(text: str) -> str:
    return text.replace("%", "%%").replace("\0", "\\0")
