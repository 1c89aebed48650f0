"""A neural image: train a small network to give the colour of a picture at each point.

The whole network is one kernel. Each thread encodes one pixel, and its block takes those through the layers as tiles.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imread
from tqdm import trange

import treadle as wp
from treadle.optim import Adam

OCTAVES, WIDTH = 8, 32
"""The frequencies that encode a point, four features for each, and the neurons in a layer."""
BLOCK, BATCH = 32, 4096
SIDE = 192


class Features(wp.types.vector(4 * OCTAVES, float)):
    """What the first layer is told of a point."""


@wp.struct
class Layer:
    weights: wp.array2d[float]
    biases: wp.array2d[float]


@wp.func
def encode(point: wp.vec2) -> Features:
    features = Features()
    for octave in range(OCTAVES):
        angles = point * wp.pow(1.8, float(octave)) * wp.pi
        for axis in range(2):
            features[4 * octave + 2 * axis] = wp.sin(angles[axis])
            features[4 * octave + 2 * axis + 1] = wp.cos(angles[axis])
    return features


@wp.func
def relu(x: float) -> float:
    return wp.max(x, 0.0)


@wp.func
def hidden(layer: Layer, inputs: wp.tile[float, WIDTH, BLOCK]):
    biases = wp.tile_broadcast(wp.tile_load(layer.biases, (WIDTH, 1)), (WIDTH, BLOCK))
    return wp.tile_map(relu, wp.tile_load(layer.weights, (WIDTH, WIDTH)) @ inputs + biases)


@wp.kernel
def network(
    first: Layer,
    second: Layer,
    last: Layer,
    pixels: wp.array[wp.vec2i],
    picture: wp.array2d[wp.vec3],
    guess: wp.array2d[wp.vec3],
    loss: wp.array[float],
):
    pixel = pixels[wp.tid()]
    features = wp.tile(encode(wp.vec2(pixel) / float(max(picture.shape[0], picture.shape[1]))))
    outputs = wp.tile_load(last.weights, (3, WIDTH)) @ hidden(second, hidden(first, features))
    colour = wp.untile(outputs + wp.tile_broadcast(wp.tile_load(last.biases, (3, 1)), (3, BLOCK)))
    guess[pixel[0], pixel[1]] = colour
    loss[0] += wp.length_sq(colour - picture[pixel[0], pixel[1]]) / float(3 * pixels.shape[0])


def sunset() -> np.ndarray:
    """A picture with smooth parts, sharp edges and fine detail."""
    y, x = np.mgrid[0 : 1 : SIDE * 1j, 0 : 1 : SIDE * 1j][..., None]
    picture = (1 - y) * [0.15, 0.1, 0.45] + y * [1.4, 0.6, 0.1]
    picture = np.where(np.hypot(x - 0.62, y - 0.42) < 0.16, [1.0, 0.9, 0.55], picture)
    picture = np.where(y > 0.52 + 0.07 * np.sin(9 * x) + 0.03 * np.sin(23 * x), [0.25, 0.12, 0.3], picture)
    ripples = 0.5 + 0.5 * np.sin(70 * y + 2 * np.sin(14 * x))
    water = [0.05, 0.15, 0.35] + ripples * np.exp(-((x - 0.62) ** 2) * 30) * [0.9, 0.6, 0.1]
    return np.where(y > 0.7, water, picture).clip(0, 1)


def read_picture(path: str) -> np.ndarray:
    data = np.atleast_3d(imread(path))
    data = data / np.iinfo(data.dtype).max if data.dtype.kind == "u" else data
    return data[..., :3] if data.shape[2] >= 3 else data[..., [0, 0, 0]]


def new_layer(rng: np.random.Generator, neurons: int) -> Layer:
    weights, biases = rng.normal(0, WIDTH**-0.5, (neurons, WIDTH)), np.zeros((neurons, 1))
    return Layer(*(wp.array(each, dtype=float, requires_grad=True) for each in (weights, biases)))


def report(path: str, picture: np.ndarray, guess: np.ndarray, losses: list[float]) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    *panels, curve = figure.subplots(1, 3)
    for axes, title, colours in zip(panels, ("Picture", "Network"), (picture, guess)):
        axes.imshow(colours.clip(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="Mean squared error", xlabel="iteration")
    figure.savefig(path)
    print(f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Wrote {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="a picture to learn, in place of the one that is drawn here")
    parser.add_argument("--iterations", type=int, default=3000)
    parser.add_argument("--output", default="tile_mlp.png")
    options, rng = parser.parse_args(), np.random.default_rng(0)

    picture = wp.array(read_picture(options.image) if options.image else sunset(), dtype=wp.vec3)
    guess, loss = wp.zeros_like(picture), wp.zeros(1, requires_grad=True)
    layers = [new_layer(rng, neurons) for neurons in (WIDTH, WIDTH, 3)]
    parameters = [each for layer in layers for each in (layer.weights, layer.biases)]
    optimiser, losses = Adam(parameters), []

    def run(pixels: np.ndarray) -> None:
        arguments = [*layers, wp.array(pixels, dtype=wp.vec2i), picture, guess, loss]
        wp.launch(network, len(pixels), arguments, block_dim=BLOCK)

    for iteration in (progress := trange(options.iterations)):
        loss.zero_()
        with wp.Tape() as tape:
            run(rng.integers(picture.shape, size=(BATCH, 2)))
        tape.backward(loss)
        optimiser.lr = 0.01 * (1 - iteration / options.iterations)
        optimiser.step([each.grad for each in parameters])
        tape.reset()
        losses.append(loss.numpy().item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    run(np.indices(picture.shape).reshape(2, -1).T)
    report(options.output, picture.numpy(), guess.numpy(), losses)


if __name__ == "__main__":
    main()
