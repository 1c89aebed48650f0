"""Lowering expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from treadle.errors import CompileError
from treadle.frontend import operators, places
from treadle.frontend.calls import call, is_plain_builtin, takes_references
from treadle.frontend.constants import keeping_digits
from treadle.frontend.memory import ARRAY_TYPES
from treadle.frontend.objects import Range, ThreadIndex, Tree, captured, describe, known, scalar, structure, typed
from treadle.frontend.scope import Conflict, Scope, Variables
from treadle.frontend.static import evaluate_static
from treadle.ir import ops
from treadle.ir.core import FALSE, TRUE, Value, const
from treadle.types.arrays import MAX_DIMENSIONS
from treadle.types.composites import is_composite
from treadle.types.functions import BUILTINS

MAX_UNROLLED = 10_000
"""Iterations that the front end unrolls in one kernel, over all its loops."""

_CHOSEN = "$chosen"


class Expressions(Scope):
    def evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        outer = self.node
        self.focus(node)
        result = getattr(self, f"evaluate_{type(node).__name__}", self.unsupported)(node)
        self.focus(outer)
        return result

    def unsupported(self, node: ast.AST) -> None:
        names = {"Try": "`try`", "Dict": "a dict", "Set": "a set", "JoinedStr": "an f-string", "FunctionDef": "`def`"}
        kind = type(node).__name__
        raise CompileError(f"{names.get(kind, f'`{kind.lower()}`')} is not supported in kernels")

    def evaluate_Name(self, node: ast.Name) -> Any:
        return self.read(node.id)

    def evaluate_Attribute(self, node: ast.expr) -> Any:
        return places.read(self, places.resolve(self, node))

    evaluate_Subscript = evaluate_Attribute

    def evaluate_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def evaluate_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(self.spread(node.elts, self.evaluate))

    evaluate_List = evaluate_Tuple

    def evaluate_BinOp(self, node: ast.BinOp) -> Any:
        # A long sum is a deep tree, which would use up the stack if it were walked by recursion.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            self.focus(link)
            value = keeping_digits(self, partial(operators.binary, self, link.op), [value, self.evaluate(link.right)])
        return value

    def evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return keeping_digits(self, partial(operators.unary, self, node.op), [self.evaluate(node.operand)])

    def evaluate_BoolOp(self, node: ast.BoolOp) -> Tree:
        result = self.condition(node.values[0])
        for operand in node.values[1:]:
            result = self.short_circuit(result, isinstance(node.op, ast.And), lambda: self.condition(operand))  # noqa: B023
        return scalar(result)

    def evaluate_Compare(self, node: ast.Compare) -> Tree:
        def chain(left: Any, k: int) -> Value:
            right = self.evaluate(node.comparators[k])
            kinds = {getattr(structure(typed(side)), "kind", None) for side in (left, right)}
            if len(node.ops) > 1 and kinds > {"b"} and not self.definition.dialect:
                advice = "`a == b == c` means `a == b and b == c`. Add brackets to compare a comparison."
                raise CompileError(f"this chain compares {describe(left)} with {describe(right)}", advice)
            holds = operators.compare(self, node.ops[k], left, right)
            return holds if k + 1 == len(node.ops) else self.short_circuit(holds, True, lambda: chain(right, k + 1))

        return scalar(chain(self.evaluate(node.left), 0))

    def evaluate_IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(
            self.condition(node.test), lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
        )

    def evaluate_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        def expand(generators: list[ast.comprehension]) -> Iterator[Any]:
            if not generators:
                yield self.evaluate(node.elt)
                return
            for item in self.items(self.evaluate(generators[0].iter)):
                self.assign(generators[0].target, item)
                if all(
                    known(scalar(self.condition(test)), "a comprehension's condition") for test in generators[0].ifs
                ):
                    yield from expand(generators[1:])

        targets = {part.id for g in node.generators for part in ast.walk(g.target) if isinstance(part, ast.Name)}
        hidden = {name: self.variables[name] for name in targets if name in self.variables}
        result = tuple(expand(node.generators))
        self.variables = {name: value for name, value in self.variables.items() if name not in targets} | hidden
        return result

    evaluate_GeneratorExp = evaluate_ListComp

    def evaluate_Call(self, node: ast.Call) -> Any:
        if node in self.definition.source.static_values:
            return captured(self.definition.source.static_values[node])
        callee = self.evaluate(node.func)
        if callee is BUILTINS["static"] and len(node.args) == 1:
            return evaluate_static(self, node)
        origins: dict[int, places.Place] = {}

        def argument(part: ast.expr) -> Any:
            if not takes_references(callee):
                return self.evaluate(part)
            value = places.read(self, place := places.resolve(self, part))
            origins[id(value)] = place
            return value

        args = self.spread(node.args, argument)
        if any(keyword.arg is None for keyword in node.keywords):
            raise CompileError("`**` is not supported in the arguments of a call")
        named = {str(keyword.arg): argument(keyword.value) for keyword in node.keywords}
        self.focus(node)
        if not named and is_plain_builtin(callee) and callee is not BUILTINS["bit_count"]:  # It counts the type's bits.
            return keeping_digits(self, lambda *given: call(self, callee, given), args)
        return call(self, callee, args, named, origins)

    def condition(self, node: ast.expr) -> Value:
        return self.truth(self.evaluate(node))

    def short_circuit(self, first: Value, continues_if: bool, second: Callable[[], Value]) -> Value:
        arms = (lambda: scalar(second()), lambda: scalar(FALSE if continues_if else TRUE))
        return self.truth(self.choose(first, *(arms if continues_if else arms[::-1])))

    def choose(self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Evaluate one of two expressions."""
        if condition.constant is not None:
            return then() if condition.constant else otherwise()
        found: list[tuple[Variables, Any]] = []

        def arm(evaluate: Callable[[], Any]) -> None:
            value = evaluate()
            found.append((self.variables, value))
            if len(found) == 2:  # Only now can a literal on either side take the other's type.
                for (variables, own), (_, other) in zip(found, reversed(found)):
                    variables[_CHOSEN] = typed(own, structure(typed(other) if type(other) is float else other))

        self.fork(condition, lambda: arm(then), lambda: arm(otherwise))
        if isinstance(result := self.variables.pop(_CHOSEN), Conflict):
            raise CompileError(f"the two sides have different types: {' and '.join(describe(x) for _, x in found)}")
        return result

    def spread(self, nodes: Sequence[ast.expr], evaluate: Callable[[ast.expr], Any]) -> list[Any]:
        values = []
        for node in nodes:
            values += self.starred(node.value) if isinstance(node, ast.Starred) else [evaluate(node)]
        return values

    def starred(self, node: ast.expr) -> list[Any]:
        """The items of `*node`. A slice of an array has as many as its bounds say, and each index is checked."""
        if not isinstance(node, ast.Subscript) or not isinstance(node.slice, ast.Slice):
            return self.items(self.evaluate(node))
        base = places.resolve(self, node.value)
        key = self.evaluate(node.slice)
        if not (isinstance(base, places.Place) and isinstance(base.type, ARRAY_TYPES)):
            return self.items(places.read(self, places.index(self, base, key)))
        bounds = places.known_index(key)
        if bounds.stop is None or min(bounds.start or 0, bounds.stop, bounds.step or 0) < 0 or bounds.step == 0:
            raise CompileError("to be unpacked, a slice of an array must count upward to a stop that is not negative")
        indices = self.within_limit(range(bounds.start or 0, bounds.stop, bounds.step or 1))
        return [places.read(self, places.index(self, base, k, node.value)) for k in indices]

    def items(self, thing: Any) -> list[Any]:
        """The items of something whose length is known at compile time."""
        if isinstance(thing, Tree) and is_composite(thing.type):
            return [places.read(self, places.index(self, thing, k)) for k in range(thing.type._shape_[0])]
        if isinstance(thing, Range):
            dtype = thing.start.type
            bounds = known(tuple(map(scalar, (thing.start, thing.stop, thing.step))), "the bounds of this range")
            return [scalar(const(dtype, k)) for k in self.within_limit(range(*bounds))]
        if isinstance(thing, tuple):
            return list(thing)
        if isinstance(thing, list | range):
            return list(map(captured, self.within_limit(thing)))
        raise CompileError(f"cannot iterate over {describe(thing)}")

    def within_limit(self, items: Sequence[Any]) -> Sequence[Any]:
        if not self.definition.is_builtin:
            self.compilation.unrolled += len(items)
        if self.compilation.unrolled > MAX_UNROLLED:
            fact = f"cannot unroll {len(items)} iterations: the limit for one kernel is {MAX_UNROLLED}"
            raise CompileError(fact, "A loop is unrolled when its body needs its variable at compile time.")
        return items

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, self.unpacked(value, len(target.elts))):
                self.assign(part, item)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            places.write(self, places.resolve(self, target), value)
        else:
            self.unsupported(target)

    def unpacked(self, value: Any, count: int) -> list[Any]:
        if isinstance(value, ThreadIndex) and count <= MAX_DIMENSIONS:
            return [scalar(self.builder.apply(ops.TID, attr=axis)) for axis in range(count)]
        if len(items := self.items(value)) != count:
            raise CompileError(f"cannot unpack {len(items)} values into {count} names")
        return items
