"""The rules that valid IR obeys. The tests check them after every pass."""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.core import Block, Inst, Program, Value
from treadle.ir.printer import show
from treadle.types import scalars


class InvalidProgram(Exception):
    """A fault in the compiler, not in the user's code."""


def verify(program: Program) -> None:
    if problem := _check_block(program.block, set(), set()):
        raise InvalidProgram(f"{problem}\n{show(program)}")


def _check_block(block: Block, visible: set[Value], defined: set[Value]) -> str | None:
    visible = visible | set(block.params)
    for inst in block.body:
        if any(value.constant is None and value not in visible for value in inst.operands):
            return f"{inst.op} uses a value that is not visible"
        if any(result in defined or result.inst is not inst for result in inst.results):
            return f"{inst.op} does not own its results"
        if not _has_its_attribute(inst):
            return f"{inst.op} has an attribute of the wrong type, {inst.attr!r}"
        if not _is_well_typed(inst):
            return f"{inst.op} has operands or results of the wrong types"
        for inner in inst.blocks:
            if problem := _check_block(inner, visible, defined):
                return problem
        visible.update(inst.results)
        defined.update(inst.results)
    if any(value.constant is None and value not in visible for value in block.yields):
        return "a block yields a value that is not visible"
    return None


def _types(values: Sequence[Value]) -> list[scalars.ScalarType]:
    return [value.type for value in values]


def _has_its_attribute(inst: Inst) -> bool:
    if inst.attr is None:
        return inst.op.attribute in (None, ops.Hint)
    return inst.op.attribute is not None and isinstance(inst.attr, inst.op.attribute)


def _is_well_typed(inst: Inst) -> bool:
    op = inst.op
    operands, results = _types(inst.operands), _types(inst.results)
    if op.arity not in (None, len(operands)):
        return False
    if op.kinds:
        return len(set(operands)) == 1 and operands[0].kind in op.kinds and results == [op.result or operands[0]]
    if op in (ops.SELECT, ops.CHECK):
        return operands[0] is scalars.bool and set(operands[1:]) == set(results)
    if op is ops.INDEX:
        offset, index, size, stride = operands
        return index.kind in "iu" and (offset, size, stride) == (scalars.int64, scalars.int32, scalars.int64)
    if op in ops.MEMORY:
        moved = results if op is ops.LOAD else operands[3:][: len(inst.field_offsets)]
        returned = [] if op in (ops.STORE, ops.ACCUMULATE) else moved
        address = [scalars.pointer, scalars.pointer, scalars.int64]
        return operands[:3] == address and len(moved) == len(inst.field_offsets) and results == returned
    if op is ops.IF:
        return operands == [scalars.bool] and all(_types(block.yields) == results for block in inst.blocks)
    if op is ops.LOOP:
        [block] = inst.blocks
        carried = [scalars.bool, *operands[1:]] == _types(block.yields)
        return carried and operands[0] is scalars.int64 and operands == _types(block.params) == results
    if op is ops.FOREACH:
        [block] = inst.blocks
        nests = any(inner.op in (ops.FOREACH, ops.SHARED) for inner in block.walk())
        params = [scalars.int64] * (len(inst.space.shape) + 1)
        return not nests and _types(block.params) == params and _types(block.yields) == results
    if op is ops.SAVE:
        return operands == [scalars.pointer, inst.slot.type]
    return True
