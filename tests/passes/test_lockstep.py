import pytest
from ir_text import assert_is, read

from treadle.passes.lockstep import split_branches

SHIFT = """
    program p(uniform: bool):
      %tile: pointer, %grad: pointer = shared[4 x 4, float32 at 0]
      %lane: int64 = lane
      %inner: bool = lt 0, %lane
      if {}
        then:
          %offset: int64 = mul %lane, 4
          %x: float32 = load[-4] %tile, %grad, %offset
          store[0] %tile, %grad, %offset, %x
      %first: float32 = load[0] %tile, %grad, 0
      yield %first
"""


def test_a_divergent_branch_is_split_between_the_read_and_the_write_of_a_tile():
    after = """
        program p():
          %tile: pointer, %grad: pointer = shared[4 x 4, float32 at 0]
          %lane: int64 = lane
          %inner: bool = lt 0, %lane
          %read: float32 = if %inner
            then:
              %offset: int64 = mul %lane, 4
              %x: float32 = load[-4] %tile, %grad, %offset
              yield %x
            else:
              yield 0.0
          if %inner
            then:
              %offset: int64 = mul %lane, 4
              store[0] %tile, %grad, %offset, %read
          %first: float32 = load[0] %tile, %grad, 0
          yield %first
    """
    assert_is(split_branches(read(SHIFT.format("%inner"))[0], ())[0], after)


@pytest.mark.parametrize("condition, is_private", [("uniform", False), ("%inner", True)])
def test_a_uniform_branch_or_one_on_private_memory_stays_whole(condition, is_private):
    program, _ = read(text := SHIFT.format(condition))
    private = {program.block.body[0].results[0]} if is_private else set()
    program, still_private = split_branches(program, private)
    assert_is(program, text)
    assert still_private == private
