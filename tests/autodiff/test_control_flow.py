import numpy as np
from differences import check_gradient

import treadle as wp


def test_square():
    @wp.kernel
    def square(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = x[wp.tid()] * x[wp.tid()]

    def program(x):
        y = wp.zeros_like(x)
        wp.launch(square, 3, [x, y])
        return y

    check_gradient(program, np.square, wp.array([1.0, 2.0, 3.0], dtype=float, requires_grad=True))
