"""Soft-body locomotion: a jelly on three legs learns to run, through a material point method (MLS-MPM).

The particles are an array of structs that each step updates in place, and all steps share one grid.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import treadle as wp
from treadle.optim import Adam

GRID, DX = (192, 32), 1 / 64
STEPS, DT = 700, 0.0018
FLOOR, FRICTION = 3, 1.0
"""Grid nodes below this row are ground."""
STIFFNESS, VISCOSITY, GRAVITY = 10.0, 0.02, 9.8
STRENGTH, FREQUENCY = 6.0, 20.0
LEGS, PITCH, GAP, LEG_HEIGHT, HEIGHT = 3, 20, 10, 10, 18
"""The body's measures, in particles."""
PASSIVE = -1


@wp.struct
class Particle:
    x: wp.vec2
    v: wp.vec2
    strain: wp.mat22
    """The deformation gradient, less the identity."""
    shear: wp.mat22
    """The gradient of the velocity."""
    muscle: int


@wp.func
def stencil(x: wp.vec2, i: int, j: int):
    """One of the 3x3 nodes around a position, with its offset from there and its weight."""
    node = wp.vec2i(int(x[0] / DX - 0.5) + i, int(x[1] / DX - 0.5) + j)
    offset = wp.vec2(float(node[0]), float(node[1])) - x / DX
    return node, offset * DX, spline(offset[0], i) * spline(offset[1], j)


@wp.func
def spline(distance: float, k: int):
    return 0.75 - distance * distance if k == 1 else 0.5 * (1.5 - wp.abs(distance)) ** 2.0


@wp.func
def contraction(gait: wp.vec3, time: float):
    return wp.tanh(wp.dot(gait, wp.vec3(wp.sin(FREQUENCY * time), wp.cos(FREQUENCY * time), 1.0)))


@wp.kernel
def to_grid(particles: wp.array[Particle], gaits: wp.array[wp.vec3], time: float, grid: wp.array2d[wp.vec3]):
    """Spread momentum and mass, which are the three components of a node."""
    p = particles[wp.tid()]
    identity = wp.identity(2, dtype=float)
    f = identity + p.strain
    turn = wp.normalize(wp.vec2(f[0, 0] + f[1, 1], f[1, 0] - f[0, 1]))
    rotation, volume = wp.mat22(turn[0], -turn[1], turn[1], turn[0]), wp.determinant(f)
    stress = STIFFNESS * (2.0 * (f - rotation) @ wp.transpose(f) + (volume - 1.0) * volume * identity)
    stress += VISCOSITY * (p.shear + wp.transpose(p.shear))
    if p.muscle != PASSIVE:
        fibre = f @ wp.vec2(0.0, 1.0)
        stress += STRENGTH * contraction(gaits[p.muscle], time) * wp.outer(fibre, fibre)
    affine = p.shear - 4.0 * DT / (DX * DX) * stress
    for i in range(3):
        for j in range(3):
            node, offset, weight = stencil(p.x, i, j)
            momentum = p.v + affine @ offset
            wp.atomic_add(grid, node[0], node[1], weight * wp.vec3(momentum[0], momentum[1], 1.0))


@wp.func
def node_velocity(node: wp.vec3, row: int):
    v = wp.vec2(node[0], node[1]) / (node[2] + 1e-10) - wp.vec2(0.0, DT * GRAVITY)
    if (
        row < FLOOR and v[1] < 0.0
    ):  # Coulomb friction is continuous in `v`. A floor that simply sticks hides its effect.
        return wp.vec2(v[0] - wp.clamp(v[0], FRICTION * v[1], -FRICTION * v[1]), 0.0)
    return v


@wp.kernel
def from_grid(grid: wp.array2d[wp.vec3], particles: wp.array[Particle]):
    p = particles[wp.tid()]
    p.v, p.shear = wp.vec2(), wp.mat22()
    for i in range(3):
        for j in range(3):
            node, offset, weight = stencil(p.x, i, j)
            v = weight * node_velocity(grid[node[0], node[1]], node[1])
            p.v += v
            p.shear += 4.0 / (DX * DX) * wp.outer(v, offset)
    p.x += DT * p.v
    p.strain += DT * (p.shear + p.shear @ p.strain)
    particles[wp.tid()] = p


