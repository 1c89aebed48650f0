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
    width, joined = columns[0].lanes, concatenate(out, columns)
    return out.shuffle(
        joined, joined, (column * width + lane for lane in range(width) for column in range(len(columns)))
    )


def deinterleave(out: Writer, rows: Reg, count: int) -> list[Reg]:
    return (
        [rows] if count == 1 else [out.shuffle(rows, rows, range(column, rows.lanes, count)) for column in range(count)]
    )


def transpose(out: Writer, rows: Sequence[Reg]) -> list[Reg]:
    """The columns of rows of two or four scalars, by the cheap shuffles that stay within groups of four lanes."""

    def mixed(a: Reg, b: Reg, pattern: Sequence[int]) -> Reg:
        return out.shuffle(a, b, (group + k % 4 + k // 4 * a.lanes for group in range(0, a.lanes, 4) for k in pattern))

    if rows[0].lanes == 2:
        a, b = (concatenate(out, [row for lane, row in enumerate(rows) if lane % 4 // 2 == half]) for half in (0, 1))
        return [mixed(a, b, (0, 2, 4, 6)), mixed(a, b, (1, 3, 5, 7))]
    a, b, c, d = (concatenate(out, rows[start::4]) for start in range(4))
    halves = [(mixed(a, b, pattern), mixed(c, d, pattern)) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(ab, cd, pattern) for ab, cd in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
