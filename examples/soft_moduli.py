"""Find a soft ball's two moduli from how it bounces, through implicit time steps with contact."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from matplotlib.collections import PolyCollection
from scipy.spatial import Delaunay
from tqdm import tqdm

import treadle as wp

STEPS, DT, GRAVITY = 24, 0.02, 9.8
VELOCITY = (3.0, -3.0)
REACH, BARRIER = 0.02, 2000.0
TRUTH, GUESS = (25.0, 120.0), (90.0, 30.0)
Doubles = wp.array[wp.float64]
Points = wp.array[wp.vec2d]


@wp.kernel
def elasticity(x: Points, corners: wp.array[wp.vec3i], rest: wp.array[wp.mat22d], log_moduli: Doubles, total: Doubles):
    """A neo-Hookean solid. Its energy is NaN once a triangle is inside out, and so no step goes there."""
    e = wp.tid()
    a, b, c = corners[e]
    f = wp.matrix_from_cols(x[b] - x[a], x[c] - x[a]) @ wp.inverse(rest[e])
    swell = wp.log(wp.determinant(f))
    density = wp.exp(log_moduli[0]) * (0.5 * wp.ddot(f, f) - 1.0 - swell) + 0.5 * wp.exp(log_moduli[1]) * swell * swell
    total[0] += 0.5 * wp.determinant(rest[e]) * density


@wp.kernel
def inertia_and_floor(x: Points, before: Points, earlier: Points, mass: Doubles, total: Doubles):
    """With these terms, the minimum is a step of backward Euler."""
    i = wp.tid()
    height = x[i].y
    total[0] += mass[i] * (0.5 * wp.length_sq(x[i] - 2.0 * before[i] + earlier[i]) / DT**2 + GRAVITY * height)
    if height < REACH:
        total[0] -= BARRIER * (height - REACH) ** 2.0 * wp.log(height / REACH)


@wp.kernel
def add_misfit(x: Points, seen: Points, loss: Doubles):
    i = wp.tid()
    loss[0] += wp.length_sq(x[i] - seen[i])


class Ball:
    def __init__(self):
        rings = [r / 10 * np.exp(2j * np.pi * np.arange(n := 6 * r or 1) / n) for r in range(6)]
        around = np.concatenate(rings)
        self.start = np.stack([around.real, around.imag + 0.65], axis=1)
        self.triangles = Delaunay(self.start).simplices
        edges = (self.start[self.triangles[:, 1:]] - self.start[self.triangles[:, :1]]).transpose(0, 2, 1)
        self.mesh = wp.array(self.triangles, dtype=wp.vec3i), wp.array(edges, dtype=wp.mat22d)
        self.mass = wp.array(np.bincount(self.triangles.ravel(), np.repeat(np.linalg.det(edges) / 6, 3)))

    def step(self, before, earlier, log_moduli):
        def energy(x):
            total = wp.zeros(1, dtype=wp.float64)
            wp.launch(elasticity, len(self.triangles), [x, *self.mesh, log_moduli, total])
            wp.launch(inertia_and_floor, len(x), [x, before, earlier, self.mass, total])
            return total

        x = wp.clone(before)
        wp.optim.minimize(energy, x, tolerance=1e-7)
        return x

    def motion(self, log_moduli):
        frames = [wp.array(self.start - DT * np.array(VELOCITY) * k, dtype=wp.vec2d) for k in (1, 0)]
        for _ in range(STEPS):
            frames.append(self.step(frames[-1], frames[-2], log_moduli))
        return frames[1:]

    def misfit(self, log_moduli, film):
        loss = wp.zeros(1, dtype=wp.float64)
        for x, seen in zip(self.motion(log_moduli), film):
            wp.launch(add_misfit, len(x), [x, seen, loss])
        return loss


def draw(ball, film, history, path):
    figure, panels = plt.subplot_mosaic("AC;BC", width_ratios=[2, 1], figsize=(11, 5), layout="constrained")
    for axes, log_moduli, title in [(panels["A"], history[0], "The guess"), (panels["B"], history[-1], "Found")]:
        frames = ball.motion(wp.array(log_moduli))
        for k, t in enumerate(range(0, STEPS + 1, 6)):
            x, seen = (each[t].numpy() + np.array([0.9 * k, 0]) for each in (frames, film))
            axes.add_collection(PolyCollection(seen[ball.triangles], color="0.85"))
            axes.triplot(*x.T, ball.triangles, color="tab:blue", linewidth=0.6)
        axes.axhline(0, color="black")
        axes.set(title=f"{title}, over the film in grey", aspect="equal", ylim=(-0.05, 1.7), xticks=[], yticks=[])
    for values, truth, name in zip(np.exp(history).T, TRUTH, ["shear modulus", "Lamé's first parameter"]):
        [line] = panels["C"].plot(values, marker="o", label=name)
        panels["C"].axhline(truth, color=line.get_color(), linestyle=":")
    panels["C"].set(title="The moduli, and the true ones", xlabel="iteration")
    panels["C"].legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=12, help="the most steps of L-BFGS to take")
    parser.add_argument("--output", default="soft_moduli.png")
    options = parser.parse_args()

    ball = Ball()
    film = ball.motion(wp.array(np.log(TRUTH)))
    history, losses = [np.log(GUESS)], []

    def loss_and_gradient(guess):
        loss, gradient = wp.value_and_grad(ball.misfit)(wp.array(guess), film)
        losses.append(loss.item())
        return loss.item(), gradient.numpy()

    with tqdm(total=options.iterations, unit="step") as progress:

        def note(guess):
            history.append(guess.copy())
            progress.set_postfix(loss=f"{losses[-1]:.3g}", refresh=False)
            progress.update()

        limits = {"maxiter": options.iterations}
        scipy.optimize.minimize(loss_and_gradient, history[0], (), "L-BFGS-B", True, callback=note, options=limits)
    draw(ball, film, history, options.output)
    print(f"The loss went from {losses[0]:.4g} to {min(losses):.4g}")
    print(f"The moduli are {np.exp(history[-1]).round(2)}, and the true ones {np.array(TRUTH)}")


if __name__ == "__main__":
    main()
