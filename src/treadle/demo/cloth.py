"""A cloth of masses and springs, thrown through a crosswind at a ball half sunk in the floor."""

import treadle as wp

SIDE = 16
"""Particles along each edge. Each has unit mass."""
WIDTH = 1.2
SPACING = WIDTH / (SIDE - 1)
STEPS, DT = 250, 0.005

START = wp.vec3(0.0, 0.0, 1.0)
BALL = wp.vec3(2.6, 0.0, 0.0)
RADIUS = 0.4
GRAVITY, WIND = wp.vec3(0.0, 0.0, -9.8), wp.vec3(0.0, 1.5, 0.0)
STIFFNESS, DAMPING, DRAG = 4000.0, 12.0, 1.2
HARDNESS, FRICTION = 8000.0, 3000.0


@wp.func
def from_centre(i: int, j: int):
    """Where a particle lies when the cloth is flat."""
    return wp.vec3(float(i) * SPACING - 0.5 * WIDTH, float(j) * SPACING - 0.5 * WIDTH, 0.0)


@wp.kernel
def let_go(throw: wp.array[wp.vec3], x: wp.array2d[wp.vec3], v: wp.array2d[wp.vec3]):
    i, j = wp.tid()
    velocity, spin = throw[0], throw[1]
    x[i, j] = START + from_centre(i, j)
    v[i, j] = velocity + wp.cross(spin, from_centre(i, j))


@wp.func
def contact(depth: float, normal: wp.vec3, velocity: wp.vec3):
    if depth <= 0.0:
        return wp.vec3()
    return HARDNESS * depth * normal - wp.min(FRICTION * depth, 60.0) * velocity


@wp.kernel
def find_forces(x: wp.array2d[wp.vec3], v: wp.array2d[wp.vec3], force: wp.array2d[wp.vec3]):
    i, j = wp.tid()
    here, velocity = x[i, j], v[i, j]
    total = GRAVITY + DRAG * (WIND - velocity)
    for di in range(-1, 2):
        for dj in range(-1, 2):
            if (di != 0 or dj != 0) and 0 <= i + di < SIDE and 0 <= j + dj < SIDE:
                spring = x[i + di, j + dj] - here
                direction = wp.normalize(spring)
                stretch = wp.length(spring) - SPACING * wp.sqrt(float(di * di + dj * dj))
                total += STIFFNESS * stretch * direction + DAMPING * (v[i + di, j + dj] - velocity)
    total += contact(-here.z, wp.vec3(0.0, 0.0, 1.0), velocity)
    total += contact(RADIUS - wp.length(here - BALL), wp.normalize(here - BALL), velocity)
    force[i, j] = total


@wp.kernel
def advance(force: wp.array2d[wp.vec3], x: wp.array2d[wp.vec3], v: wp.array2d[wp.vec3]):
    i, j = wp.tid()
    v[i, j] += DT * force[i, j]
    x[i, j] += DT * v[i, j]


@wp.kernel
def measure_miss(x: wp.array2d[wp.vec3], loss: wp.array[float]):
    """The mean squared distance from a cloth that is draped evenly over the ball."""
    i, j = wp.tid()
    place = 0.85 * from_centre(i, j)
    place.z = wp.sqrt(wp.max(RADIUS * RADIUS - wp.length_sq(place), 0.0))
    wp.atomic_add(loss, 0, wp.length_sq(x[i, j] - (BALL + place)) / float(SIDE * SIDE))
