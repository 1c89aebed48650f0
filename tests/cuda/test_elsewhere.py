"""The rest of Treadle follows its arrays to a GPU, although the current device is the CPU."""

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def swing(x: wp.array[wp.float64], v: wp.array[wp.float64]):
    i = wp.tid()
    v[i] -= wp.sin(x[i]) * wp.float64(0.1)
    x[i] += v[i] * wp.float64(0.1)


@wp.kernel
def cube(x: wp.array[wp.float64], y: wp.array[wp.float64]):
    y[wp.tid()] = x[wp.tid()] ** wp.float64(3.0)


@wp.kernel
def distances(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
    point = points[wp.tid()]
    query = wp.mesh_query_point(mesh, point, 10.0)
    out[wp.tid()] = wp.length(point - wp.mesh_eval_position(mesh, query.face, query.u, query.v))


def reals(device, count=2):
    return [wp.array([0.3, 0.9, 0.5, 0.9], wp.float64, device=device, requires_grad=True) for _ in range(count)]


def checkpointed(device):
    x, v = reals(device)
    with wp.Tape() as tape:
        wp.autograd.checkpoint(lambda t: wp.launch(swing, 4, [x, v]), 9)
    tape.backward(grads={x: wp.ones_like(x)})
    return x, x.grad, v.grad


def optimised(device):
    x, y = reals(device)
    optimiser = wp.optim.Adam([x], lr=0.1)
    for _ in range(2):
        with wp.Tape() as tape:
            wp.launch(cube, 4, [x, y])
            loss = wp.utils.array_sum(y, axis=0)
        tape.backward(loss)
        optimiser.step([x.grad])
        tape.zero()
    return x, loss


def checked(device):
    x, y = reals(device)
    assert wp.autograd.gradcheck(cube, 4, [x], [y])
    return wp.autograd.jacobian(cube, 4, [x], [y]).values()


def sorted_and_scanned(device):
    keys, sums = reals(device)
    order, runs = wp.array([0, 1, 2, 3], int, device=device), wp.zeros((2, 4), int, device)
    wp.utils.radix_sort_pairs(keys, order, 4)
    wp.utils.array_scan(keys, sums)
    assert wp.utils.runlength_encode(order, runs[0], runs[1]) == 4
    return keys, order, sums, runs


def indexed(device):
    x, y = reals(device)
    chosen = x[wp.array([3, 0], int, device=device)]
    with wp.Tape() as tape:
        wp.copy(y[:2], chosen * chosen)
        chosen.fill_(2.0)
    tape.backward(grads={y: wp.ones_like(y), x: wp.ones_like(x)})
    return x, x.grad, chosen.to("cpu"), chosen.contiguous()


def on_a_mesh(device):
    corners = wp.array(np.eye(3), wp.vec3, device=device, requires_grad=True)
    mesh, out = wp.Mesh(corners, wp.array([0, 1, 2], int, device=device)), wp.zeros(2, float, device, True)
    with wp.Tape() as tape:
        wp.launch(distances, 2, [mesh.id, wp.array([[1, 1, 0.5], [0.1, 0.2, 0.3]], wp.vec3, device=device), out])
    tape.backward(grads={out: wp.ones_like(out)})
    return out, corners.grad


def commanded(device):
    x, y = reals(device)
    command = wp.launch(cube, 4, [x, y], record_cmd=True)
    with wp.ScopedTimer("cube", print=False, synchronize=True):
        command.launch()
    wp.launch(cube, 4, [x, y], adj_inputs=[None, wp.ones_like(y)], adjoint=True)
    return y, x.grad, wp.zeros(0, device=device), wp.array(y), wp.from_numpy(np.eye(3), device=device)


@pytest.mark.parametrize("work", [checkpointed, optimised, checked, sorted_and_scanned, indexed, on_a_mesh, commanded])
def test_the_results_are_those_of_the_cpu(gpu, work):
    for got, expected in zip(work(gpu), work("cpu"), strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-6, atol=1e-7)
