"""What the threads of a warp do together, so that one atomic serves them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.cuda.target import WARP
from treadle.backends.cuda.text import GpuWriter, i32
from treadle.backends.llvm.text import Reg

ALL = i32(-1)


def _shuffled(out: GpuWriter, mode: str, among: Reg, value: Reg, lane: Reg) -> Reg:
    bits = out.bits(value)

    def half(shift: int) -> Reg:
        part = out.convert("trunc", out.binary("lshr", bits, shift), "i32")
        part = out.call("i32", 0, f"llvm.nvvm.shfl.sync.{mode}.i32", among, part, lane, i32(WARP - 1))
        return out.binary("shl", out.convert("zext", part, bits.element), shift)

    return out.convert(
        "bitcast", half(0) if bits.element == "i32" else out.binary("or", half(0), half(32)), value.element
    )


def add(out: GpuWriter, a: Reg, b: Reg) -> Reg:
    return out.binary("add" if a.element[0] == "i" else "fadd", a, b)


def warp_total(out: GpuWriter, value: Reg, first_step: int = 0) -> Reg:
    """The sum over a whole warp, or over those lanes that agree in the bits before `first_step`."""
    for step in range(first_step, WARP.bit_length() - 1):
        value = add(out, value, _shuffled(out, "bfly", ALL, value, i32(1 << step)))
    return value


def warp_totals(out: GpuWriter, values: Sequence[Reg]) -> Reg:
    """Lane `k` of a whole warp gets the sum of `values[k]`. Each step passes half of what is left to a partner."""
    lane = out.special("laneid", "i32")
    step = 0
    while len(values) > 1:
        is_odd = out.binary("icmp ne", out.binary("and", lane, 1 << step), 0)
        halved = []
        for even, odd in zip(values[::2], [*values[1::2], values[-1]]):
            kept, passed = out.select(is_odd, odd, even), out.select(is_odd, even, odd)
            halved.append(add(out, kept, _shuffled(out, "bfly", ALL, passed, i32(1 << step))))
        values = halved
        step += 1
    return warp_total(out, values[0], step)


def from_lane(out: GpuWriter, value: Reg, lane: Reg) -> Reg:
    return _shuffled(out, "idx", ALL, value, lane)


def from_earlier_lane(out: GpuWriter, value: Reg, distance: int) -> Reg:
    """In a whole warp. The first lanes get zero."""
    lane = out.special("laneid", "i32")
    passed = from_lane(out, value, out.binary("sub", lane, distance))
    return out.select(out.binary("icmp uge", lane, distance), passed, value.like(0))


def warp_scan(out: GpuWriter, value: Reg) -> Reg:
    """The sum over a whole warp's lanes up to this one."""
    for step in range(WARP.bit_length() - 1):
        value = add(out, from_earlier_lane(out, value, 1 << step), value)
    return value


def _ballot(out: GpuWriter, among: Reg, condition: Reg) -> Reg:
    return out.call("i32", 0, "llvm.nvvm.vote.ballot.sync", among, condition)


def peers_by_bits(out: GpuWriter, number: Reg, bits: int) -> Reg:
    """The lanes of a whole warp that have the same small number. `match` is slow where there are many numbers."""
    peers = ALL
    for bit in range(bits):
        is_clear = out.binary("icmp eq", out.binary("and", number, 1 << bit), 0)  # LLVM would shift for the opposite.
        without_bit = _ballot(out, ALL, is_clear)
        peers = out.binary("and", peers, out.select(is_clear, without_bit, out.binary("xor", without_bit, ALL)))
    return peers


def peers_at(out: GpuWriter, address: Reg) -> Reg:
    """The lanes that are here with the same address."""
    return out.call("i32", 0, "llvm.nvvm.match.any.sync.i64", out.call("i32", 0, "llvm.nvvm.activemask"), address)


def wait_for(out: GpuWriter, peers: Reg) -> None:
    """What each of these lanes has written comes before all that the others do next."""
    out.call("void", 0, "llvm.nvvm.bar.warp.sync", peers)


def _rank(out: GpuWriter, peers: Reg) -> Reg:
    return out.intrinsic("ctpop", out.binary("and", peers, out.special("lanemask.lt", "i32")))


def _lowest(out: GpuWriter, lanes: Reg) -> Reg:
    return out.intrinsic("cttz", lanes, Reg("i1", 0, "false"))


def sum_over_peers(out: GpuWriter, peers: Reg, values: Sequence[Reg]) -> tuple[Reg, list[Reg]]:
    """Return whether this lane is the first of its peers, which gets their sums. Each round halves those that count."""
    rank = _rank(out, peers)

    def one_round(later: Reg, rank: Reg, *sums: Reg) -> list[Reg]:
        has_partner = out.binary("icmp ne", later, 0)
        partner = _lowest(out, later)
        added = [add(out, own, _shuffled(out, "idx", peers, own, partner)) for own in sums]
        staying = _ballot(out, peers, out.binary("icmp eq", out.binary("and", rank, 1), 0))
        later = out.binary("and", later, staying)
        again = _ballot(out, peers, out.binary("icmp ne", later, 0))
        following = [out.select(has_partner, new, old) for new, old in zip(added, sums)]
        return [out.binary("icmp ne", again, 0), later, out.binary("lshr", rank, 1), *following]

    later = out.binary("and", peers, out.special("lanemask.gt", "i32"))
    return out.binary("icmp eq", rank, 0), out.repeat([later, rank, *values], one_round)[2:]


def add_over_warp(out: GpuWriter, pointer: Reg, value: Reg) -> None:
    """Add an integer from each thread to an element that is the same for all."""
    is_first, [total] = sum_over_peers(out, out.call("i32", 0, "llvm.nvvm.activemask"), [value])
    out.either(is_first, lambda: [out.atomic("add", pointer, total)])


def take_tickets(
    out: GpuWriter, peers: Reg, step: Reg, fetch_add: Callable[[Reg], Reg], among: Reg | None = None
) -> Reg:
    """Have one lane add the same `step` for all of its peers, and give each what it would have fetched in its turn.

    Groups of peers take turns, unless they are known to be here together, `among` more lanes.
    """
    rank = _rank(out, peers)
    total = out.binary("mul", out.convert("zext", out.intrinsic("ctpop", peers), step.element), step)
    [first] = out.either(out.binary("icmp eq", rank, 0), lambda: [fetch_add(total)], lambda: [step.like(0)])
    first = _shuffled(out, "idx", among or peers, first, out.intrinsic("cttz", peers, Reg("i1", 0, "true")))
    return out.binary("add", first, out.binary("mul", out.convert("zext", rank, step.element), step))
