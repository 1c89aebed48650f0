from ir_text import assert_becomes, assert_unchanged

from treadle.passes.sink import sink


def test_work_sinks_into_the_arm_that_uses_it_but_no_load_passes_a_store():
    before = """
        program p(a: pointer, c: bool):
          %loaded: float32 = load[0] a, null, 0
          %root: float32 = sqrt %loaded
          store[0] a, null, 0, 1.0
          %result: float32 = if c
            then:
              yield %root
            else:
              yield 0.0
          yield %result
    """
    after = """
        program p(a: pointer, c: bool):
          %loaded: float32 = load[0] a, null, 0
          store[0] a, null, 0, 1.0
          %result: float32 = if c
            then:
              %root: float32 = sqrt %loaded
              yield %root
            else:
              yield 0.0
          yield %result
    """
    assert_becomes(sink, before, after)


def test_work_that_both_arms_use_stays():
    text = """
        program p(x: float32, c: bool):
          %root: float32 = sqrt x
          %result: float32 = if c
            then:
              yield %root
            else:
              %negated: float32 = neg %root
              yield %negated
          yield %result
    """
    assert_unchanged(sink, text)


CHECKED_LOAD = """
    program p(a: pointer, i: int32, size: int32, c: bool):
      %offset: int64 = index 0, i, size, 4
      %result: float32 = {} c
        then:
          %loaded: float32 = load[0] a, null, %offset
          yield %loaded
        else:
          yield 0.0
      yield %result
"""


def test_a_check_does_not_sink_into_an_ordinary_branch():
    assert_unchanged(sink, CHECKED_LOAD.format("if"))


def test_a_check_sinks_into_a_where():
    after = """
        program p(a: pointer, i: int32, size: int32, c: bool):
          %result: float32 = if[where] c
            then:
              %offset: int64 = index 0, i, size, 4
              %loaded: float32 = load[0] a, null, %offset
              yield %loaded
            else:
              yield 0.0
          yield %result
    """
    assert_becomes(sink, CHECKED_LOAD.format("if[where]"), after)
