"""Evaluating pure code at the neighbours. Only floats differ there: every choice is the one that the thread made."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial as bind
from weakref import WeakKeyDictionary

from treadle.autodiff.spectral.neighbours import Nearby
from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import Block, Inst, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.matmul import in_rows
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.types.scalars import ScalarType, float64

PASSING = (ops.CAST, ops.CHECK, *ops.ROUNDING.values())
"""Neighbours are neither rounded nor checked, so these give their last operand."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_PARTIAL_FUNCTIONS = (ops.SQRT, ops.LOG, ops.LOG2, ops.LOG10, ops.POW, ops.ASIN, ops.ACOS)

_extended: WeakKeyDictionary[Block, Block] = WeakKeyDictionary()


def widened(builder: Builder, value: Value) -> Value:
    return builder.cast(value, float64) if value.type.kind == "f" else value


def unmoved(builder: Builder, value: Value) -> Nearby:
    wide = widened(builder, value)
    return Nearby(wide, wide, wide, wide, builder.apply(ops.ABS, wide) if wide.type is float64 else wide)


class Evaluator(Rewriter):
    """`copies` holds the thread's own values. What is within a region is copied again, to make the same choices."""

    def __init__(self, builder: Builder, copies: Mapping[Value, Value], partners: Values) -> None:
        super().__init__(builder, copies)
        self.disturbances = {value: 0.7 + 0.6 * (k * _GOLDEN_RATIO % 1.0) for k, value in enumerate(partners)}
        self.nearby: dict[Value, Nearby] = {}

    def at(self, value: Value) -> Nearby:
        found = self.nearby.get(value) or unmoved(self.builder, self.copies.get(value, value))
        if factor := self.disturbances.get(value):
            probe, control = ((Expr(self.builder, part) * factor).value for part in (found.probe, found.control))
            return found._replace(probe=probe, control=control)
        return found

    def follow(self, inst: Inst) -> None:
        """Evaluate an instruction that the thread has evaluated."""
        if inst.op in (ops.IF, ops.LOOP, ops.CALL):
            self.rewrite(inst, self.current(inst.operands))
        else:
            self.extend(inst, self.current(inst.operands), self.current(inst.results))

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.IF:
            arms = [bind(self.inline_both, block) for block in inst.blocks]
            return self.split(inst.results, self.builder.branch(operands[0], arms[0], arms[1], inst.hint))
        if inst.op is ops.LOOP:
            [block] = inst.blocks
            initial = [*operands[1:], *self.listed(inst.operands)]

            def body(*params: Value) -> Values:
                return self.inline_both(block, self.split(block.params, params))

            return self.split(inst.results, self.builder.loop(operands[0], initial, body, inst.descending))
        if inst.op is ops.CALL:
            function = _with_neighbours(inst.function)
            results = [Value(value.type) for value in function.yields]
            self.builder.append(ops.CALL, [*operands, *self.listed(inst.operands)], results, function)
            return self.split(inst.results, results)
        own = operands[1:] if inst.op is ops.CHECK else super().rewrite(inst, operands)
        self.extend(inst, operands, own)
        return own

    # Regions pass their own values, and then what stands nearby for each float.

    def listed(self, values: Values) -> list[Value]:
        return [part for value in _floats(values) for part in self.at(value)]

    def inline_both(self, block: Block, arguments: Values = ()) -> Values:
        return [*self.inline(block, arguments), *self.listed(block.yields)]

    def split(self, own: Values, both: Values) -> Values:
        groups = in_rows(both[len(own) :], len(Nearby._fields))
        self.nearby.update((value, Nearby(*group)) for value, group in zip(_floats(own), groups))
        return both[: len(own)]

    def extend(self, inst: Inst, operands: Values, results: Values) -> None:
        op = inst.op
        if op is ops.CUSTOM:
            self.extend_custom(inst)
        elif op is ops.PRODUCT:
            points = zip(*map(self.at, inst.operands))
            found = [self.builder.append(op, x, [Value(float64) for _ in results], inst.attr) for x in points]
            self.nearby.update(zip(inst.results, map(Nearby, *found)))
        elif _floats(results) and any(f and x in self.nearby for f, x in zip(op.partials, inst.operands)):
            own = [Expr(self.builder, value) for value in (*results, *operands)]
            self.nearby[inst.results[0]] = self.scalar(inst, own)

    def scalar(self, inst: Inst, own: Sequence[Expr]) -> Nearby:
        """`own` holds the thread's result and operands."""
        *points, sizes = zip(*([Expr(self.builder, part) for part in self.at(value)] for value in inst.operands))
        function = _frozen(inst, own)
        above, below, probe, control = (function(*point) for point in points)
        if inst.op in (ops.ADD, ops.SUB):
            size = sizes[0] + sizes[1]
        elif inst.op in (ops.NEG, ops.ABS, ops.COPYSIGN):
            size = sizes[0]
        elif inst.op in (ops.MUL, ops.FMA, ops.SELECT, ops.MIN, ops.MAX, ops.BORROW, ops.DOUBT, *PASSING):
            size = function(*sizes)
        else:
            size = abs(probe)
            for partial, operand, bound in zip(inst.op.partials, inst.operands, sizes):
                if partial and operand in self.nearby:
                    size += abs(partial(bound, probe, *points[2])) + abs(partial(bound, above, *points[0]))
        return Nearby(above.value, below.value, probe.value, control.value, size.value)

    def extend_custom(self, inst: Inst) -> None:
        """A function with rules of its own is called as a whole."""
        inputs = _floats(Block((), [inst]).free_values())
        nearby = [self.at(value) for value in inputs]
        found = []
        for point in range(len(Nearby._fields) - 1):
            arguments = {value: parts[point] for value, parts in zip(inputs, nearby)}
            widener = _Widener(self.builder, self.copies | arguments)
            found.append(widener.rewrite(inst, widener.current(inst.operands)))
        for result, (above, below, probe, control) in zip(inst.results, zip(*found)):
            if result.type.kind == "f":
                size = abs(Expr(self.builder, probe))
                for parts in nearby:
                    size += parts.size
                self.nearby[result] = Nearby(above, below, probe, control, size.value)


