"""Reverse mode. To differentiate a block, compute its values again and then sweep back through its instructions.

The sweep treats a nested block in the same way when it gets there, so every value that a partial needs is in scope.
A loop saves its carried values as it is recomputed, and its sweep visits the saved iterations last to first. This pass
saves them all: removing dead code leaves those that are needed.

An adjoint reads the arrays' data and never writes it. What the launch itself overwrote comes from its `Log`.

Tiles are computed again too, by the block of code that declares them, and then hold their final values. Nested code
does not write to them a second time, and takes what was overwritten from frames that the first time filled.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial as bind
from typing import NoReturn

from treadle.autodiff.activity import find_active
from treadle.autodiff.atomics import replaced_old_value
from treadle.autodiff.log import ForwardPass, Log, LogRewriter
from treadle.autodiff.matmul import sweep_product
from treadle.autodiff.spectral.rules import matrix_adjoints, matrix_of
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import NULL, TRUE, Block, Effect, Inst, Op, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.finite_checks import check_finite, spelling
from treadle.passes.flow import storage_of
from treadle.passes.fma import FUSABLE
from treadle.passes.storage import clear, overwritten_reads

Adjoints = dict[Value, Value]
"""From a primal value to its adjoint so far. One that is missing is zero."""


def adjoint_program(
    primal: Program,
    log: Log,
    inactive: Collection[Value] = (),
    retained: Mapping[Value, Value] | None = None,
    checks_finite: bool = False,
    propagates: bool = True,
    keeps_rules: bool = False,
) -> Program:
    """`inactive` holds the `grad` parameters that are null. `retained` maps others to where stores leave a copy.

    Without `propagates`, stores consume and zero their gradients, and nothing receives them. With `keeps_rules`, the
    calls that it computes again keep their custom gradients, for whoever differentiates the result.
    """
    reverse = Reverse(log, retained or {}, checks_finite)
    reverse.keeps_rules = keeps_rules
    reverse.copies = dict.fromkeys(inactive, NULL)
    reverse.overwritten = overwritten_reads(primal.block)
    if propagates:
        reverse.active = find_active(primal.block, lambda grad: grad is not NULL and grad not in inactive)
    reverse.builder.block.params = primal.block.params
    reverse.params = set(primal.block.params)
    reverse.differentiate(primal.block)
    return remove_dead_code(Program(f"{primal.name}_adj", reverse.builder.finish()), keep_checks=False)


class Reverse(LogRewriter):
    def __init__(self, log: Log, retained: Mapping[Value, Value], checks_finite: bool) -> None:
        super().__init__(log)
        self.retained = retained
        self.checks_finite = checks_finite
        self.keeps_rules = False
        self.active: set[Value] = set()
        self.params: set[Value] = set()
        self.functions: dict[tuple[object, ...], Block] = {}
        self.saved: dict[Inst, tuple[ops.Table, list[ops.Slot]]] = {}
        self.overwritten: set[Inst] = set()
        self.tile_log = Log(root=ops.SCRATCH_ROOT)
        """What the `overwritten` reads of tiles gave."""
        self.depths: dict[Value, int] = {}
        """How many loops lie around the declaration of each tile."""
        self.refilled: dict[Value, bool] = {}
        """The tiles that the code being recomputed declares, and whether its sweep will want what is overwritten."""

    def differentiate(
        self, block: Block, arguments: Values = (), seeds: Sequence[Value | None] = (), adjoints: Adjoints | None = None
    ) -> Adjoints:
        """Emit the adjoint of a block, given those of its yields. Return those of its parameters and free values."""
        adjoints = {} if adjoints is None else adjoints
        own = [inst for inst in block.body if inst.op is ops.SHARED]
        self.refilled = {inst.results[0]: True for inst in own}
        self.inline(block, arguments)
        uncleared = {inst.results[1]: inst.storage for inst in own}
        for value, seed in zip(block.yields, seeds):
            self.add(adjoints, value, seed)
        caller = self.builder.where
        for inst in reversed(block.body):
            self.builder.where = inst.where or caller
            if uncleared:
                for used in Block((), [inst]).free_values():
                    if used in uncleared:
                        clear(self.builder, self.copies[used], uncleared.pop(used))
            self.sweep(inst, [adjoints.pop(result, None) for result in inst.results], adjoints)
        self.builder.where = caller
        return adjoints

    # Recomputing

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        op = inst.op
        if op is ops.CHECK:
            return operands[1:]
        if op in ops.OUTPUT:
            return ()
        if op is ops.KEEP and inst.results[0] in self.log.values:
            return [self.restore(self.log, inst.results[0])]
        if op is ops.CUSTOM and inst.rules.gradient and self.keeps_rules and not inst.rules.is_exact:
            body = self.copy(inst.blocks[1 if inst.rules.replay else 0])
            verbatim = Rewriter(self.builder, self.copies)
            blocks = (body, Block(), verbatim.copy(inst.blocks[2]))
            results = [Value(y.type) for y in inst.results]
            return self.builder.append(op, operands, results, ops.Rules(replay=False, gradient=True), blocks)
        if op is ops.CUSTOM:
            return self.inline(inst.blocks[1 if inst.rules.replay else 0])
        if op is ops.LOOP:
            return self.recompute_loop(inst, operands)
        if op is ops.SHARED:
            self.depths[inst.results[0]] = len(self.loops)
            self.refilled.setdefault(inst.results[0], False)
        if op not in ops.MEMORY:
            return super().rewrite(inst, operands)
        if (tile := storage_of(inst)) in self.depths:
            return self.recompute_in_tile(inst, tile, [operands[0], NULL, *operands[2:]])
        values = self.builder.effect(
            ops.LOAD, operands[:3], inst.field_offsets, [result.type for result in inst.results]
        )
        return [
            self.restore(self.log, old) if old in self.log.values else new for old, new in zip(inst.results, values)
        ]

    def recompute_in_tile(self, inst: Inst, tile: Value, operands: Values) -> Values:
        overwritten = inst.results if inst in self.overwritten else ()
        if tile not in self.refilled and (overwritten or inst.op is not ops.LOAD):
            return [self.restore(self.tile_log, result, self.depths[tile]) for result in overwritten]
        values = super().rewrite(inst, operands)
        if self.refilled.get(tile):
            for result, value in zip(overwritten, values):
                self.save(self.tile_log, result, value, self.depths[tile])
        return values

    def recompute_loop(self, loop: Inst, operands: Values) -> Values:
        table = ops.Table(ops.SCRATCH_ROOT)
        slots = [ops.Slot(table, operand.type) for operand in operands[1:]]
        self.saved[loop] = table, slots

        def body(iteration: Value, *carried: Value) -> Values:
            frame = self.frame(table, iteration)
            for slot, value in zip(slots, carried):
                self.builder.append(ops.SAVE, (frame, value), (), slot)
            return self.inline(loop.blocks[0], (iteration, *carried))

        self.loops.append(loop)
        results = self.builder.loop(operands[0], operands[1:], body, loop.descending)
        self.loops.pop()
        return results

    def frame(self, table: ops.Table, iteration: Value) -> Value:
        return self.builder.apply(
            ops.FRAME, self.builder.apply(ops.FRAME, attr=ops.SCRATCH_ROOT), iteration, attr=table
        )

    # Sweeping

    def add(self, adjoints: Adjoints, value: Value, term: Value | None, through: Inst | None = None) -> None:
        if term is None or value not in self.active or term is zero(term.type):
            return
        if self.checks_finite and through and (text := spelling(through)):
            check_finite(self.builder, term, f"the gradient through {text}", self.current(through.operands))
        elif self.checks_finite:
            check_finite(self.builder, term, "a gradient is #", [term])
        if (total := adjoints.get(value)) is None:
            adjoints[value] = term
        elif value.type in FUSABLE and (product := term.made_by(ops.MUL)):
            adjoints[value] = self.builder.apply(ops.FMA, *product.operands, total)
        else:
            adjoints[value] = self.builder.apply(ops.ADD, total, term)

    def sweep(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        op = inst.op
        seeded = any(seeds)
        if op in ops.MEMORY:
            self.sweep_memory(inst, seeds, adjoints)
        elif op is ops.IF:
            self.sweep_branch(inst, seeds, adjoints)
        elif op is ops.LOOP:
            if seeded or inst.effect is Effect.WRITES:  # A mere search gives nothing back to the values that it read.
                self.sweep_loop(inst, seeds, adjoints)
        elif op is ops.FOREACH:
            self.sweep_foreach(inst, seeds, adjoints)
        elif op is ops.CUSTOM and inst.rules.gradient:
            self.apply_custom_gradient(inst, seeds, adjoints)
        elif op is ops.CUSTOM:
            if inst.rules.replay:
                self.check_replay(inst)
            self.differentiate(inst.blocks[0], (), seeds, adjoints)
        elif seeded and op is ops.CALL:
            self.sweep_call(inst, seeds, adjoints)
        elif seeded and op is ops.PRODUCT:
            cotangents = [seed or zero(result.type) for seed, result in zip(seeds, inst.results)]
            add = bind(self.add, adjoints)
            sweep_product(self.builder, inst, self.current(inst.operands), cotangents, adjoints, self.active, add)
        elif seeded and op is ops.FACTORS:
            cotangents = [seed or zero(result.type) for seed, result in zip(seeds, inst.results)]
            terms = matrix_adjoints(self.builder, inst.decomposition, self.current(inst.results), cotangents)
            for entry, share in zip(matrix_of(inst, inst.operands), terms):
                self.add(adjoints, entry, share)
        elif seeded and op is ops.RESTORE:
            fact = "cannot differentiate `grad` of a function whose loop carries values"
            raise CompileError(fact, positions=[inst.where] if inst.where else [])
        elif seeds and (seed := seeds[0]):
            arguments = [Expr(self.builder, value) for value in self.current([*inst.results, *inst.operands])]
            for operand, partial in zip(inst.operands, op.partials):
                if partial and operand in self.active:
                    term = partial(Expr(self.builder, seed), *arguments)
                    self.add(adjoints, operand, term.cast(operand.type).value, inst)

    def check_replay(self, custom: Inst) -> None:
        for inner in custom.blocks[0].walk():
            if inner in self.overwritten and storage_of(inner) in self.depths:
                _refuse("a function with a replay reads a tile that the kernel changes afterwards", custom, inner)

    def sweep_branch(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        builder = self.builder
        [condition] = self.current(inst.operands)
        if condition.constant is not None:
            self.differentiate(inst.blocks[0 if condition.constant else 1], (), seeds, adjoints)
            return
        if inst.hint is ops.Hint.RARE:
            self.sweep_rare_branch(inst, seeds, adjoints)
            return
        # The second arm goes first: lanes of one vector ran it last.
        arms = []
        terms = []
        for block in reversed(inst.blocks):
            with builder.nested() as arm:
                terms.append(self.differentiate(block, (), seeds))
            arms.append(arm)
        touched = list(terms[0] | terms[1])
        for arm, found in zip(arms, terms):
            arm.yields = [found.get(value, zero(value.type)) for value in touched]
        for value, term in zip(touched, builder.join(builder.apply(ops.NOT, condition), arms[0], arms[1])):
            self.add(adjoints, value, term)

    def sweep_rare_branch(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        """Each arm adds to the adjoints itself, so that the usual one does nothing for the sake of the other."""
        touched = [value for value in Block((), [inst]).free_values() if value in self.active]

        def arm(block: Block) -> Values:
            found = self.differentiate(block, (), seeds, {x: adjoints[x] for x in touched if x in adjoints})
            return [found.get(value, zero(value.type)) for value in touched]

        [condition] = self.current(inst.operands)
        rare, usual = (bind(arm, block) for block in inst.blocks)
        checks_finite, self.checks_finite = self.checks_finite, False  # The branch is the compiler's own.
        totals = self.builder.branch(condition, rare, usual, inst.hint)
        self.checks_finite = checks_finite
        adjoints.update((value, total) for value, total in zip(touched, totals) if total is not zero(total.type))

    def sweep_loop(self, loop: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        builder = self.builder
        [block] = loop.blocks
        table, slots = self.saved[loop]
        carried = [k for k in range(1, len(seeds)) if block.params[k] in self.active or seeds[k]]
        free = [value for value in block.free_values() if value in self.active]

        def body(iteration: Value, *sums: Value) -> Values:
            frame = self.frame(table, iteration)
            state = [builder.apply(ops.RESTORE, frame, attr=slot) for slot in slots]
            inner_seeds = dict(zip(carried, sums))
            inner = self.differentiate(
                block,
                (iteration, *state),
                list(map(inner_seeds.get, range(len(seeds)))),
                dict(zip(free, sums[len(carried) :])),
            )
            return [
                TRUE,
                *(inner.get(value, zero(value.type)) for value in (*(block.params[k] for k in carried), *free)),
            ]

        initial = [seeds[k] or zero(block.params[k].type) for k in carried]
        initial += [adjoints.get(value, zero(value.type)) for value in free]
        [trips] = self.current(loop.operands[:1] if block.yields[0] is TRUE else loop.results[:1])
        self.loops.append(loop)
        _, *sums = builder.loop(trips, initial, body, descending=not loop.descending)
        self.loops.pop()
        adjoints.update(zip(free, sums[len(carried) :]))
        for k, total in zip(carried, sums):
            self.add(adjoints, loop.operands[k], total)

    def sweep_foreach(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        builder = self.builder
        [block] = inst.blocks
        free = [value for value in block.free_values() if value in self.active]

        def body(*params: Value) -> Values:
            found = self.differentiate(block, params, seeds)
            return [found.get(value, zero(value.type)) for value in free]

        self.loops.append(inst)
        sums = builder.foreach(inst.space._replace(descending=not inst.space.descending), body)
        self.loops.pop()
        for value, total in zip(free, sums):
            self.add(adjoints, value, total)

    def sweep_call(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        wanted = [k for k, operand in enumerate(inst.operands) if operand in self.active]
        key = (inst.function, tuple(wanted), *(seed is None for seed in seeds))
        if key not in self.functions:
            self.functions[key] = self.adjoint_function(
                inst.function, wanted, [seed and Value(seed.type) for seed in seeds]
            )
        arguments = [*self.current(inst.operands), *filter(None, seeds)]
        terms = [Value(inst.operands[k].type) for k in wanted]
        self.builder.append(ops.CALL, arguments, terms, self.functions[key])
        for k, term in zip(wanted, terms):
            self.add(adjoints, inst.operands[k], term)

    def adjoint_function(self, function: Block, wanted: list[int], seeds: list[Value | None]) -> Block:
        """From a function's arguments and the adjoints of some results, to the adjoints of the `wanted` arguments."""
        inputs = [function.params[k] for k in wanted]
        inner = Reverse(Log(), {}, checks_finite=False)
        inner.active = find_active(function, lambda grad: False, inputs)
        inner.functions = self.functions
        arguments = [Value(param.type) for param in function.params]
        inner.builder.block.params = [*arguments, *filter(None, seeds)]
        found = inner.differentiate(function, arguments, seeds)
        block = inner.builder.finish([found.get(param, zero(param.type)) for param in inputs])
        return remove_dead_code(Program("function_adj", block)).block

    def apply_custom_gradient(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        cotangents = [seed or zero(result.type) for seed, result in zip(seeds, inst.results) if result.type.kind == "f"]
        for inner in inst.blocks[2].walk():
            if inner in self.overwritten:
                _refuse("a custom gradient reads a tile that the kernel changes after the call", inst, inner)
            if inner.op is not ops.LOAD and storage_of(inner) in self.depths:
                _refuse("a custom gradient changes a tile that it is given", inst, inner)
        verbatim = ForwardPass(Log())  # The tile operations in a rule have no need of their own.
        verbatim.builder = self.builder
        verbatim.copies = self.copies
        for operand, term in zip(inst.operands, verbatim.inline(inst.blocks[2], cotangents)):
            self.add(adjoints, operand, term)

    def sweep_memory(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        [grad] = self.current(inst.operands[1:2])
        values = inst.operands[3:][: len(inst.field_offsets)]
        if inst.op is ops.LOAD:
            fields = [k for k, seed in enumerate(seeds) if seed]
        else:
            fields = [k for k, value in enumerate(values) if value.type.kind == "f"]
        if grad is NULL or not fields:
            return
        types = [(values or inst.results)[k].type for k in fields]
        cotangents = [(seeds and seeds[k]) or zero(dtype) for k, dtype in zip(fields, types)]
        transpose = bind(self.transpose, inst, grad, fields, cotangents, any(seeds))
        if grad in self.params or grad.made_by(ops.SHARED):
            consumed = transpose()
        else:
            present = self.builder.apply(ops.NE, grad, NULL)
            consumed = self.builder.branch(present, transpose, lambda: [zero(dtype) for dtype in types if values])
        for k, term in zip(fields, consumed):
            self.add(adjoints, values[k], term)

    def transpose(self, inst: Inst, grad: Value, fields: list[int], cotangents: Values, seeded: bool) -> Values:
        """Apply to the gradient the transpose of a memory op, and return the adjoints of the values that it wrote."""
        builder = self.builder
        op = inst.op
        operands = self.current(inst.operands)
        types = [value.type for value in cotangents]

        def emit(op: Op, values: Values = (), base: Value = grad) -> Values:
            offsets = tuple(inst.field_offsets[k] for k in fields)
            returns = () if op is ops.ACCUMULATE else types
            return builder.effect(op, (base, NULL, operands[2], *values), offsets, returns)

        def consume() -> Values:
            consumed = emit(ops.EXCHANGE, cotangents)
            for own, copy in self.retained.items():
                if own is grad:
                    emit(ops.ACCUMULATE, consumed, copy)
                elif grad not in self.params and not grad.made_by(ops.SHARED):  # A branch chose the array.
                    builder.branch(builder.apply(ops.EQ, grad, own), bind(emit, ops.ACCUMULATE, consumed, copy))
            return consumed

        def as_load() -> Values:
            if seeded:
                emit(ops.ACCUMULATE, cotangents)
            return [zero(dtype) for dtype in types]

        if op is ops.LOAD:
            return emit(ops.ACCUMULATE, cotangents)
        if op in (ops.STORE, ops.EXCHANGE):
            return consume()
        if op in (ops.ACCUMULATE, ops.FETCH_ADD):
            return emit(ops.FETCH_ADD, cotangents) if seeded else emit(ops.LOAD)
        # The other atomics act on one scalar: as an exchange if this thread's value was stored, and else as a load.
        old = Expr(builder, self.copies[inst.results[0]])
        return builder.branch(replaced_old_value(op, old, operands[3:]), consume, as_load)


def _refuse(fact: str, *culprits: Inst) -> NoReturn:
    raise CompileError(fact, "Work on a copy of the tile.", [inst.where for inst in culprits if inst.where])
