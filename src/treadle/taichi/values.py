"""Between the front end's trees and the symbols, matrices and structs on which Python code computes."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.frontend.objects import Tree, scalar
from treadle.taichi.matrices import Matrix, composite_type, shaped, spread
from treadle.taichi.structs import Struct, members_of, origin_of, record_type
from treadle.taichi.symbols import Symbol, is_number, lift, unified
from treadle.types.composites import is_composite
from treadle.types.datatypes import DataType
from treadle.types.scalars import ScalarValue, is_scalar
from treadle.types.structs import is_struct


def to_python(thing: Any) -> Any:
    if isinstance(thing, Tree):
        return assembled(thing.type, list(map(Symbol, thing.leaves)))
    return tuple(map(to_python, thing)) if type(thing) is tuple else thing


def from_python(thing: Any) -> Any:
    """Python's numbers stay as they are, and so do its objects."""
    if isinstance(thing, Symbol | ScalarValue):
        return scalar(lift(thing))
    if isinstance(thing, Matrix):
        leaves = [entry.value for entry in unified(list(map(lift, thing.entries)))]
        return Tree(composite_type(thing.get_shape(), leaves[0].type), leaves)
    if isinstance(thing, Struct):
        members = {name: as_variable(from_python(thing.entries[name])) for name in thing.entries}
        dtype = record_type(tuple((name, tree.type) for name, tree in members.items()), thing._type)
        return Tree(dtype, [leaf for tree in members.values() for leaf in tree.leaves])
    if type(thing) is tuple or (type(thing) is list and _holds_symbols(thing)):
        return tuple(map(from_python, thing))
    return thing.item() if isinstance(thing, np.generic | np.ndarray) and thing.ndim == 0 else thing


def _holds_symbols(thing: Any) -> bool:
    if isinstance(thing, Matrix | list | tuple):
        return any(map(_holds_symbols, thing))
    return isinstance(thing, Symbol | Struct)


def as_variable(thing: Any) -> Any:
    """Give numbers their default types."""
    if type(thing) is tuple:
        return tuple(map(as_variable, thing))
    return scalar(lift(thing)) if is_number(thing) else thing


def assembled(dtype: DataType, numbers: list[Any]) -> Any:
    """The value of one of the compiler's types that has these scalars."""
    if is_scalar(dtype):
        return numbers[0]
    if is_composite(dtype):
        return shaped(dtype._shape_, numbers)
    assert is_struct(dtype)
    parts = dtype._fields_.items()
    entries = {name: assembled(part.type, numbers[part.leaves.start : part.leaves.stop]) for name, part in parts}
    return Struct.of_type(origin_of(dtype), entries)


def scalars_for(dtype: DataType, value: Any) -> list[Any]:
    """The numbers that `value` gives to the scalars of one of the compiler's types, before they are converted."""
    if is_composite(dtype):
        return spread(value, dtype._shape_)
    if is_struct(dtype):
        parts = zip(dtype._fields_.values(), members_of(value, dtype._fields_))
        return [number for part, member in parts for number in scalars_for(part.type, member)]
    if isinstance(value, Matrix):
        raise TypeError(f"expected a scalar, not a {type(value).__name__.lower()} of shape {value.get_shape()}")
    return [value]
