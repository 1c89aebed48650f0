"""Sums over the lanes of vectors."""

from collections.abc import Sequence

from treadle.backends.cpu.shuffles import within_fours
from treadle.backends.llvm.text import Reg, Writer

BATCH = 4
"""So many vectors are summed together, for less than half of what they cost one by one."""


def lane_sum(out: Writer, terms: Reg) -> Reg:
    return _scalar(out, _folded(out, terms, 1), 0)


def lane_sums(out: Writer, vectors: Sequence[Reg], native: int) -> list[Reg]:
    """The sum of each of some vectors."""
    sums: list[Reg] = []
    while vectors:
        count = next((k for k, other in enumerate(vectors[:BATCH]) if other.type != vectors[0].type), BATCH)
        batch, vectors = vectors[:count], vectors[count:]
        sums += _batch(out, [_folded(out, terms, native) for terms in batch]) if batch[1:] else [lane_sum(out, *batch)]
    return sums


def running_sums(out: Writer, terms: Reg) -> Reg:
    """For each lane, the sum up to and with that lane."""
    width = terms.lanes
    for power in range(width.bit_length() - 1):
        distance = 1 << power
        terms = _add(out, terms, out.shuffle(terms.like(0), terms, range(width - distance, 2 * width - distance)))
    return terms


def _batch(out: Writer, vectors: list[Reg]) -> list[Reg]:
    def pairwise(a: Reg, b: Reg) -> Reg:
        return _add(out, within_fours(out, a, b, (0, 2, 4, 6)), within_fours(out, a, b, (1, 3, 5, 7)))

    first = pairwise(vectors[0], vectors[1])
    second = pairwise(vectors[2], vectors[-1]) if vectors[2:] else first
    sums = _folded(out, pairwise(first, second), BATCH)
    return [_scalar(out, sums, lane) for lane in range(len(vectors))]


def _folded(out: Writer, terms: Reg, lanes: int) -> Reg:
    while terms.lanes > lanes:
        half = terms.lanes // 2
        terms = _add(out, *(out.shuffle(terms, terms, range(start, start + half)) for start in (0, half)))
    return terms


def _add(out: Writer, a: Reg, b: Reg) -> Reg:
    return out.binary("add" if a.element[0] == "i" else "fadd", a, b)


def _scalar(out: Writer, vector: Reg, lane: int) -> Reg:
    return out.let(vector.element, 0, f"extractelement {vector}, i32 {lane}")
