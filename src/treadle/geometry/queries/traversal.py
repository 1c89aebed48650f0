"""The one walk through a tree that all queries share.

It has no stack. The number of a node spells the path to it, and one bit for each level says whether the sibling there
is still to be visited. A tree is at most 29 levels deep, so an int32 holds them all.
"""

from typing import Any

from treadle.geometry.queries.access import first_from, highest_bit
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.records import SPAN_DEPTH, Children, TreeRecord
from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import cast, primitive, require
from treadle.types.functions import Function
from treadle.types.generics import ref
from treadle.types.named import vec2i
from treadle.types.scalars import float32, int32, int64
from treadle.types.structs import struct


@struct
class Cursor:
    node: int32
    """The next one to visit, or 0 at the end."""
    trail: int32
    """Bit `k` is set if the sibling of the node's ancestor `k` levels up is yet to be visited."""
    is_confined: bool
    span: vec2i
    """The group to which the walk is confined."""


@helper
def group_root(tree: TreeRecord, group: int32) -> int32:
    """The position of a group's first leaf, which is what users know as its root."""
    count = len(tree.group_ids)
    position = first_from(tree.group_ids, 0, count, int64(group))
    return position if position < count and peek(tree.group_ids, position) == group else -1


@helper
def start_at(tree: TreeRecord, root: int32) -> Cursor:
    if root < 0 or len(tree.group_spans) == 0:
        return Cursor(min(len(tree.items), 1), 0, False, vec2i())
    root = require(root < len(tree.group_spans), root, IndexError, "{value} is not the root of a group")
    span = peek(tree.group_spans, root)
    common_ancestor = span[0] >> highest_bit(2 * (span[0] ^ span[1]) + 1)
    return Cursor(common_ancestor, 0, True, span)


@helper
def next_pending(node: int32, trail: int32) -> tuple[int32, int32]:
    levels = ((cast(float32(trail & -trail), int32) >> 23) - 127) & 31
    sibling, rest = primitive(ops.SHR, node, levels) ^ 1, primitive(ops.SHR, trail, levels) & -2
    return 0 if trail == 0 else sibling, rest


@helper
def descend(tree: TreeRecord, cursor: Cursor, search: Any, intersects: Function, node: int32, trail: int32) -> Any:
    """The node and the trail that follow a node which is not a leaf."""
    left, to_left, right, to_right = intersects(search, node, peek(tree.boxes, node, Children))
    if cursor.is_confined:
        middle = (2 * node + 1) << (SPAN_DEPTH - 1 - highest_bit(node))
        left, right = left & (cursor.span[0] < middle), right & (cursor.span[1] >= middle)
    child = 2 * node + int32(right & ((not left) | (to_right < to_left)))
    return either(left | right, vec2i(child, 2 * trail + int32(left & right)), vec2i(next_pending(node, trail)))


@helper
def walk(tree: TreeRecord, cursor: ref[Cursor], search: ref[Any], intersects: Function, visit: Function) -> int32:
    """Go on through the leaves whose boxes a search intersects, nearest first. Return the one at which it stops, or -1.

    `intersects(search, node, children)` says of each child's box whether it intersects that, and how far away it is.
    `visit(search, leaf)` may change the search, and says whether to stop.
    """
    count = len(tree.items)
    node, trail = cursor.node, cursor.trail
    stop = -1
    if node > 0:
        while True:
            if node < count:
                node, trail = descend(tree, cursor, search, intersects, node, trail)
            if node >= count:
                stop = node - count if visit(search, node - count) else -1
                node, trail = next_pending(node, trail)
            if (node == 0) | (stop >= 0):
                break
    cursor.node, cursor.trail = node, trail
    return stop


def for_both_children(intersects: Function) -> Function:
    """What `walk` takes, from a function of a search and one box."""

    @helper
    def both(search: Any, node: int32, children: Children) -> tuple[bool, float32, bool, float32]:
        return *intersects(search, children.left), *intersects(search, children.right)

    return both


@helper
def search_tree(tree: TreeRecord, root: int32, search: Any, intersects: Function, visit: Function) -> Any:
    """Walk until a search stops or has seen all that it intersects, and return it as it is then."""
    cursor = start_at(tree, root)
    walk(tree, cursor, search, intersects, visit)
    return search
