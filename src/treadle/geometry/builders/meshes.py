"""Fitting the boxes of a mesh's tree, and giving each node a summary of the faces below it."""

from __future__ import annotations

from typing import Any

from treadle.geometry.builders.trees import TOP_NODES, Step, fitting_parents, levels, run
from treadle.geometry.kernels.meshes import COINS, MOMENTS, Summary, find_face_moments, fit_quads
from treadle.geometry.records import Coin, Moments, TreeRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.types.named import vec4i


def quads_of(count: int) -> int:
    """The number of quads of so many faces, which is also the first quad's node. The boxes take 8 times as many."""
    return -(-count // 4)


class Fitter:
    """What a mesh knows of its faces beyond their boxes, and the launches that bring it all up to date."""

    def __init__(self, tree: TreeRecord, has_moments: bool) -> None:
        boxes, count = tree.boxes, len(tree.items)
        quads = self._quads = quads_of(count)
        self.corners = zeros(count, vec4i, boxes.device)
        self.coins = zeros(4 * quads, Coin, boxes.device)
        self.moments = zeros(2 * count, Moments, boxes.device) if has_moments else None
        own_boxes = [_below_quads(boxes, quads, size) for size in (4, 2, 1)]
        own_coins = [_below_quads(self.coins, quads, size) for size in (2, 1)]
        self._of_quads = [tree.items, self.corners, *own_boxes, *own_coins]
        self._steps = fitting_parents(boxes, quads) + _summarising(COINS, boxes, self.coins, quads)
        if self.moments is not None:
            self._of_leaves = [self.corners, boxes[count : 2 * count], self.moments[count:]]
            self._steps += _summarising(MOMENTS, boxes, self.moments, count)

    def fit(self, points: array[Any], faces: array[Any]) -> None:
        """Fit all nodes, from the leaves up."""
        launch(fit_quads, self._quads, [points, faces], self._of_quads)
        if self.moments is not None:
            launch(find_face_moments, len(faces), [points], self._of_leaves)
        run(self._steps)


def _below_quads(nodes: array[Any], quads: int, size: int) -> array[Any]:
    """The level in which each quad has `size` nodes, as rows."""
    return nodes._view((quads, size), None, size * quads * nodes.strides[0])


def _summarising(summary: Summary, boxes: array[Any], values: array[Any], count: int) -> list[Step]:
    """The steps that fill the first `count` values, from those that follow."""
    steps: list[Step] = [
        (summary.at_level, parents.stop - parents.start, [boxes, parents.start, values[children], values[parents]])
        for children, parents in levels(count)
    ]
    return [*steps, (summary.at_top, 1, [boxes, min(count, TOP_NODES), values])]
