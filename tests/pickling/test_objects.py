"""Pickles and deep copies of optimisers, geometry and Taichi's fields."""

import copy
import gc

import numpy as np
import pytest

import treadle as wp
import treadle.taichi as ti

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


@pytest.mark.parametrize("make", [wp.optim.Adam, lambda params: wp.optim.SGD(params, momentum=0.9)])
def test_an_optimisation_is_resumed(duplicate, make):
    def descend(x, optimiser):
        for _ in range(3):
            optimiser.step([2.0 * x])
        return x.list()

    x = wp.array([1.0, -2.0], dtype=float)
    optimiser = make([x])
    before = descend(x, optimiser)
    twins = duplicate((x, optimiser))
    assert descend(x, optimiser) == descend(*twins) != before


@wp.struct
class Scene:
    floor: wp.uint64


@wp.kernel
def heights(scene: Scene, ids: wp.array[wp.uint64], total: wp.array[float]):
    for mesh in (scene.floor, ids[1]):
        total[0] += wp.mesh_query_ray(mesh, wp.vec3(0.25, 0.25, 0.0), wp.vec3(0.0, 0.0, 1.0), 10.0).t


def triangle():
    points = wp.array([[0, 0, 2], [1, 0, 2], [0, 1, 2]], dtype=wp.vec3, requires_grad=True)
    return wp.Mesh(points, wp.array([0, 1, 2], dtype=int), support_winding_number=True)


def test_the_ids_in_structs_and_arrays_lead_to_the_copy_of_a_mesh(duplicate):
    mesh = triangle()
    mesh.name = "floor"
    ids, scene, twin = duplicate((wp.array([7, mesh.id], dtype=wp.uint64), Scene(mesh.id), mesh))
    assert ids.list() == [7, scene.floor] == [7, twin.id] != [7, mesh.id]
    total = wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(heights, 1, [scene, ids, total])
    tape.backward(total)
    np.testing.assert_allclose(twin.points.grad.numpy()[:, 2], [1.0, 0.5, 0.5])
    assert (float(total), mesh.points.grad.numpy().any(), twin.name) == (4.0, False, "floor")


def test_an_id_brings_its_mesh_along(duplicate):
    mesh = copy.copy(triangle())
    gc.collect()
    assert copy.copy(Scene(mesh.id)).floor == mesh.id
    scene, ids = duplicate(Scene(mesh.id)), duplicate(wp.full(2, mesh.id, wp.uint64))
    del mesh
    gc.collect()
    total = wp.zeros(1)
    wp.launch(heights, 1, [scene, ids, total])
    assert float(total) == 4.0


def test_trees_and_grids(duplicate):
    @wp.kernel
    def near(tree: wp.uint64, grid: wp.uint64, found: wp.array2d[int]):
        for k in wp.bvh_query_aabb(tree, wp.vec3(4.0), wp.vec3(6.0)):
            found[0, k] = 1
        for k in wp.hash_grid_query(grid, wp.vec3(0.0), 1.0):
            found[1, k] = 1

    def search(tree, grid):
        found = wp.zeros((2, 2), int)
        wp.launch(near, 1, [tree.id, grid.id, found])
        return found.list()

    points = wp.array([[0.5] * 3, [5.0] * 3], dtype=wp.vec3)
    grid = wp.HashGrid(16, 16, 16)
    assert duplicate(grid).id != grid.id
    grid.build(points, 1.0)
    tree, grid = duplicate((wp.Bvh(points, points), grid))
    assert search(tree, grid) == [0, 1, 1, 0]
    tree.lowers.assign(points.numpy()[::-1])
    tree.refit()
    grid.build(tree.lowers, 1.0)
    assert search(tree, grid) == [1, 0, 0, 1]


@ti.dataclass
class Particle:
    v: ti.math.vec2
    mass: float

    @ti.func
    def energy(self):
        return 0.5 * self.mass * self.v.dot(self.v)


@ti.data_oriented
class Gas:
    def __init__(self):
        self.particles = Particle.field(2, needs_grad=True)
        self.energy = ti.field(float, (), needs_grad=True)
        self.update = self.measure

    @ti.kernel
    def push(self, particle: Particle):
        self.particles[0] = particle
        self.particles[1] = Particle(self.particles[0].v, 1.0)

    @ti.kernel
    def measure(self):
        for i in self.particles:
            self.energy[None] += self.particles[i].energy()


@pytest.fixture
def taichi():
    ti.init(arch=ti.cpu if wp.get_device().is_cpu else ti.cuda)


def test_a_simulation_in_taichi(duplicate, taichi):
    gas = Gas()
    twin, particle = duplicate((gas, Particle([1.0, 2.0], 2.0)))
    twin.push(particle)
    twin = duplicate(twin)
    with ti.ad.Tape(twin.energy):
        twin.update()
    assert (twin.energy[None], gas.energy[None]) == (7.5, 0.0)
    assert twin.particles.grad.v.to_numpy().tolist() == [[2.0, 4.0], [1.0, 2.0]]


def test_the_layouts_and_companions_of_fields(duplicate, taichi):
    x = ti.Vector.field(2, float, (2, 3), order="ji", offset=(-1, 0), needs_grad=True, needs_dual=True)
    wide, unplaced = ti.field(float, (1, 2, 1, 2, 3)), ti.field(ti.i8)
    values = ti.ndarray(ti.math.uvec2, 2), ti.ndarray(float, 2, needs_grad=True)
    x[-1, 2], x.grad[0, 1], x.dual[0, 0], wide[0, 1, 0, 1, 2] = [1, 2], [3, 4], [5, 6], 7.0
    values[1].grad[1] = 8.0
    grad, twin, elements, wide, unplaced, values = duplicate((x.grad, x, x.array, wide, unplaced, values))
    x.fill(0)
    assert (twin.grad is grad, twin.array is elements, elements.grad is grad.array) == (True, True, True)
    assert [list(twin[-1, 2]), list(grad[0, 1]), list(twin.dual[0, 0])] == [[1, 2], [3, 4], [5, 6]]
    assert (values[0].dtype, values[0].grad, values[1].grad[1]) == (ti.u32, None, 8.0)
    ti.root.dense(ti.i, 2).place(unplaced)
    ti.root.lazy_grad()
    assert (wide[0, 1, 0, 1, 2], wide.grad.shape, unplaced.shape) == (7.0, wide.snode.shape, (2,))


def test_parts_that_lead_back_to_their_mesh(duplicate):
    mesh = triangle()
    mesh.points.mesh = mesh
    mesh.ids = wp.array([mesh.id], dtype=wp.uint64)
    twin = duplicate(mesh)
    assert twin.points.mesh is twin
    ids, view, twin = duplicate((mesh.ids, mesh.ids[:], mesh))
    assert (twin.ids is ids, view.ptr, ids.list()) == (True, ids.ptr, [twin.id])
