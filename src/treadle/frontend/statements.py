"""Lowering statements.

The IR has no jumps. The code after a branch that always exits goes into the other arm, and the remaining `return`,
`break` and `continue` set flags under which the rest is skipped.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import CompileError
from treadle.frontend import operators, places
from treadle.frontend.buffers import copy_if_local
from treadle.frontend.calls import call
from treadle.frontend.expressions import Expressions
from treadle.frontend.loops import run_loop, trip_limit
from treadle.frontend.memory import Element
from treadle.frontend.objects import NotConstant, OwnSyntax, Range, describe, leaves, scalar, structure, typed, zeros
from treadle.frontend.overloads import conforms, declared_structure
from treadle.frontend.scope import BROKE, EXITS, RESULT, RETURNED, SKIPPING
from treadle.ir import ops
from treadle.ir.core import FALSE, TRUE, Value, const
from treadle.ir.expr import Expr
from treadle.types.generics import as_type, is_concrete, type_name
from treadle.types.scalars import int64

Body = Sequence[ast.stmt]

_ATOMIC_BITS = {ast.BitAnd: ops.FETCH_AND, ast.BitOr: ops.FETCH_OR, ast.BitXor: ops.FETCH_XOR}


class Statements(Expressions):
    returned: Any = None
    """What the first `return` gave, to which the others must conform."""

    def execute(self, body: Body) -> None:
        for position, statement in enumerate(body):
            self.focus(statement)
            if isinstance(statement, ast.If) and self.branch_around(statement, body[position + 1 :]):
                return
            getattr(self, f"execute_{type(statement).__name__}", self.unsupported)(statement)
            if self.flag(SKIPPING) is not FALSE:
                if rest := body[position + 1 :]:
                    self.unless(SKIPPING, lambda: self.execute(rest), rest[-1])
                return

    def branch_around(self, node: ast.If, rest: Body) -> bool:
        """If one arm always exits, lower the `if` with the `rest` of its block in the other arm."""
        if not rest or not (_always_exits(node.body) or _always_exits(node.orelse)):
            return False
        then, otherwise = ([*arm, *([] if _always_exits(arm) else rest)] for arm in (node.body, node.orelse))
        self.fork(self.condition(node.test), lambda: self.execute(then), lambda: self.execute(otherwise), rest[-1])
        return True

    def unless(self, flag: str, run: Callable[[], None], last: ast.stmt) -> None:
        def stayed() -> None:
            self.set_flags(FALSE, *EXITS)
            run()

        self.fork(
            self.flag(flag), lambda: self.set_flags(TRUE, flag if self.loops else RETURNED, SKIPPING), stayed, last
        )

    def set_flags(self, value: Value, *names: str) -> None:
        self.variables |= dict.fromkeys(names, scalar(value))

    def execute_Pass(self, node: ast.Pass) -> None:
        pass

    def execute_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def execute_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            is_copy = isinstance(target, ast.Name) and isinstance(node.value, ast.Name)
            self.assign(target, copy_if_local(self.builder, value) if is_copy else value)

    def execute_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            dtype = as_type(self.evaluate(node.annotation))
            value = self.evaluate(node.value)
            self.assign(node.target, places.conformed(value, dtype) if is_concrete(dtype) else value)

    def execute_AugAssign(self, node: ast.AugAssign) -> None:
        place = places.resolve(self, node.target)
        if isinstance(place, places.Place) and (update := _own_update(place, node.op)):
            operand = self.evaluate(node.value)
            self.focus(node)
            return update(self, operand)
        if isinstance(node.op, ast.Add | ast.Sub) and _holds_numbers_in_memory(place):
            operand = self.evaluate(node.value)
            self.focus(node)
            is_whole = place.type is place.root.type
            name = operators.BINARY[type(node.op)][1]
            if is_whole or not operators.users_operator(self, name, zeros(place.type), operand):
                value = places.conformed(operand, place.type)
                change = value if isinstance(node.op, ast.Add) else operators.unary(self, ast.USub(), value)
                places.write(self, place, change, ops.ACCUMULATE)
                return
            old = places.read(self, place)
        else:
            old = places.read(self, place)
            operand = self.evaluate(node.value)
        self.focus(node)
        value = operators.binary(self, node.op, old, operand)
        if isinstance(node.target, ast.Name):
            self.bind(node.target.id, value)
        else:
            places.write(self, place, value)

    def execute_Assert(self, node: ast.Assert) -> None:
        if self.compilation.is_debug:
            text = node.msg.value if isinstance(node.msg, ast.Constant) else ast.unparse(node.test)
            fault = ops.Fault(AssertionError, f"assertion failed: {ops.escaped(str(text))}")
            self.builder.apply(ops.CHECK, self.condition(node.test), TRUE, attr=fault)

    def execute_If(self, node: ast.If) -> None:
        self.fork(self.condition(node.test), lambda: self.execute(node.body), lambda: self.execute(node.orelse), node)

    def execute_Return(self, node: ast.Return) -> None:
        self.leave(node.value and self.evaluate(node.value))

    def leave(self, value: Any) -> None:
        annotation = self.definition.annotations.get("return")
        declared = declared_structure(annotation, value)
        value = typed(value, declared if self.returned is None else structure(self.returned[0]))
        if not self.definition.is_builtin and not conforms(value, declared):
            shown = f"({', '.join(map(type_name, declared))})" if isinstance(declared, tuple) else type_name(declared)
            raise CompileError(f"`{self.definition.name}` is declared to return {shown}, not {describe(value)}")
        result = (value, tuple(map(self.read, self.outputs)))
        if self.returned is not None and structure(result) != structure(self.returned):
            raise CompileError(
                f"this returns {describe(value)}, but an earlier `return` gives {describe(self.returned[0])}"
            )
        self.returned = self.variables[RESULT] = result
        self.set_flags(TRUE, *EXITS)

    def execute_Break(self, node: ast.Break) -> None:
        self.set_flags(TRUE, BROKE, SKIPPING)

    def execute_Continue(self, node: ast.Continue) -> None:
        self.set_flags(TRUE, SKIPPING)

    def execute_While(self, node: ast.While) -> None:
        endless = False

        def step(iteration: Value) -> None:
            nonlocal endless
            condition = self.condition(node.test)
            endless = condition is TRUE
            self.fork(condition, lambda: self.execute(node.body), lambda: self.set_flags(TRUE, BROKE), node)

        run_loop(self, node, const(int64, 2**62), step)
        self.after_loop(node)
        if endless and RESULT in self.variables and not _has_break(node.body):
            self.set_flags(TRUE, *EXITS)

    def execute_For(self, node: ast.For) -> None:
        iterable = self.evaluate(node.iter)
        if hasattr(structure(iterable), "_next_"):
            self.iterate(node, iterable)
        elif not (isinstance(iterable, Range) and self.loop_over(node, iterable)):
            self.unroll(node, self.items(iterable))
        self.after_loop(node)

    def iterate(self, node: ast.For, iterator: Any) -> None:
        """Loop over a struct whose function `_next_` returns it advanced, whether it had an item, and that item.

        In place of an item it may return a range of positions, at each of which the function `_at_` finds one.
        """
        name, has_left = f"$iterator{len(self.loops)}", f"$left{len(self.loops)}"

        def body(item: Any) -> None:
            self.assign(node.target, item)
            self.execute(node.body)

        def go_through(positions: Range) -> None:
            def inner_step(iteration: Value) -> None:
                position = Expr(self.builder, iteration).cast(positions.start.type) + positions.start
                body(call(self, iterator.type._at_, [self.variables[name], scalar(position.value)]))
                self.variables[has_left] = self.variables[BROKE]

            self.set_flags(FALSE, has_left)
            run_loop(self, node, trip_limit(self.builder, positions), inner_step, has_left)
            self.variables[BROKE] = self.variables.pop(has_left)

        def step(iteration: Value) -> None:
            self.variables[name], found, item = call(self, iterator.type._next_, [self.variables[name]])
            take = go_through if isinstance(item, Range) else body
            self.fork(self.truth(found), lambda: take(item), lambda: self.set_flags(TRUE, BROKE), node)

        self.variables[name] = iterator
        run_loop(self, node, const(int64, 2**62), step, name)
        del self.variables[name]

    def loop_over(self, node: ast.For, bounds: Range) -> bool:
        """Lower a run-time loop, unless the body needs its variable at compile time and can be given that."""
        keeps_counter = False

        def step(iteration: Value) -> None:
            nonlocal keeps_counter
            index = Expr(self.builder, iteration).cast(bounds.start.type) * bounds.step + bounds.start
            self.assign(node.target, scalar(index.value))
            self.execute(node.body)
            keeps_counter = leaves(self.variables.get(counter)) == [index.value]

        counter = getattr(node.target, "id", "")
        if structure(self.variables.get(counter)) is not bounds.start.type:
            self.variables = {name: value for name, value in self.variables.items() if name.lstrip("?") != counter}
        limit = trip_limit(self.builder, bounds)
        before = dict(self.variables)
        depth = len(self.loops)
        try:
            run_loop(self, node, limit, step)
        except NotConstant:
            if limit.constant is None:
                raise
            self.variables = before
            self.loops = self.loops[:depth]
            self.focus(node.iter)
            return False
        # After a loop that surely ran to its end, its variable is as well known as if it had been unrolled.
        trips, start, stride = limit.constant, bounds.start.constant, bounds.step.constant
        if keeps_counter and None not in (trips, start, stride) and trips > 0 and not _has_break(node.body):
            self.assign(node.target, scalar(const(bounds.start.type, start + (trips - 1) * stride)))
        return True

    def unroll(self, node: ast.For, items: list[Any]) -> None:
        def step(item: Any) -> None:
            self.variables.pop(getattr(node.target, "id", ""), None)
            self.assign(node.target, item)
            self.execute(node.body)

        self.loops.append(node)
        for item in items:
            self.unless(BROKE, lambda: step(item), node)  # noqa: B023
        self.loops.pop()

    def after_loop(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            self.focus(node.orelse[0])
            raise CompileError("`else` after a loop is not supported in kernels")
        self.set_flags(self.flag(RETURNED), *EXITS)


def _own_update(place: places.Place, operator: ast.operator) -> Callable[[Statements, Any], None] | None:
    """How to carry out an augmented assignment that is neither an add to memory nor a read and then a write."""
    if isinstance(dtype := place.type, OwnSyntax):
        return lambda scope, operand: dtype.update(scope, operator, places.read(scope, place), operand)
    if not isinstance(place.root, Element):
        return None
    if (op := _ATOMIC_BITS.get(type(operator))) and all(leaf.kind in ops.INTEGERS for _, leaf in dtype._leaves_):
        return lambda scope, operand: places.write(scope, place, operand, op)
    return place.root.own_update(place, operator)


def _holds_numbers_in_memory(place: Any) -> bool:
    if not isinstance(place, places.Place) or not isinstance(place.root, Element) or hasattr(place.type, "_fields_"):
        return False
    return all(dtype.kind in ops.NUMBERS for _, dtype in place.type._leaves_)


def _always_exits(body: Body) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)


def _has_break(body: Body) -> bool:
    return any(isinstance(s, ast.Break) or (isinstance(s, ast.If) and _has_break([*s.body, *s.orelse])) for s in body)
