"""Random programs give the same values and gradients plain, traced, and fused, but for the order of their sums."""

import numpy as np
import pytest
from functions.programs import Doubles, close, doubles

import treadle as wp
from treadle.functions import executable

pytestmark = pytest.mark.filterwarnings("error")
SIZE = 19


@wp.kernel
def blend(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    out[i] = wp.sin(a[i]) * b[i] + a[i]


@wp.kernel
def accumulate(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    out[i] += wp.tanh(a[i] - b[i])


@wp.kernel
def sometimes(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    if a[i] > b[i]:
        out[i] = wp.cos(a[i])
    elif i % 3 == 0:
        out[i] += b[i]


@wp.kernel
def leave_early(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    out[i] = a[i]
    if i > 7:
        return
    out[i] = wp.cos(b[i])


@wp.kernel
def iterate(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    for _ in range(i % 3):
        out[i] += wp.sin(a[i] + b[i])


@wp.kernel
def neighbours(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    out[i] = wp.sin(a[(i + 1) % a.shape[0]] - b[b.shape[0] - 1 - i])


@wp.kernel
def scatter(a: Doubles, b: Doubles, out: Doubles):
    i = wp.tid()
    out[i * 5 % out.shape[0]] += wp.sin(a[i] * b[0])


@wp.kernel
def swap_component(a: Doubles, pairs: wp.array[wp.vec2d], out: Doubles):
    i = wp.tid()
    out[i] = wp.sin(pairs[i].y + pairs[i].x)
    pairs[i].y = a[i]


IN_PLACE = [blend, accumulate, sometimes, leave_early, iterate]
ACROSS_THREADS = [neighbours, scatter]


def program(seed):
    rng = np.random.default_rng(seed)
    draws = rng.integers(0, 1000, (rng.integers(4, 20), 6)).tolist()
    repeats = int(rng.choice([1, 1, 2, 10]))
    state = doubles(np.ones(SIZE))

    def run(x, y):
        arrays = [x, y, state, wp.zeros(SIZE, wp.float64), wp.empty(SIZE, wp.float64)]
        pairs = wp.ones(SIZE, wp.vec2d)
        for kind, i, j, k, view, option in draws * repeats:
            part = [slice(None)] * 4 + [slice(None, None, -1), slice(2, None)]
            a, b, out = (arrays[n % 5][part[view % 6]] for n in (i, j, k))
            kind %= 10
            if kind < 4:
                wp.launch(IN_PLACE[option % 5], len(out), [a, b, out])
            elif kind == 4 and k % 5 not in (i % 5, j % 5):
                wp.launch(ACROSS_THREADS[option % 2], len(out), [a, b, out])
            elif kind == 5:
                wp.copy(out, a[::-1] if option % 2 else a)
            elif kind == 6:
                out.fill_(option % 2 * 0.5)
            elif kind == 7:
                wp.launch(swap_component, len(out), [a, pairs, out])
            else:
                arrays[3 + k % 2] = wp.tanh(arrays[i % 5] * arrays[j % 5] + 0.25)
        return (arrays[3] * arrays[4] + x).sum(), [arrays[3], pairs]

    return run, state


@pytest.mark.parametrize("is_differentiated", [False, True])
def test_fused_and_unfused_traces_match_the_plain_function(program_seed, is_differentiated, monkeypatch):
    if program_seed % 2:
        monkeypatch.setattr(executable, "BYTES_FOR_A_MOVED_COMMAND", 0)

    def observe(transform):
        run, state = program(program_seed)
        function = transform(wp.value_and_grad(run, (0, 1), has_aux=True) if is_differentiated else run)
        seen = []
        for values in np.random.default_rng(1).normal(size=(3, 2, SIZE)):
            arguments = list(map(doubles, values))
            found = function(*arguments)
            (loss, others), gradients = found if is_differentiated else (found, ())
            seen += [array.numpy(copy=True).ravel() for array in (loss, *others, *gradients, *arguments, state)]
        return np.concatenate(seen)

    expected = observe(lambda f: f)
    close(observe(lambda f: wp.jit(f, fuse=False)), expected, rtol=1e-9, atol=1e-11)
    close(observe(wp.jit), expected, rtol=1e-9, atol=1e-11)


def test_operators_and_their_adjoints_become_one_launch():
    def loss(x, y):
        for _ in range(3):
            x = wp.tanh(x * y + 0.5) - 0.25 * x
        return (x * x).sum()

    function = wp.jit(wp.value_and_grad(loss, (0, 1)))
    x, y = np.random.default_rng(0).random((2, 4, 5))
    by_x = function(doubles(x), doubles(y))[1][0]
    z = x + 1e-30j
    for _ in range(3):
        z = np.tanh(z * y + 0.5) - 0.25 * z
    close(by_x.numpy(), (z * z).imag * 1e30)
    assert wp.explain(function).count(" launch ") == 1