def _with_neighbours(function: Block) -> Block:
    """A function that passes values as a region does. Its callers share it, as they did the first."""
    if function not in _extended:
        params = [Value(param.type) for param in function.params]
        params += [Value(float64) for _ in _floats(params) for _ in Nearby._fields]
        evaluator = Evaluator(Builder(params), {}, ())
        arguments = evaluator.split(function.params, params)
        # Tangents of the checks would double the function, and no caller could remove them.
        for param in _floats(function.params):
            above, below, *checks = evaluator.nearby[param]
            evaluator.nearby[param] = Nearby(
                above, below, *(Expr(evaluator.builder, x).detached().value for x in checks)
            )
        block = evaluator.builder.finish(evaluator.inline_both(function, arguments))
        _extended[function] = remove_dead_code(Program("function_nearby", block)).block
    return _extended[function]


def _frozen(inst: Inst, own: Sequence[Expr]) -> Callable[..., Expr]:
    """The smooth piece of an op on which the thread's own operands lie."""
    op = inst.op
    result, *operands = own
    if op in PASSING:
        return lambda *point: point[-1]
    if op in (ops.MIN, ops.MAX):
        return lambda a, b: result.apply(ops.EQ, operands[1]).where(b, a)
    if op in (ops.ABS, ops.COPYSIGN):
        partial = op.partials[0]
        assert partial
        return lambda x, *_: x * partial(result.like(1.0), *own).cast(float64)
    if op is ops.REM:
        return lambda a, b: a + b * ((result - operands[0]) / operands[1]).apply(ops.RINT).cast(float64)

    def function(first: Expr, *others: Expr) -> Expr:
        found = first.apply(op, *others)
        # Past the edge of the domain the probe will differ, and no NaN may spoil the derivative that is used then.
        return (abs(found) < math.inf).where(found, result.cast(float64)) if op in _PARTIAL_FUNCTIONS else found

    return function


class _Widener(Rewriter):
    """Copies code with all of its floats in float64."""

    def current(self, values: Values) -> list[Value]:
        return [widened(self.builder, value) for value in super().current(values)]

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.CALL:
            return self.inline(inst.function, operands)
        if inst.op is ops.BITCAST:
            return super().rewrite(inst, [self.builder.cast(operands[0], inst.operands[0].type)])
        if inst.op is ops.CAST:
            return [self.builder.cast(operands[0], _wide(inst.target_type))]
        if inst.op in PASSING:
            return operands[-1:]
        if inst.op in (ops.CUSTOM, ops.PRODUCT):
            results = [Value(_wide(result.type)) for result in inst.results]
            return self.builder.append(inst.op, operands, results, inst.attr, list(map(self.copy, inst.blocks)))
        return super().rewrite(inst, operands)

    def copy(self, block: Block) -> Block:
        with self.builder.nested([Value(_wide(param.type)) for param in block.params]) as copy:
            copy.yields = self.inline(block, copy.params)
        return copy


def _wide(dtype: ScalarType) -> ScalarType:
    return float64 if dtype.kind == "f" else dtype


def _floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.type.kind == "f"]
