"""Meshes to test on, and answers to queries by looking at every triangle, in float64."""

import numpy as np

import treadle as wp


def torus(around=12, across=8, seed=0):
    """A closed, bumpy surface that is not convex, with its fronts outside."""
    a, b = np.meshgrid(np.arange(around) * 2 * np.pi / around, np.arange(across) * 2 * np.pi / across, indexing="ij")
    tube = 0.4 + 0.1 * np.random.default_rng(seed).random(a.shape)
    ring = 1.0 + tube * np.cos(b)
    points = np.stack([ring * np.cos(a), ring * np.sin(a), tube * np.sin(b)], axis=-1)
    here = np.arange(around * across).reshape(around, across)
    right, up = np.roll(here, -1, 0), np.roll(here, -1, 1)
    far = np.roll(right, -1, 1)
    return points.reshape(-1, 3).astype(np.float32), np.stack([here, right, far, here, far, up], axis=-1).reshape(-1, 3)


def soup(count, seed=0):
    """Triangles of many sizes that share nothing."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (count, 1, 3)) + rng.normal(size=(count, 3, 3)) * rng.uniform(0.02, 0.4, (count, 1, 1))
    return points.reshape(-1, 3).astype(np.float32), np.arange(3 * count).reshape(-1, 3)


def vec3s(values, **options):
    return wp.array(np.asarray(values, np.float32).reshape(-1, 3), dtype=wp.vec3, **options)


def ints(values):
    return wp.array(np.asarray(values, np.int32).ravel(), dtype=int)


def make_mesh(points, faces, **options):
    return wp.Mesh(vec3s(points), ints(faces), **options)


def dot(a, b):
    return (a * b).sum(-1)


def nearest_points(queries, triangles):
    """For each query and each triangle, the nearest point."""
    p = np.asarray(queries, np.float64)[:, None]
    a, b, c = np.moveaxis(np.asarray(triangles, np.float64), 1, 0)
    candidates = []
    with np.errstate(all="ignore"):
        for start, end in ((a, b), (b, c), (c, a)):
            fraction = np.clip(np.nan_to_num(dot(p - start, end - start) / dot(end - start, end - start)), 0, 1)
            candidates.append(start + fraction[..., None] * (end - start))
        normal = np.cross(b - a, c - a)
        foot = p - normal * (dot(p - a, normal) / dot(normal, normal))[..., None]
        inside = np.all([dot(np.cross(y - x, foot - x), normal) > 0 for x, y in ((a, b), (b, c), (c, a))], axis=0)
    candidates = np.stack([*candidates, np.where(inside[..., None], foot, candidates[0])])
    best = np.linalg.norm(candidates - p, axis=-1).argmin(axis=0)
    return np.take_along_axis(candidates, best[None, ..., None], axis=0)[0]


def distances(queries, triangles):
    return np.linalg.norm(nearest_points(queries, triangles) - np.asarray(queries)[:, None], axis=-1)


def ray_hits(starts, directions, triangles):
    """For each ray and each triangle, the `t` at which they meet, or infinity."""
    start, direction = (np.asarray(x, np.float64)[:, None] for x in (starts, directions))
    a, b, c = np.moveaxis(np.asarray(triangles, np.float64), 1, 0)
    normal = np.cross(b - a, c - a)
    with np.errstate(all="ignore"):
        t = dot(a - start, normal) / dot(direction, normal)
        hit = start + t[..., None] * direction
        inside = np.all([dot(np.cross(y - x, hit - x), normal) >= 0 for x, y in ((a, b), (b, c), (c, a))], axis=0)
    return np.where(inside & (t >= 0), t, np.inf)


def winding_numbers(queries, triangles):
    a, b, c = np.moveaxis(np.asarray(triangles, np.float64) - np.asarray(queries)[:, None, None], 2, 0)
    p, q, r = (np.linalg.norm(x, axis=-1) for x in (a, b, c))
    angles = np.arctan2(dot(a, np.cross(b, c)), p * q * r + dot(a, b) * r + dot(b, c) * p + dot(c, a) * q)
    return angles.sum(axis=1) / (2 * np.pi)
