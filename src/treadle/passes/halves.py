"""Compute with 16-bit floats in float32, so that only arrays hold 16 bits.

A value is rounded where the program says so: by a `round_` op, a conversion or a store. Sums therefore keep their
digits. This comes before autodiff, and rounding has the derivative 1, so all derivatives are in float32 too.
"""

from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.calls import called
from treadle.ir.core import NULL, Block, Inst, Program, Value, const
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import count_uses
from treadle.types.scalars import HALVES, ScalarType, float32, float64


def widen_halves(program: Program) -> Program:
    blocks = [program.block, *called(program.block)]
    if not any(result.type in HALVES for block in blocks for inst in block.walk() for result in inst.results):
        return program
    widener = _Widener({}, _local_halves(program.block) | _tiles_of_halves(program.block))
    builder = widener.builder
    params = builder.block.params = program.block.params
    yields = widener.inline(program.block, widener.widened(params))
    return Program(program.name, builder.finish(widener.narrowed(yields, program.block.yields)))


def _local_halves(block: Block) -> set[Value]:
    """The pointers to the local arrays that hold only halves, and that only memory ops are given."""
    uses = count_uses(block)
    accesses = [inst for inst in block.walk() if inst.op in ops.MEMORY]
    for inst in accesses:
        if all(value.type in HALVES for value in (*inst.results, *inst.operands[3:])):
            uses.subtract(inst.operands[:2])
    found = {result for inst in block.walk() if inst.op is ops.BUFFER for result in inst.results if not uses[result]}
    pairs = [inst.operands[:2] for inst in accesses if inst.operands[1] is not NULL]
    return found if all((data in found) == (grad in found) for data, grad in pairs) else set()


def _tiles_of_halves(block: Block) -> set[Value]:
    tiles = [inst for inst in block.walk() if inst.op is ops.SHARED]
    return {y for inst in tiles if all(dtype in HALVES for _, dtype in inst.storage.fields) for y in inst.results}


def _wide(dtype: ScalarType) -> ScalarType:
    return float32 if dtype in HALVES else dtype


class _Widener(Rewriter):
    def __init__(self, functions: dict[Block, Block], wide_memory: set[Value]) -> None:
        super().__init__(Builder())
        self.functions = functions
        self.wide_memory = wide_memory
        """The pointers to the memory that now holds float32 in place of halves, at twice the offsets."""

    def current(self, values: Values) -> list[Value]:
        return self.widened(super().current(values))

    def widened(self, values: Values) -> list[Value]:
        return [self.builder.cast(x, float32) if x.type in HALVES else x for x in values]

    def narrowed(self, values: Values, models: Values) -> list[Value]:
        return [self.builder.cast(x, model.type) if model.type in HALVES else x for x, model in zip(values, models)]

    def rounded(self, value: Value, dtype: ScalarType) -> Value:
        if dtype not in HALVES:
            return value
        conversion = value.made_by(ops.CAST)
        if value.made_by(ops.ROUNDING[dtype]) or (conversion and conversion.operands[0].type is dtype):
            return value
        return self.builder.apply(ops.ROUNDING[dtype], value)

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        op = inst.op
        builder = self.builder
        types = [_wide(result.type) for result in inst.results]
        if op is ops.CAST:
            return [self.converted(operands[0], inst.operands[0].type, inst.target_type)]
        if op in ops.ROUNDING.values() and inst.operands[0].type in HALVES:
            return [self.rounded(operands[0], inst.operands[0].type)]
        if op is ops.BUFFER and inst.results[0] in self.wide_memory:
            return [builder.apply(op, attr=ops.Buffer(2 * inst.buffer.size))]
        if op is ops.SHARED and inst.results[0] in self.wide_memory:
            length, pitch, fields = inst.storage
            return builder.shared(ops.Storage(length, 2 * pitch, tuple((2 * at, float32) for at, _ in fields)))
        if op in ops.MEMORY and inst.operands[0] in self.wide_memory:
            data, grad, offset, *values = operands
            offsets = tuple(2 * at for at in inst.field_offsets)
            return builder.effect(op, [data, grad, self.doubled(offset), *values], offsets, types)
        if op in ops.MEMORY or op in (ops.BITCAST, ops.SAVE, ops.RESTORE, *ops.OUTPUT):
            return self.widened(super().rewrite(inst, self.narrowed(operands, inst.operands)))
        if op in (ops.CALL, ops.PRODUCT, ops.CUSTOM, ops.GRADIENT):
            attr = self.function(inst.function) if op is ops.CALL else inst.attr
            return builder.append(op, operands, list(map(Value, types)), attr, list(map(self.copy, inst.blocks)))
        return super().rewrite(inst, operands)

    def converted(self, value: Value, source: ScalarType, target: ScalarType) -> Value:
        value = self.rounded(value, source)
        if target in HALVES and value.type is not float32:  # Going through float32 would round twice.
            value = self.rounded(self.builder.cast(value, float64), target)
            return self.builder.cast(value, float32)
        return self.rounded(self.builder.cast(value, _wide(target)), target)

    def doubled(self, offset: Value) -> Value:
        return self.builder.apply(ops.MUL, offset, const(offset.type, 2))

    def function(self, function: Block) -> Block:
        if function not in self.functions:
            self.functions[function] = _Widener(self.functions, set()).copy(function)
        return self.functions[function]

    def copy(self, block: Block) -> Block:
        self.builder.forget_memory()
        with self.builder.nested([Value(_wide(param.type)) for param in block.params]) as copy:
            copy.yields = self.inline(block, copy.params)
        return copy
