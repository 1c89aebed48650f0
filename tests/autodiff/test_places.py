"""Writes to parts of values: each way to spell one, in a local variable and in memory, against NumPy."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp

COUNT, LEAVES = 5, 20


@wp.struct
class Hinge:
    axis: wp.vec3
    frame: wp.mat22
    limit: float


@wp.struct
class Link:
    label: int
    hinge: Hinge
    pose: wp.transform
    turn: wp.quat
    mass: float


class Twin:
    """Views of one row of numbers, named as the parts of a `Link`."""

    def __init__(self, row):
        self.axis, frame, self.limit, self.p, self.q, self.turn, self.mass = np.split(row, [3, 7, 8, 11, 15, 19])
        self.frame = frame.reshape(2, 2)


@wp.kernel
def pack(rows: wp.array2d[float], links: wp.array[Link]):
    i = wp.tid()
    r = rows[i]
    hinge = Hinge(wp.vec3(r[0], r[1], r[2]), wp.mat22(r[3], r[4], r[5], r[6]), r[7])
    pose = wp.transform(wp.vec3(r[8], r[9], r[10]), wp.quat(r[11], r[12], r[13], r[14]))
    links[i] = Link(i, hinge, pose, wp.quat(r[15], r[16], r[17], r[18]), r[19])


@wp.kernel
def unpack(links: wp.array[Link], rows: wp.array2d[float]):
    i = wp.tid()
    link = links[i]
    for k in range(3):
        rows[i, k] = link.hinge.axis[k]
    for k in range(4):
        rows[i, 3 + k] = link.hinge.frame[k // 2, k % 2]
        rows[i, 15 + k] = link.turn[k]
    for k in range(7):
        rows[i, 8 + k] = link.pose[k]
    rows[i, 7] = link.hinge.limit
    rows[i, 19] = link.mass


@wp.kernel
def components_of_a_local(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    s = links[i]
    s.hinge.axis[0] = a[i] * s.mass
    s.hinge.axis.y *= s.hinge.axis.x
    s.hinge.axis[-1] /= 2.0 + a[i]
    s.hinge.frame[1, 0] -= s.hinge.limit * a[i]
    s.hinge.frame[0][1] *= a[i]
    s.turn.w += s.pose.p.z * a[i]
    s.pose.q.x = s.turn.w * s.turn.w
    links[i] = s


@wp.kernel
def components_in_memory(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    links[i].hinge.axis[0] = a[i] * links[i].mass
    links[i].hinge.axis.y *= links[i].hinge.axis.x
    links[i].hinge.axis[-1] /= 2.0 + a[i]
    links[i].hinge.frame[1, 0] -= links[i].hinge.limit * a[i]
    links[i].hinge.frame[0][1] *= a[i]
    links[i].turn.w += links[i].pose.p.z * a[i]
    links[i].pose.q.x = links[i].turn.w * links[i].turn.w


def components(s, a, i):
    s.axis[0] = a * s.mass[0]
    s.axis[1] *= s.axis[0]
    s.axis[2] /= 2 + a
    s.frame[1, 0] -= s.limit[0] * a
    s.frame[0, 1] *= a
    s.turn[3] += s.p[2] * a
    s.q[0] = s.turn[3] ** 2


@wp.kernel
def slices_of_a_local(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    s = links[i]
    s.hinge.axis[1:] = s.hinge.axis[:2] * a[i]
    s.hinge.frame[0] += s.hinge.axis[::2]
    s.hinge.frame[:, 1] = s.hinge.frame[1] * s.mass
    s.pose.p *= s.hinge.frame[0, 1]
    s.pose.q = s.turn * a[i]
    links[i] = s


@wp.kernel
def slices_in_memory(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    links[i].hinge.axis[1:] = links[i].hinge.axis[:2] * a[i]
    links[i].hinge.frame[0] += links[i].hinge.axis[::2]
    links[i].hinge.frame[:, 1] = links[i].hinge.frame[1] * links[i].mass
    links[i].pose.p *= links[i].hinge.frame[0, 1]
    links[i].pose.q = links[i].turn * a[i]


def slices(s, a, i):
    s.axis[1:] = s.axis[:2] * a
    s.frame[0] += s.axis[::2]
    s.frame[:, 1] = s.frame[1] * s.mass
    s.p *= s.frame[0, 1]
    s.q[:] = s.turn * a


@wp.kernel
def run_time_indices_of_a_local(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    s = links[i]
    for k in range(i):
        s.hinge.axis[k % 3] *= a[i] + s.hinge.axis[(k + 1) % 3]
        if k != 2:
            s.hinge.frame[k % 2, i % 2] += s.turn[k] * s.hinge.axis[k % 3]
    links[i] = s


@wp.kernel
def run_time_indices_in_memory(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    for k in range(i):
        links[i].hinge.axis[k % 3] *= a[i] + links[i].hinge.axis[(k + 1) % 3]
        if k != 2:
            links[i].hinge.frame[k % 2, i % 2] += links[i].turn[k] * links[i].hinge.axis[k % 3]


def run_time_indices(s, a, i):
    for k in range(i):
        s.axis[k % 3] *= a + s.axis[(k + 1) % 3]
        if k != 2:
            s.frame[k % 2, i % 2] += s.turn[k] * s.axis[k % 3]


@wp.func
def stiffened(hinge: Hinge, by: float):
    hinge.limit *= by
    hinge.axis.z = hinge.limit
    return hinge


@wp.kernel
def copies_stay_apart(links: wp.array[Link], a: wp.array[float]):
    i = wp.tid()
    before = links[i].hinge
    links[i].hinge = stiffened(before, a[i])
    links[i].mass = before.limit * before.axis.z


def copies(s, a, i):
    s.mass[:] = s.limit * s.axis[2]
    s.limit *= a
    s.axis[2] = s.limit[0]


TWINS = {
    components_of_a_local: components,
    components_in_memory: components,
    slices_of_a_local: slices,
    slices_in_memory: slices,
    run_time_indices_of_a_local: run_time_indices,
    run_time_indices_in_memory: run_time_indices,
    copies_stay_apart: copies,
}


@pytest.mark.parametrize("kernel", TWINS, ids=lambda kernel: kernel.key)
def test_gradient_matches_finite_differences(kernel):
    def program(rows, a):
        links, out = wp.zeros(COUNT, dtype=Link, requires_grad=True), wp.zeros_like(rows)
        wp.launch(pack, COUNT, [rows, links])
        wp.launch(kernel, COUNT, [links, a])
        wp.launch(unpack, COUNT, [links, out])
        return out

    def twin(rows, a):
        for i, row in enumerate(rows):
            TWINS[kernel](Twin(row), a[i], i)
        return rows

    rng = np.random.default_rng(2)
    inputs = [
        wp.array(rng.uniform(-1, 1, shape), dtype=float, requires_grad=True) for shape in ((COUNT, LEAVES), COUNT)
    ]
    check_gradient(program, twin, *inputs)
