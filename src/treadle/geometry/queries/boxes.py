"""Tests of boxes against points, boxes and rays. They avoid infinities, which debug mode would report."""

from treadle.geometry.queries.intrinsics import either
from treadle.geometry.records import Box, Coin
from treadle.library.definitions import helper
from treadle.library.linear_algebra import dot, length_sq
from treadle.library.scalar_math import clamp, copysign, sqrt
from treadle.types.named import vec3
from treadle.types.scalars import float32
from treadle.types.structs import struct

FAR = 1e18
"""A distance that stands for any greater one, and whose square is finite."""
FLATTEST, THINNEST = 1e-24, 1e-14
"""A ray that is parallel to a face of a box gets this slope and this radius, which keep it inside for 1e10 units."""


@struct
class Beam:
    """A ray with a square cross-section. Lengths along it are measured on the axis along which it runs most."""

    start: vec3
    steepness: vec3
    """The length along it that goes with one unit on each axis."""
    margin: vec3
    """Its radius, as a length along it for each axis."""
    speed: float32
    """The length of its direction."""


@helper
def greater(a: float32, b: float32) -> float32:
    """Unlike `max`, this need not care for NaN, and is one instruction."""
    return either(a > b, a, b)


@helper
def lesser(a: float32, b: float32) -> float32:
    return either(a < b, a, b)


@helper
def beam_along(start: vec3, direction: vec3, radius: float32) -> Beam:
    speed = max(abs(direction))
    slopes = direction / speed if speed > 0.0 else vec3()
    steepness = vec3([copysign(1.0 / max(abs(slope), FLATTEST), slope) for slope in slopes])
    # Slightly wider than asked, so that a beam which only grazes a box along its whole length hits it.
    return Beam(start, steepness, abs(steepness) * (clamp(radius, 0.0, 1e13) * 1.0000002 + THINNEST), speed)


@helper
def beam_intersects(beam: Beam, reach: float32, box: Box) -> tuple[bool, float32]:
    """Whether a beam hits a box within a length `reach`, and where it enters."""
    entries, exits = vec3(), vec3()
    for axis in (0, 1, 2):
        steepness, lower, upper = beam.steepness[axis], box.lower[axis], box.upper[axis]
        entries[axis] = (either(steepness < 0.0, upper, lower) - beam.start[axis]) * steepness - beam.margin[axis]
        exits[axis] = (either(steepness < 0.0, lower, upper) - beam.start[axis]) * steepness + beam.margin[axis]
    entry = greater(greater(entries[0], entries[1]), entries[2])
    return greater(0.0, entry) <= lesser(lesser(reach, exits[0]), lesser(exits[1], exits[2])), entry


@helper
def squared_gap(point: vec3, box: Box) -> float32:
    """The squared distance to the nearest point of a box."""
    return length_sq(vec3([greater(0.0, greater(a - x, x - b)) for x, a, b in zip(point, box.lower, box.upper)]))


@helper
def about_axis(offset: vec3, axis: vec3) -> tuple[float32, float32]:
    """The parts of a vector along a unit vector and across it."""
    height = dot(offset, axis)
    return height, sqrt(length_sq(offset - axis * height))


@helper
def squared_gap_to_coin(point: vec3, box: Box, coin: Coin) -> float32:
    height, aside = about_axis(point - centre_of(box), coin.normal)
    above, beside = greater(0.0, greater(coin.low - height, height - coin.high)), greater(0.0, aside - coin.radius)
    return above * above + beside * beside


@helper
def furthest_corner(point: vec3, box: Box) -> vec3:
    """How far away it is along each axis."""
    return vec3([greater(x - a, b - x) for x, a, b in zip(point, box.lower, box.upper)])


@helper
def overlap(a: Box, b: Box) -> bool:
    x, y, z = [(a.lower[axis] <= b.upper[axis]) & (b.lower[axis] <= a.upper[axis]) for axis in (0, 1, 2)]
    return x & y & z


@helper
def union(a: Box, b: Box) -> Box:
    lower = vec3([lesser(x, y) for x, y in zip(a.lower, b.lower)])
    return Box(lower, vec3([greater(x, y) for x, y in zip(a.upper, b.upper)]))


@helper
def centre_of(box: Box) -> vec3:
    return 0.5 * box.lower + 0.5 * box.upper
