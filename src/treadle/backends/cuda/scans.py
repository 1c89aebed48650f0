"""The kernels of a prefix sum. A block takes one component of a tile of elements, and each warp a run of that.

One kernel adds up the tiles. The other scans each tile, from the sum of the totals before it. So no block waits for
another, and floats are always added in the same order.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from treadle.backends.cuda import warps
from treadle.backends.cuda.interface import Word
from treadle.backends.cuda.target import WARP
from treadle.backends.cuda.text import GpuWriter, i32, size_of
from treadle.backends.llvm.text import Reg, literal

WARPS = 8
DEPTH = 16
"""The elements that one thread holds."""
RUN = DEPTH * WARP
TILE = WARPS * RUN
SHARED_SIZE = 2 * 8 * WARPS


class ScanArguments(NamedTuple):
    source: Word
    source_stride: Word
    target: Word
    target_stride: Word
    length: Word
    components: Word
    totals: Word
    """Those of the tiles, as a dense array, if there are several."""
    window: Word
    """How many of those a tile adds up at most: all that come before it, or one if they have been scanned."""


def run_positions(out: GpuWriter, tile: Reg) -> list[Reg]:
    """Those of the elements that this thread holds. A warp takes its run 32 at a time."""
    run = out.binary("add", out.binary("mul", tile, WARPS), warp_number(out))
    first = out.binary("add", out.binary("mul", run, RUN), out.special("laneid", "i32"))
    return [out.binary("add", first, k * WARP) for k in range(DEPTH)]


def warp_number(out: GpuWriter) -> Reg:
    return out.binary("udiv", out.special("tid.x", "i32"), WARP)


def sum_of_warps(out: GpuWriter, total: Reg, count: Reg, at: int = 0) -> Reg:
    """That of the first `count`. Each warp's last lane gives its `total` to shared memory, `at` a byte offset."""
    place = partial(out.in_shared, at, size_of(total.element))
    is_last = out.binary("icmp eq", out.special("laneid", "i32"), WARP - 1)
    out.either(is_last, lambda: out.write(total, place(warp_number(out))))
    out.barrier()
    terms = [
        out.select(out.binary("icmp ugt", count, warp), out.read(total.element, place(i32(warp))), total.like(0))
        for warp in range(WARPS)
    ]
    return reduce(partial(warps.add, out), terms)


class _Tile:
    def __init__(self, element: str, is_reversed: bool) -> None:
        out = self.out = GpuWriter()
        out.declare_shared()
        self.element = element
        args = self.args = ScanArguments(*out.words(len(ScanArguments._fields)))
        block = out.special("ctaid.x", "i32")
        if is_reversed:
            block = out.binary("sub", out.binary("sub", out.special("nctaid.x", "i32"), 1), block)
        length, components = (out.convert("trunc", word, "i32") for word in (args.length, args.components))
        self.number, self._component = out.unravel(block, [block, components])
        self.positions = run_positions(out, self.number)
        self.are_inside = [out.binary("icmp ult", position, length) for position in self.positions]
        last = out.binary("sub", length, 1)
        self.terms = []
        for position, is_inside in zip(self.positions, self.are_inside):
            loaded = out.read(
                element, self.pointer(args.source, args.source_stride, out.intrinsic("umin", position, last))
            )
            self.terms.append(out.select(is_inside, loaded, loaded.like(0)))

    def pointer(self, start: Reg, stride: Reg, position: Reg) -> Reg:
        out = self.out
        component = out.element_at(start, size_of(self.element), self._component)
        return out.pointer(out.element_at(component, stride, position))

    def write(self, value: Reg, position: Reg) -> None:
        self.out.write(value, self.pointer(self.args.target, self.args.target_stride, position))

    def start(self) -> Reg:
        """The sum of all elements before this tile."""
        out = self.out
        zero = literal(self.element, 0, 0)
        stride = out.binary("mul", self.args.components, size_of(self.element))
        window = out.intrinsic("umin", out.convert("trunc", self.args.window, "i32"), self.number)
        first = out.binary("add", out.binary("sub", self.number, window), out.special("tid.x", "i32"))

        def add_one(k: Reg, total: Reg) -> list[Reg]:
            term = out.read(self.element, self.pointer(self.args.totals, stride, k))
            following = out.binary("add", k, WARPS * WARP)
            return [out.binary("icmp ult", following, self.number), following, warps.add(out, total, term)]

        has_terms = out.binary("icmp ult", first, self.number)
        [own] = out.either(has_terms, lambda: out.repeat([first, zero], add_one)[1:], lambda: [zero])
        return sum_of_warps(out, warps.warp_total(out, own), i32(WARPS), SHARED_SIZE // 2)

    def text(self, entry: str) -> str:
        return self.out.kernel(entry, len(self.args))


def add_up_text(element: str) -> str:
    """It goes backward, so that the first tiles are still in the cache when they are scanned."""
    tile = _Tile(element, is_reversed=True)
    out = tile.out
    own = warps.warp_total(out, reduce(partial(warps.add, out), tile.terms))
    total = sum_of_warps(out, own, i32(WARPS))
    out.either(out.binary("icmp eq", out.special("tid.x"), WARPS * WARP - 1), lambda: tile.write(total, tile.number))
    return tile.text("add_up_tiles")


def scan_text(element: str, inclusive: bool) -> str:
    tile = _Tile(element, is_reversed=False)
    out = tile.out
    add = partial(warps.add, out)
    start = tile.start()
    sums = []
    total = literal(element, 0, 0)
    for term in tile.terms:
        scanned = warps.warp_scan(out, term)
        sums.append(add(total, scanned if inclusive else warps.from_earlier_lane(out, scanned, 1)))
        total = add(total, warps.from_lane(out, scanned, i32(WARP - 1)))
    before = add(start, sum_of_warps(out, total, warp_number(out)))
    for own, position, is_inside in zip(sums, tile.positions, tile.are_inside):
        out.either(is_inside, partial(tile.write, add(before, own), position))
    return tile.text("scan_tiles")
