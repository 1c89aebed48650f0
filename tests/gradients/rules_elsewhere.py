"""A function with a custom gradient, for another module to import."""

import treadle as wp


@wp.func
def rounded(x: wp.float64):
    return wp.round(x)


@wp.func_grad(rounded)
def straight_through(x: wp.float64, adj: wp.float64):
    wp.adjoint[x] += adj
