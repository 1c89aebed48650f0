"""Types, numbers, vectors, matrices and structs."""

from __future__ import annotations

import contextlib
import pickle
import uuid
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from treadle import pickles
from treadle.pickles import Reduced, call
from treadle.pickling.common import found_at, imported, keep_alive
from treadle.runtime.api.handles import owners
from treadle.tiles.core import TileType, tile_type
from treadle.types import generics
from treadle.types.arrays import ArrayType, IndexedArrayType, array_type, indexed_array_type
from treadle.types.composites import Composite, Matrix, Quaternion, Transform, Vector, composite, is_composite
from treadle.types.scalars import SCALARS, int64, uint64
from treadle.types.structs import Struct, StructType, is_struct, struct

_NAMED: dict[str, Any] = {dtype.__name__: dtype for dtype in SCALARS}
_NAMED |= {"Float": generics.Float, "Int": generics.Int, "Scalar": generics.Scalar, "Any": Any}
_FAMILIES = {"vector": Vector, "matrix": Matrix, "quaternion": Quaternion, "transformation": Transform}

_by_token: WeakValueDictionary[str, StructType] = WeakValueDictionary()
"""Structs that no name leads to. Within a process, each still comes back as itself."""


def encoded(dtype: Any) -> Any:
    """A type as strings and tuples. A struct, and whatever is no type of Treadle's, stays as it is."""
    if isinstance(dtype, ArrayType | IndexedArrayType):
        return dtype.stem, encoded(dtype.dtype), encoded(dtype.ndim)
    if isinstance(dtype, TileType):
        return "tile", encoded(dtype.dtype), "Any" if dtype._shape_ is Any else tuple(map(encoded, dtype.shape))
    if is_plain_composite(dtype):
        family = next(name for name, cls in _FAMILIES.items() if cls is dtype.family)
        return family, encoded(dtype.dtype), tuple(map(encoded, dtype._shape_))
    is_named = isinstance(dtype, type | TypeVar) or dtype is Any
    return next((name for name, known in _NAMED.items() if known is dtype), dtype) if is_named else dtype


def is_plain_composite(dtype: Any) -> bool:
    return is_composite(dtype) and "family" in vars(dtype)


def save_dtype(dtype: Any) -> Reduced:
    return call(pickles.dtype, encoded(dtype))


def load_dtype(code: Any) -> Any:
    if not isinstance(code, tuple):
        return _NAMED[code] if isinstance(code, str) else code
    stem, inner, extents = code
    if stem == "tile":
        return tile_type(load_dtype(inner), Any if extents == "Any" else tuple(map(load_dtype, extents)))
    if stem in _FAMILIES:
        return composite(_FAMILIES[stem], tuple(map(load_dtype, extents)), load_dtype(inner))
    return (array_type if stem == "array" else indexed_array_type)(load_dtype(inner), load_dtype(extents))


def save_value(value: Any) -> Reduced:
    if isinstance(value, Composite):
        return call(pickles.value, encoded(generics.as_type(type(value))), value.numbers())
    return call(pickles.value, encoded(type(value)), [value.value])


def load_value(dtype: Any, numbers: list[Any]) -> Any:
    return load_dtype(dtype)(*numbers)


def save_struct_type(cls: StructType) -> Reduced:
    token = None
    if found_at(cls.__module__, cls.__qualname__) is not cls:
        token = next((token for token, known in _by_token.items() if known is cls), None) or uuid.uuid4().hex
        _by_token[token] = cls
    fields = [(name, encoded(field.type)) for name, field in cls._fields_.items()]
    return call(pickles.struct_type, cls.__module__, cls.__qualname__, cls.__doc__, fields, token)


def load_struct_type(
    module: str, qualname: str, doc: str | None, fields: list[tuple[str, Any]], token: str | None
) -> StructType:
    """The struct of this name, if there is one, and otherwise a new one with the same fields."""
    types = {name: load_dtype(code) for name, code in fields}
    known = _by_token.get(token or "")
    if token is None:
        with contextlib.suppress(ImportError):
            known = imported(module, qualname)
    if not is_struct(known):
        members = {"__module__": module, "__qualname__": qualname, "__doc__": doc, "__annotations__": types}
        made: StructType = struct(type(qualname.rpartition(".")[2], (), members))
        return _by_token.setdefault(token, made) if token else made
    if [(name, field.type) for name, field in known._fields_.items()] != list(types.items()):
        earlier = ", ".join(f"{name}: {generics.type_name(dtype)}" for name, dtype in types.items())
        raise pickle.UnpicklingError(f"struct `{qualname}` has changed since it was pickled with the fields {earlier}")
    return known


def save_struct(value: Struct) -> Reduced:
    wide = [name for name, field in value._fields_.items() if field.type in (int64, uint64)]
    ids = {name: owner for name in wide if (owner := owners.get(int(getattr(value, name)))) is not None}
    return call(pickles.struct, type(value), {**vars(value), **dict.fromkeys(ids, 0)}, ids)


def load_struct(cls: StructType, fields: dict[str, Any], ids: dict[str, Any]) -> Struct:
    value = object.__new__(cls)
    vars(value).update(fields, **{name: owner.id for name, owner in ids.items()})
    keep_alive(value, list(ids.values()))
    return value
