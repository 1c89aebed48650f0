"""Fit a mesh to a shape: move the points of a sphere until the two surfaces are no distance apart.

The kernels get nothing of the mesh but its id, and its points still receive their gradient. Marching cubes makes the
target, closest-point queries measure the loss, and ray queries draw the picture.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import ConvexHull
from tqdm import trange

import treadle as wp

PIXELS, STIFFNESS = 320, 0.15
BLOBS = (  # The centre and the radius of each ball of a bear
    wp.vec4(0.0, -0.22, 0.0, 0.42),
    wp.vec4(0.0, 0.4, 0.03, 0.3),
    wp.vec4(0.0, 0.33, 0.31, 0.11),
    *(wp.vec4(0.25 * side, 0.67, 0.0, 0.1) for side in (-1, 1)),
    *(wp.vec4(0.46 * side, 0.0, 0.16, 0.14) for side in (-1, 1)),
    *(wp.vec4(0.3 * side, -0.56, 0.28, 0.17) for side in (-1, 1)),
)


@wp.kernel
def melt_blobs(field: wp.array3d[float]):
    i, j, k = wp.tid()
    position = wp.vec3(float(i), float(j), float(k)) * (2.0 / float(field.shape[0] - 1)) - wp.vec3(1.0)
    closeness = 0.0
    for blob in BLOBS:
        closeness += wp.exp(-30.0 * (wp.length(position - wp.vec3(blob[0], blob[1], blob[2])) - blob[3]))
    field[i, j, k] = -wp.log(closeness)


@wp.kernel
def add_distances(mesh: wp.uint64, other: wp.uint64, loss: wp.array[float]):
    """The mean squared distance from the points of one mesh to the surface of another."""
    points = wp.mesh_get(mesh).points
    found = wp.mesh_query_point_no_sign(other, points[wp.tid()], 10.0)
    nearest = wp.mesh_eval_position(other, found.face, found.u, found.v)
    loss[0] += wp.length_sq(nearest - points[wp.tid()]) / float(len(points))


@wp.kernel
def add_tension(mesh: wp.uint64, weight: float, loss: wp.array[float]):
    """Short edges keep the triangles from folding over."""
    for k in range(3):
        edge = wp.mesh_get_point(mesh, 3 * wp.tid() + k) - wp.mesh_get_point(mesh, 3 * wp.tid() + (k + 1) % 3)
        loss[0] += weight * wp.length_sq(edge)


@wp.kernel
def shade(mesh: wp.uint64, pixels: wp.array2d[wp.vec3]):
    row, column = wp.tid()
    eye, light = wp.vec3(1.5, 0.7, 3.6), wp.normalize(wp.vec3(-0.4, 0.8, 0.9))
    right = wp.normalize(wp.cross(wp.vec3(0.0, 1.0, 0.0), eye))
    x, y = 2.0 * float(column) / float(PIXELS) - 1.0, 1.0 - 2.0 * float(row) / float(PIXELS)
    direction = x * right + y * wp.normalize(wp.cross(eye, right)) - eye
    hit = wp.mesh_query_ray(mesh, eye, direction, 10.0)
    pixels[row, column] = wp.vec3(1.0)
    if hit.result:
        is_lit = not wp.mesh_query_ray_anyhit(mesh, eye + hit.t * direction + 0.01 * hit.normal, light, 10.0)
        brightness = 0.35 + 0.2 * hit.normal[1] + 0.55 * wp.max(wp.dot(hit.normal, light), 0.0) * float(is_lit)
        pixels[row, column] = brightness * wp.vec3(0.9, 0.66, 0.42)


def bear():
    field = wp.zeros((64, 64, 64))
    wp.launch(melt_blobs, field.shape, [field])
    return wp.Mesh(*wp.geometry.IsoSurfaceMarchingCubes.extract(field, lower=(-1, -1, -1), upper=(1, 1, 1)))


def sphere(count: int):
    heights, angles = np.linspace(-1, 1, count + 2)[1:-1], np.arange(count) * np.pi * (3 - np.sqrt(5))
    points = np.stack([np.sqrt(1 - heights**2) * np.cos(angles), heights, np.sqrt(1 - heights**2) * np.sin(angles)], 1)
    faces = ConvexHull(points).simplices
    faces = np.where(np.linalg.det(points[faces])[:, None] > 0, faces, faces[:, ::-1])
    return wp.Mesh(wp.array(0.85 * points, dtype=wp.vec3, requires_grad=True), wp.array(faces.ravel(), dtype=int))


def picture(mesh: wp.Mesh):
    pixels = wp.zeros((PIXELS, PIXELS), dtype=wp.vec3)
    wp.launch(shade, pixels.shape, [mesh.id], [pixels])
    return pixels.numpy().clip(0, 1)


def draw(path: str, images: dict[str, np.ndarray], losses: list[float]):
    figure = Figure(figsize=(11, 3), layout="constrained")
    *panels, curve = figure.subplots(1, len(images) + 1)
    for axes, (title, image) in zip(panels, images.items()):
        axes.imshow(image)
        axes.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="Loss", xlabel="iteration")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=3000)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--output", default="fit_mesh.png")
    options = parser.parse_args()

    target, mesh, losses = bear(), sphere(options.points), []
    images = {"Target": picture(target), "Start": picture(mesh)}
    optimiser = wp.optim.SGD([mesh.points], lr=0.02 * options.points, momentum=0.85)
    for iteration in (progress := trange(options.iterations)):
        loss = wp.zeros(1, requires_grad=True)
        tension = STIFFNESS * 0.03 ** (iteration / options.iterations) / options.points
        with wp.Tape() as tape:
            for first, second in ((mesh, target), (target, mesh)):
                wp.launch(add_distances, len(first.points), [first.id, second.id], [loss])
            wp.launch(add_tension, len(mesh.indices) // 3, [mesh.id, tension], [loss])
        tape.backward(loss)
        optimiser.step([mesh.points.grad])
        tape.zero()
        mesh.refit()
        losses.append(float(loss.numpy()[0]))
        progress.set_postfix(loss=losses[-1], refresh=False)
    draw(options.output, images | {f"After {options.iterations} steps": picture(mesh)}, losses)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Wrote {options.output}")


if __name__ == "__main__":
    main()
