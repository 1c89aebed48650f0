"""Machine code computes what the interpreter does, at each width and level of the instruction set."""

import pytest
from random_ir import THREADS, RandomProgram
from running import interpret_all, run_native, target_for

from treadle.backends.cpu.lowering import Variant


@pytest.mark.parametrize("level, width", [("host", 1), ("host", 16), ("avx2", 8), ("x86-64", 4)])
def test_machine_code_agrees_with_the_interpreter(level, width, program_seed):
    case = RandomProgram(program_seed + 1000 * width)
    expected, actual = case.memory(), case.memory()
    interpret_all(case.program, case.arguments(expected), range(THREADS))
    written = {role: frozenset(b.data for b in case.buffers if b.role == role) for role in ("own", "sums")}
    variant = Variant(width, 1, 0, read_write=written["own"], deferrable=written["sums"])
    run_native(case.program, case.arguments(actual), THREADS, variant, target_for(level))
    case.assert_same(actual, expected)
