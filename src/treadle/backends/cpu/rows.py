"""The parts of an element that a memory op can move in one piece."""

from typing import NamedTuple

from treadle.backends.llvm.text import element_type
from treadle.ir.core import Inst
from treadle.types.scalars import ScalarType, uint8

MAX_ROW = 4
MAX_UNROLLED = 36
"""The scalars of an element. A longer one is moved by a loop."""


class Row(NamedTuple):
    """Scalars of one type that follow each other in an element. `fields` says which of an instruction's they are."""

    at: int
    type: ScalarType
    fields: list[int]

    @property
    def element(self) -> str:
        return element_type(self.type)

    @property
    def end(self) -> int:
        return self.at + len(self.fields) * self.type._size_


def rows_of(inst: Inst, longest: int) -> list[Row]:
    rows: list[Row] = []
    for field, (at, value) in enumerate(zip(inst.field_offsets, inst.results or inst.operands[3:])):
        dtype = uint8 if value.type.kind == "b" else value.type
        last = rows[-1] if rows else None
        if last and last.type is dtype and len(last.fields) < longest and at == last.end:
            last.fields.append(field)
        else:
            rows.append(Row(at, dtype, [field]))
    return rows


def is_long(inst: Inst) -> bool:
    """Whether an instruction moves a large vector or matrix."""
    if len(inst.field_offsets) <= MAX_UNROLLED or len(rows_of(inst, len(inst.field_offsets))) > 1:
        return False
    return all(value.type.kind != "b" for value in inst.results or inst.operands[3:])
