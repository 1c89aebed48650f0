import pytest
from ir_text import assert_becomes, assert_unchanged, read

from treadle.errors import CompileError
from treadle.ir.core import const
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.fission import split_threads
from treadle.types.scalars import int64


def split(program):
    """For full blocks of four threads."""
    return remove_dead_code(split_threads(program, 4, (), absent=lambda builder: const(int64, 0)))


def test_across_a_barrier_an_index_is_recomputed_and_a_float_is_spilled():
    before = """
        program p(a: pointer):
          %lane: int64 = lane
          %offset: int64 = mul %lane, 8
          %x: float32 = load[0] a, null, %offset
          barrier
          store[8] a, null, %offset, %x
    """
    after = """
        program p(a: pointer):
          %spill: pointer, %grad: pointer = shared[4 x 4, float32 at 0]
          foreach[4, threads]
            body(%round: int64, %lane: int64):
              %offset: int64 = mul %lane, 8
              %x: float32 = load[0] a, null, %offset
              %own: int64 = mul %lane, 4
              store[0] %spill, %grad, %own, %x
          foreach[4, threads]
            body(%round: int64, %lane: int64):
              %offset: int64 = mul %lane, 8
              %own: int64 = mul %lane, 4
              %x: float32 = load[0] %spill, %grad, %own
              store[8] a, null, %offset, %x
    """
    assert_becomes(split, before, after)


def test_a_loop_with_a_barrier_goes_around_the_threads():
    before = """
        program p(a: pointer, n: int64):
          %trips: int64 = loop n
            body(%i: int64):
              accumulate[0] a, null, 0, 1.0
              barrier
              yield True
    """
    after = """
        program p(a: pointer, n: int64):
          %trips: int64 = loop n
            body(%i: int64):
              foreach[4, threads]
                body(%round: int64, %lane: int64):
                  accumulate[0] a, null, 0, 1.0
              yield True
    """
    assert_becomes(split, before, after)


def test_a_value_that_must_be_uniform_is_checked_against_the_first_threads():
    before = """
        program p(a: pointer, n: int64):
          %lane: int64 = lane
          %group: int64 = div %lane, n
          %agreed: int64 = same[differs] %group
          store[0] a, null, %agreed, 1.0
        differs = stop ValueError 'not the same'
    """
    after = """
        program p(a: pointer, n: int64):
          %first: int64 = div 0, n
          foreach[4, threads]
            body(%round: int64, %lane: int64):
              %group: int64 = div %lane, n
              %agrees: bool = eq %group, %first
              %checked: bool = check[differs] %agrees, True
          store[0] a, null, %first, 1.0
        differs = stop ValueError 'not the same'
    """
    assert_becomes(split, before, after)


def test_uniform_work_runs_once_for_the_block():
    text = """
        program p(a: pointer):
          %x: float32 = load[0] a, null, 0
          %y: float32 = sin %x
          store[4] a, null, 0, %y
    """
    assert_unchanged(split, text)


def test_a_collective_op_within_a_foreach_is_refused():
    program, _ = read("""
        program p():
          foreach[4]
            body(%round: int64, %i: int64):
              barrier
    """)
    with pytest.raises(CompileError, match="cannot use tile operations"):
        split(program)
