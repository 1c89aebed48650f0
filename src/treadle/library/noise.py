"""Perlin's gradient noise in one to four dimensions, and the divergence-free fields that are its curl."""

from typing import Any

from treadle.library.definitions import helper
from treadle.library.intrinsics import require, vector_type, where
from treadle.library.linear_algebra import dot, normalize
from treadle.library.random import rand_init, randf
from treadle.library.scalar_math import floor
from treadle.types.composites import vector
from treadle.types.functions import builtin
from treadle.types.named import vec2, vec3, vec4
from treadle.types.scalars import float32, int32, uint32

Point, vec1 = vector(Any, float32), vector(1, float32)
AXIS_PRIMES = (73856093, 19349663, 53471161, 10000019)
"""They spread the points of the lattice over the states of the random generator."""
POTENTIAL_OFFSETS = (10019689, 13112221)
"""They lead from the state of one component of a vector potential to that of the next."""


@helper
def lattice_slope(state: uint32, node: Any) -> Point:
    """Return the random gradient that the noise has at a point of the lattice."""
    mixed = [uint32(node[axis]) * AXIS_PRIMES[axis] for axis in range(len(node))]
    state += mixed[-1]
    for term in mixed[:-1]:
        state ^= term
    if len(node) == 1:
        return vec1(randf(state, -1.0, 1.0))
    return normalize(vector_type(len(node), float32)([randf(state) - 0.5 for _ in node]))


@helper
def wrapped(index: int32, period: int32) -> int32:
    rest = index % require(period > 0, period, ValueError, "the period of `pnoise` must be positive")
    return where(rest < 0, rest + period, rest)


@helper
def blend(state: uint32, point: Point, periods: Any, node: Any) -> Any:
    """Return the noise and its gradient on the face of a point's cell where the last axes have the indices ``node``."""
    axis = len(point) - 1 - len(node)
    if axis < 0:
        offset = type(point)([point[k] - float32(node[k]) for k in range(len(point))])
        if len(periods) > 0:
            node = [wrapped(index, period) for index, period in zip(node, periods)]
        slope = lattice_slope(state, node)
        return dot(slope, offset), slope
    below = floor(point[axis])
    t = point[axis] - below
    low, low_slope = blend(state, point, periods, (int32(below), *node))
    high, high_slope = blend(state, point, periods, (int32(below) + 1, *node))
    weight = t * t * t * (t * (t * 6.0 - 15.0) + 10.0)
    slope = low_slope + (high_slope - low_slope) * weight
    slope[axis] += (high - low) * 30.0 * t * t * (t * (t - 2.0) + 1.0)
    return low + (high - low) * weight, slope


@helper
def perlin(state: uint32, point: Point, *periods: Any) -> float32:
    return blend(state, point, periods, ())[0]


@builtin
def noise(state: uint32, x: float32) -> float32:
    """Return smooth noise around 0, with features a unit wide. ``state`` picks the field, and is not advanced."""
    return perlin(state, vec1(x))


@builtin
def noise(state: uint32, xy: vec2) -> float32:
    return perlin(state, xy)


@builtin
def noise(state: uint32, xyz: vec3) -> float32:
    return perlin(state, xyz)


@builtin
def noise(state: uint32, xyzt: vec4) -> float32:
    return perlin(state, xyzt)


@builtin
def pnoise(state: uint32, x: float32, px: int32) -> float32:
    """Return `noise` that repeats along each axis, with periods that must be positive."""
    return perlin(state, vec1(x), px)


@builtin
def pnoise(state: uint32, xy: vec2, px: int32, py: int32) -> float32:
    return perlin(state, xy, px, py)


@builtin
def pnoise(state: uint32, xyz: vec3, px: int32, py: int32, pz: int32) -> float32:
    return perlin(state, xyz, px, py, pz)


@builtin
def pnoise(state: uint32, xyzt: vec4, px: int32, py: int32, pz: int32, pt: int32) -> float32:
    return perlin(state, xyzt, px, py, pz, pt)


@helper
def curl(state: uint32, point: Point, octaves: uint32, lacunarity: float32, gain: float32) -> Point:
    total = vec2() if len(point) == 2 else vec3()
    frequency = 1.0
    amplitude = 1.0
    for _ in range(int32(octaves)):
        a = blend(state, point * frequency, (), ())[1]
        if len(point) == 2:
            total += vec2(-a.y, a.x) * amplitude
        else:
            state = rand_init(int32(state), POTENTIAL_OFFSETS[0])
            b = blend(state, point * frequency, (), ())[1]
            state = rand_init(int32(state), POTENTIAL_OFFSETS[1])
            c = blend(state, point * frequency, (), ())[1]
            total += vec3(c.y - b.z, a.z - c.x, b.x - a.y) * amplitude
        frequency *= lacunarity
        amplitude *= gain
    return total


@builtin
def curlnoise(state: uint32, xy: vec2, octaves: uint32 = 1, lacunarity: float32 = 2.0, gain: float32 = 0.5) -> vec2:
    """Return a smooth random vector field without divergence. A fourth coordinate is time.

    Each of the ``octaves`` has ``lacunarity`` times the frequency of the one before, and ``gain`` times its amplitude.
    """
    return curl(state, xy, octaves, lacunarity, gain)


@builtin
def curlnoise(state: uint32, xyz: vec3, octaves: uint32 = 1, lacunarity: float32 = 2.0, gain: float32 = 0.5) -> vec3:
    return curl(state, xyz, octaves, lacunarity, gain)


@builtin
def curlnoise(state: uint32, xyzt: vec4, octaves: uint32 = 1, lacunarity: float32 = 2.0, gain: float32 = 0.5) -> vec3:
    return curl(state, xyzt, octaves, lacunarity, gain)
