"""Find the stiffest cantilever for its weight, by gradients through the minimum of its elastic energy."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from tqdm import tqdm

import treadle as wp

LENGTH, HEIGHT, FILL = 96, 32, 0.4
RADIUS, POISSON = 2, 0.3
GAUSS = wp.float64(0.5 - 0.5 / 3**0.5), wp.float64(0.5 + 0.5 / 3**0.5)
Cells = wp.array2d[wp.float64]


@wp.kernel
def blur(design: Cells, density: Cells):
    """It keeps the design from turning into a chequerboard."""
    i, j = wp.tid()
    total, weights = wp.float64(0.0), wp.float64(0.0)
    for k in range(max(i - RADIUS, 0), min(i + RADIUS + 1, LENGTH)):
        for m in range(max(j - RADIUS, 0), min(j + RADIUS + 1, HEIGHT)):
            weight = max(wp.float64(RADIUS) - wp.length(wp.vec2d(wp.float64(k - i), wp.float64(m - j))), 0.0)
            total += weight * design[k, m]
            weights += weight
    density[i, j] = total / weights


@wp.kernel
def elasticity(u: wp.array2d[wp.vec2d], density: Cells, total: wp.array[wp.float64]):
    """Bilinear squares in plane stress. The cube makes half-filled cells a bad bargain."""
    i, j = wp.tid()
    a, b, c, d = u[i, j], u[i + 1, j], u[i, j + 1], u[i + 1, j + 1]
    energy = wp.float64(0.0)
    for s in GAUSS:
        for t in GAUSS:
            slope = wp.matrix_from_cols((b - a) * (1.0 - t) + (d - c) * t, (c - a) * (1.0 - s) + (d - b) * s)
            strain = 0.5 * (slope + wp.transpose(slope))
            energy += (1 - POISSON) * wp.ddot(strain, strain) + POISSON * wp.trace(strain) ** 2.0
    total[0] += (1e-6 + density[i, j] ** 3.0) * energy / (8 * (1 - POISSON**2))


def blurred(design):
    density = wp.empty_like(design)
    wp.launch(blur, design.shape, [design, density])
    return density


def tip_height(u):
    return u.view(wp.float64)[LENGTH, HEIGHT // 2, 1:]


def sag(design):
    """How far a unit load pushes the tip down. The left edge is in a wall."""
    density, u = blurred(design), wp.zeros((LENGTH + 1, HEIGHT + 1), dtype=wp.vec2d)

    def energy(u):
        total = wp.zeros(1, dtype=wp.float64)
        wp.launch(elasticity, density.shape, [u, density, total])
        return total + tip_height(u)

    wp.optim.minimize(energy, u, fixed=np.indices(u.shape)[0] == 0, tolerance=1e-6)
    return -tip_height(u)


def improved(design, gradient):
    """The optimality criterion: move material to where it does the most, at the price that keeps its amount."""

    def at(log_price):
        wanted = design * np.sqrt(np.maximum(-gradient, 0) / np.exp(log_price))
        return np.clip(wanted, design - 0.2, design + 0.2).clip(1e-3, 1)

    return at(scipy.optimize.brentq(lambda log_price: at(log_price).mean() - FILL, -30, 30))


def draw(design, losses, path):
    figure, (left, right) = plt.subplots(1, 2, width_ratios=[2.6, 1], figsize=(11, 3), layout="constrained")
    left.imshow(blurred(wp.array(design)).numpy().T, cmap="Greys", origin="lower", interpolation="bicubic")
    tip = LENGTH - 0.5, HEIGHT / 2 - 0.5
    left.annotate("", (tip[0], tip[1] - 10), tip, arrowprops={"color": "tab:red"}, annotation_clip=False)
    left.axvline(-0.5, color="tab:blue", linewidth=8)
    left.set(title=f"A wall, a load, and {FILL:.0%} of the material")
    left.set_axis_off()
    right.semilogy(losses)
    right.set(title="Sag", xlabel="iteration")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--output", default="topology.png")
    options = parser.parse_args()

    design, losses = np.full((LENGTH, HEIGHT), FILL), []
    for _ in (progress := tqdm(range(options.iterations), unit="step")):
        loss, gradient = wp.value_and_grad(sag)(wp.array(design))
        design = improved(design, gradient.numpy())
        losses.append(loss.item())
        progress.set_postfix(sag=f"{losses[-1]:.4g}", refresh=False)
    draw(design, losses, options.output)
    print(f"The sag went from {losses[0]:.4g} to {losses[-1]:.4g}")


if __name__ == "__main__":
    main()
