"""A robot arm's trajectory: reach a target smoothly, around obstacles, from a first plan that passes through them.

One thread takes each moment of the motion, and walks down the arm's chain of joints with transforms.
"""

import argparse
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from tqdm import trange

import treadle as wp
from treadle.optim import Adam

MOMENTS, KNOTS = 128, 8
THICKNESS, SAMPLES = 0.07, 8
"""The clearance that a link needs, and the number of its points that are tested for it."""
TARGET = (0.95, 0.75, 0.3)
OBSTACLES = [(1.0, 0.0, 0.45, 0.33), (0.62, 0.42, 1.02, 0.18)]
"""Spheres, as a centre and a radius."""


@wp.struct
class Link:
    axis: wp.vec3
    """Of the joint at its start."""
    length: float


@wp.kernel
def interpolate(start: wp.array[float], knots: wp.array2d[float], angles: wp.array2d[float]):
    """A Bezier curve whose first and last control points count twice, so that the arm starts and ends at rest."""
    moment, joint = wp.tid()
    time, degree = float(moment) / float(MOMENTS - 1), KNOTS + 2
    angle, binomial = start[joint], 1.0
    for k in range(1, degree + 1):
        binomial *= float(degree - k + 1) / float(k)
        if k >= 2:
            angle += (
                binomial * time ** float(k) * (1.0 - time) ** float(degree - k) * knots[min(k - 2, KNOTS - 1), joint]
            )
    angles[moment, joint] = angle


@wp.kernel
def place_joints(links: wp.array[Link], angles: wp.array2d[float], joints: wp.array2d[wp.vec3]):
    moment = wp.tid()
    pose = wp.transform_identity()
    for k in range(links.shape[0]):
        pose.q = pose.q * wp.quat_from_axis_angle(links[k].axis, angles[moment, k])
        pose.p = wp.transform_point(pose, wp.vec3(0.0, 0.0, links[k].length))
        joints[moment, k + 1] = pose.p


@wp.kernel
def judge(angles: wp.array2d[float], joints: wp.array2d[wp.vec3], spheres: wp.array[wp.vec4], loss: wp.array[float]):
    moment, k = wp.tid()
    cost = 0.0
    for sample in range(SAMPLES):
        point = wp.lerp(joints[moment, k], joints[moment, k + 1], float(sample + 1) / float(SAMPLES))
        cost += wp.max(THICKNESS - point[2], 0.0) ** 2.0
        for s in range(spheres.shape[0]):
            centre, radius = wp.vec3(spheres[s][0], spheres[s][1], spheres[s][2]), spheres[s][3]
            cost += wp.max(radius + THICKNESS - wp.length(point - centre), 0.0) ** 2.0
    if moment > 0:
        cost += 0.5 * (angles[moment, k] - angles[moment - 1, k]) ** 2.0
    if moment == MOMENTS - 1 and k == angles.shape[1] - 1:
        cost += 10.0 * wp.length_sq(joints[moment, k + 1] - wp.vec3(TARGET[0], TARGET[1], TARGET[2]))
    wp.atomic_add(loss, 0, cost)


class Arm:
    def __init__(self):
        twist, bend = wp.vec3(0.0, 0.0, 1.0), wp.vec3(0.0, 1.0, 0.0)
        chain = [(twist, 0.25), (bend, 0.55), (twist, 0.1), (bend, 0.5), (twist, 0.1), (bend, 0.3)]
        self.links = wp.array([Link(axis, length) for axis, length in chain], dtype=Link)
        self.start = wp.array([-0.8, 0.8, 0.0, 0.9, 0.0, 0.7], dtype=float)
        self.spheres = wp.array(OBSTACLES, dtype=wp.vec4)

    def move(self, knots: wp.array):
        """Return where the joints are at each moment, and the cost of that motion."""
        angles = wp.zeros((MOMENTS, len(self.links)), requires_grad=True)
        joints = wp.zeros((MOMENTS, len(self.links) + 1), dtype=wp.vec3, requires_grad=True)
        loss = wp.zeros(1, requires_grad=True)
        wp.launch(interpolate, angles.shape, [self.start, knots, angles])
        wp.launch(place_joints, MOMENTS, [self.links, angles, joints])
        wp.launch(judge, angles.shape, [angles, joints, self.spheres, loss])
        return joints, loss


def draw(path: str, motions: dict[str, np.ndarray], losses: list[float]):
    figure = Figure(figsize=(11, 3.6))
    around, down = np.meshgrid(np.linspace(0, 2 * np.pi, 40), np.linspace(0, np.pi, 24))
    ball = np.array([np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)])
    for column, (title, joints) in enumerate(motions.items()):
        place = (0.36 * column + 0.02, 0.02, 0.33, 0.88)
        axes: Any = figure.add_axes(place, projection="3d", computed_zorder=False)
        axes.plot_surface(*np.meshgrid([-0.3, 1.4], [-1.0, 1.0]), np.zeros((2, 2)), color="0.93", shade=False, zorder=0)
        for moment in np.linspace(0, MOMENTS - 1, 12).astype(int):
            colour = colormaps["Blues"](0.3 + 0.7 * moment / MOMENTS)
            axes.plot(*joints[moment].T, "o-", color=colour, linewidth=3, markersize=4, zorder=1)
        for *centre, radius in OBSTACLES:
            axes.plot_surface(*(np.reshape(centre, (3, 1, 1)) + radius * ball), color="tab:orange", alpha=0.5, zorder=2)
        axes.plot(*joints[:, -1].T, ":", color="0.2", zorder=3)
        axes.plot(*TARGET, "*", color="tab:red", markersize=13, zorder=4)
        axes.set(title=title, xlim=(-0.3, 1.4), ylim=(-1, 1), zlim=(0, 1.4))
        axes.set_box_aspect((1.7, 2, 1.4), zoom=1.35)
        axes.view_init(elev=16, azim=-28)
        axes.set_axis_off()
        for artist in (*axes.collections, *axes.lines):
            artist.set_clip_on(False)
    curve = figure.add_axes((0.79, 0.14, 0.19, 0.76))
    curve.semilogy(losses)
    curve.set(title="Cost", xlabel="iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--output", default="robot_arm.png")
    options = parser.parse_args()

    arm, losses = Arm(), []
    swing = np.outer(np.linspace(0.1, 1.0, KNOTS), [1.47, 0, 0, 0, 0, 0])
    knots = wp.array(swing, dtype=float, requires_grad=True)
    motions = {"First plan": arm.move(knots)[0].numpy()}
    optimiser = Adam([knots], betas=(0.8, 0.99))
    for iteration in (progress := trange(options.iterations)):
        with wp.Tape() as tape:
            _, loss = arm.move(knots)
        tape.backward(loss)
        optimiser.lr = 0.01 * (1 - iteration / options.iterations)
        optimiser.step([knots.grad])
        tape.reset()
        losses.append(loss.numpy().item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    motions["Optimised"] = arm.move(knots)[0].numpy()
    draw(options.output, motions, losses)
    print(f"The hand ends {1000 * np.linalg.norm(motions['Optimised'][-1, -1] - TARGET):.1f} mm from the target.")
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Wrote {options.output}")


if __name__ == "__main__":
    main()
