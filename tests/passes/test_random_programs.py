"""No pass may change what a program computes, or leave it invalid."""

import pytest
from random_ir import THREADS, RandomProgram
from running import interpret_all

from treadle.ir import ops
from treadle.ir.rewriter import Rewriter
from treadle.ir.verifier import verify
from treadle.passes.hoist import hoist
from treadle.passes.pipeline import PASSES


class Unfuser(Rewriter):
    """Fusing changes the rounding, and nothing else: once it is undone the bits are the same again."""

    def rewrite(self, inst, operands):
        if inst.op is ops.FMA:
            return [self.builder.apply(ops.ADD, self.builder.apply(ops.MUL, *operands[:2]), operands[2])]
        return super().rewrite(inst, operands)


def outcome(case, program):
    verify(program)
    if any(inst.op is ops.FMA for inst in program.block.walk()):
        program = Unfuser().run(program)
    memory = case.memory()
    interpret_all(program, case.arguments(memory), range(THREADS))
    return memory


def test_each_pass_in_turn_keeps_the_results(program_seed):
    case = RandomProgram(program_seed)
    program, expected = case.program, outcome(case, case.program)
    for run in (*PASSES, hoist):
        program = run(program)
        case.assert_same(outcome(case, program), expected)


@pytest.mark.parametrize("run", dict.fromkeys([*PASSES[1:], hoist]))
def test_a_pass_alone_keeps_the_results(run, program_seed):
    case = RandomProgram(program_seed)
    expected = outcome(case, case.program)
    case.assert_same(outcome(case, run(case.program)), expected)
