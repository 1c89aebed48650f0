from ir_text import assert_is, read

from treadle.ir.core import const
from treadle.passes.specialise import specialise
from treadle.types.scalars import int64

TWO_AXES = """
    program p(i: int32, j: int32, rows: int32, columns: int32, pitch: int64, step: int64):
      %row: int64 = index 0, i, rows, pitch
      %element: int64 = index %row, j, columns, step
      yield %element
"""


def test_a_parameter_is_replaced_by_a_constant_or_by_another():
    program, values = read(TWO_AXES)
    after = """
        program p(i: int32, j: int32, rows: int32, pitch: int64):
          %row: int64 = index 0, i, rows, pitch
          %element: int64 = index %row, j, rows, 4
          yield %element
    """
    assert_is(specialise(program, {values.step: const(int64, 4), values.columns: values.rows}, ()), after)


def test_only_the_index_that_is_in_bounds_loses_its_check():
    program, values = read(TWO_AXES)
    after = TWO_AXES.replace("index %row", "index[proved] %row")
    assert_is(specialise(program, {}, in_bounds=[values.columns]), after)


def test_with_nothing_known_nothing_changes():
    assert_is(specialise(read(TWO_AXES)[0], {}, ()), TWO_AXES)