@wp.kernel
def distance_left(particles: wp.array[Particle], goal: float, loss: wp.array[float]):
    wp.atomic_add(loss, 0, (goal - particles[wp.tid()].x[0]) / float(particles.shape[0]))


def make_body():
    """A back on legs. The front and the rear half of each leg are a muscle each."""
    body = []
    for column, row in np.ndindex(LEGS * PITCH - GAP, HEIGHT):
        (leg, across), is_low = divmod(column, PITCH), row < LEG_HEIGHT
        if not is_low or across < PITCH - GAP:
            particle = Particle()
            particle.x = wp.vec2(0.15 + (column + 0.5) * DX / 2, (FLOOR + (row + 0.5) / 2) * DX)
            particle.muscle = 2 * leg + 2 * across // (PITCH - GAP) if is_low else PASSIVE
            body.append(particle)
    return wp.array(body, dtype=Particle)


def simulate(body: wp.array, gaits: wp.array, steps: int = STEPS, frames: list | None = None):
    """Return how far from the end of the grid the body stops. `frames` gets its positions on the way."""
    particles, grid = wp.clone(body, requires_grad=True), wp.zeros(GRID, dtype=wp.vec3, requires_grad=True)
    for step in range(steps):
        grid.zero_()
        wp.launch(to_grid, len(body), [particles, gaits, step * DT, grid])
        wp.launch(from_grid, len(body), [grid, particles])
        if frames is not None:
            frames.append(particles.numpy()["x"].copy())
    loss = wp.zeros(1, requires_grad=True)
    wp.launch(distance_left, len(body), [particles, GRID[0] * DX, loss])
    return loss


def draw(path: str, body: wp.array, gaits: wp.array, losses: list[float]):
    frames, muscle = [], body.numpy()["muscle"]
    simulate(body, gaits, 4 * STEPS, frames)
    figure = Figure(figsize=(11, 2.3), layout="constrained")
    run, curve = figure.subplots(1, 2, width_ratios=[4, 1])
    centres = np.mean(frames, axis=1)
    run.plot(*centres.T, ":", color="0.3", zorder=2)
    for step in np.abs(
        centres[:, :1] - np.linspace(centres[0, 0], centres[-1, 0], 1 + int(np.ptp(centres[:, 0]) / 0.45))
    ).argmin(axis=0):
        phase = FREQUENCY * step * DT
        effort = np.append(np.tanh(gaits.numpy() @ [np.sin(phase), np.cos(phase), 1]), 0)[muscle]
        run.scatter(*frames[step].T, c=effort, s=10, cmap="coolwarm", vmin=-1, vmax=1, linewidths=0)
        run.text(centres[step, 0], 0.32, f"{step * DT:.1f} s", horizontalalignment="center")
    run.axhspan(0, (FLOOR - 0.5) * DX, color="0.45")
    run.set(
        aspect="equal",
        ylim=(0, 0.38),
        yticks=[],
        title="The gait, run four times as long as in training. Red pulls, blue pushes",
    )
    curve.plot(losses)
    curve.set(title="Distance left", xlabel="iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=25)
    parser.add_argument("--output", default="mpm_locomotion.png")
    options = parser.parse_args()

    body, losses = make_body(), []
    gaits = wp.array(np.random.default_rng(0).normal(0, 0.1, (2 * LEGS, 3)), dtype=wp.vec3, requires_grad=True)
    optimiser = Adam([gaits], lr=0.1, betas=(0.7, 0.95))
    for _ in (progress := trange(options.iterations)):
        with wp.Tape() as tape:
            loss = simulate(body, gaits)
        tape.backward(loss)
        optimiser.step([gaits.grad])
        tape.reset()
        losses.append(loss.numpy().item())
        progress.set_postfix(loss=losses[-1])
    draw(options.output, body, gaits, losses)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Wrote {options.output}")


if __name__ == "__main__":
    main()
