from functools import partial

from ir_text import assert_becomes, assert_unchanged

from treadle.passes.dead_code import remove_dead_code


def test_dead_code_includes_fields_and_values_that_only_feed_themselves():
    before = """
        program p(a: pointer, n: int64, x: float32):
          %unused: float32, %used: float32 = load[0, 4] a, null, 0
          %trips: int64, %product: float32, %sum: float32 = loop n, %unused, %used
            body(%i: int64, %dead: float32, %live: float32):
              %0: float32 = mul %dead, %live
              %1: float32 = add %live, x
              yield True, %0, %1
          yield %sum
    """
    after = """
        program p(a: pointer, n: int64, x: float32):
          %used: float32 = load[4] a, null, 0
          %trips: int64, %sum: float32 = loop n, %used
            body(%i: int64, %live: float32):
              %1: float32 = add %live, x
              yield True, %1
          yield %sum
    """
    assert_becomes(remove_dead_code, before, after)


def test_an_unused_fetch_becomes_an_add():
    before = """
        program p(a: pointer):
          %old: float32 = fetch_add[0] a, null, 0, 1.0
    """
    after = """
        program p(a: pointer):
          accumulate[0] a, null, 0, 1.0
    """
    assert_becomes(remove_dead_code, before, after)


CHECKS = """
    program p(ok: bool, x: float32, i: int32, size: int32):
      %0: float32 = check ok, x
      %1: int64 = index 0, i, size, 4
      %2: float32 = check[warning] ok, x
    warning = report FloatingPointError 'not finite'
"""


def test_an_unused_check_stays():
    assert_unchanged(remove_dead_code, CHECKS)


def test_an_adjoint_keeps_only_the_checks_that_do_not_stop():
    after = """
        program p(ok: bool, x: float32):
          %2: float32 = check[warning] ok, x
        warning = report FloatingPointError 'not finite'
    """
    assert_becomes(partial(remove_dead_code, keep_checks=False), CHECKS, after)


def test_a_store_to_a_tile_that_nothing_reads_goes_and_one_to_an_array_stays():
    before = """
        program p(a: pointer):
          %tile: pointer, %grad: pointer = shared[1 x 4, float32 at 0]
          store[0] %tile, %grad, 0, 1.0
          store[0] a, null, 0, 1.0
    """
    after = """
        program p(a: pointer):
          store[0] a, null, 0, 1.0
    """
    assert_becomes(remove_dead_code, before, after)


def test_a_save_that_nothing_restores_goes_unless_it_is_to_the_log():
    before = """
        program p(x: float32):
          %0: pointer = frame[scratch]
          save[kept] %0, x
          %1: pointer = frame[log]
          save[logged] %1, x
        kept = slot float32 in scratch
        logged = slot float32 in log
    """
    after = """
        program p(x: float32):
          %1: pointer = frame[log]
          save[logged] %1, x
        logged = slot float32 in log
    """
    assert_becomes(remove_dead_code, before, after)
