"""What the id of a `Bvh`, a `Mesh` or a `HashGrid` leads to: the structs that builds fill and queries read."""

from treadle.runtime.api.array import array
from treadle.types.named import mat33, vec2i, vec3, vec3i, vec4i
from treadle.types.scalars import float32, float64, int32, uint64
from treadle.types.structs import struct

# The kinds of id. Those of a tree and of a mesh differ in one bit, because either will do for a query of a tree.
BVH, MESH, HASH_GRID = 0b010100, 0b110100, 0b101010

SPAN_DEPTH = 29
"""A group is given by its first and last descendant at this depth, as if the tree went on that far."""


@struct
class Box:
    """An axis-aligned bounding box."""

    lower: vec3
    upper: vec3


@struct
class Children:
    """The boxes of two siblings, which follow each other in memory."""

    left: Box
    right: Box


@struct
class TreeRecord:
    """A binary heap of boxes. Node 1 is the root, and the children of node `k` are `2 * k` and `2 * k + 1`.

    With `n` items, the nodes from `n` up to `2 * n` are the leaves. So the shape of a tree depends on nothing but `n`.
    """

    boxes: array[Box]
    items: array[int32]
    """Which item each leaf holds."""
    group_ids: array[int32]
    """The groups of the leaves from left to right, which is in ascending order. It is empty without groups."""
    group_spans: array[vec2i]


@struct
class BvhRecord:
    """What the id of a `Bvh` leads to."""

    id: uint64
    tree: TreeRecord


@struct
class Moments:
    """The integrals, over the faces below a node, of the normal and of its outer product with the position."""

    normal: vec3
    spread: mat33
    """The position is taken from the centre of the node's box."""


@struct
class Coin:
    """A cylinder around the faces below a node. Its axis runs through the centre of their box, from `low` to `high`."""

    normal: vec3
    low: float32
    high: float32
    radius: float32


@struct
class Coins:
    """The coins of two siblings."""

    left: Coin
    right: Coin


@struct
class MeshRecord:
    """What the id of a `Mesh` leads to."""

    id: uint64
    tree: TreeRecord
    corners: array[vec4i]
    """For each leaf, the indices of its three points, which have been checked, and of its face."""
    coins: array[Coin]
    """Those of the first nodes, among which are all that are not leaves."""
    moments: array[Moments]
    points: array[vec3]
    velocities: array[vec3]
    indices: array[int32]


@struct
class MeshArrays:
    """What `mesh_get` returns."""

    points: array[vec3]
    velocities: array[vec3]
    indices: array[int32]


@struct
class GridRecord:
    """What the id of a `HashGrid` leads to."""

    id: uint64
    cells_per_unit: float64
    dims: vec3i
    order: array[int32]
    """The indices of the points: by cell, then by group, then in ascending order."""
    cells: array[int32]
    """The cell of each entry of `order`."""
    starts: array[int32]
    """Where each run of `2 ** shift` cells starts in `order`, and so on past the last. It is empty before a build."""
    shift: int32
    groups: array[int32]
    """The group of each entry of `order`. It is empty without groups."""
