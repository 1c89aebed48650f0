import pytest
from ir_text import assert_becomes, assert_unchanged

from treadle.passes.collapse import collapse_foreach


def storing(value="1", row=20, columns=5):
    return f"""
        program p(a: pointer, start: int64):
          foreach[3, {columns}]
            body(%round: int64, %i: int64, %j: int64):
              %above: int64 = mul %i, {row}
              %row: int64 = add start, %above
              %left: int64 = mul %j, 4
              %offset: int64 = add %row, %left
              store[0] a, null, %offset, {value}
    """


def test_dense_rows_become_one():
    after = """
        program p(a: pointer, start: int64):
          foreach[15]
            body(%round: int64, %k: int64):
              %left: int64 = mul %k, 4
              %offset: int64 = add start, %left
              store[0] a, null, %offset, 1
    """
    assert_becomes(collapse_foreach, storing(), after)


@pytest.mark.parametrize(
    "text",
    [storing(row=24), storing(value="%j"), storing(value="%row"), storing(row=32, columns=8)],
    ids=["a gap", "an index is used", "a part of the offset is used", "whole vectors"],
)
def test_rows_stay(text):
    assert_unchanged(collapse_foreach, text)
