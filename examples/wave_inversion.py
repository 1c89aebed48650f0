"""Wave inversion: find the speed of sound inside a body from pulses that are sent and heard on a ring around it.

The wave equation is stepped in place on two arrays, and the tape keeps what the gradient needs of them.
"""

import argparse
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import treadle as wp
from treadle.optim import Adam

SIDE, SHOTS, RECEIVERS, STEPS = 96, 9, 72, 220
RING = 36.0
"""Lengths are in cells, and times in steps."""
WATER, PERIOD = 0.5, 24.0
"""The speed around the body, and the length of a pulse."""
ALL_ROWS = slice(0, SIDE)


@wp.kernel
def advance(
    speed: wp.array2d[float],
    damping: wp.array2d[float],
    source: wp.array3d[float],
    pulse: float,
    now: wp.array3d[float],
    other: wp.array3d[float],
):
    """Replace the previous pressure, in `other`, with the next. The pressures have a border of one cell."""
    shot, i, j = wp.tid()
    centre, loss = now[shot, i + 1, j + 1], damping[i, j]
    around = now[shot, i, j + 1] + now[shot, i + 2, j + 1] + now[shot, i + 1, j] + now[shot, i + 1, j + 2]
    change = speed[i, j] * speed[i, j] * (around - 4.0 * centre) + pulse * source[shot, i, j]
    other[shot, i + 1, j + 1] = (2.0 * centre + change - (1.0 - loss) * other[shot, i + 1, j + 1]) / (1.0 + loss)


@wp.kernel
def listen(pressure: wp.array3d[float], cells: wp.array[wp.vec2i], step: int, traces: wp.array3d[float]):
    shot, k = wp.tid()
    traces[step, shot, k] = pressure[shot, cells[k][0] + 1, cells[k][1] + 1]


@wp.kernel
def compare(traces: wp.array3d[float], observed: wp.array3d[float], loss: wp.array[float]):
    step, shot, k = wp.tid()
    wp.atomic_add(loss, 0, (traces[step, shot, k] - observed[step, shot, k]) ** 2.0)


def on_ring(count: int):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return (SIDE - 1) / 2 + RING * np.stack([np.sin(angles), np.cos(angles)], axis=1)


def hidden_body():
    y, x = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
    speed = np.full((SIDE, SIDE), WATER)
    for row, column, radius, change in [(0, 0, 26, 0.02), (-9, -10, 8, 0.04), (-6, 12, 5, -0.06), (13, 1, 3.5, 0.04)]:
        speed[np.hypot(y - row, x - column) < radius] += change
    return speed


class Survey:
    """The experiment on some rows of the grid. `exchange` fills a pressure's border from the other rows."""

    def __init__(self, rows: slice = ALL_ROWS, exchange: Callable[[wp.array], None] = lambda pressure: None):
        self.rows, self.exchange = rows, exchange
        y, x = np.mgrid[rows, :SIDE]
        outside = np.hypot(y - (SIDE - 1) / 2, x - (SIDE - 1) / 2) - RING - 2
        self.damping = wp.array(0.2 * np.clip(outside / 10, 0, 1) ** 2, dtype=float)
        self.source = wp.array(np.array([np.exp(-((y - a) ** 2 + (x - b) ** 2)) for a, b in on_ring(SHOTS)]), float)
        cells = np.rint(on_ring(RECEIVERS)).astype(int)
        self.cells = wp.array(
            cells[(rows.start <= cells[:, 0]) & (cells[:, 0] < rows.stop)] - [rows.start, 0], wp.vec2i
        )
        self.observed = self.traces(wp.array(hidden_body(), dtype=float))

    def traces(self, speed: wp.array):
        """What each receiver hears of each shot."""
        speed = speed[self.rows]
        now, other = (wp.zeros((SHOTS, len(speed) + 2, SIDE + 2), requires_grad=True) for _ in range(2))
        traces = wp.zeros((STEPS, SHOTS, len(self.cells)), requires_grad=True)
        for step in range(STEPS):
            phase = (np.pi * (step / PERIOD - 1.0)) ** 2
            pulse = (1 - 2 * phase) * np.exp(-phase)
            wp.launch(advance, self.source.shape, [speed, self.damping, self.source, pulse, now, other])
            now, other = other, now
            self.exchange(now)
            wp.launch(listen, (SHOTS, len(self.cells)), [now, self.cells, step, traces])
        return traces

    def misfit(self, speed: wp.array):
        loss = wp.zeros(1, requires_grad=True)
        wp.launch(compare, self.observed.shape, [self.traces(speed), self.observed, loss])
        return loss


def first_guess():
    """Water everywhere, and the optimiser that will improve on that."""
    speed = wp.full((SIDE, SIDE), WATER, dtype=float, requires_grad=True)
    # A large `eps` keeps cells that the waves say little about from moving as fast as the rest.
    return speed, Adam([speed], lr=0.012, betas=(0.8, 0.99), eps=10.0)


def report(path: str, speed: wp.array, losses: list[float]):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    truth, found, curve = figure.subplots(1, 3)
    for axes, title, image in ((truth, "Hidden body", hidden_body()), (found, "Recovered", speed.numpy())):
        axes.imshow(image, cmap="RdBu_r", vmin=WATER - 0.07, vmax=WATER + 0.07)
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(found.images[0], label="speed (cells per step)")
    truth.plot(*on_ring(RECEIVERS).T[::-1], ".", color="0.4", markersize=3)
    truth.plot(*on_ring(SHOTS).T[::-1], "*", color="tab:orange", markersize=10)
    curve.semilogy(losses)
    curve.set(title="Misfit of the traces", xlabel="iteration")
    figure.savefig(path)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Wrote {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--output", default="wave_inversion.png")
    options = parser.parse_args()

    survey, (speed, optimiser), losses = Survey(), first_guess(), []
    for _ in (progress := trange(options.iterations)):
        with wp.Tape() as tape:
            loss = survey.misfit(speed)
        tape.backward(loss)
        optimiser.step([speed.grad])
        tape.reset()
        losses.append(loss.numpy().item())
        progress.set_postfix(loss=losses[-1])
    report(options.output, speed, losses)


if __name__ == "__main__":
    main()
