"""Operators. Those on scalars that are one instruction are emitted here, and the rest are builtins."""

import ast
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.calls import call
from treadle.frontend.memory import ARRAY_TYPES
from treadle.frontend.objects import Folded, Tree, describe, fits, is_literal, known, scalar, structure, typed
from treadle.frontend.overloads import NoOverload, choose
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.core import FALSE, TRUE, Op, Value
from treadle.types import scalars
from treadle.types.composites import is_composite
from treadle.types.functions import BUILTINS, Function
from treadle.types.generics import as_type
from treadle.types.scalars import ScalarType, is_scalar
from treadle.types.structs import is_struct

BINARY: dict[type, tuple[str, str]] = {
    ast.Add: ("+", "add"),
    ast.Sub: ("-", "sub"),
    ast.Mult: ("*", "mul"),
    ast.MatMult: ("@", "matmul"),
    ast.Div: ("/", "div"),
    ast.FloorDiv: ("//", "floordiv"),
    ast.Mod: ("%", "mod"),
    ast.Pow: ("**", "pow"),
    ast.BitAnd: ("&", "bit_and"),
    ast.BitOr: ("|", "bit_or"),
    ast.BitXor: ("^", "bit_xor"),
    ast.LShift: ("<<", "lshift"),
    ast.RShift: (">>", "rshift"),
}
UNARY: dict[type, tuple[str, str]] = {ast.USub: ("-", "neg"), ast.UAdd: ("+", "pos"), ast.Invert: ("~", "invert")}
_DIRECT = {ast.Add: ops.ADD, ast.Sub: ops.SUB, ast.Mult: ops.MUL}
_COMPARISONS = {ast.Eq: ops.EQ, ast.NotEq: ops.NE, ast.Lt: ops.LT, ast.LtE: ops.LE, ast.Gt: ops.LT, ast.GtE: ops.LE}


def binary(scope: Scope, operator: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(left, tuple) and isinstance(right, tuple) and isinstance(operator, ast.Add):
        return left + right
    if own := users_operator(scope, BINARY[type(operator)][1], left, right):
        return call(scope, own, (left, right))
    if op := _DIRECT.get(type(operator)):
        a, b = typed(left, structure(right)), typed(right, structure(left))
        if isinstance(a, Tree) and is_scalar(a.type) and a.type is structure(b) and a.type.kind in op.kinds:
            rounded = scope.rounded if op is ops.MUL else list
            return scalar(*rounded([scope.builder.apply(op, *rounded([*a.leaves, *b.leaves]))]))
    return _by_builtin(scope, *BINARY[type(operator)], left, right)


def unary(scope: Scope, operator: ast.unaryop, operand: Any) -> Any:
    if isinstance(operator, ast.Not):
        return scalar(scope.builder.apply(ops.NOT, scope.truth(operand)))
    if is_literal(operand) and not isinstance(operator, ast.Invert):
        return -operand if isinstance(operator, ast.USub) else operand
    return _by_builtin(scope, *UNARY[type(operator)], operand)


def users_operator(scope: Scope, name: str, *operands: Any) -> Function | None:
    """The user's function that has an operator's name, such as `add`, if it takes these operands as they are."""
    if scope.definition.is_builtin or scope.definition.dialect:
        return None
    function = scope.names.get(name)
    if not isinstance(function, Function) or function.is_builtin:
        return None
    try:
        definition, _ = choose(function, typed(operands), {})
    except NoOverload:
        return None
    # Within such a function, the operator is the builtin again.
    return None if any(definition is active for active, _ in scope.compilation.stack) else function


def _by_builtin(scope: Scope, symbol: str, name: str, *operands: Any) -> Any:
    function = BUILTINS[name]
    if any(is_struct(structure(operand)) for operand in operands):
        # No builtin takes a struct, so here the user's function may convert literals, or be the one under way.
        own = scope.names.get(name)
        function = own if isinstance(own, Function) else function
    try:
        return call(scope, function, operands)
    except NoOverload:
        advice = "Kernels do not convert between types implicitly: write the conversion, as in `float(i)`."
        raise CompileError(f"cannot apply `{symbol}` to {' and '.join(map(describe, operands))}", advice) from None


def compare(scope: Scope, operator: ast.cmpop, left: Any, right: Any) -> Value:
    kind = type(operator)
    builder = scope.builder
    arrays = [x for x in (left, right) if isinstance(structure(x), ARRAY_TYPES)]
    if kind in (ast.Is, ast.IsNot) and arrays and (left is None or right is None):
        is_present = scope.truth(arrays[0])
        return is_present if kind is ast.IsNot else builder.apply(ops.NOT, is_present)
    if kind in (ast.In, ast.NotIn):
        found = FALSE
        for item in scope.items(right):
            found = builder.apply(ops.OR, found, compare(scope, ast.Eq(), left, item))
        return found if kind is ast.In else builder.apply(ops.NOT, found)
    if kind in (ast.Is, ast.IsNot) or not all(is_literal(x) or isinstance(x, Tree) for x in (left, right)):
        return TRUE if _compare_static(kind, left, right) else FALSE
    a, b = _comparable(left, right), _comparable(right, left)
    a, b = (Tree(side.type, scope.rounded(side.leaves)) for side in (a, b))
    if kind in (ast.Gt, ast.GtE):
        a, b = b, a
    op: Op = _COMPARISONS[kind]
    if is_scalar(a.type) and is_scalar(b.type):
        common = _promoted(a.type, b.type)
        return builder.apply(op, builder.cast(a.leaves[0], common), builder.cast(b.leaves[0], common))
    if a.type is not b.type or not is_composite(a.type) or op not in (ops.EQ, ops.NE):
        raise CompileError(f"cannot compare {describe(left)} with {describe(right)}")
    equal = TRUE
    for x, y in zip(a.leaves, b.leaves):
        equal = builder.apply(ops.AND, equal, builder.apply(ops.EQ, x, y))
    return equal if op is ops.EQ else builder.apply(ops.NOT, equal)


def _compare_static(kind: type, left: Any, right: Any) -> bool:
    if kind in (ast.Is, ast.IsNot):
        if all(is_literal(x) or isinstance(x, Tree) for x in (left, right)):
            raise CompileError(f"`is` cannot compare {describe(left)} with {describe(right)}", "Use `==`.")
        a, b = (as_type(x) if isinstance(x, type) else x for x in (left, right))
        return (a is b) == (kind is ast.Is)
    if kind not in (ast.Eq, ast.NotEq) or any(isinstance(x, Tree) for x in (left, right)):
        raise CompileError(f"cannot compare {describe(left)} with {describe(right)}")
    a, b = (as_type(known(x, "a tuple that is compared")) for x in (left, right))
    return bool(a == b) == (kind is ast.Eq)


def _comparable(thing: Any, other: Any) -> Tree:
    """A literal takes the other side's type, unless that would wrap it."""
    dtype = structure(other)
    if isinstance(thing, Folded) and is_scalar(dtype) and dtype.bits == 64:
        return typed(thing, dtype)  # type: ignore[no-any-return]
    adopts = is_literal(thing) and fits(thing, dtype) and (dtype.kind == "f" or dtype.convert(thing) == thing)
    return typed(thing, dtype if adopts else None)  # type: ignore[no-any-return]


def _promoted(a: ScalarType, b: ScalarType) -> ScalarType:
    if a is b:
        return a
    if "f" in (a.kind, b.kind):
        return scalars.float64 if scalars.float64 in (a, b) else scalars.float32
    return scalars.uint64 if scalars.uint64 in (a, b) else scalars.int64
