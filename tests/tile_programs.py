"""What the tests of tiles share."""

import numpy as np

import treadle as wp

Row, Matrix = wp.array[wp.float64], wp.array2d[wp.float64]


def variable(*shape, seed=1, dtype=wp.float64, make=lambda x: x):
    return wp.array(make(np.random.default_rng(seed).uniform(0.5, 1.5, shape)), dtype=dtype, requires_grad=True)


def launching(kernel, *shapes, dim=1, block_dim=8, dtype=wp.float64):
    """A program for `check_gradient`: the kernel takes the inputs, and then an output of each shape."""

    def program(*inputs):
        outputs = [wp.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        wp.launch_tiled(kernel, dim, [*inputs, *outputs], block_dim=block_dim)
        return tuple(outputs)

    return program
