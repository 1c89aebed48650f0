from ir_text import assert_becomes, assert_unchanged

from treadle.passes.finite_checks import add_finite_checks


def test_a_computed_float_is_checked():
    before = """
        program p(x: float32, y: float32):
          %quotient: float32 = div x, y
          yield %quotient
    """
    after = """
        program p(x: float32, y: float32):
          %quotient: float32 = div x, y
          %wide_x: float64 = cast x
          %bits_x: uint64 = bitcast %wide_x
          %wide_y: float64 = cast y
          %bits_y: uint64 = bitcast %wide_y
          %size: float32 = abs %quotient
          %is_finite: bool = lt %size, inf
          %checked: uint64 = report[not_finite] %is_finite, %bits_x, %bits_y
          yield %quotient
        not_finite = report FloatingPointError 'a value is NaN or infinite: {number} / {number}'
    """
    assert_becomes(add_finite_checks, before, after)


def test_a_stored_float_is_checked_and_the_integer_beside_it_is_not():
    before = """
        program p(a: pointer, x: float64, n: int32):
          store[0, 8] a, null, 0, x, n
    """
    after = """
        program p(a: pointer, x: float64, n: int32):
          store[0, 8] a, null, 0, x, n
          %bits: uint64 = bitcast x
          %size: float64 = abs x
          %is_finite: bool = lt %size, inf
          %checked: uint64 = report[not_finite] %is_finite, %bits, uint64(0)
        not_finite = report FloatingPointError 'a value is NaN or infinite: {number} is written'
    """
    assert_becomes(add_finite_checks, before, after)


def test_choosing_among_values_is_not_checked():
    text = """
        program p(x: float32, c: bool):
          %0: float32 = select c, x, inf
          %1: float32 = min %0, x
          yield %1
    """
    assert_unchanged(add_finite_checks, text)
