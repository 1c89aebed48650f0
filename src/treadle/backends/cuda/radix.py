"""The kernels of one pass of a stable radix sort of 64-bit pairs, whose keys are their low halves.

One counts the digits in each tile of a row. A prefix sum over the counts, which are listed by row, then by digit and
then by tile, says where a tile's pairs with each digit go. The other kernel sorts its tile in shared memory, so that
neighbouring threads store neighbouring pairs.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import NamedTuple

from treadle.backends.cuda import scans, warps
from treadle.backends.cuda.interface import Word
from treadle.backends.cuda.scans import DEPTH, TILE, WARPS
from treadle.backends.cuda.target import WARP
from treadle.backends.cuda.text import GpuWriter, i32
from treadle.backends.llvm.text import Reg

RADIX = WARPS * WARP
"""A block has a thread for each digit."""

_OFFSETS = scans.SHARED_SIZE
"""In shared memory: for each digit, the distance from a pair's place in the sorted tile to that in the target."""
_COUNTERS = _OFFSETS + 4 * RADIX
"""For each warp, one for each digit."""
_SORTED = _COUNTERS + 4 * WARPS * RADIX
SHARED_FOR_COUNTING, SHARED_FOR_MOVING = 4 * RADIX, _SORTED + 8 * TILE
_THREE_BLOCKS = f'"nvvm.maxntid"="{RADIX}" "nvvm.minctasm"="3"'
"""It limits the registers, so that a multiprocessor has other blocks to run while one waits for its loads."""


class PassArguments(NamedTuple):
    source: Word
    target: Word
    row_size: Word
    length: Word
    tiles: Word
    """Those of a row."""
    shift: Word
    last_digit: Word
    places: Word
    """The counts, and then their prefix sums."""


class _Tile:
    def __init__(self, element: str) -> None:
        """Past the end of a row it has pairs with the last digit, which stay last."""
        out = self.out = GpuWriter()
        out.declare_shared()
        args = self.args = PassArguments(*out.words(len(PassArguments._fields)))
        narrow = self.narrow = PassArguments(*(out.convert("trunc", word, "i32") for word in args))
        self.thread = out.special("tid.x", "i32")
        block = out.special("ctaid.x", "i32")
        self.row, self.number = out.unravel(block, [block, narrow.tiles])
        digit = out.binary("add", out.binary("mul", self.row, RADIX), self.thread)
        self.place = out.element_at(
            args.places, 4, out.binary("add", out.binary("mul", digit, narrow.tiles), self.number)
        )
        """The address of the count of this thread's digit."""
        source = out.element_at(args.source, args.row_size, self.row)
        last = out.binary("sub", narrow.length, 1)
        positions = scans.run_positions(out, self.number)
        self.are_inside = [out.binary("icmp ult", position, narrow.length) for position in positions]
        self.pairs = []
        for position, is_inside in zip(positions, self.are_inside):
            loaded = out.read(element, out.pointer(out.element_at(source, 8, out.intrinsic("umin", position, last))))
            self.pairs.append(out.select(is_inside, loaded, loaded.like(-1)))

    def digit_of(self, pair: Reg) -> Reg:
        out = self.out
        shifted = out.binary("lshr", out.convert("trunc", pair, "i32"), self.narrow.shift)
        return out.binary("and", shifted, self.narrow.last_digit)


def count_text() -> str:
    tile = _Tile("i32")
    out = tile.out
    counter = partial(out.in_shared, 0, 4)

    def count(key: Reg) -> None:
        out.atomic("add", counter(tile.digit_of(key)), i32(1))

    out.write(i32(0), counter(tile.thread))
    out.barrier()
    for key, is_inside in zip(tile.pairs, tile.are_inside):
        out.either(is_inside, partial(count, key))
    out.barrier()
    out.write(out.read("i32", counter(tile.thread)), out.pointer(tile.place))
    return out.kernel("count_digits", len(tile.args))


def move_text() -> str:
    tile = _Tile("i64")
    out = tile.out
    place = out.read("i32", out.pointer(tile.place))
    warp = scans.warp_number(out)
    for each in range(WARPS):
        out.write(i32(0), _counter(out, i32(each), tile.thread))
    out.barrier()
    tickets = [_ticket(out, warp, tile.digit_of(pair)) for pair in tile.pairs]
    out.barrier()
    start = _turn_counts_into_starts(out, tile.thread)
    before_row = out.binary("mul", tile.row, tile.narrow.length)
    out.write(out.binary("sub", out.binary("sub", place, before_row), start), out.in_shared(_OFFSETS, 4, tile.thread))
    out.barrier()
    for pair, ticket in zip(tile.pairs, tickets):
        digit, rank = out.binary("urem", ticket, RADIX), out.binary("udiv", ticket, RADIX)
        position = out.binary("add", out.read("i32", _counter(out, warp, digit)), rank)
        out.write(pair, out.in_shared(_SORTED, 8, position))
    out.barrier()
    _store_sorted(tile)
    return out.kernel("move_by_digit", len(tile.args), _THREE_BLOCKS)


def _counter(out: GpuWriter, warp: Reg, digit: Reg) -> Reg:
    return out.in_shared(_COUNTERS, 4, out.binary("add", out.binary("mul", warp, RADIX), digit))


def _ticket(out: GpuWriter, warp: Reg, digit: Reg) -> Reg:
    """How many earlier pairs of this warp have a digit, in one register with that digit."""
    peers = warps.peers_by_bits(out, digit, RADIX.bit_length() - 1)
    rank = warps.take_tickets(out, peers, i32(1), lambda n: out.atomic("add", _counter(out, warp, digit), n), warps.ALL)
    return out.binary("add", out.binary("mul", rank, RADIX), digit)


def _turn_counts_into_starts(out: GpuWriter, digit: Reg) -> Reg:
    """Give each warp's counter of a digit its place in the sorted tile. Return the first of those."""
    add = partial(out.binary, "add")
    counts = [out.read("i32", _counter(out, i32(warp), digit)) for warp in range(WARPS)]
    *earlier, total = accumulate(counts, add, initial=i32(0))
    scanned = warps.warp_scan(out, total)
    start = add(scans.sum_of_earlier_warps(out, scanned), out.binary("sub", scanned, total))
    for warp, count in enumerate(earlier):
        out.write(add(start, count), _counter(out, i32(warp), digit))
    return start


def _store_sorted(tile: _Tile) -> None:
    out = tile.out
    target = out.element_at(tile.args.target, tile.args.row_size, tile.row)
    left = out.binary("sub", tile.narrow.length, out.binary("mul", tile.number, TILE))

    def store(pair: Reg, place: Reg) -> None:
        out.write(pair, out.pointer(out.element_at(target, 8, place)))

    for k in range(DEPTH):
        position = out.binary("add", tile.thread, k * RADIX)
        pair = out.read("i64", out.in_shared(_SORTED, 8, position))
        place = out.binary("add", out.read("i32", out.in_shared(_OFFSETS, 4, tile.digit_of(pair))), position)
        out.either(out.binary("icmp ult", position, left), partial(store, pair, place))
