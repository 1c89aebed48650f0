"""The kernels that random programs launch. They are few, to keep compile time low, and their results stay small."""

from model.programs import COLUMNS, ROWS

import treadle as wp
import treadle.taichi as ti

Reals, Reals2d, Ints = wp.array[wp.float64], wp.array2d[wp.float64], wp.array[int]


@wp.struct
class Link:
    source: Reals
    out: Reals


@wp.kernel
def combine(a: Reals, b: Reals, out: Reals):
    i = wp.tid()
    out[i] = wp.sin(a[i] * b[i] + a[i])


@wp.kernel
def combine_in_struct(link: Link, b: Reals):
    i = wp.tid()
    link.out[i] = wp.sin(link.source[i] * b[i] + link.source[i])


@wp.kernel
def follow_link(links: wp.array[Link]):
    i = wp.tid()
    link = links[0]
    link.out[i] = wp.sin(link.source[i] + link.out[i] * wp.float64(0.5))


@wp.kernel
def accumulate(source: Reals, out: Reals):
    i = wp.tid()
    out[i] += wp.sin(source[i])


@wp.kernel
def accumulate_adjoint(source: Reals, out_adjoint: Reals, source_adjoint: Reals):
    i = wp.tid()
    source_adjoint[i] += wp.cos(source[i]) * out_adjoint[i]
    out_adjoint[i] = wp.float64(0.0)


@wp.kernel
def scatter(source: Reals, indices: Ints, out: Reals):
    i = wp.tid()
    out[indices[i]] += wp.sin(source[i]) * wp.float64(0.5)


@wp.kernel
def iterate(source: Reals, count: Ints, out: Reals):
    i = wp.tid()
    x = source[i]
    for _ in range(count[0]):
        x = wp.sin(x) + wp.float64(0.25)
    out[i] = x


@wp.kernel
def advance(x: Reals2d, source: int, target: int, shift: int):
    i = wp.tid()
    x[target, i] = wp.sin(x[source, i - shift] + x[source, i]) + x[target, i] * wp.float64(0.5)


@wp.kernel
def add_to_loss(source: Reals, loss: Reals):
    loss[0] += wp.sin(source[wp.tid()])


@wp.kernel
def count_down(remaining: Ints):
    remaining[0] -= 1


@wp.kernel
def move_points(source: Reals, points: wp.array[wp.vec3]):
    i = wp.tid()
    points[i] = wp.vec3(wp.float32(source[3 * i]), wp.float32(source[3 * i + 1]), wp.float32(source[3 * i + 2]))


@wp.kernel
def sample_mesh(mesh: wp.uint64, out: Reals):
    i = wp.tid()
    position = wp.mesh_eval_position(mesh, 0, 0.25, float(i) / 32.0)
    out[i] += wp.float64(position.x * position.y + position.z)


@ti.data_oriented
class Fields:
    def __init__(self):
        self.grid = ti.field(ti.f64, shape=(ROWS, COLUMNS), needs_grad=True)
        self.extent = ti.field(ti.i32, shape=())

    @ti.kernel
    def relax(self, source: ti.i32, target: ti.i32):
        for i in range(self.extent[None]):
            self.grid[target, i] = ti.sin(self.grid[source, i]) + self.grid[target, i] * 0.5

    @ti.kernel
    def scale(self, row: ti.i32):
        total = 0.0
        for i in range(COLUMNS):
            total += self.grid[row, i]
        mean = total / COLUMNS
        for i in range(COLUMNS):
            self.grid[row, i] = ti.sin(self.grid[row, i] * mean + 0.5)
