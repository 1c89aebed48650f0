"""The adjoint of a random program is its derivative, on the interpreter and as machine code."""

import numpy as np
import pytest
from random_ir import THREADS, RandomProgram
from running import interpret_all, new_log, run_native, target_for

from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.backends.cpu.lowering import Variant
from treadle.ir import ops
from treadle.ir.verifier import verify
from treadle.passes.pipeline import optimise
from treadle.runtime.kernels.cache import thread_pool


def flat(memory):
    return np.concatenate([array.view(np.float64) for array in memory])


def differentiated(case):
    primal, own = optimise(case.program), [buffer.data for buffer in case.buffers if buffer.role == "own"]
    accesses = [inst for inst in primal.block.walk() if inst.op in ops.MEMORY and inst.operands[0] in own]
    log = Log(result for inst in accesses for result in inst.results)
    adjoint = adjoint_program(primal, log)
    log.keep_only_those_read_by(adjoint)
    forward = forward_program(primal, log)
    verify(forward)
    verify(adjoint)
    return forward, adjoint, tuple(log.slots.values())


def interpreted_gradient(case, forward, adjoint):
    data, grads, logs = case.memory(), case.memory("weights"), {}
    interpret_all(forward, case.arguments(data, grads), range(THREADS), logs)
    left = flat(data)
    interpret_all(adjoint, case.arguments(data, grads), reversed(range(THREADS)), logs)
    np.testing.assert_array_equal(flat(data), left, "an adjoint wrote data")
    return flat(grads)


def run_compiled(case, level, width, programs, data):
    """Run a forward program and perhaps its adjoint, and return the gradients."""
    forward, adjoint, slots = programs
    grads, log = case.memory("weights"), new_log(slots, width, THREADS)
    own = frozenset(root for buffer in case.buffers if buffer.role == "own" for root in (buffer.data, buffer.grad))
    tables = frozenset(buffer.grad for buffer in case.buffers if buffer.role == "table")
    for program in filter(None, (forward, adjoint)):
        variant = Variant(width, 1, 0, is_adjoint=program is adjoint, read_write=own, deferrable=tables)
        run_native(program, case.arguments(data, grads), THREADS, variant, target_for(level), slots, log)
    thread_pool().free_blocks(log.ctypes.data)
    return flat(grads)


def assert_is_gradient(case, gradient, run, step=1e-6):
    direction, ends = case.memory("direction"), []
    for reach in (step, -step):
        data = case.memory()
        for array, change in zip(data, direction):
            array.view(np.float64)[:] += reach * change.view(np.float64)
        run(data)
        ends.append(flat(data))
    expected = flat(case.memory("weights")) @ (ends[0] - ends[1]) / (2 * step)
    assert gradient @ flat(direction) == pytest.approx(expected, rel=1e-6, abs=1e-6)


def test_adjoint_matches_finite_differences(program_seed):
    case = RandomProgram(program_seed, smooth=True)
    gradient = interpreted_gradient(case, *differentiated(case)[:2])
    assert_is_gradient(case, gradient, lambda data: interpret_all(case.program, case.arguments(data), range(THREADS)))


@pytest.mark.parametrize("level, width", [("host", 16), ("x86-64", 4)])
def test_compiled_adjoint_agrees_with_the_interpreter(level, width, program_seed):
    case = RandomProgram(program_seed + 1000 * width, smooth=True)
    programs = differentiated(case)
    actual = run_compiled(case, level, width, programs, case.memory())
    np.testing.assert_allclose(actual, interpreted_gradient(case, *programs[:2]), rtol=1e-9, atol=1e-9)


def test_where_lanes_overwrite_each_other_the_gradient_goes_to_the_survivor(program_seed):
    case = RandomProgram(program_seed, smooth=True, racy=True)
    forward, _, slots = programs = differentiated(case)
    gradient = run_compiled(case, "host", 8, programs, case.memory())
    assert_is_gradient(case, gradient, lambda data: run_compiled(case, "host", 8, (forward, None, slots), data))
