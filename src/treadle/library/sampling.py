"""Random points in simple shapes, and draws from a table of probabilities."""

import math

from treadle.library.definitions import helper
from treadle.library.random import State, randf
from treadle.library.scalar_math import cbrt, cos, sin, sqrt
from treadle.library.searching import lower_bound
from treadle.types.arrays import array_type
from treadle.types.functions import builtin
from treadle.types.named import vec2, vec3
from treadle.types.scalars import float32, int32


@builtin
def sample_cdf(state: State, cdf: array_type(float32, 1)) -> int32:
    """Draw an index, given the running sums of the indices' probabilities, which end at 1."""
    return lower_bound(cdf, randf(state))


@builtin
def sample_triangle(state: State) -> vec2:
    """Draw a point of a triangle uniformly, and return its first two barycentric coordinates."""
    reach = sqrt(randf(state))
    return vec2(1.0 - reach, randf(state) * reach)


@builtin
def sample_unit_ring(state: State) -> vec2:
    """Draw a point on the unit circle uniformly."""
    angle = math.tau * randf(state)
    return vec2(cos(angle), sin(angle))


@builtin
def sample_unit_disk(state: State) -> vec2:
    """Draw a point within the unit circle uniformly."""
    return sqrt(randf(state)) * sample_unit_ring(state)


@helper
def sample_at_height(state: State, z: float32) -> vec3:
    return vec3(sqrt((1.0 - z) * (1.0 + z)) * sample_unit_ring(state), z)


@builtin
def sample_unit_sphere_surface(state: State) -> vec3:
    """Draw a point on the unit sphere uniformly."""
    z = 1.0 - 2.0 * randf(state)
    return sample_at_height(state, z)


@builtin
def sample_unit_sphere(state: State) -> vec3:
    """Draw a point within the unit sphere uniformly."""
    return sample_unit_sphere_surface(state) * cbrt(randf(state))


@builtin
def sample_unit_hemisphere_surface(state: State) -> vec3:
    """Draw a point on the half of the unit sphere with ``z >= 0`` uniformly."""
    z = 1.0 - randf(state)
    return sample_at_height(state, z)


@builtin
def sample_unit_hemisphere(state: State) -> vec3:
    """Draw a point within the half of the unit sphere with ``z >= 0`` uniformly."""
    return sample_unit_hemisphere_surface(state) * cbrt(randf(state))


@builtin
def sample_unit_square(state: State) -> vec2:
    """Draw a point uniformly, with each coordinate in [-0.5, 0.5)."""
    return vec2(randf(state) - 0.5, randf(state) - 0.5)


@builtin
def sample_unit_cube(state: State) -> vec3:
    """Draw a point uniformly, with each coordinate in [-0.5, 0.5)."""
    return vec3(randf(state) - 0.5, randf(state) - 0.5, randf(state) - 0.5)
