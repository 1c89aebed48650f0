"""Trees of arrays: lists, tuples, dictionaries, dataclasses, structs and indexed arrays, nested in any way."""

from __future__ import annotations

import copy
import dataclasses
import enum
import numbers
from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any

import numpy as np

from treadle.runtime.memory.buffers import Buffer, IndexedBuffer
from treadle.types.composites import Composite
from treadle.types.scalars import ScalarValue
from treadle.types.structs import Struct

Builder = Callable[[Any], Any]

NUMBERS_AND_TEXT = {int, float, bool, str, bytes, type(None)}
_EXACT = {int, bool, str, bytes, type(None), range}
"""The types whose equal values cannot be told apart."""


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a node by index, key or name. A leaf has None."""
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return node
    if isinstance(node, Struct | IndexedBuffer):
        return {name: part for name, part in vars(node).items() if name != "_kernel_type_"}
    if hasattr(type(node), "_wrapper_"):  # A Taichi ndarray.
        return {(node.shape, node.element_shape): node.array}
    if hasattr(type(node), "__dataclass_fields__"):
        return getattr(node, "__dict__", None) or {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
    return None


def with_children(node: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        return getattr(type(node), "_make", type(node))(parts.values())
    if hasattr(type(node), "_wrapper_"):
        [array] = parts.values()
        return None if array is None else node._wrapper_()(array)
    made = copy.copy(node)
    set_children(made, parts)
    return made


def builder(tree: Any, for_leaf: Callable[[Any], Builder]) -> Builder:
    """A function that makes trees of the same form. It refers to the leaves only as far as their own builders do."""
    if isinstance(tree, Buffer) or (parts := children(tree)) is None:
        return for_leaf(tree)
    inner = {key: builder(part, for_leaf) for key, part in parts.items()}
    if type(tree) in (tuple, list):
        kind = type(tree)
        return lambda source: kind([build(source) for build in inner.values()])
    if hasattr(type(tree), "_wrapper_"):
        wrap = tree._wrapper_()
        return lambda source: wrap(*[build(source) for build in inner.values()])
    blank = with_children(tree, dict.fromkeys(parts))
    return lambda source: with_children(blank, {key: build(source) for key, build in inner.items()})


def is_mutable(node: Any) -> bool:
    return not (isinstance(node, tuple) or hasattr(type(node), "_wrapper_"))


def set_children(node: Any, parts: dict[Any, Any]) -> None:
    if isinstance(node, list):
        node[:] = parts.values()
    elif isinstance(node, dict):
        node.clear()
        for key, part in parts.items():
            node[key] = part
    else:
        for name, part in parts.items():
            object.__setattr__(node, name, part)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Buffer) or (parts := children(tree)) is None:
        return function(tree)
    return with_children(tree, {key: map_leaves(function, part) for key, part in parts.items()})


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Buffer) else leaf, tree)


def leaves(tree: Any) -> Iterator[Any]:
    if (parts := children(tree)) is None:
        yield tree
    else:
        for part in parts.values():
            yield from leaves(part)


def arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Buffer)]


def structure(tree: Any, found: list[Any], objects: list[object]) -> Hashable:
    """A key that is equal for trees which differ at most in their arrays, which it appends to `found`.

    Whatever else guards must follow is appended to `objects`. The key is valid only while those live.
    """
    if isinstance(tree, Buffer):
        found.append(tree)
        return None
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, *[structure(part, found, objects) for part in tree]
    if kind not in NUMBERS_AND_TEXT and kind is not dict:
        objects.append(tree if children(tree) is None else kind)
    if (token := value_of(tree)) is not None:
        return token
    if (parts := children(tree)) is None:
        return (id(tree.__self__), id(tree.__func__)) if kind is MethodType else id(tree)
    pairs = [part for pair in parts.items() for part in pair]
    if isinstance(tree, list | dict):
        pairs.append(getattr(tree, "__dict__", None))
    return kind, *[structure(part, found, objects) for part in pairs]


def value_of(leaf: Any) -> Hashable | None:
    """For a leaf that counts by its value, a key that tells `1` from `1.0`, and `0.0` from `-0.0`."""
    kind: Any = type(leaf)
    if kind in _EXACT or isinstance(leaf, enum.Enum):
        return kind, leaf
    if kind is float:
        return kind, leaf.hex()
    if isinstance(leaf, np.ndarray | np.generic):
        return kind, leaf.dtype, leaf.shape, leaf.tobytes()
    if isinstance(leaf, Composite):
        return kind, bytes(leaf)
    if isinstance(leaf, ScalarValue):
        return kind, repr(leaf.value)
    return (kind, repr(leaf)) if isinstance(leaf, numbers.Number | slice) else None
