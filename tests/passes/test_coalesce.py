import pytest
from ir_text import assert_is, read

from treadle.passes.coalesce import coalesce


def coalesced(text, read_write=False, deferrable=False):
    program, values = read(text)
    return coalesce(program, [values.a] if read_write else [], [values.a] if deferrable else [])


LOADS = """
    program p(a: pointer, offset: int64):
      %x: float32 = load[0] a, null, offset
      %y: {} = load[{}] a, null, offset
      yield %x, %y
"""


def test_loads_of_neighbours_are_joined_across_a_constant_offset():
    before = """
        program p(a: pointer, offset: int64):
          %beyond: int64 = add offset, 4
          %y: float32 = load[0] a, null, %beyond
          %x: float32 = load[0] a, null, offset
          yield %x, %y
    """
    after = """
        program p(a: pointer, offset: int64):
          %beyond: int64 = add offset, 4
          %x: float32, %y: float32 = load[0, 4] a, null, offset
          yield %x, %y
    """
    assert_is(coalesced(before), after)


@pytest.mark.parametrize("dtype, at, read_write", [("float32", 8, False), ("int32", 4, False), ("float32", 4, True)])
def test_loads_are_not_joined_across_a_gap_or_types_or_in_written_memory(dtype, at, read_write):
    text = LOADS.format(dtype, at)
    assert_is(coalesced(text, read_write), text)


WRITES = """
    program p(a: pointer, b: pointer):
      {0}[0] a, null, 0, 1.0
      {1}
      {0}[4] a, null, 0, 2.0
"""
JOINED = """
    program p(a: pointer, b: pointer):
      {1}
      {0}[0, 4] a, null, 0, 1.0, 2.0
"""
OTHER_WRITE = "store[0] b, null, 0, 3.0"


def test_stores_are_joined_unless_another_write_comes_between():
    assert_is(coalesced(WRITES.format("store", "")), JOINED.format("store", ""))
    separated = WRITES.format("store", OTHER_WRITE)
    assert_is(coalesced(separated), separated)


def test_adds_are_joined_only_if_they_are_deferrable():
    text = WRITES.format("accumulate", OTHER_WRITE)
    assert_is(coalesced(text, deferrable=True), JOINED.format("accumulate", OTHER_WRITE))
    assert_is(coalesced(text), text)
