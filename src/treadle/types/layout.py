"""How the fields of a record lie in memory: as in C."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from treadle.types.scalars import ScalarType

if TYPE_CHECKING:
    from treadle.types.arrays import ArrayLikeType
    from treadle.types.datatypes import StoredType
    from treadle.types.structs import StructType

Leaves = tuple[tuple[int, ScalarType], ...]
"""The offset and the type of each scalar in a value."""


class TransientType:
    """The base of the types whose values exist only within a kernel, and so have no size. Tiles are such."""

    __name__: str
    _leaves_: Leaves


class Field(NamedTuple):
    type: StoredType
    offset: int
    leaves: range
    """The positions of the field's scalars among the record's."""


def lay_out(record: StructType | ArrayLikeType, field_types: Mapping[str, StoredType]) -> None:
    """Give the type `record` its `_fields_`, `_leaves_`, `_size_` and `_align_`."""
    fields = {}
    leaves: list[tuple[int, ScalarType]] = []
    end = 0
    for name, dtype in field_types.items():
        offset = round_up(end, dtype._align_)
        fields[name] = Field(dtype, offset, range(len(leaves), len(leaves) + len(dtype._leaves_)))
        leaves += [(offset + inner, scalar) for inner, scalar in dtype._leaves_]
        end = offset + dtype._size_
    record._align_ = max((dtype._align_ for dtype in field_types.values()), default=1)
    record._size_ = round_up(max(end, 1), record._align_)
    record._fields_ = fields
    record._leaves_ = tuple(leaves)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
