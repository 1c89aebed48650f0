"""Colouring graphs, so that the nodes of one colour can be updated at once. This runs in Python, at set-up."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.api.array import array
from treadle.runtime.devices.device import DeviceLike
from treadle.types.scalars import int32
from treadle.utils.common import check_arrays, check_dtype

Neighbours = list[set[int]]


class GraphColoringAlgorithm(enum.IntEnum):
    """Which node is coloured next: the one with the most coloured neighbours, or with the most neighbours."""

    MCS = 0
    GREEDY = 1


def graph_coloring_assign(
    edges: array[Any], node_colors: array[Any], algorithm: GraphColoringAlgorithm = GraphColoringAlgorithm.MCS
) -> int:
    """Fill `node_colors` so that the two nodes in each row of `edges` differ, and return the number of colours."""
    neighbours = _neighbours(edges, node_colors)
    colours = [-1] * len(neighbours)
    if GraphColoringAlgorithm(algorithm) is GraphColoringAlgorithm.MCS:
        order = list(_by_visited_neighbours(neighbours))
    else:
        order = sorted(range(len(neighbours)), key=lambda node: -len(neighbours[node]))
    for node in order:
        taken = {colours[other] for other in neighbours[node]}
        colours[node] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    node_colors.assign(np.array(colours, np.int32))
    return max(colours, default=-1) + 1


def graph_coloring_balance(
    edges: array[Any],
    node_colors: array[Any],
    color_count: int,
    target_max_min_ratio: float,
    *,
    max_iterations: int | None = None,
) -> float:
    """Move nodes to rarer colours, and return the ratio of the largest group to the smallest.

    It stops at the target, when no move helps, or after `max_iterations` moves: by default, one for each node.
    """
    neighbours = _neighbours(edges, node_colors)
    colours = _colours(node_colors, color_count).tolist()
    sizes = Counter(dict.fromkeys(range(color_count), 0))
    sizes.update(colours)
    moves_left = len(colours) if max_iterations is None else max_iterations
    if moves_left < 0:
        raise ValueError(f"`max_iterations` cannot be negative, but is {max_iterations}")

    def ratio() -> float:
        return max(sizes.values()) / min(sizes.values()) if colours and min(sizes.values()) else math.inf

    has_moved = True
    while has_moved:
        has_moved = False
        for node, colour in enumerate(colours):
            if not moves_left or ratio() <= target_max_min_ratio:
                break
            free = sizes.keys() - {colours[other] for other in neighbours[node]}
            rarest = min(free, key=sizes.__getitem__, default=colour)
            if sizes[rarest] + 1 < sizes[colour]:
                sizes.update({rarest: 1, colour: -1})
                colours[node] = rarest
                moves_left -= 1
                has_moved = True
    node_colors.assign(np.array(colours, np.int32))
    return ratio()


def graph_coloring_get_groups(
    node_colors: array[Any], color_count: int, return_wp_array: bool = True, device: DeviceLike = "cpu"
) -> tuple[Any, ...]:
    """Return the nodes of each colour, as arrays on `device` or else as NumPy's."""
    colours = _colours(node_colors, color_count)
    groups = [np.flatnonzero(colours == colour).astype(np.int32) for colour in range(color_count)]
    return tuple(array(group, device=device) if return_wp_array else group for group in groups)


def _check_nodes(node_colors: array[Any]) -> None:
    check_arrays(node_colors=node_colors)
    check_dtype("node_colors", node_colors, int32)
    if node_colors.ndim != 1:
        raise RuntimeError(f"`node_colors` must have one dimension, not {node_colors.ndim}")


def _colours(node_colors: array[Any], count: int) -> NDArray[np.int32]:
    _check_nodes(node_colors)
    colours = node_colors._values()
    if ((colours < 0) | (colours >= count)).any():
        raise RuntimeError(f"`node_colors` holds a colour that is not among the first {count}")
    return colours


def _neighbours(edges: array[Any], node_colors: array[Any]) -> Neighbours:
    _check_nodes(node_colors)
    check_arrays(edges=edges)
    check_dtype("edges", edges, int32)
    pairs = edges._values()
    if pairs.shape[1:] != (2,) or ((pairs < 0) | (pairs >= len(node_colors))).any():
        raise RuntimeError(f"each row of `edges` must hold two of the {len(node_colors)} nodes")
    neighbours: Neighbours = [set() for _ in range(len(node_colors))]
    for a, b in pairs[pairs[:, 0] != pairs[:, 1]].tolist():
        neighbours[a].add(b)
        neighbours[b].add(a)
    return neighbours


def _by_visited_neighbours(neighbours: Neighbours) -> Iterator[int]:
    """Maximum cardinality search. A node waits in the stack of each count that it has had, and leaves by the last."""
    counts = dict.fromkeys(range(len(neighbours)), 0)
    stacks = [list(reversed(counts))]
    while stacks:
        if not stacks[-1]:
            stacks.pop()
        elif counts.pop(node := stacks[-1].pop(), None) is not None:
            yield node
            for other in sorted(other for other in neighbours[node] if other in counts):
                counts[other] += 1
                if counts[other] == len(stacks):
                    stacks.append([])
                stacks[counts[other]].append(other)
