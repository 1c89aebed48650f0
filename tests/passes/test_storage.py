import pytest
from ir_text import assert_is, names, read

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import Program
from treadle.passes.storage import clear, overwritten_reads, place_storage
from treadle.types.scalars import float32, int32

TILES = """
    program p(n: int64):
      a: pointer, a_grad: pointer = shared[10 x 4, float32 at 0]
      b: pointer, b_grad: pointer = shared[2 x 4, float32 at 0]
"""
IN_TURN = """
      store[0] a, a_grad, 0, 1.0
      from_a: float32 = load[0] a, a_grad, 0
      store[0] b, b_grad, 0, from_a
      from_b: float32 = load[0] b, b_grad, 0
"""
IN_A_LOOP = """
      %trips: int64 = loop n
        body(%i: int64):
          store[0] a, a_grad, 0, 1.0
          from_a: float32 = load[0] a, a_grad, 0
          store[0] b, b_grad, 0, from_a
          yield True
      from_b: float32 = load[0] b, b_grad, 0
"""


@pytest.mark.parametrize(
    "body, offsets, size",
    [(IN_TURN, {"a": 0, "b": 0}, 48), (IN_A_LOOP, {"a": 0, "b": 48}, 64)],
    ids=["in turn", "loop"],
)
def test_tiles_share_bytes_unless_they_are_live_together(body, offsets, size):
    placement = place_storage(read(TILES + body)[0].block, alignment=16)
    assert {tile.name: offset for tile, offset in placement.offsets.items()} == offsets
    assert placement.size == size


@pytest.mark.parametrize(
    "body, expected",
    [(IN_TURN, set()), (IN_TURN + "      store[0] b, b_grad, 4, 2.0", {"from_b"}), (IN_A_LOOP, {"from_a"})],
    ids=["final values", "a later store", "the next iteration"],
)
def test_a_read_is_overwritten_if_a_write_may_follow_it(body, expected):
    reads = overwritten_reads(read(TILES + body)[0].block)
    assert names(inst.results[0] for inst in reads) == expected


def test_clearing_zeroes_only_the_floats():
    builder = Builder()
    for fields in [((0, int32), (4, float32)), ((0, int32),)]:
        storage = ops.Storage(5, 8, fields)
        clear(builder, builder.shared(storage)[0], storage)
    expected = """
        program p():
          %mixed: pointer, %0: pointer = shared[5 x 8, int32 at 0, float32 at 4]
          foreach[5]
            body(%round: int64, %i: int64):
              %offset: int64 = mul %i, 8
              store[4] %mixed, null, %offset, 0.0
          %integers: pointer, %1: pointer = shared[5 x 8, int32 at 0]
    """
    assert_is(Program("p", builder.finish()), expected)
