"""Bounding volume hierarchies."""

from __future__ import annotations

import enum
from typing import Any

from treadle.geometry.builders.slabs import arrange_in_slabs
from treadle.geometry.builders.trees import arrange, fitting, run
from treadle.geometry.checks import GeometryError, checked_row
from treadle.geometry.kernels.trees import find_centres, fit_leaves, fit_level, fit_subtrees
from treadle.geometry.records import BVH, SPAN_DEPTH, Box, BvhRecord, TreeRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.handles import Identified
from treadle.runtime.api.launching import launch
from treadle.runtime.devices.device import Device
from treadle.types.named import vec2i, vec3
from treadle.types.scalars import int32
from treadle.utils.common import building, scratch

MAX_ITEMS = 1 << SPAN_DEPTH - 1


class BvhConstructor(enum.IntEnum):
    """Warp's ways to build a tree. On a GPU, `LBVH` is the default and quicker. The others all give a better tree."""

    SAH, MEDIAN, LBVH, CUBQL = 0, 1, 2, -1


class Bvh(Identified):
    """A tree over the boxes from `lowers` to `uppers`, which kernels query by its `id`.

    `groups` gives each box a number, and lets a query be confined to the boxes that have one. `constructor` is a
    `BvhConstructor` or its name, and `leaf_size` changes nothing.
    """

    _pickled_as_ = "bvh"

    def __init__(
        self,
        lowers: array[Any],
        uppers: array[Any],
        constructor: BvhConstructor | str | None = None,
        groups: array[Any] | None = None,
        leaf_size: int = 1,
    ) -> None:
        check_method(constructor, leaf_size)
        count = len(checked_row("lowers", lowers, vec3))
        self.lowers = lowers
        self.uppers = uppers
        self.groups = groups
        self.device = lowers.device
        self._tree = empty_tree(count, 2 * count, groups is not None, self.device)
        self._leaves = self._tree.boxes[count : 2 * count]
        self._steps = fitting(fit_level, fit_subtrees, count, self._tree.boxes)
        self.rebuild(constructor)
        self._take_id(BVH, BvhRecord, self.device, [self._tree.boxes], tree=self._tree)

    def refit(self) -> None:
        """Follow changes to `lowers` and `uppers`. If boxes have moved far, queries are faster after a `rebuild`."""
        with building():
            launch(fit_leaves, len(self._leaves), [*self._bounds(), self._tree.items], [self._leaves])
            run(self._steps)

    def rebuild(self, constructor: BvhConstructor | str | None = None) -> None:
        """Arrange the tree anew for what `lowers`, `uppers` and `groups` hold now."""
        check_method(constructor)
        with building():
            centres = scratch(self._leaves.shape, vec3, self.device)
            launch(find_centres, len(centres), self._bounds(), [centres])
            arrange_tree(self._tree, centres, self.groups, constructor)
        self.refit()

    def _bounds(self) -> list[array[Any]]:
        count = len(self._tree.items)
        return [checked_row(name, getattr(self, name), vec3, self.device, count) for name in ("lowers", "uppers")]


def is_cubql_available() -> bool:
    """Return False: Treadle builds its trees itself."""
    return False


def check_method(constructor: BvhConstructor | str | None, leaf_size: int | None = None) -> None:
    """Raise unless the constructor and the size of a leaf are ones that Warp accepts."""
    names = [name.lower() for name in BvhConstructor.__members__]
    if constructor is not None and constructor not in (*names, *BvhConstructor):
        raise GeometryError(f"the constructor of a tree must be None or one of {names}, not {constructor!r}")
    if leaf_size is not None and leaf_size < 1:
        raise GeometryError(f"the size of a leaf must be at least 1, not {leaf_size}")


def empty_tree(count: int, nodes: int, has_groups: bool, device: Device) -> TreeRecord:
    """Allocate a tree for `count` items, with room for so many `nodes`."""
    if count > MAX_ITEMS:
        raise GeometryError(f"a tree can hold {MAX_ITEMS:,} items, not {count:,}")
    tree = TreeRecord()
    with building():
        tree.boxes = scratch((nodes,), Box, device)
        tree.items = zeros(count, int32, device)
        if has_groups:
            tree.group_ids = zeros(count, int32, device)
            tree.group_spans = zeros(count, vec2i, device)
    return tree


def arrange_tree(
    tree: TreeRecord, centres: array[Any], groups: array[Any] | None, constructor: BvhConstructor | str | None
) -> None:
    """Check the groups, and assign the items with these centres to leaves."""
    if (groups is None) != (tree.group_ids is None):
        raise GeometryError("a tree cannot gain or lose its `groups`: make a new one")
    if groups is not None:
        groups = checked_row("groups", groups, int32, centres.device, len(centres))
    if not len(centres):
        return
    if centres.device.is_cuda and groups is None and constructor in (None, "lbvh", BvhConstructor.LBVH):
        arrange_in_slabs(tree, centres)
    else:
        arrange(tree, centres, groups)
