import pytest
from ir_text import assert_becomes, assert_unchanged

from treadle.passes.dead_code import remove_dead_code
from treadle.passes.fma import fuse_multiply_adds


def fuse(program):
    return remove_dead_code(fuse_multiply_adds(program))


def test_a_product_is_fused_into_a_sum():
    before = """
        program p(x: float32, y: float32):
          %0: float32 = mul x, y
          %1: float32 = add %0, 2.0
          yield %1
    """
    after = """
        program p(x: float32, y: float32):
          %0: float32 = fma x, y, 2.0
          yield %0
    """
    assert_becomes(fuse, before, after)


@pytest.mark.parametrize("difference, negated, terms", [("%0, z", "z", "x, y, %0"), ("z, %0", "y", "x, %0, z")])
def test_a_difference_negates_one_operand(difference, negated, terms):
    before = f"""
        program p(x: float64, y: float64, z: float64):
          %0: float64 = mul x, y
          %1: float64 = sub {difference}
          yield %1
    """
    after = f"""
        program p(x: float64, y: float64, z: float64):
          %0: float64 = neg {negated}
          %1: float64 = fma {terms}
          yield %1
    """
    assert_becomes(fuse, before, after)


def test_a_difference_of_two_products_is_not_fused():
    text = """
        program p(x: float32, y: float32):
          %0: float32 = mul x, x
          %1: float32 = mul y, y
          %2: float32 = sub %0, %1
          yield %2
    """
    assert_unchanged(fuse, text)


@pytest.mark.parametrize("dtype, yields", [("float32", "%0, %1"), ("float16", "%1"), ("int32", "%1")])
def test_a_product_with_another_use_or_of_another_type_is_not_fused(dtype, yields):
    text = f"""
        program p(x: {dtype}, y: {dtype}):
          %0: {dtype} = mul x, y
          %1: {dtype} = add %0, y
          yield {yields}
    """
    assert_unchanged(fuse, text)
