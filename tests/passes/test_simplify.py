import pytest
from ir_text import assert_becomes, assert_unchanged

from treadle.passes.simplify import MAX_TRIPS, simplify


def test_a_short_loop_is_unrolled_in_its_own_order():
    before = """
        program p(x: float32):
          %trips: int64, %result: float32 = loop[descending] 2, x
            body(%i: int64, %total: float32):
              %k: float32 = cast %i
              %angle: float32 = add %total, %k
              %next: float32 = sin %angle
              yield True, %next
          yield %trips, %result
    """
    after = """
        program p(x: float32):
          %0: float32 = add x, 1.0
          %1: float32 = sin %0
          %2: float32 = add %1, 0.0
          %3: float32 = sin %2
          yield 2, %3
    """
    assert_becomes(simplify, before, after)


@pytest.mark.parametrize("limit, go_on", [(MAX_TRIPS + 1, "True"), ("n", "True"), (2, "more")])
def test_a_loop_stays_if_it_is_long_or_its_trips_are_unknown(limit, go_on):
    text = f"""
        program p(x: float32, n: int64, more: bool):
          %trips: int64, %result: float32 = loop {limit}, x
            body(%i: int64, %total: float32):
              %next: float32 = sin %total
              yield {go_on}, %next
          yield %result
    """
    assert_unchanged(simplify, text)


def test_a_loop_stops_carrying_what_never_changes():
    before = """
        program p(x: float32, y: float32, n: int64):
          %trips: int64, %result: float32, %last: float32 = loop n, x, y
            body(%i: int64, %total: float32, %factor: float32):
              %next: float32 = mul %total, %factor
              yield True, %next, %factor
          yield %result, %last
    """
    after = """
        program p(x: float32, y: float32, n: int64):
          %trips: int64, %result: float32 = loop n, x
            body(%i: int64, %total: float32):
              %next: float32 = mul %total, y
              yield True, %next
          yield %result, y
    """
    assert_becomes(simplify, before, after)


def test_each_declaration_of_a_buffer_gets_its_own():
    text = """
        program p():
          %0: pointer = buffer[first]
          %1: pointer = buffer[{}]
          yield %0, %1
        first = buffer 16
        second = buffer 16
    """
    assert_becomes(simplify, text.format("first"), text.format("second"))
