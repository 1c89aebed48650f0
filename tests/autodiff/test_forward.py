"""The tangent of a random program, and of its adjoint, is its derivative."""

import numpy as np
import pytest
from random_ir import THREADS, RandomProgram
from running import interpret_all

from treadle.autodiff.forward import tangent_program
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.ir.verifier import verify
from treadle.passes.pipeline import optimise
from treadle.types.scalars import pointer

STEP = 1e-6


def flat(memory):
    return np.concatenate([array.view(np.float64) for array in memory])


def moved(case, reach):
    data = case.memory()
    for array, change in zip(data, case.memory("direction")):
        array.view(np.float64)[:] += reach * change.view(np.float64)
    return data


def test_tangent_matches_finite_differences(program_seed):
    case = RandomProgram(program_seed, smooth=True)
    primal = optimise(case.program)
    tangent = tangent_program(primal, {buffer.data: buffer.grad for buffer in case.buffers})
    verify(tangent)
    ends, data, tangents = [moved(case, reach) for reach in (STEP, -STEP, 0.0)], case.memory(), case.memory("direction")
    for end in ends:
        interpret_all(primal, case.arguments(end), range(THREADS))
    interpret_all(tangent, case.arguments(data, tangents), range(THREADS))
    np.testing.assert_array_equal(flat(data), flat(ends[2]))
    np.testing.assert_allclose(flat(tangents), (flat(ends[0]) - flat(ends[1])) / (2 * STEP), 1e-5, 1e-6)


def test_tangent_of_an_adjoint_is_a_second_derivative(program_seed):
    case = RandomProgram(program_seed, smooth=True)
    primal, own = optimise(case.program), [buffer.data for buffer in case.buffers if buffer.role == "own"]
    log = Log(
        y for inst in primal.block.walk() if inst.op in ops.MEMORY and inst.operands[0] in own for y in inst.results
    )
    adjoint = adjoint_program(primal, log)
    log.keep_only_those_read_by(adjoint)
    passes = forward_program(primal, log), adjoint

    def run(programs, data, tangents=()):
        grads, logs = case.memory("weights"), {}
        arguments = [*case.arguments(data, grads), *(array.ctypes.data for array in tangents)]
        interpret_all(programs[0], arguments, range(THREADS), logs)
        interpret_all(programs[1], arguments, reversed(range(THREADS)), logs)
        return flat(grads)

    pointers = [*(buffer.data for buffer in case.buffers), *(buffer.grad for buffer in case.buffers)]
    seeds, slots = {root: Value(pointer) for root in pointers}, {}
    extended = [tangent_program(program, seeds, slots) for program in passes]
    for program in extended:
        verify(program)
    products = [np.zeros_like(array) for array in case.memory()]
    run(extended, case.memory(), [*case.memory("direction"), *products])
    expected = (run(passes, moved(case, STEP)) - run(passes, moved(case, -STEP))) / (2 * STEP)
    assert flat(products) == pytest.approx(expected, 1e-4, 1e-5)
