import pytest
from ir_text import assert_becomes, assert_unchanged

from treadle.passes.dead_code import remove_dead_code
from treadle.passes.planes import split_into_planes


def reading(index="%i", step=16, field=8):
    return f"""
        program p(a: pointer, x: float32, y: float64):
          %tile: pointer, %grad: pointer = shared[8 x 16, float32 at 0, float64 at 8]
          store[0, 8] %tile, %grad, 32, x, y
          %sum: float64 = foreach[4]
            body(%round: int64, %i: int64):
              %other: int64 = xor %i, 1
              %offset: int64 = mul {index}, {step}
              %y: float64 = load[{field}] %tile, %grad, %offset
              yield %y
          store[0] a, null, 0, %sum
    """


def test_each_scalar_gets_a_plane_and_one_that_is_not_read_disappears():
    after = """
        program p(a: pointer, y: float64):
          %plane: pointer, %grad: pointer = shared[8 x 8, float64 at 0]
          store[0] %plane, %grad, 16, y
          %sum: float64 = foreach[4]
            body(%round: int64, %i: int64):
              %offset: int64 = mul %i, 8
              %y: float64 = load[0] %plane, %grad, %offset
              yield %y
          store[0] a, null, 0, %sum
    """
    assert_becomes(lambda program: remove_dead_code(split_into_planes(program)), reading(), after)


@pytest.mark.parametrize(
    "text",
    [reading(index="%other"), reading(step=8), reading(field=24)],
    ids=["a gather", "within an element", "beyond an element"],
)
def test_a_tile_stays_whole(text):
    assert_unchanged(split_into_planes, text)
