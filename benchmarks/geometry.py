"""Geometry queries and builds on the CPU, beside Warp's if that is installed.

    python benchmarks/geometry.py [--triangles 80000] [--queries 100000] [--repeats 5]

The two engines take turns, and each figure is the best of the repeats. Their answers are compared first.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

NEIGHBOURS = 30
"""The mean number of points within the radius of a query."""


def knot(triangles: int) -> tuple[np.ndarray, np.ndarray]:
    """A tube around a trefoil, within the cube from -1 to 1, with its faces in no order."""
    across = round(math.sqrt(triangles / 16))
    along = triangles // (2 * across)
    s, angle = np.meshgrid(*(np.arange(n) * 2 * np.pi / n for n in (along, across)), indexing="ij")
    centre = np.stack([np.sin(s) + 2 * np.sin(2 * s), np.cos(s) - 2 * np.cos(2 * s), -1.5 * np.sin(3 * s)], -1) / 3.6
    forward = np.roll(centre, -1, 0) - centre
    side = np.cross(forward, [0.0, 0.0, 1.0])
    side, up = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (side, np.cross(forward, side)))
    points = centre + 0.15 * (np.cos(angle)[..., None] * side + np.sin(angle)[..., None] * up)
    here = np.arange(along * across).reshape(along, across)
    ahead, beside = np.roll(here, -1, 0), np.roll(here, -1, 1)
    far = np.roll(ahead, -1, 1)
    faces = np.stack([here, far, ahead, here, beside, far], -1).reshape(-1, 3)
    return points.reshape(-1, 3), np.random.default_rng(0).permutation(faces).ravel()


def tasks(wp: Any, triangles: int, count: int) -> dict[str, Callable[[], Any]]:
    """What to time on one engine. A query returns the array of its answers."""

    def cast_rays(mesh, starts, directions, out):
        i = wp.tid()
        hit = wp.mesh_query_ray(mesh, starts[i], directions[i], 10.0)
        out[i] = wp.where(hit.result, hit.t, -1.0)

    def measure_distances(mesh, points, out):
        i = wp.tid()
        found = wp.mesh_query_point_no_sign(mesh, points[i], 10.0)
        out[i] = wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - points[i])

    def measure_signed_distances(mesh, points, out):
        i = wp.tid()
        found = wp.mesh_query_point(mesh, points[i], 10.0)
        out[i] = found.sign * wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - points[i])

    def sum_neighbours(grid, points, radius, in_cell_order, out):
        i = wp.tid()
        if in_cell_order:
            i = wp.hash_grid_point_id(grid, i)
        own, total = points[i], float(0.0)
        for j in wp.hash_grid_query(grid, own, radius):
            total += wp.max(1.0 - wp.length(points[j] - own) / radius, 0.0)
        out[i] = total

    def launcher(function: Any, types: list[Any], structure: Any, *args: Any) -> Callable[[], Any]:
        function.__annotations__ = dict(zip(function.__code__.co_varnames, [wp.uint64, *types, wp.array[float]]))
        kernel, out = wp.kernel(function, enable_backward=False, module="unique"), wp.zeros(count)
        return lambda: wp.launch(kernel, count, [structure.id, *args], [out]) or out

    rng, (vertices, faces), vectors = np.random.default_rng(1), knot(triangles), wp.array[wp.vec3]
    corners = vertices[faces].reshape(-1, 3, 3)
    lowers, uppers = wp.array(corners.min(1), dtype=wp.vec3), wp.array(corners.max(1), dtype=wp.vec3)
    vertices, faces = wp.array(vertices, dtype=wp.vec3), wp.array(faces, dtype=int)
    scattered = rng.uniform(-1.0, 1.0, (2, count, 3))
    points, directions = wp.array(scattered[0], dtype=wp.vec3), wp.array(scattered[1] - scattered[0], dtype=wp.vec3)
    radius = (NEIGHBOURS * 6 / (math.pi * count)) ** (1 / 3)
    mesh, grid = wp.Mesh(vertices, faces), wp.HashGrid(128, 128, 128)
    grid.build(points, radius)
    return {
        "rays": launcher(cast_rays, [vectors, vectors], mesh, points, directions),
        "closest points": launcher(measure_distances, [vectors], mesh, points),
        "closest points, signed": launcher(measure_signed_distances, [vectors], mesh, points),
        "neighbours": launcher(sum_neighbours, [vectors, float, bool], grid, points, radius, False),
        "neighbours, in cell order": launcher(sum_neighbours, [vectors, float, bool], grid, points, radius, True),
        "build a mesh": lambda: wp.Mesh(vertices, faces) and None,
        "refit a mesh": mesh.refit,
        "build a mesh of 20 faces": lambda: wp.Mesh(vertices, faces[:60]) and None,
        "build a Bvh": lambda: wp.Bvh(lowers, uppers) and None,
        "refit a Bvh": wp.Bvh(lowers, uppers).refit,
        "build a grid": lambda: grid.build(points, radius),
    }


def best_times(runs: list[Callable[[], Any]], repeats: int) -> list[float]:
    """Milliseconds."""
    times = [math.inf] * len(runs)
    for _ in range(repeats):
        for k, run in enumerate(runs):
            start = time.perf_counter()
            run()
            times[k] = min(times[k], 1e3 * (time.perf_counter() - start))
    return times


def compare(engines: list[dict[str, Callable[[], Any]]], repeats: int) -> None:
    print(f"{'ms':<28}{'Treadle':>10}" + f"{'Warp':>10}{'speed-up':>10}" * (len(engines) - 1))
    for name in engines[0]:
        runs = [engine[name] for engine in engines]
        ours, *others = [run() for run in runs]
        for theirs in others if ours is not None else ():
            if (differing := np.mean(~np.isclose(ours.numpy(), theirs.numpy(), rtol=1e-3, atol=1e-5))) > 1e-4:
                raise SystemExit(f"{name}: {differing:.3%} of the answers differ from Warp's")
        own, *others = best_times(runs, repeats)
        print(f"{name:<28}{own:10.3f}" + "".join(f"{other:10.3f}{other / own:10.2f}" for other in others), flush=True)


def scale(
    small: dict[str, Callable[[], Any]], large: dict[str, Callable[[], Any]], triangles: int, repeats: int
) -> None:
    allowed = 10 * math.log(10 * triangles) / math.log(triangles)
    print(f"\nWith ten times the triangles, for which n log n grows {allowed:.1f} times:")
    for name in ("build a mesh", "refit a mesh", "rays", "closest points"):
        before, after = best_times([small[name], large[name]], repeats)
        print(f"{name:<28}{after:10.2f} ms, {after / before:.1f} times as long", flush=True)


def engines_on_the_cpu() -> list[Any]:
    modules = [importlib.import_module(name) for name in ("treadle", "warp") if importlib.util.find_spec(name)]
    for wp in modules:
        wp.config.log_level = wp.LOG_WARNING
        wp.set_device("cpu")
    return modules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--triangles", type=int, default=80_000)
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    modules = engines_on_the_cpu()
    engines = [tasks(wp, args.triangles, args.queries) for wp in modules]
    compare(engines, args.repeats)
    scale(engines[0], tasks(modules[0], 10 * args.triangles, args.queries), args.triangles, args.repeats)


if __name__ == "__main__":
    main()
