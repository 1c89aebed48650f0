"""Between rows in memory, one for each lane, and columns in registers, one for each component."""

from collections.abc import Sequence

from treadle.backends.llvm.text import Reg, Writer


def concatenate(out: Writer, parts: Sequence[Reg]) -> Reg:
    """Join vectors of one length. Where their number is not a power of two, some are repeated at the end."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
        parts = [out.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return parts[0]


def interleave(out: Writer, columns: Sequence[Reg]) -> Reg:
    """All the rows, end to end."""
    if len(columns) == 1:
        return columns[0]
    width = columns[0].lanes
    joined = concatenate(out, columns)
    return out.shuffle(
        joined, joined, (column * width + lane for lane in range(width) for column in range(len(columns)))
    )


def deinterleave(out: Writer, rows: Reg, count: int) -> list[Reg]:
    return (
        [rows] if count == 1 else [out.shuffle(rows, rows, range(column, rows.lanes, count)) for column in range(count)]
    )


def to_columns(out: Writer, rows: Sequence[Reg]) -> list[Reg]:
    """The columns of rows of up to four scalars."""
    count = rows[0].lanes
    if count == 1:
        return [concatenate(out, rows)]
    if count == 2:
        a, b = (concatenate(out, [row for lane, row in enumerate(rows) if lane % 4 // 2 == half]) for half in (0, 1))
        return [within_fours(out, a, b, pattern) for pattern in ((0, 2, 4, 6), (1, 3, 5, 7))]
    if count == 3:
        rows = [out.shuffle(row, row._replace(name="poison"), range(4)) for row in rows]
    return _transpose_fours(out, [concatenate(out, rows[start::4]) for start in range(4)])[:count]


def to_rows(out: Writer, columns: Sequence[Reg]) -> list[Reg]:
    """The inverse of `to_columns`."""
    count = len(columns)
    width = columns[0].lanes
    if count <= 2:
        joined = interleave(out, columns)
        return [out.shuffle(joined, joined, range(lane * count, (lane + 1) * count)) for lane in range(width)]
    parts = _transpose_fours(out, [*columns, columns[-1]][:4])
    return [
        out.shuffle(parts[lane % 4], parts[lane % 4], range(lane & ~3, (lane & ~3) + count)) for lane in range(width)
    ]


def to_fours(out: Writer, columns: Sequence[Reg]) -> list[Reg]:
    """Rows by the cheapest shuffles. Those of each four lanes, end to end, fill these lanes of each vector in turn.

    A row of three is padded to four.
    """
    if len(columns) > 2:
        return _transpose_fours(out, [*columns, columns[-1]][:4])
    return _within_both(out, columns, (0, 4, 1, 5), (2, 6, 3, 7))


def from_fours(out: Writer, vectors: Sequence[Reg]) -> list[Reg]:
    return (
        _transpose_fours(out, vectors) if len(vectors) == 4 else _within_both(out, vectors, (0, 2, 4, 6), (1, 3, 5, 7))
    )


def _within_both(out: Writer, vectors: Sequence[Reg], *orders: Sequence[int]) -> list[Reg]:
    return [within_fours(out, vectors[0], vectors[1], order) for order in orders] if vectors[1:] else [*vectors]


def _transpose_fours(out: Writer, vectors: Sequence[Reg]) -> list[Reg]:
    """Transpose each 4 x 4 block of four vectors."""
    a, b, c, d = vectors
    halves = [
        (within_fours(out, a, b, order), within_fours(out, c, d, order)) for order in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [within_fours(out, ab, cd, order) for ab, cd in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


def within_fours(out: Writer, a: Reg, b: Reg, order: Sequence[int]) -> Reg:
    """Shuffle each group of four lanes with its counterpart, which is the cheapest kind of shuffle."""
    return out.shuffle(a, b, (group + k % 4 + k // 4 * a.lanes for group in range(0, a.lanes, 4) for k in order))
