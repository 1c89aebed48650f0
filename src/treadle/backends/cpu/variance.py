"""How each value differs between the lanes of a vector: not at all, by a constant step, or in any way."""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.core import Block, Inst, Program, Value

UNIFORM = 0
VARYING = None
MAX_STEP = 1 << 12
MIN_PERIOD = 15


class Variance(dict[Value | ops.Slot, int | None]):
    """The step from one lane to the next. Only the lanes that are running count. What is missing is uniform."""

    def __missing__(self, value: Value | ops.Slot) -> int:
        return UNIFORM

    def uniform(self, *values: Value | ops.Slot) -> bool:
        return all(self[value] == UNIFORM for value in values)

    def diverges(self, region: Inst) -> bool:
        """Whether lanes may diverge at an `if` or a loop."""
        return not self.uniform(region.operands[0], *(region.blocks[0].yields[:1] if region.op is ops.LOOP else ()))


def analyse_variance(program: Program, lane_axis: int | None, varying: Sequence[Value] = ()) -> Variance:
    """`lane_axis` is None where a vector has one lane."""
    variance = Variance()
    if lane_axis is not None:
        variance.update(dict.fromkeys(varying, VARYING))
        _visit(program.block, variance, lane_axis)
    return variance


def analyse_foreach(body: Block, lane_index: Value, variance: Variance) -> None:
    """Add the values of a `foreach`, whose lanes are iterations that differ in one index."""
    variance[lane_index] = 1
    _visit(body, variance, None)


def _visit(block: Block, variance: Variance, lane_axis: int | None) -> None:
    for inst in block.body:
        op = inst.op
        if op is ops.IF:
            for arm in inst.blocks:
                _visit(arm, variance, lane_axis)
            for result, a, b in zip(inst.results, inst.blocks[0].yields, inst.blocks[1].yields):
                variance[result] = UNIFORM if variance.uniform(inst.operands[0], a, b) else VARYING
        elif op is ops.LOOP:
            _visit_loop(inst, variance, lane_axis)
        elif op is ops.SAVE:
            variance[inst.slot] = UNIFORM if variance.uniform(inst.operands[1]) else VARYING
        elif op is ops.RESTORE:
            variance[inst.results[0]] = variance.get(inst.slot, VARYING)
        elif op is ops.TID:
            variance[inst.results[0]] = 1 if inst.axis == lane_axis else UNIFORM
        elif op in ops.ATOMICS or op in (ops.BUFFER, ops.CALL, ops.PRODUCT):
            variance.update(dict.fromkeys(inst.results, VARYING))
        elif not variance.uniform(*inst.operands):
            variance.update(dict.fromkeys(inst.results, _step(inst, [variance[x] for x in inst.operands])))


def _visit_loop(loop: Inst, variance: Variance, lane_axis: int | None) -> None:
    [body] = loop.blocks

    def newly_varying() -> list[Value]:
        carried = list(zip(body.params, loop.operands, body.yields))[1:]
        diverges = variance.diverges(loop)
        return [
            p for p, first, later in carried if variance.uniform(p) and (diverges or not variance.uniform(first, later))
        ]

    found = newly_varying()
    while True:
        variance.update(dict.fromkeys(found, VARYING))
        _visit(body, variance, lane_axis)
        if not (found := newly_varying()):
            break
    variance[loop.results[0]] = VARYING if variance.diverges(loop) else UNIFORM
    variance.update({result: variance[param] for result, param in zip(loop.results[1:], body.params[1:])})


def _step(inst: Inst, steps: list[int | None]) -> int | None:
    """The step of the result of an instruction that has an operand which is not uniform."""
    op = inst.op
    operands = inst.operands
    if op is ops.CHECK:
        return steps[1]
    known = [step for step in steps if step is not None]
    if len(known) < len(steps) or (inst.results[0:1] and inst.results[0].type.kind not in "iu"):
        return VARYING
    if op is ops.INDEX:
        stride = operands[3].constant
        if known[2:] != [0, 0] or (known[1] and (known[0] or stride is None)):
            return VARYING
        return known[0] or known[1] * stride or VARYING
    # An offset is linear only but for the lanes whose index wrapped, which memory ops alone take into account.
    if any(operand.made_by(ops.INDEX) for operand in operands):
        return VARYING
    step = None
    if op in (ops.ADD, ops.SUB):
        step = known[0] + known[1] if op is ops.ADD else known[0] - known[1]
    elif op is ops.MUL and operands[1].constant is not None:
        step = known[0] * operands[1].constant
    elif op is ops.CAST and (
        inst.target_type.bits == 32 or (inst.target_type.bits == 64 and _cannot_have_wrapped(operands[0]))
    ):
        step = known[0]
    return step if step and abs(step) <= MAX_STEP else VARYING


def likely_step(value: Value, variance: Variance, depth: int = 8) -> int | None:
    """The step that a value has in most vectors, if it is a linear one that was clamped or wrapped around."""
    inst = value.inst
    if variance[value] is not None or inst is None or depth == 0:
        return variance[value]
    op = inst.op
    operands = inst.operands
    if op is ops.CAST and operands[0].type.kind == "b":  # Such as what rounds a quotient down
        return UNIFORM
    if op is ops.IF:
        operands = [arm.yields[inst.results.index(value)] for arm in inst.blocks]
    elif op in (ops.DIV, ops.MUL):  # The row of a flat index, and where that row starts
        steps = [likely_step(operand, variance, depth - 1) for operand in operands]
        is_long = op is ops.DIV and (operands[1].constant is None or operands[1].constant >= MIN_PERIOD)
        return UNIFORM if steps == [UNIFORM, UNIFORM] or (is_long and steps == [1, UNIFORM]) else VARYING
    elif op not in (ops.ADD, ops.SUB, ops.CAST, ops.CHECK, ops.SELECT, ops.MIN, ops.MAX, ops.REM, ops.AND):
        return VARYING
    steps = [likely_step(operand, variance, depth - 1) for operand in operands[-2:]]
    if op in (ops.REM, ops.AND):
        is_long = operands[1].constant is None or operands[1].constant >= MIN_PERIOD
        return steps[0] if steps[1] == UNIFORM and is_long else VARYING
    if op in (ops.IF, ops.SELECT, ops.MIN, ops.MAX):
        return (steps[0] or steps[1]) if None not in steps and (UNIFORM in steps or steps[0] == steps[1]) else VARYING
    return UNIFORM if set(steps) == {UNIFORM} else _step(inst, steps)


def _cannot_have_wrapped(value: Value) -> bool:
    """Whether a linear value is a thread's index, or that of an iteration of a `foreach`."""
    if cast := value.made_by(ops.CAST):
        return cast.operands[0].inst is None
    return value.made_by(ops.TID) is not None
