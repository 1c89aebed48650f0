import pytest
from ir_text import assert_is, read

from treadle.ir.core import Program
from treadle.ir.interpreter import interpret
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.interior import find_interior


def interior_of(text, n):
    """The program of the interior, and its first and last thread."""
    interior = find_interior(read(text)[0], axis=0)
    return remove_dead_code(interior.program), interpret(Program("bounds", interior.bounds), [n, 0])


def test_clamps_fold_away_from_the_edges():
    before = """
        program p(last: int32):
          %i: int32 = tid[0]
          %before: int32 = add %i, -1
          %left: int32 = max %before, 0
          %after: int32 = add %i, 2
          %right: int32 = min %after, last
          yield %left, %right
    """
    after = """
        program p():
          %i: int32 = tid[0]
          %before: int32 = add %i, -1
          %after: int32 = add %i, 2
          yield %before, %after
    """
    program, bounds = interior_of(before, 99)
    assert_is(program, after)
    assert bounds == [1, 97]


def test_a_periodic_index_neither_wraps_nor_needs_its_check():
    before = """
        program p(n: int32):
          %i: int32 = tid[0]
          %ahead: int32 = add %i, n
          %before: int32 = add %ahead, -1
          %wrapped: int32 = rem %before, n
          %offset: int64 = index 0, %wrapped, n, 4
          yield %offset
    """
    after = """
        program p(n: int32):
          %i: int32 = tid[0]
          %before: int32 = add %i, -1
          %offset: int64 = index[proved] 0, %before, n, 4
          yield %offset
    """
    program, bounds = interior_of(before, 50)
    assert_is(program, after)
    assert bounds == [1, 50]


@pytest.mark.parametrize("value", ["mul %i, %i", "rem %i, 2"])
def test_a_test_of_what_does_not_follow_the_thread_stays(value):
    text = f"""
        program p(n: int32):
          %i: int32 = tid[0]
          %value: int32 = {value}
          %is_less: bool = lt %value, n
          yield %is_less
    """
    program, bounds = interior_of(text, 50)
    assert_is(program, text)
    assert bounds == [0, 2**31 - 1]


@pytest.mark.parametrize("n, expected", [(100, [201, 299, 200, 299]), (3, None), (-100, None)])
def test_a_flat_grid_has_an_interior_in_each_long_row(n, expected):
    text = """
        program p(n: int32):
          %t: int32 = tid[0]
          %j: int32 = rem %t, n
          %i: int32 = div %t, n
          %before: int32 = add %j, -1
          %left: int32 = max %before, 0
          yield %i, %left
    """
    interior = find_interior(read(text)[0], axis=0)
    first, last, *segment = interpret(Program("bounds", interior.bounds), [n, 250])
    assert [first, last, *segment] == expected if expected else last < first
    assert list(interpret(interior.program, [100, 2], (230,))) == [2, 29]
