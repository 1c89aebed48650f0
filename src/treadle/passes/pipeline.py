"""The order of the passes that come before autodiff."""

from treadle.ir.calls import inline_calls, transform_called
from treadle.ir.core import Program
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.fma import fuse_multiply_adds
from treadle.passes.halves import widen_halves
from treadle.passes.simplify import simplify
from treadle.passes.sink import sink

PASSES = (inline_calls, simplify, remove_dead_code, sink, fuse_multiply_adds, remove_dead_code)


def optimise(program: Program) -> Program:
    """Return the primal program, from which both the forward kernel and its adjoints are made."""
    return transform_called(_run_passes(widen_halves(program)), _run_passes)


def _run_passes(program: Program) -> Program:
    for run in PASSES:
        program = run(program)
    return program
