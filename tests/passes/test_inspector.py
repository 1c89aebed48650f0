import numpy as np
import pytest
from ir_text import read

from treadle.ir.core import Program
from treadle.ir.interpreter import interpret
from treadle.passes.inspector import make_inspector

UPDATE = """
    program p(x: pointer, table: pointer, n: int32, count: int32):
      %k: int32 = tid[0]
      %runs: bool = lt %k, count
      if %runs
        then:
          %entry: int64 = index[fault] 0, %k, n, 4
          %i: int32 = load[0] table, null, %entry
          %at: int64 = index[fault] 0, %i, n, 8
          %old: float64 = load[0] x, null, %at
          store[0] x, null, %at, %old
        else:
    fault = stop IndexError 'outside'
"""


@pytest.mark.parametrize("thread, expected", [(0, [True, 16]), (1, [True, 24]), (2, [False, 8]), (1 << 30, [False, 0])])
def test_it_finds_the_element_even_for_a_thread_that_would_not_get_there(thread, expected):
    program, values = read(UPDATE)
    inspector = make_inspector(program, [[values.x]], [values.x])
    table = np.int32([2, -1, 1, 0])
    assert [(touch.group, touch.writes) for touch in inspector.touches] == [(0, True)]
    assert list(interpret(Program("inspector", inspector.block), [0, table.ctypes.data, 4, 2], (thread,))) == expected


def test_there_is_none_if_the_launch_may_write_the_indices():
    program, values = read(UPDATE)
    assert make_inspector(program, [[values.x]], [values.x, values.table]) is None
