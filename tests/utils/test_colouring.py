import numpy as np
import pytest

import treadle as wp
from treadle.utils import GraphColoringAlgorithm, graph_coloring_assign, graph_coloring_balance


def is_proper(edges, colours):
    ends = colours.numpy()[edges.numpy()]
    return (ends[:, 0] != ends[:, 1]).all()


@pytest.mark.parametrize("algorithm", GraphColoringAlgorithm)
def test_neighbours_differ_before_and_after_balancing(algorithm):
    pairs = np.random.default_rng(0).integers(0, 200, (500, 2))
    edges, colours = wp.array(pairs[pairs[:, 0] != pairs[:, 1]], dtype=int), wp.zeros(200, int)
    count = graph_coloring_assign(edges, colours, algorithm)
    assert is_proper(edges, colours) and count == colours.numpy().max() + 1 <= 6
    ratio = graph_coloring_balance(edges, colours, count, 1.1)
    groups = wp.utils.graph_coloring_get_groups(colours, count)
    assert is_proper(edges, colours) and ratio == max(map(len, groups)) / min(map(len, groups)) <= 1.1
    assert all((colours.numpy()[group.numpy()] == k).all() for k, group in enumerate(groups))


def test_a_shuffled_strip_of_triangles_needs_three_colours():
    names = np.random.default_rng(1).permutation(50)
    edges = wp.array([(names[k], names[k + step]) for step in (1, 2) for k in range(50 - step)], dtype=int)
    assert graph_coloring_assign(edges, wp.zeros(50, int)) == 3


def test_an_edge_must_join_two_nodes():
    with pytest.raises(RuntimeError, match="two of the 2 nodes"):
        graph_coloring_assign(wp.array([[0, 2]], dtype=int), wp.zeros(2, int))
