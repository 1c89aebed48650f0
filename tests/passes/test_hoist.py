from ir_text import assert_becomes, assert_is, assert_unchanged, read

from treadle.passes.hoist import hoist


def test_invariant_arithmetic_leaves_a_loop_even_from_a_branch():
    before = """
        program p(a: pointer, x: float32, n: int64, c: bool):
          %trips: int64 = loop n
            body(%i: int64):
              if c
                then:
                  %sine: float32 = sin x
                  %offset: int64 = mul %i, 4
                  store[0] a, null, %offset, %sine
              yield True
    """
    after = """
        program p(a: pointer, x: float32, n: int64, c: bool):
          %sine: float32 = sin x
          %trips: int64 = loop n
            body(%i: int64):
              if c
                then:
                  %offset: int64 = mul %i, 4
                  store[0] a, null, %offset, %sine
              yield True
    """
    assert_becomes(hoist, before, after)


LOAD_AND_ADD = """
    program p(a: pointer, total: pointer, n: int64):
      %trips: int64 = loop {}
        body(%i: int64):
          %term: float32 = load[0] a, null, 0
          accumulate[0] total, null, 0, %term
          yield True
"""


def test_accesses_stay_in_a_loop_where_nothing_is_known_of_their_memory():
    assert_unchanged(hoist, LOAD_AND_ADD.format("n"))


def test_an_invariant_load_moves_out_but_happens_only_if_the_loop_runs():
    program, values = read(LOAD_AND_ADD.format("n"))
    after = """
        program p(a: pointer, total: pointer, n: int64):
          %runs: bool = lt 0, n
          %result: int64 = if %runs
            then:
              %term: float32 = load[0] a, null, 0
              %trips: int64 = loop n
                body(%i: int64):
                  accumulate[0] total, null, 0, %term
                  yield True
              yield %trips
            else:
              yield 0
    """
    assert_is(hoist(program, invariant=[values.a]), after)


def test_deferrable_adds_to_one_element_are_summed_in_the_loop():
    program, values = read(LOAD_AND_ADD.format(100))
    after = """
        program p(a: pointer, total: pointer):
          %trips: int64, %sum: float32 = loop 100, 0.0
            body(%i: int64, %so_far: float32):
              %term: float32 = load[0] a, null, 0
              %next: float32 = add %so_far, %term
              yield True, %next
          accumulate[0] total, null, 0, %sum
    """
    assert_is(hoist(program, deferrable=[values.total]), after)
