"""Run a builtin on every element of some arrays, in a kernel."""

import numpy as np

import treadle as wp
from treadle.types.values import type_of


def mapped(function, *inputs):
    """Return an array for each result of `function`, which takes one to four arguments."""
    first = function(*(given.dtype(given.numpy()[0]) for given in inputs))
    results = first if isinstance(first, tuple) else (first,)
    outputs = [wp.zeros(len(inputs[0]), type_of(r), requires_grad=inputs[0].requires_grad) for r in results]
    count, is_tuple, width = len(inputs), isinstance(first, tuple), len(outputs)
    ins, outs = [*inputs, *inputs[:1] * 3][:4], [*outputs, *outputs[:1] * 2][:3]
    A, B, C, D, X, Y, Z = (wp.array[given.dtype] for given in ins + outs)

    @wp.kernel
    def apply(a: A, b: B, c: C, d: D, x: X, y: Y, z: Z):
        i = wp.tid()
        result = function(*(a[i], b[i], c[i], d[i])[:count])
        if wp.static(not is_tuple):
            x[i] = result
        else:
            x[i], y[i] = result[0], result[1]
            if wp.static(width > 2):
                z[i] = result[2]

    wp.launch(apply, len(inputs[0]), ins, outs)
    return tuple(outputs)


def evaluated(function, *columns):
    """`mapped` for NumPy data, given as pairs of a kernel type and its values."""
    outputs = mapped(function, *(wp.array(np.asarray(values), dtype=dtype) for dtype, values in columns))
    results = [output.numpy().copy() for output in outputs]
    return results if results[1:] else results[0]
