"""Whether two lanes of a vector touch one element, which one of them writes. If none do, they may run in lockstep."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.llvm.text import Reg, integers
from treadle.passes.inspector import Touch


def lanes_collide(lanes: Lanes, touches: Sequence[Touch]) -> Reg:
    out = lanes.out
    width = lanes.width
    elsewhere = integers("i32", range(-width, 0))
    keys = [out.select(lanes.among(lanes.vector(t.may_happen)), lanes.vector(t.offset), elsewhere) for t in touches]
    least = elsewhere.like(-1)
    for a, b, turns in comparisons(touches, width):
        turned = (out.shuffle(keys[a], keys[a], ((lane + turn) % width for lane in range(width))) for turn in turns)
        differences = [out.binary("xor", keys[b], other) for other in turned]
        least = reduce(partial(out.intrinsic, "umin"), [*differences, least])
    return lanes.any(out.binary("icmp eq", least, 0))


def comparisons(touches: Sequence[Touch], width: int) -> list[tuple[int, int, range]]:
    """The positions of a write and of another touch, and the distances between the lanes to compare."""
    return [
        (a, b, range(1, width // 2 + 1 if a == b else width))
        for a, write in enumerate(touches)
        for b, other in enumerate(touches)
        if write.writes and write.group == other.group and (b >= a or not other.writes)
    ]
