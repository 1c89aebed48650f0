"""`taichi.math`: the types and the functions of shading languages, and complex numbers as vectors of two."""

from __future__ import annotations

from math import e, inf, nan, pi  # noqa: F401
from typing import Any

from treadle.taichi.functions import (  # noqa: F401
    acos,
    asin,
    atan2,
    bit_shr,
    cast,
    ceil,
    cos,
    exp,
    floor,
    log,
    log2,
    max,
    min,
    pow,
    round,
    select,
    sin,
    sqrt,
    tan,
    tanh,
    zero,
)
from treadle.taichi.matrices import Matrix, Vector, componentwise
from treadle.taichi.settings import UNSIGNED_DEFAULT
from treadle.taichi.symbols import lift
from treadle.taichi.types import matrix, vector

vec2, vec3, vec4 = (vector(n, float) for n in (2, 3, 4))
ivec2, ivec3, ivec4 = (vector(n, int) for n in (2, 3, 4))
uvec2, uvec3, uvec4 = (vector(n, UNSIGNED_DEFAULT) for n in (2, 3, 4))
mat2, mat3, mat4 = (matrix(n, n, float) for n in (2, 3, 4))

dot, cross, length, normalize = Matrix.dot, Matrix.cross, Matrix.norm, Matrix.normalized
determinant, inverse, rotation2d = Matrix.determinant, Matrix.inverse, Matrix.rotation2d


def mix(x: Any, y: Any, a: Any) -> Any:
    return x * (1.0 - a) + y * a


def clamp(x: Any, xmin: Any, xmax: Any) -> Any:
    return max(xmin, min(xmax, x))


def step(edge: Any, x: Any) -> Any:
    return cast(x >= edge, float)


def smoothstep(edge0: Any, edge1: Any, x: Any) -> Any:
    t = clamp((x - edge0) / (edge1 - edge0), 0.0, 1.0)
    return t * t * (3.0 - 2.0 * t)


def sign(x: Any) -> Any:
    """Return -1.0, 0.0 or 1.0."""
    return cast(x > 0, float) - cast(x < 0, float)


def fract(x: Any) -> Any:
    return x - floor(x)


def mod(x: Any, y: Any) -> Any:
    return x - y * floor(x / y)


def degrees(x: Any) -> Any:
    return x * 180 / pi


def radians(x: Any) -> Any:
    return x * pi / 180


def isnan(x: Any) -> Any:
    return x != x


def isinf(x: Any) -> Any:
    return abs(x) == inf


def popcnt(x: Any) -> Any:
    """Count the bits that are set."""
    return componentwise(lambda n: sum(((n >> k) & 1 for k in range(lift(n).type.bits)), zero(n)), x)


def clz(x: Any) -> Any:
    """Count the zeros above the highest bit that is set."""
    return componentwise(lambda n: sum((bit_shr(n, k) == 0 for k in range(lift(n).type.bits)), zero(n)), x)


def distance(x: Any, y: Any) -> Any:
    return length(x - y)


def reflect(x: Any, n: Any) -> Any:
    return x - 2.0 * dot(x, n) * n


def refract(x: Any, n: Any, eta: Any) -> Any:
    """Return zeros where the reflection is total."""
    cosine = dot(x, n)
    squared = 1.0 - eta * eta * (1.0 - cosine * cosine)
    return select(squared >= 0.0, eta * x - (eta * cosine + sqrt(squared)) * n, 0.0)


def vdir(ang: Any) -> Any:
    return Vector([cos(ang), sin(ang)])


def eye(n: int) -> Any:
    return Matrix.identity(float, n)


def translate(dx: Any, dy: Any, dz: Any) -> Any:
    return mat4([1, 0, 0, dx], [0, 1, 0, dy], [0, 0, 1, dz], [0, 0, 0, 1])


def scale(sx: Any, sy: Any, sz: Any) -> Any:
    return mat4([sx, 0, 0, 0], [0, sy, 0, 0], [0, 0, sz, 0], [0, 0, 0, 1])


def rot_by_axis(axis: Any, ang: Any) -> Any:
    """Return the 4x4 matrix that turns row vectors about an axis."""
    x, y, z = unit = normalize(axis)
    skew = mat3([0, z, -y], [-z, 0, x], [y, -x, 0])
    turn = cos(ang) * eye(3) + sin(ang) * skew + (1 - cos(ang)) * unit.outer_product(unit)
    return mat4(*([*row, 0] for row in turn), [0, 0, 0, 1])


def rot_yaw_pitch_roll(yaw: Any, pitch: Any, roll: Any) -> Any:
    """Return the 4x4 matrix that turns row vectors about z by `roll`, about x by `pitch`, and about y by `yaw`."""
    return rot_by_axis(vec3(0, 0, 1), roll) @ rot_by_axis(vec3(1, 0, 0), pitch) @ rot_by_axis(vec3(0, 1, 0), yaw)


def rotation3d(ang_x: Any, ang_y: Any, ang_z: Any) -> Any:
    return rot_yaw_pitch_roll(ang_z, ang_x, ang_y)


def cconj(z: Any) -> Any:
    return Vector([z[0], -z[1]])


def cmul(z1: Any, z2: Any) -> Any:
    return Vector([z1[0] * z2[0] - z1[1] * z2[1], z1[0] * z2[1] + z1[1] * z2[0]])


def cinv(z: Any) -> Any:
    return cconj(z) / dot(z, z)


def cdiv(z1: Any, z2: Any) -> Any:
    return cmul(z1, cconj(z2)) / dot(z2, z2)


def cexp(z: Any) -> Any:
    return exp(z[0]) * vdir(z[1])


def clog(z: Any) -> Any:
    return Vector([0.5 * log(dot(z, z)), atan2(z[1], z[0])])


def cpow(z: Any, n: Any) -> Any:
    return select(z.any(), length(z) ** n * vdir(n * atan2(z[1], z[0])), 0.0)


def csqrt(z: Any) -> Any:
    return cpow(z, 0.5)


_HELPERS = "Any Matrix UNSIGNED_DEFAULT Vector annotations bit_shr cast componentwise lift matrix select vector zero"
__all__ = [name for name in dir() if name[0] != "_" and name not in _HELPERS.split()]

each = componentwise  # Released programs may use this name.
