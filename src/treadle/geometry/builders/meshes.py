"""Fitting the boxes of a mesh's tree, and giving each node a summary of the faces below it."""

from __future__ import annotations

from typing import Any

from treadle.geometry.builders.trees import fitting, nodes_from, run
from treadle.geometry.kernels.meshes import COINS, MOMENTS, find_face_moments, fit_quads
from treadle.geometry.records import Box, Children, Coin, Coins, Moments, TreeRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.types.named import vec4i
from treadle.utils.common import scratch


def quads_of(count: int) -> int:
    """The number of quads of so many faces, which is also the first quad's node. The boxes take 8 times as many."""
    return -(-count // 4)


class Fitter:
    """What a mesh knows of its faces beyond their boxes, and the launches that bring it all up to date."""

    def __init__(self, tree: TreeRecord, has_moments: bool) -> None:
        boxes, count = tree.boxes, len(tree.items)
        quads = self._quads = quads_of(count)
        self.corners = zeros(count, vec4i, boxes.device)
        self.coins = scratch((4 * quads,), Coin, boxes.device)
        self.moments = zeros(2 * count, Moments, boxes.device) if has_moments else None
        self._of_quads = [
            tree.items,
            self.corners,
            nodes_from(boxes, 4 * quads, (quads, 2), Children),
            nodes_from(boxes, 2 * quads, (quads,), Children),
            nodes_from(boxes, quads, (quads,), Box),
            nodes_from(self.coins, 2 * quads, (quads,), Coins),
            nodes_from(self.coins, quads, (quads,), Coin),
        ]
        self._steps = fitting(COINS.at_level, COINS.in_subtrees, quads, boxes, self.coins)
        if self.moments is not None:
            self._of_leaves = [self.corners, boxes[count : 2 * count], self.moments[count:]]
            self._steps += fitting(MOMENTS.at_level, MOMENTS.in_subtrees, count, boxes, self.moments)

    def fit(self, points: array[Any], faces: array[Any]) -> None:
        """Fit all nodes, from the leaves up."""
        launch(fit_quads, self._quads, [points, faces], self._of_quads)
        if self.moments is not None:
            launch(find_face_moments, len(faces), [points], self._of_leaves)
        run(self._steps)
