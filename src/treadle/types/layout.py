"""How the fields of a record lie in memory: as in C."""

from typing import Any, NamedTuple


class Field(NamedTuple):
    type: Any
    offset: int
    leaves: range
    """The positions of the field's scalars among the record's."""


def lay_out(record: Any, field_types: dict[str, Any]) -> None:
    """Give the type `record` its `_fields_`, `_leaves_`, `_size_` and `_align_`."""
    fields, leaves, end = {}, list[Any](), 0
    for name, dtype in field_types.items():
        offset = round_up(end, dtype._align_)
        fields[name] = Field(dtype, offset, range(len(leaves), len(leaves) + len(dtype._leaves_)))
        leaves += [(offset + inner, scalar) for inner, scalar in dtype._leaves_]
        end = offset + dtype._size_
    record._align_ = max((dtype._align_ for dtype in field_types.values()), default=1)
    record._fields_, record._leaves_, record._size_ = fields, tuple(leaves), round_up(max(end, 1), record._align_)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
