"""The demo's picture: the first throw, the learned one, and the loss between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from treadle.demo import cloth


def draw(path: str, first: Sequence[Any], last: Sequence[Any], losses: Sequence[float]) -> None:
    """`first` and `last` hold the positions at each step of a throw."""
    figure = Figure(figsize=(14, 4))
    for column, (title, frames) in enumerate({"First throw": first, "Learned throw": last}.items()):
        axes = figure.add_axes((0.36 * column + 0.02, 0.0, 0.34, 0.9), projection="3d", computed_zorder=False)
        axes.set_title(title)
        _draw_throw(axes, frames)
    curve = figure.add_axes((0.8, 0.15, 0.18, 0.75))
    curve.semilogy(losses, color="tab:red")
    curve.set(title="Loss", xlabel="iteration", ylabel="mean squared miss (m²)")
    curve.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _draw_throw(axes: Any, frames: Sequence[Any]) -> None:
    axes.plot_surface(*np.meshgrid([-0.7, 3.5], [-0.9, 2.0]), np.zeros((2, 2)), color="0.93", shade=False)
    around, down = np.meshgrid(np.linspace(0, 2 * np.pi, 40), np.linspace(0, np.pi / 2, 20))
    sphere = np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)
    axes.plot_surface(*(cloth.BALL[k] + cloth.RADIUS * sphere[k] for k in range(3)), color="tab:orange")
    axes.plot(*np.mean(frames, axis=(1, 2)).T, color="0.4", linestyle=":")
    for share, opacity in ((0.0, 0.15), (0.3, 0.25), (1.0, 0.85)):
        positions = frames[round(share * (len(frames) - 1))]
        axes.plot_surface(*positions.T, color="tab:blue", alpha=opacity, edgecolor=(1, 1, 1, 0.5), linewidth=0.3)
    axes.set(xlim=(-0.7, 3.5), ylim=(-0.9, 2.0), zlim=(0, 2.4))
    axes.set_box_aspect((4.2, 2.9, 2.4), zoom=1.4)
    axes.view_init(elev=20, azim=-72)
    axes.set_axis_off()
    for artist in (*axes.collections, *axes.lines):
        artist.set_clip_on(False)
