from ir_text import assert_is, read

from treadle.passes.blocks import Blocks, Cut, block_program

ONE_STORE = """
    program p(a: pointer, extent: int32):
      %thread: int32 = tid[0]
      %offset: int64 = index 0, %thread, extent, 4
      store[0] a, null, %offset, 1.0
"""


def for_blocks_of_four(text, cut=Cut.WITHIN_ROWS, ndim=1, is_ragged=False):
    program, values = read(text)
    return block_program(program, Blocks(4, ndim, cut, is_ragged), [values.extent] * ndim)


def test_the_index_of_a_thread_is_made_of_its_blocks_and_its_lane():
    after = """
        program p(a: pointer, extent: int32):
          %block: int32 = tid[0]
          %start: int32 = mul %block, 4
          foreach[4, threads]
            body(%round: int64, %lane: int64):
              %narrow: int32 = cast %lane
              %thread: int32 = add %start, %narrow
              %offset: int64 = index 0, %thread, extent, 4
              store[0] a, null, %offset, 1.0
    """
    assert_is(for_blocks_of_four(ONE_STORE), after)


def test_the_threads_that_a_ragged_block_lacks_do_nothing():
    before = """
        program p(a: pointer, extent: int32):
          accumulate[0] a, null, 0, 1.0
    """
    after = """
        program p(a: pointer, extent: int32):
          %threads: int64 = cast extent
          %block: int32 = tid[0]
          %wide: int64 = cast %block
          %next: int64 = add %wide, 1
          %end: int64 = mul %next, 4
          %excess: int64 = sub %end, %threads
          %absent: int64 = max %excess, 0
          %present: int64 = sub 4, %absent
          foreach[4, threads]
            body(%round: int64, %lane: int64):
              %is_present: bool = lt %lane, %present
              if %is_present
                then:
                  accumulate[0] a, null, 0, 1.0
    """
    assert_is(for_blocks_of_four(before, is_ragged=True), after)


def test_the_quotient_by_the_size_of_a_block_is_uniform():
    before = """
        program p(a: pointer, extent: int32):
          %thread: int32 = tid[0]
          %block: int32 = div %thread, 4
          store[0] a, null, 0, %block
    """
    after = """
        program p(a: pointer):
          %block: int32 = tid[0]
          store[0] a, null, 0, %block
    """
    assert_is(for_blocks_of_four(before), after)


def test_where_a_block_is_a_row_work_on_the_leading_axis_needs_no_loop():
    assert_is(for_blocks_of_four(ONE_STORE, Cut.ROWS, ndim=2), ONE_STORE)
