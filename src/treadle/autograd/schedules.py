"""Where a long run takes its snapshots: the binomial rule of Griewank and Walther's `revolve`."""

import math


def segment_length(steps: int, snapshots: int) -> int:
    """How many steps are recorded at once. Those cost memory as snapshots do, so they are no more in number."""
    return max(1, min(snapshots, -(-steps // snapshots)))


def snapshot_points(first: int, end: int, spare: int) -> list[int]:
    """Where to take `spare` more snapshots on the way from the one at `first`, to reverse the segments up to `end`."""
    points = []
    while spare > 0 and end - first > 1:
        first += _stride(end - first, spare + 1)
        points.append(first)
        spare -= 1
    return points


def _stride(segments: int, snapshots: int) -> int:
    def reach(snapshots: int, repeats: int) -> int:
        """The most segments that can be reversed if none is run more often than `repeats`."""
        return math.comb(snapshots + repeats, snapshots)

    repeats = 1
    while reach(snapshots, repeats) < segments:
        repeats += 1
    return min(reach(snapshots, repeats - 1), segments - reach(snapshots - 1, repeats - 1))
