"""Forward mode. The program runs as before, and beside each value that varies it computes that value's tangent.

The tangent of a pointer is the address of its shadow: memory that holds the tangents of what it points to, laid out
alike. So pointers and floats pass through branches, loops and frames in the same way, and an adjoint is a program
like any other.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial as bind
from functools import reduce
from weakref import WeakKeyDictionary

from treadle.autodiff.atomics import replaced_old_value
from treadle.autodiff.matmul import product_tangents
from treadle.autodiff.spectral.rules import factor_tangents, matrix_of
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import NULL, Block, Inst, Op, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.flow import Carrier, executed, links, reachable, storage_of
from treadle.passes.fma import FUSABLE

Slots = dict[ops.Slot, ops.Slot]

_dependences: WeakKeyDictionary[Block, list[tuple[int, int]]] = WeakKeyDictionary()


def tangent_program(
    primal: Program, seeds: Mapping[Value, Value], slots: Slots | None = None, propagates: bool = True
) -> Program:
    """`seeds` gives the tangent of some parameters. Those that are not parameters already are added after the others.

    Memory that is reached through any other pointer, or through one that is loaded, is constant. `slots` gains the slot
    for the tangent of each saved value, and is shared by a program that leaves a log and one that reads it. Without
    `propagates`, all that the program writes is constant.
    """
    forward = _TangentRewriter(primal, seeds, {} if slots is None else slots)
    sources: list[Carrier] = [*seeds, *forward.slots, *_own_memory(primal.block)]
    forward.varied = _find_varied(primal.block, sources, "fp" if propagates else "p")
    program = forward.run(primal)
    program.block.params = list(
        dict.fromkeys([*primal.block.params, *(t for t in seeds.values() if t.constant is None)])
    )
    return remove_dead_code(program)


def _own_memory(block: Block) -> list[Value]:
    """The pointers to local arrays and to tiles."""
    return [result for inst in block.walk() if inst.op in (ops.BUFFER, ops.SHARED) for result in inst.results]


def _find_varied(block: Block, seeds: Iterable[Carrier], kinds: str) -> set[Carrier]:
    """The values and slots whose tangent may not be zero."""
    return reachable(seeds, tangent_flow(block, kinds))


def _dependences_of(function: Block) -> list[tuple[int, int]]:
    """Each pair of positions of a parameter, and of a result to which its tangent may flow."""
    if function not in _dependences:
        edges = tangent_flow(function, "f")
        pairs = []
        for source, param in enumerate(function.params):
            if param.type.kind == "f":
                varied = reachable([param], edges)
                pairs += [(source, target) for target, value in enumerate(function.yields) if value in varied]
        _dependences[function] = pairs
    return _dependences[function]


def tangent_flow(block: Block, kinds: str) -> dict[Carrier, list[Carrier]]:
    """From each value and slot, to those of these kinds of scalar whose tangents are computed from its tangent."""
    edges: dict[Carrier, list[Carrier]] = defaultdict(list)
    for inst in executed(block):
        op = inst.op
        pairs: list[tuple[Carrier, Carrier]] = list(links(inst))
        if op in ops.MEMORY:
            pairs = [(inst.operands[0], result) for result in inst.results if result.type.kind == "f"]
        elif op is ops.CUSTOM and inst.rules.gradient:
            pairs += [(operand, y) for operand in inst.operands for y in inst.results if y.type.kind == "f"]
        elif op is ops.CALL:
            pairs = [(inst.operands[source], inst.results[target]) for source, target in _dependences_of(inst.function)]
        elif op is ops.PRODUCT:
            first, *others = inst.results
            pairs = [*((operand, first) for operand in inst.operands), *((first, other) for other in others)]
        elif op is ops.FACTORS:
            pairs = [(entry, result) for entry in matrix_of(inst, inst.operands) for result in inst.results]
        elif op is ops.SAVE:
            pairs = [(inst.operands[1], inst.slot)]
        elif op is ops.RESTORE:
            pairs = [(inst.slot, inst.results[0])]
        elif not inst.blocks:
            differentiable = [operand for operand, partial in zip(inst.operands, op.partials) if partial]
            pairs = [
                (operand, inst.results[0])
                for operand in differentiable
                if operand.type.kind == inst.results[0].type.kind
            ]
        for source, target in pairs:
            if target.type.kind in kinds:
                edges[source].append(target)
    return edges


class _TangentRewriter(Rewriter):
    def __init__(self, primal: Program, seeds: Mapping[Value, Value], slots: Slots) -> None:
        super().__init__()
        self.seeds = seeds
        self.slots = slots
        declared = [inst for inst in primal.block.walk() if inst.op is ops.BUFFER]
        shadows = {inst.buffer: ops.Buffer(inst.buffer.size) for inst in declared}
        self.buffers = {inst.results[0]: shadows[inst.buffer] for inst in declared}
        self.tangents = dict(seeds)
        """From a primal value to its tangent. One that is missing is zero."""
        self.varied: set[Carrier] = set()
        self.duals: dict[tuple[Block, tuple[int, ...]], Block] = {}
        """By the primal function and the positions of its varied parameters."""

    def tangents_of(self, values: Iterable[Value]) -> list[Value]:
        return [self.tangents.get(value) or zero(value.type) for value in values]

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        op = inst.op
        if op is ops.IF:
            arms = [bind(self.inline_with_tangents, block, inst) for block in inst.blocks]
            return self.split(inst.results, self.builder.branch(operands[0], arms[0], arms[1], inst.hint))
        if op is ops.LOOP:
            return self.loop(inst, operands)
        if op is ops.FOREACH:
            sums = self.builder.foreach(inst.space, lambda *at: self.inline_with_tangents(inst.blocks[0], inst, at))
            return self.split(inst.results, sums)
        if op is ops.CUSTOM:
            return self.custom_call(inst)
        if op is ops.CALL and not self.varied.isdisjoint(inst.results):
            return self.call(inst, operands)
        results = super().rewrite(inst, operands)
        if op in ops.MEMORY:
            self.access(inst, operands, results)
        elif op is ops.SHARED:
            self.tangents.update(zip(inst.results, self.builder.shared(inst.storage)))
        elif op is ops.SAVE and inst.slot in self.varied:
            [tangent] = self.tangents_of(inst.operands[1:])
            self.builder.append(ops.SAVE, (operands[0], tangent), (), self.slot(inst.slot))
        elif op is ops.PRODUCT and inst.results[0] in self.varied:
            found = product_tangents(self.builder, inst.product, operands, self.tangents_of(inst.operands))
            self.tangents.update(zip(inst.results, found))
        elif op is ops.FACTORS and inst.results[0] in self.varied:
            tangents = self.tangents_of(matrix_of(inst, inst.operands))
            self.tangents.update(
                zip(inst.results, factor_tangents(self.builder, inst.decomposition, results, tangents))
            )
        elif results and inst.results[0] in self.varied:
            self.tangents[inst.results[0]] = self.derivative(inst, operands, results[0])
        return results

    def derivative(self, inst: Inst, operands: Values, result: Value) -> Value:
        builder = self.builder
        if inst.op is ops.BUFFER:
            return builder.apply(ops.BUFFER, attr=self.buffers[inst.results[0]])
        if inst.op is ops.RESTORE:
            return builder.apply(ops.RESTORE, operands[0], attr=self.slot(inst.slot))
        if inst.op is ops.SELECT:
            return builder.apply(ops.SELECT, operands[0], *self.tangents_of(inst.operands[1:]))
        arguments = [Expr(builder, value) for value in (result, *operands)]
        terms = [
            _term(inst.op, partial, Expr(builder, tangent), arguments).cast(result.type)
            for partial, tangent in zip(inst.op.partials, self.tangents_of(inst.operands))
            if partial and tangent is not zero(tangent.type)
        ]
        return _total(terms, result)

    def slot(self, primal: ops.Slot) -> ops.Slot:
        return self.slots.setdefault(primal, ops.Slot(primal.table, primal.type))

    # Regions. They pass their own values, and then the tangents of those that stand for a varied result.

    def passed(self, values: Values, region: Inst) -> list[Value]:
        return [value for value, result in zip(values, region.results) if result in self.varied]

    def inline_with_tangents(self, block: Block, region: Inst, arguments: Values = ()) -> Values:
        return [*self.inline(block, arguments), *self.tangents_of(self.passed(block.yields, region))]

    def split(self, primal: Values, both: Values) -> Values:
        self.tangents.update(zip([value for value in primal if value in self.varied], both[len(primal) :]))
        return both[: len(primal)]

    def loop(self, inst: Inst, operands: Values) -> Values:
        [block] = inst.blocks

        def body(*params: Value) -> Values:
            return self.inline_with_tangents(block, inst, self.split(block.params, params))

        initial = [*operands[1:], *self.tangents_of(self.passed(inst.operands, inst))]
        return self.split(inst.results, self.builder.loop(operands[0], initial, body, inst.descending))

    def call(self, inst: Inst, operands: Values) -> Values:
        sources = {source for source, _ in _dependences_of(inst.function)}
        varied = tuple(k for k in sorted(sources) if inst.operands[k] in self.varied)
        if (inst.function, varied) not in self.duals:
            self.duals[inst.function, varied] = self.dual_function(inst.function, varied)
        dual = self.duals[inst.function, varied]
        arguments = [*operands, *self.tangents_of(inst.operands[k] for k in varied)]
        results = [Value(value.type) for value in dual.yields]
        return self.split(inst.results, self.builder.append(ops.CALL, arguments, results, dual))

    def dual_function(self, function: Block, varied: Sequence[int]) -> Block:
        """It also takes the tangents of the `varied` parameters, and also yields those of the results that vary."""
        arguments = [Value(param.type) for param in function.params]
        seeds = {function.params[k]: Value(function.params[k].type) for k in varied}
        inner = _TangentRewriter(Program("function", function), seeds, {})
        inner.varied = _find_varied(function, seeds, "f")
        inner.duals = self.duals
        inner.builder.block.params = [*arguments, *seeds.values()]
        results = inner.inline(function, arguments)
        tangents = inner.tangents_of(value for value in function.yields if value in inner.varied)
        return remove_dead_code(Program("function_dual", inner.builder.finish([*results, *tangents]))).block

    def custom_call(self, inst: Inst) -> Values:
        """A hand-written gradient gives one row of the Jacobian for each unit cotangent."""
        body, _, gradient = inst.blocks
        if not inst.rules.gradient or inst.rules.is_exact:
            return self.split(inst.results, self.inline_with_tangents(body, inst))
        self.check_rule(inst)
        results = self.inline(body)
        outputs = [result for result in inst.results if result.type.kind == "f"]
        tangents = [Expr(self.builder, tangent) for tangent in self.tangents_of(inst.operands)]
        for output in filter(self.varied.__contains__, outputs):
            unit = [const(other.type, int(other is output)) for other in outputs]
            row = Rewriter(self.builder, self.copies).inline(gradient, unit)
            terms = [
                tangent.apply(ops.EQ, 0.0).where(0.0, tangent * entry).cast(output.type)
                for operand, tangent, entry in zip(inst.operands, tangents, row)
                if operand in self.varied and entry is not zero(entry.type)
            ]
            self.tangents[output] = _total(terms, output)
        return results

    def check_rule(self, inst: Inst) -> None:
        body, _, gradient = inst.blocks
        touched = [inner for inner in self.on_arrays(executed(body)) if inner.operands[0] in self.varied]
        used = self.on_arrays(gradient.walk())
        is_varied = not self.varied.isdisjoint(
            [*inst.operands, *inst.results, *(y for i in touched for y in i.results)]
        )
        if is_varied and (touched or used):
            raise CompileError(
                "forward mode cannot differentiate a function that has a custom gradient and uses arrays or tiles",
                "Pass it the elements instead, or remove its `func_grad`.",
                [where for where in (inst.where, (used or touched)[0].where) if where],
            )

    def on_arrays(self, insts: Iterable[Inst]) -> list[Inst]:
        return [inst for inst in insts if inst.op in ops.MEMORY and inst.operands[0] not in self.buffers]

    # Memory

    def access(self, inst: Inst, operands: Values, results: Values) -> None:
        [base] = self.tangents_of(inst.operands[:1])
        scalars = inst.results or inst.operands[3:]
        fields = [k for k, value in enumerate(scalars) if value.type.kind == "f"]
        if inst.op is ops.ACCUMULATE:
            fields = [k for k in fields if scalars[k] in self.varied]
        if base is NULL or not fields:
            return
        access_shadow = bind(self.access_shadow, inst, base, fields, operands, results)
        if inst.operands[0] in self.seeds or inst.operands[0] in self.buffers or storage_of(inst):
            found = access_shadow()
        else:
            absent = [zero(results[k].type) for k in fields if results]
            found = self.builder.branch(self.builder.apply(ops.NE, base, NULL), access_shadow, lambda: absent)
        self.tangents.update({scalars[k]: tangent for k, tangent in zip(fields, found) if scalars[k] in self.varied})

    def access_shadow(self, inst: Inst, base: Value, fields: list[int], operands: Values, results: Values) -> Values:
        """Do to the shadow what an op has done to the values, and return those of its results."""
        builder = self.builder
        op = inst.op

        def emit(op: Op, chosen: Sequence[int]) -> Values:
            tangents = [] if op is ops.LOAD else self.tangents_of(inst.operands[3 + k] for k in chosen)
            offsets = tuple(inst.field_offsets[k] for k in chosen)
            types = [results[k].type for k in chosen if results]
            return builder.effect(op, (base, NULL, operands[2], *tangents), offsets, types)

        if op not in (ops.FETCH_MIN, ops.FETCH_MAX, ops.COMPARE_EXCHANGE):
            return emit(op, fields)
        # These act on each scalar alone: as an exchange if this thread's value was stored, and else as a load.
        found: list[Value] = []
        for k in fields:
            replaced = replaced_old_value(op, Expr(builder, results[k]), operands[3 + k :])
            found += builder.branch(replaced, bind(emit, ops.EXCHANGE, [k]), bind(emit, ops.LOAD, [k]))
        return found


def _term(op: Op, partial: ops.Partial, tangent: Expr, arguments: Sequence[Expr]) -> Expr:
    """Where an op has levelled off, its zero slope cancels an infinite tangent, as in reverse mode."""
    term = partial(tangent, *arguments)
    if op not in ops.SATURATING:
        return term
    is_infinite = abs(tangent).apply(ops.EQ, math.inf)
    return is_infinite.rarely(lambda: partial(tangent.like(1.0), *arguments).apply(ops.EQ, 0.0).where(0.0, term), term)


def _total(terms: Sequence[Expr], like: Value) -> Value:
    return reduce(_add, terms).value if terms else zero(like.type)


def _add(total: Expr, term: Expr) -> Expr:
    """Fuse here, since the pass that does so would also change the bits of the primal values."""
    if term.type in FUSABLE and (product := term.value.made_by(ops.MUL)):
        return total.like(product.operands[0]).apply(ops.FMA, product.operands[1], total)
    return total + term
