"""Scans, sorts and run-length encoding on the CPU, beside Warp's if that is installed.

    python -m benchmarks sorting [--sizes 1000,500000,5000000] [--repeats 7]

The two engines take turns, and each figure is the best of the repeats. Their answers are compared first. The time of a
sort includes a copy of its keys.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.geometry import compare, engines_on_the_cpu

SEGMENT = 1000
MEAN_RUN = 8


def tasks(wp: Any, count: int) -> dict[str, Callable[[], Any]]:
    """What to time on one engine. Each returns the array of its answers."""
    rng = np.random.default_rng(0)

    def scanning(dtype: Any, inclusive: bool) -> Callable[[], Any]:
        values, sums = wp.array(rng.integers(0, 3, count), dtype=dtype), wp.zeros(count, dtype=dtype)
        return lambda: wp.utils.array_scan(values, sums, inclusive) or sums

    def sorting(host: np.ndarray, sort: Callable[..., None], *segments: Any) -> Callable[[], Any]:
        # Warp needs room for twice the count.
        unsorted, keys, values = wp.array(host), wp.array(np.tile(host, 2)), wp.zeros(2 * count, dtype=int)
        return lambda: wp.copy(keys, unsorted) or sort(keys, values, count, *segments) or keys[:count]

    def encoding() -> Callable[[], Any]:
        values = wp.array(np.cumsum(rng.random(count) < 1 / MEAN_RUN), dtype=int)
        found, lengths, runs = (wp.zeros(size, dtype=int) for size in (count, count, 1))
        return lambda: wp.utils.runlength_encode(values, found, lengths, runs) and lengths

    def integers(bound: int, dtype: Any) -> np.ndarray:
        return rng.integers(-bound, bound, count, dtype)

    floats = rng.standard_normal(count, np.float32)
    starts = wp.array(np.arange(0, count + 1, min(SEGMENT, count)), dtype=int)
    return {
        "scan int32": scanning(wp.int32, True),
        "scan float32, exclusive": scanning(wp.float32, False),
        "sort int32": sorting(integers(2**31, np.int32), wp.utils.radix_sort_pairs),
        "sort int32 below 1,000": sorting(abs(integers(999, np.int32)), wp.utils.radix_sort_pairs),
        "sort float32": sorting(floats, wp.utils.radix_sort_pairs),
        "sort int64": sorting(integers(2**63, np.int64), wp.utils.radix_sort_pairs),
        f"sort segments of {SEGMENT:,}": sorting(floats, wp.utils.segmented_sort_pairs, starts),
        f"encode runs of about {MEAN_RUN}": encoding(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", default="1000,500000,5000000")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    modules = engines_on_the_cpu()
    for count in map(int, args.sizes.split(",")):
        print(f"\n{count:,} elements")
        compare([tasks(wp, count) for wp in modules], args.repeats)


if __name__ == "__main__":
    main()
