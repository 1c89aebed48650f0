"""Giving each node of a mesh's tree a summary of the faces below it."""

from __future__ import annotations

from typing import Any

from treadle.geometry.builders.trees import TOP_NODES, levels
from treadle.geometry.kernels.meshes import Summary
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch


def summarise(summary: Summary, points: array[Any], corners: array[Any], boxes: array[Any], values: array[Any]) -> None:
    """Fill `values` for all nodes, from the leaves up."""
    count = len(corners)
    launch(summary.at_leaves, count, [points, corners, boxes[count:]], [values[count:]])
    for children, parents in levels(count):
        size = parents.stop - parents.start
        launch(summary.at_level, size, [boxes, parents.start, values[children]], [values[parents]])
    launch(summary.at_top, 1, [boxes, min(count, TOP_NODES)], [values])
