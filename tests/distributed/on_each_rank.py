"""The program that the tests start under `mpiexec`. Its arguments name the functions to call.

Expected values come from NumPy twins that see the arrays of all ranks at once, and derivatives from their differences.
"""

import os
import sys
import warnings

import numpy as np
import pytest
from differences import finite_differences
from mpi4py import MPI

import treadle as wp
from treadle import distributed
from treadle.backends.cpu.pool import worker_count
from treadle.runtime.kernels.cache import cache_directory
from treadle.runtime.transforms.tangents import Tangents

RANK, SIZE = distributed.rank(), distributed.size()


@wp.kernel
def bend(x: wp.array2d[wp.vec2d]):
    i, j = wp.tid()
    x[i, j] = wp.cw_mul(x[i, j], x[i, j]) + x[i, j]


@wp.struct
class Particle:
    tag: wp.int8
    mass: wp.float64


def assert_matches(operation, twin):
    """The kernels on each side overwrite what the operation reads and writes, and their gradients need that."""
    start, weights, direction = np.random.default_rng(0).uniform(-1, 1, (3, SIZE, 6, 3, 2))

    def run(x):
        wp.launch(bend, x.shape, [x])
        operation(x)
        wp.launch(bend, x.shape, [x])

    def expected(x):
        y = x * x + x
        twin(y, y.copy())
        return y * y + y

    x = wp.array(start[RANK], wp.vec2d, requires_grad=True)
    with wp.Tape() as tape:
        run(x)
    [gradient] = finite_differences(lambda at: (weights * expected(at)).sum(), start, step=1e-6)
    for _ in range(2):
        tape.backward(grads={x: wp.array(weights[RANK], wp.vec2d)})
        np.testing.assert_allclose(x.numpy(), expected(start)[RANK])
        np.testing.assert_allclose(x.grad.numpy(), gradient[RANK], atol=1e-6)

    x, tangent = wp.array(start[RANK], wp.vec2d), wp.array(direction[RANK], wp.vec2d)
    with Tangents({x: tangent}) as followed:
        run(x)
    change = (expected(start + 1e-6 * direction) - expected(start - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(followed[x].numpy(), change[RANK], atol=1e-6)


def collectives():
    for op in ("sum", "min", "max"):
        assert_matches(
            lambda x, op=op: distributed.allreduce(x, op), lambda y, x, op=op: np.copyto(y, getattr(x, op)(0))
        )
    assert_matches(lambda x: distributed.broadcast(x[::2], root=1), lambda y, x: np.copyto(y[:, ::2], x[1, ::2]))

    def twin_by_parity(y, x):
        y[0::2], y[1::2] = x[0::2].sum(0), x[1::2].sum(0)

    alike = MPI.COMM_WORLD.Split(RANK % 2, -RANK)
    assert_matches(lambda x: distributed.allreduce(x, comm=alike), twin_by_parity)


def messages():
    def pass_on(x):
        distributed.sendrecv(x[1:], (RANK + 1) % SIZE, x[:-1], (RANK - 1) % SIZE)

    def first_to_last(x):
        if RANK in (0, SIZE - 1):
            distributed.sendrecv(*((x, SIZE - 1, None, None) if RANK == 0 else (None, None, x, 0)))

    assert_matches(pass_on, lambda y, x: np.copyto(y[:, :-1], np.roll(x, 1, 0)[:, 1:]))
    assert_matches(first_to_last, lambda y, x: np.copyto(y[-1], x[0]))


def halos():
    def walled(y, x):
        y[1:, :2], y[:-1, -2:] = x[:-1, 2:4], x[1:, 2:4]

    def periodic(y, x):
        y[:, :, 0], y[:, :, -1] = np.roll(x, 1, 0)[:, :, 1], np.roll(x, -1, 0)[:, :, 1]

    assert_matches(lambda x: distributed.exchange_halo(x, width=2), walled)
    assert_matches(lambda x: distributed.exchange_halo(x, axis=-1, periodic=True), periodic)


def checkpoints():
    def gradient(repeat):
        x = wp.array(np.random.default_rng(RANK).uniform(-0.3, 0, (3, 2, 2)), wp.vec2d, requires_grad=True)

        def step(_):
            distributed.exchange_halo(x)
            wp.launch(bend, x.shape, [x])
            distributed.broadcast(x[1:2, :1])

        with wp.Tape() as tape:
            repeat(step, 9)
        tape.backward(grads={x: wp.ones_like(x)})
        return x.grad.numpy()

    expected = gradient(lambda step, steps: list(map(step, range(steps))))
    np.testing.assert_allclose(gradient(wp.autograd.checkpoint), expected)


def other_types():
    counts, particles = wp.array([RANK, 1], dtype=int), wp.array([Particle(RANK, RANK + 0.5)], Particle)
    with wp.Tape():
        distributed.allreduce(counts)
    distributed.broadcast(particles, root=1)
    assert counts.numpy().tolist() == [sum(range(SIZE)), SIZE] and particles.numpy().tolist() == [(1, 1.5)]
    parts = MPI.COMM_WORLD.allgather(range(7)[distributed.split(7)])
    assert [k for part in parts for k in part] == list(range(7))


def losses():
    def record(op):
        x, loss = wp.ones(1, requires_grad=RANK > 0), wp.zeros(1, requires_grad=True)
        with wp.Tape() as tape:
            wp.copy(loss, x)
            distributed.allreduce(loss, op)
        return x, tape, loss

    for op, expected in (("sum", 1), ("max", 1 / SIZE)):
        x, tape, loss = record(op)
        distributed.backward(tape, loss)
        assert RANK == 0 or x.grad.numpy() == pytest.approx(expected)
    x, tape, loss = record("sum")
    with pytest.warns(wp.GradientWarning, match="distributed.backward"):
        tape.backward(loss)
    assert RANK == 0 or x.grad.numpy() == SIZE
    with pytest.raises(ValueError, match="one loss"):
        distributed.backward(tape, wp.full(1, float(RANK), requires_grad=True))


def bad_arguments():
    x = wp.zeros(2)
    for complaint, call in {
        "`op` must be": lambda: distributed.allreduce(x, "product"),
        "not float16": lambda: distributed.allreduce(wp.zeros(1, wp.float16)),
        "`a` must be an array": lambda: distributed.broadcast(np.zeros(2)),
        "`root` must be": lambda: distributed.broadcast(x, SIZE),
        "`dest` must be": lambda: distributed.sendrecv(x, -1, None, None),
        "`recv` must be": lambda: distributed.sendrecv(None, None, None, 0),
        "too short": lambda: distributed.exchange_halo(x),
        "`comm` must be": lambda: distributed.rank(MPI.COMM_NULL),
    }.items():
        with pytest.raises((TypeError, ValueError), match=complaint):
            call()
    with pytest.raises(RuntimeError, match="graph cannot capture"), wp.ScopedCapture():
        distributed.allreduce(x)


def shared_machine():
    workers, caches = zip(*MPI.COMM_WORLD.allgather((worker_count(), cache_directory())))
    assert sum(workers) <= max(os.cpu_count(), SIZE) and len(set(caches)) == 1


def wave_gradient():
    import wave_inversion
    import wave_mpi

    speed, whole = wave_inversion.first_guess()[0], wave_inversion.first_guess()[0]
    misfit = wave_mpi.differentiate(wave_mpi.own_survey(), speed)
    if RANK == 0:
        survey = wave_inversion.Survey()
        with wp.Tape() as tape:
            loss = survey.misfit(whole)
        tape.backward(loss)
        assert misfit == pytest.approx(loss.numpy().item(), rel=1e-4)
        expected = whole.grad.numpy()
        assert np.abs(speed.grad.numpy() - expected).max() < 1e-4 * np.abs(expected).max()


# In each of these, rank 1 lets the others down.


def index_out_of_bounds():
    x = wp.zeros((3, 3), wp.vec2d)
    wp.launch(bend, (3, 3 + (RANK == 1)), [x])
    MPI.COMM_WORLD.Barrier()


def early_exit():
    if RANK == 1:
        sys.exit("no such input")
    distributed.allreduce(wp.zeros(1))


def other_shape():
    distributed.exchange_halo(wp.zeros((3, 4 + (RANK == 1))))


def no_backward_pass():
    with wp.Tape() as tape:
        distributed.broadcast(wp.zeros(1, requires_grad=True))
    if RANK != 1:
        tape.backward()


warnings.simplefilter("error", wp.GradientWarning)
for name in sys.argv[1:]:
    globals()[name]()
print(f"rank {RANK} passed")
