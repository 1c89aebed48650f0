"""Making IR. The builder folds constants and reuses what is already computed, so a copy is simplified."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import cast

from treadle.errors import Position
from treadle.ir import folding, ops
from treadle.ir.core import FALSE, TRUE, Block, Effect, Inst, Op, Value, const
from treadle.types import scalars
from treadle.types.scalars import ScalarType

Values = Sequence[Value]


class Builder:
    def __init__(self, params: Values = ()) -> None:
        self.block = Block(params)
        self.where: Position | None = None
        self.count = 0
        """How many instructions have been emitted."""
        self._computed: dict[tuple[object, ...], Values] = {}
        self._memory_version = 0

    def apply(self, op: Op, *operands: Value, attr: ops.Attribute = None) -> Value:
        """Emit an op that has one result and does not touch memory."""
        version = (op is ops.RESTORE or op is ops.BUFFER) and self._memory_version
        # Of two checks of one index, the second cannot fail, whatever it would have said.
        key: tuple[object, ...] = (op, op is ops.INDEX or attr, version, *operands)
        if known := self._computed.get(key):
            return known[0]
        if isinstance(attr, type):
            if attr is operands[0].type:
                return operands[0]
            dtype = attr
        elif isinstance(attr, ops.Slot):
            dtype = attr.type
        else:
            dtype = op.result or operands[-1].type
        numbers = [operand.constant for operand in operands]
        if None not in numbers and (op.fold or op is ops.BITCAST):
            if not folding.rounds_early(op, numbers, dtype):
                return const(dtype, folding.evaluate(op, numbers, operands[-1].type, dtype))
        elif (rule := folding.RULES.get(op)) and (simpler := rule(self, *operands)):
            return simpler
        result = Value(dtype, non_negative=folding.is_non_negative(op, operands, dtype))
        self._computed[key] = self.append(op, operands, (result,), attr)
        return result

    def append(
        self, op: Op, operands: Values, results: Values, attr: ops.Attribute = None, blocks: Sequence[Block] = ()
    ) -> Values:
        """Emit an instruction as it is."""
        self.block.body.append(Inst(op, operands, results, attr, blocks, self.where))
        self.count += 1
        return results

    def effect(self, op: Op, operands: Values, attr: ops.Attribute = None, types: Sequence[ScalarType] = ()) -> Values:
        """Emit an op that reads or writes memory, with results of `types`."""
        if op.effect is Effect.WRITES:
            self.forget_memory()
            return self.append(op, operands, [Value(dtype) for dtype in types], attr)
        offsets = cast("tuple[int, ...]", attr)
        # Each scalar is remembered separately, so a load may reuse part of an earlier one.
        keys = {(at, dtype): (self._memory_version, at, dtype, *operands) for at, dtype in zip(offsets, types)}
        if missing := [field for field, key in keys.items() if key not in self._computed]:
            results = self.append(op, operands, [Value(dtype) for _, dtype in missing], tuple(at for at, _ in missing))
            self._computed.update((keys[field], (result,)) for field, result in zip(missing, results))
        return [self._computed[keys[field]][0] for field in zip(offsets, types)]

    def factors(self, shape: ops.Decomposition, operands: Values) -> Values:
        """Emit `factors`. A matrix is decomposed once, so that its values and vectors move together."""
        count = shape.size**2
        key = (ops.FACTORS, shape, *operands[:count])
        if key not in self._computed:
            self._computed[key] = self.append(ops.FACTORS, operands, [Value(x.type) for x in operands[count:]], shape)
        return self._computed[key]

    def forget_memory(self) -> None:
        """Keep later loads from reusing earlier ones."""
        self._memory_version += 1

    def cast(self, value: Value, dtype: ScalarType) -> Value:
        return self.apply(ops.CAST, value, attr=dtype)

    def rounded(self, values: Values) -> list[Value]:
        """The values, with no more digits than their types hold."""
        return [self.apply(ops.ROUNDING[x.type], x) if x.type in ops.ROUNDING else x for x in values]

    def nested(self, params: Values = ()) -> AbstractContextManager[Block]:
        """Emit into a new block, for a region that is made afterwards. A block with parameters may run repeatedly."""
        if params:
            self.forget_memory()
        return self.resumed(Block(params))

    @contextmanager
    def resumed(self, block: Block) -> Iterator[Block]:
        outer = self.block
        known = len(self._computed)
        self.block = block
        try:
            yield block
        finally:
            self.block = outer
            for _ in range(len(self._computed) - known):
                self._computed.popitem()

    def join(self, condition: Value, then: Block, otherwise: Block, hint: ops.Hint | None = None) -> Values:
        """Emit an `if` from its blocks. What is the same on both sides does not pass through it."""
        pairs = list(zip(then.yields, otherwise.yields))
        results = {}
        for a, b in pairs:
            if a is not b and (a, b) != (TRUE, FALSE) and (a, b) not in results:
                results[a, b] = Value(a.type, non_negative=a.non_negative and b.non_negative)
        then.yields = [a for a, _ in results]
        otherwise.yields = [b for _, b in results]
        if results or then.body or otherwise.body:
            self.append(ops.IF, (condition,), list(results.values()), hint, (then, otherwise))
        return [a if a is b else results.get((a, b), condition) for a, b in pairs]

    def branch(
        self,
        condition: Value,
        then: Callable[[], Values],
        otherwise: Callable[[], Values] = tuple,
        hint: ops.Hint | None = None,
    ) -> Values:
        if condition.constant is not None:
            return then() if condition.constant else otherwise()
        blocks = []
        where = self.where
        for arm in (then, otherwise):
            with self.nested() as block:
                block.yields = arm()
            blocks.append(block)
            self.where = where
        return self.join(condition, blocks[0], blocks[1], hint)

    def loop(self, limit: Value, initial: Values, body: Callable[..., Values], descending: bool = False) -> Values:
        """Emit a loop. `body(iteration, *carried)` returns `(go_on, *carried)`, and this `(trips, *carried)`."""
        where = self.where
        with self.nested(loop_parameters(initial)) as block:
            block.yields = body(*block.params)
        self.where = where
        return self.close_loop(limit, initial, block, descending)

    def close_loop(self, limit: Value, initial: Values, block: Block, descending: bool = False) -> Values:
        return self.append(ops.LOOP, (limit, *initial), loop_parameters(initial), descending, (block,))

    def foreach(self, space: ops.IterationSpace, body: Callable[..., Values]) -> Values:
        """Emit a `foreach`. `body(round, *indices)` returns the terms of the sums that this returns."""
        where = self.where
        with self.nested([Value(scalars.int64, non_negative=True) for _ in range(len(space.shape) + 1)]) as block:
            block.yields = body(*block.params)
        self.where = where
        return self.append(ops.FOREACH, (), [Value(term.type) for term in block.yields], space, (block,))

    def shared(self, storage: ops.Storage) -> Values:
        return self.append(ops.SHARED, (), [Value(scalars.pointer), Value(scalars.pointer)], storage)

    def finish(self, yields: Values = ()) -> Block:
        self.block.yields = yields
        return self.block


def loop_parameters(initial: Values) -> list[Value]:
    return [Value(scalars.int64, non_negative=True), *(Value(value.type) for value in initial)]


def zero(dtype: ScalarType) -> Value:
    return const(dtype, 0)
