"""What an inspector's findings are used for: to tell whether lanes collide, and to mark the elements of a chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from treadle.backends.cpu import pool
from treadle.backends.cpu.lanes import Lanes
from treadle.backends.llvm.text import Reg, i64, integers, literal
from treadle.passes.inspector import Touch

MAX_UNINSPECTED = 64
"""Where lanes keep colliding, up to so many vectors are taken to collide before the next is inspected."""
PATIENCE = 8
"""They are once this has been passed by a number that doubles with each collision."""


class Collisions:
    """Whether two lanes of a vector touch one element, which one of them writes."""

    def __init__(self, lanes: Lanes, touches: Sequence[Touch]) -> None:
        self.lanes = lanes
        self.out = lanes.out
        self.touches = touches
        self.uninspected = lanes.spill(i64(0))
        self.backoff = lanes.spill(i64(1))

    def may_happen(self, emit_inspector: Callable[[], object]) -> Reg:
        out = self.out
        left = out.load("i64", 0, self.uninspected)

        def assume() -> list[Reg]:
            out.store(out.binary("add", left, -1), self.uninspected)
            return [literal("i1", 0, 1)]

        def inspect() -> list[Reg]:
            emit_inspector()
            collide = self._compare()
            doubled = out.binary("shl", out.load("i64", 0, self.backoff), 1)
            backoff = out.select(collide, out.intrinsic("umin", doubled, i64(PATIENCE * MAX_UNINSPECTED)), i64(1))
            out.store(backoff, self.backoff)
            out.store(out.binary("udiv", backoff, PATIENCE), self.uninspected)
            return [collide]

        return out.either(out.binary("icmp ne", left, 0), assume, inspect)[0]

    def _compare(self) -> Reg:
        lanes = self.lanes
        out = self.out
        width = lanes.width
        nowhere = integers("i32", range(-width, 0))
        keys = [
            out.select(lanes.among(lanes.vector(t.may_happen)), lanes.vector(t.offset), nowhere) for t in self.touches
        ]
        least = nowhere.like(-1)
        for a, b, turns in comparisons(self.touches, width):
            turned = (out.shuffle(keys[a], keys[a], ((lane + turn) % width for lane in range(width))) for turn in turns)
            differences = [out.binary("xor", keys[b], other) for other in turned]
            least = reduce(partial(out.intrinsic, "umin"), [*differences, least])
        return lanes.any(out.binary("icmp eq", least, 0))


class Marker:
    """The map of one chunk, which `marks.ll` compares with those of the others."""

    def __init__(self, lanes: Lanes, plan: Reg, first: Reg) -> None:
        self.lanes = lanes
        self.out = out = lanes.out
        places = (pool.CHUNK, pool.MARKS + 1, pool.MARKS + 2, pool.MARKS + 3)
        chunk, maps, words, shift = (out.load("i64", 0, out.offset(plan, place, "i64")) for place in places)
        self.size = out.binary("mul", words, 8)
        start = out.binary("add", maps, out.binary("mul", out.binary("udiv", first, chunk), self.size))
        self.map = out.convert("inttoptr", start, "ptr")
        self.shift = out.convert("trunc", shift, "i32")
        self.last_word = out.convert("trunc", out.binary("add", out.binary("mul", words, 2), -1), "i32")
        self.fill(0)

    def fill(self, byte: int) -> None:
        self.out.call("void", 0, "llvm.memset.p0.i64", self.map, literal("i8", 0, byte), self.size, literal("i1", 0, 0))

    def mark(self, touch: Touch) -> None:
        lanes = self.lanes
        out = self.out
        position = out.binary("lshr", lanes.vector(touch.offset), out.splat(self.shift, lanes.width))
        happens = out.convert("zext", lanes.among(lanes.vector(touch.may_happen)), "i32")
        bits = lanes.spill(out.binary("shl", happens, out.binary("and", position, 31)))
        words = lanes.spill(out.binary("and", out.binary("lshr", position, 5), out.splat(self.last_word, lanes.width)))

        def one(lane: Reg) -> list[Reg]:
            word, bit = (out.load("i32", 0, out.offset(table, lane, "i32")) for table in (words, bits))
            pointer = out.offset(self.map, word, "i32")
            out.store(out.binary("or", out.load("i32", 0, pointer), bit), pointer)
            following = out.binary("add", lane, 1)
            return [out.binary("icmp ult", following, lanes.width), following]

        out.repeat([i64(0)], one)


def comparisons(touches: Sequence[Touch], width: int) -> list[tuple[int, int, range]]:
    """The positions of a write and of another touch, and the distances between the lanes to compare."""
    return [
        (a, b, range(1, width // 2 + 1 if a == b else width))
        for a, write in enumerate(touches)
        for b, other in enumerate(touches)
        if write.writes and write.group == other.group and (b >= a or not other.writes)
    ]
