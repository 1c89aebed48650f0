import pytest
from ir_text import assert_becomes, assert_unchanged

from treadle.passes.dead_code import remove_dead_code
from treadle.passes.loop_fusion import fuse_foreach


def through_memory(memory="%tile", written="%offset", read="%offset", second="8"):
    return f"""
        program p(a: pointer, b: pointer, array: pointer):
          %tile: pointer, %grad: pointer = shared[9 x 4, float32 at 0]
          foreach[8]
            body(%round: int64, %i: int64):
              %offset: int64 = mul %i, 4
              %x: float32 = load[0] a, null, %offset
              store[0] {memory}, null, {written}, %x
          %sum: float32 = foreach[{second}]
            body(%round: int64, %i: int64):
              %offset: int64 = mul %i, 4
              %next: int64 = add %offset, 4
              %x: float32 = load[0] {memory}, null, {read}
              yield %x
          store[0] b, null, 0, %sum
    """


def test_two_loops_become_one_and_the_tile_between_them_disappears():
    after = """
        program p(a: pointer, b: pointer):
          %sum: float32 = foreach[8]
            body(%round: int64, %i: int64):
              %offset: int64 = mul %i, 4
              %x: float32 = load[0] a, null, %offset
              yield %x
          store[0] b, null, 0, %sum
    """
    assert_becomes(lambda program: remove_dead_code(fuse_foreach(program)), through_memory(), after)


@pytest.mark.parametrize(
    "difference",
    [{"read": "%next"}, {"written": "0", "read": "0"}, {"memory": "array"}, {"second": "4"}, {"second": "8, serial"}],
    ids=["a neighbour's element", "one element for all", "an array", "another shape", "a serial loop"],
)
def test_loops_are_not_fused_across_a_dependence_or_iteration_spaces(difference):
    assert_unchanged(fuse_foreach, through_memory(**difference))


SUMS = """
    program p(x: float32):
      %first: float32 = foreach[8]
        body(%round: int64, %i: int64):
          yield x
      %between: float32 = sin {}
      %second: float32 = foreach[8]
        body(%round: int64, %i: int64):
          yield %between
      yield %first, %second
"""


def test_independent_work_between_two_loops_moves_before_them():
    after = """
        program p(x: float32):
          %between: float32 = sin x
          %first: float32, %second: float32 = foreach[8]
            body(%round: int64, %i: int64):
              yield x, %between
          yield %first, %second
    """
    assert_becomes(fuse_foreach, SUMS.format("x"), after)


def test_a_loop_that_needs_the_sum_of_the_one_before_is_not_fused():
    assert_unchanged(fuse_foreach, SUMS.format("%first"))
