from ir_text import assert_is, read

from treadle.passes.jam import Jam, unroll_and_jam


def test_threads_share_a_loop_its_loads_and_its_adds():
    before = """
        program p(x: pointer, w: pointer, sums: pointer, rows: int32, n: int64):
          %i: int32 = tid[0]
          %row: int64 = index[proved] 0, %i, rows, 4
          %x: float32 = load[0] x, null, %row
          %trips: int64 = loop n
            body(%k: int64):
              %w: float32 = load[0] w, null, %k
              %term: float32 = add %x, %w
              accumulate[0] sums, null, %k, %term
              yield True
    """
    after = """
        program p(x: pointer, w: pointer, sums: pointer, rows: int32, n: int64):
          %pair: int32 = tid[0]
          %i: int32 = mul %pair, 2
          %j: int32 = add %i, 1
          %row: int64 = index[proved] 0, %i, rows, 4
          %next: int64 = index[proved] 0, %j, rows, 4
          %x: float32 = load[0] x, null, %row
          %y: float32 = load[0] x, null, %next
          %trips: int64 = loop n
            body(%k: int64):
              %w: float32 = load[0] w, null, %k
              %first: float32 = add %x, %w
              %second: float32 = add %y, %w
              %both: float32 = add %first, %second
              accumulate[0] sums, null, %k, %both
              yield True
    """
    assert_is(unroll_and_jam(read(before)[0], [Jam(axis=0, copies=2, step=2, distance=1)]), after)
