"""The kernels of one pass of a stable radix sort of pairs: keys and items of 32 bits each.

One counts the digits in each tile of a row. A prefix sum over the counts, which are listed by row, then by digit and
then by tile, says where a tile's pairs with each digit go. The other kernel sorts its tile in shared memory, so that
neighbouring threads store neighbouring pairs.
"""

from __future__ import annotations

from collections.abc import Callable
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
    source_keys: Word
    source_items: Word
    source_stride: Word
    target_keys: Word
    target_items: Word
    target_stride: Word
    pitch: Word
    """The pairs from the start of one row to that of the next."""
    length: Word
    tiles: Word
    """Those of a row."""
    if_clear: Word
    if_set: Word
    """The bits to flip in a key, as its highest one says, so that it sorts as an unsigned integer."""
    shift: Word
    last_digit: Word
    places: Word
    """The counts, and then their prefix sums. Rows of one tile need none."""


class _Tile:
    def __init__(self) -> None:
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
        positions = scans.run_positions(out, self.number)
        self._are_inside = [out.binary("icmp ult", position, narrow.length) for position in positions]
        last = out.binary("sub", narrow.length, 1)
        self._positions = [out.intrinsic("umin", position, last) for position in positions]

    def pointers(self, start: Reg, stride: Reg) -> Callable[[Reg], Reg]:
        """From a position in this tile's row to its key, or to its item."""
        out = self.out
        stride = out.convert("zext", stride, "i64")
        row = out.element_at(start, out.binary("mul", stride, self.args.pitch), self.row)
        return lambda position: out.pointer(out.element_at(row, stride, position))

    def load(self, start: Reg) -> list[Reg]:
        pointer = self.pointers(start, self.narrow.source_stride)
        return [self.out.read("i32", pointer(position)) for position in self._positions]

    def keys(self) -> list[Reg]:
        """Past the end of a row they are the greatest, and so stay last."""
        greatest = self.out.binary("xor", self.narrow.if_clear, -1)
        return [self.out.select(*each, greatest) for each in zip(self._are_inside, self.load(self.args.source_keys))]

    def digit_of(self, key: Reg) -> Reg:
        out, narrow = self.out, self.narrow
        flipped = out.binary("xor", key, out.select(out.binary("icmp slt", key, 0), narrow.if_set, narrow.if_clear))
        return out.binary("and", out.binary("lshr", flipped, narrow.shift), narrow.last_digit)


def count_text() -> str:
    tile = _Tile()
    out = tile.out
    keys = tile.keys()
    counter = partial(out.in_shared, 0, 4)
    out.write(i32(0), counter(tile.thread))
    out.barrier()
    for key in keys:
        out.atomic("add", counter(tile.digit_of(key)), i32(1))
    out.barrier()
    out.write(out.read("i32", counter(tile.thread)), out.pointer(tile.place))
    return out.kernel("count_digits", len(tile.args))


def move_text() -> str:
    tile = _Tile()
    out = tile.out
    keys, items = tile.keys(), tile.load(tile.args.source_items)
    is_counted = out.binary("icmp ugt", tile.narrow.tiles, 1)
    [place] = out.either(is_counted, lambda: [out.read("i32", out.pointer(tile.place))], lambda: [i32(0)])
    warp = scans.warp_number(out)
    for each in range(WARPS):
        out.write(i32(0), _counter(out, i32(each), tile.thread))
    out.barrier()
    tickets = [_ticket(out, warp, tile.digit_of(key)) for key in keys]
    out.barrier()
    start = _turn_counts_into_starts(out, tile.thread)
    in_row = out.binary("sub", place, out.binary("mul", out.binary("mul", tile.row, tile.narrow.tiles), TILE))
    out.write(out.select(is_counted, out.binary("sub", in_row, start), i32(0)), out.in_shared(_OFFSETS, 4, tile.thread))
    out.barrier()
    for key, item, ticket in zip(keys, items, tickets):
        digit, rank = out.binary("urem", ticket, RADIX), out.binary("udiv", ticket, RADIX)
        position = out.binary("add", out.read("i32", _counter(out, warp, digit)), rank)
        out.write_all([key, item], out.in_shared(_SORTED, 8, position))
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
    start = add(scans.sum_of_warps(out, scanned, scans.warp_number(out)), out.binary("sub", scanned, total))
    for warp, count in enumerate(earlier):
        out.write(add(start, count), _counter(out, i32(warp), digit))
    return start


def _store_sorted(tile: _Tile) -> None:
    """Past the end of a row, threads store its last pair again, which is quicker than to branch."""
    out = tile.out
    to_key = tile.pointers(tile.args.target_keys, tile.narrow.target_stride)
    to_item = tile.pointers(tile.args.target_items, tile.narrow.target_stride)
    last = out.binary("sub", out.binary("sub", tile.narrow.length, 1), out.binary("mul", tile.number, TILE))
    for k in range(DEPTH):
        position = out.intrinsic("umin", out.binary("add", tile.thread, k * RADIX), last)
        key, item = out.read_all("i32", 2, out.in_shared(_SORTED, 8, position))
        place = out.binary("add", out.read("i32", out.in_shared(_OFFSETS, 4, tile.digit_of(key))), position)
        out.write(key, to_key(place))
        out.write(item, to_item(place))
