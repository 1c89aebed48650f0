from ir_text import assert_becomes, assert_unchanged

from treadle.passes.pipeline import optimise


def test_each_pass_opens_the_way_for_the_next():
    """The call is inlined, the loop unrolled, its result sunk into the branch and the multiply-add fused there."""
    before = """
        program p(x: float32, y: float32, c: bool):
          %trips: int64, %power: float32 = loop 2, x
            body(%i: int64, %so_far: float32):
              %next: float32 = call[times] %so_far, y
              yield True, %next
          %result: float32 = if c
            then:
              %sum: float32 = add %power, 1.0
              yield %sum
            else:
              yield x
          yield %result
        times(%a: float32, %b: float32):
          %product: float32 = mul %a, %b
          yield %product
    """
    after = """
        program p(x: float32, y: float32, c: bool):
          %result: float32 = if c
            then:
              %product: float32 = mul x, y
              %sum: float32 = fma %product, y, 1.0
              yield %sum
            else:
              yield x
          yield %result
    """
    assert_becomes(optimise, before, after)


def test_floats_are_not_reassociated():
    text = """
        program p(x: float32):
          %0: float32 = add x, 1.0
          %1: float32 = add %0, 2.0
          %2: float32 = div %1, 3.0
          yield %2
    """
    assert_unchanged(optimise, text)
