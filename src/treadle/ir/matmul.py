"""Products of large matrices. Each is one instruction, since its scalar form grows with the cube of the size."""

from collections.abc import Sequence
from typing import TypeVar

from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import Value

Entry = TypeVar("Entry")
Rows = Sequence[Sequence[Entry]]


def multiply(builder: Builder, a: Rows[Value], b: Rows[Value], addend: Values = ()) -> Values:
    """Emit `a @ b + addend`. The addend and the result are listed row by row."""
    shape = ops.Product(len(a), len(b), len(b[0]))
    results = [Value(a[0][0].type) for _ in range(shape.rows * shape.columns)]
    return builder.append(ops.PRODUCT, [*entries(a), *entries(b), *addend], results, shape)


def factors(shape: ops.Product, operands: Sequence[Entry]) -> tuple[Rows[Entry], Rows[Entry], Sequence[Entry]]:
    """The two matrices and the addend among the operands of a product."""
    middle = shape.rows * shape.inner
    end = middle + shape.inner * shape.columns
    return in_rows(operands[:middle], shape.inner), in_rows(operands[middle:end], shape.columns), operands[end:]


def in_rows(listed: Sequence[Entry], length: int) -> Rows[Entry]:
    return [listed[start : start + length] for start in range(0, len(listed), length)]


def entries(rows: Rows[Entry]) -> list[Entry]:
    return [entry for row in rows for entry in row]


def transposed(rows: Rows[Entry]) -> Rows[Entry]:
    return list(zip(*rows))
