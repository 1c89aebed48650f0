"""Gradients through queries, against differences of brute force."""

import gc

import numpy as np
import pytest
from differences import check_gradient, finite_differences
from geometry.brute_force import distances, dot, ints, nearest_points, ray_hits, soup, torus, vec3s, winding_numbers

import treadle as wp
from treadle.runtime.commands.command import Move

POINTS, FACES = torus(5, 4)
QUERIES = np.random.default_rng(1).uniform(-1.5, 1.5, (12, 3)).astype(np.float32)


def variable(values):
    return vec3s(values, requires_grad=True)


def nearest(queries, points):
    best = distances(queries, points[FACES]).argmin(axis=1)
    return nearest_points(queries, points[FACES])[np.arange(len(queries)), best]


@wp.func
def nearest_position(mesh: wp.uint64, point: wp.vec3):
    found = wp.mesh_query_point_no_sign(mesh, point, 10.0)
    return wp.mesh_eval_position(mesh, found.face, found.u, found.v)


@wp.kernel
def project(mesh: wp.uint64, queries: wp.array[wp.vec3], positions: wp.array[wp.vec3]):
    positions[wp.tid()] = nearest_position(mesh, queries[wp.tid()])


def projected(mesh, queries):
    positions = wp.zeros(len(queries), dtype=wp.vec3, requires_grad=True)
    wp.launch(project, len(queries), [mesh.id, queries], [positions])
    return positions


def test_the_nearest_point_moves_with_the_query_and_with_a_mesh_that_is_passed_only_by_its_id():
    check_gradient(
        lambda queries, points: projected(wp.Mesh(points, ints(FACES)), queries),
        nearest,
        variable(QUERIES),
        variable(POINTS),
    )


@wp.kernel
def trace(
    mesh: wp.uint64,
    starts: wp.array[wp.vec3],
    directions: wp.array[wp.vec3],
    depths: wp.array[float],
    normals: wp.array[wp.vec3],
    speeds: wp.array[wp.vec3],
):
    i = wp.tid()
    hit = wp.mesh_query_ray(mesh, starts[i], directions[i], 100.0)
    depths[i], normals[i] = hit.t, hit.normal + wp.mesh_eval_face_normal(mesh, hit.face)
    speeds[i] = wp.mesh_eval_velocity(mesh, hit.face, hit.u, hit.v)


def test_a_hit_moves_with_the_ray_the_points_and_the_velocities():
    def program(starts, directions, points, velocities):
        mesh = wp.Mesh(points, ints(FACES), velocities)
        outputs = [wp.zeros(len(starts), dtype=dtype, requires_grad=True) for dtype in (float, wp.vec3, wp.vec3)]
        wp.launch(trace, len(starts), [mesh.id, starts, directions], outputs)
        return tuple(outputs)

    def twin(starts, directions, points, velocities):
        hits = ray_hits(starts, directions, points[FACES])
        t, corners = hits.min(axis=1), FACES[hits.argmin(axis=1)]
        a, b, c = np.moveaxis(points[corners], 1, 0)
        normal, at = np.cross(b - a, c - a), starts + t[:, None] * directions
        weights = np.stack([dot(np.cross(x - at, y - at), normal) for x, y in ((b, c), (c, a), (a, b))], axis=1)
        speeds = (velocities[corners] * (weights / dot(normal, normal)[:, None])[..., None]).sum(axis=1)
        return t, 2 * normal / np.linalg.norm(normal, axis=1, keepdims=True), speeds

    directions = POINTS[FACES[::4][:6]].mean(axis=1) - 2 * QUERIES[:6]
    check_gradient(program, twin, *map(variable, (2 * QUERIES[:6], directions, POINTS, np.cos(3 * POINTS))))


@wp.struct
class Obstacle:
    is_solid: bool
    mesh: wp.uint64


@wp.kernel
def project_onto_each(obstacles: wp.array[Obstacle], queries: wp.array[wp.vec3], positions: wp.array[wp.vec3]):
    i = wp.tid()
    positions[i] = nearest_position(obstacles[i % 2].mesh, queries[i])


def test_each_thread_may_load_the_id_of_another_mesh():
    bystander = wp.Mesh(variable(POINTS), ints(FACES))
    bystander.points.grad.fill_(1.0)

    def program(first, second):
        meshes = [wp.Mesh(points, ints(FACES)) for points in (first, second)]
        obstacles = wp.array([Obstacle(True, mesh.id) for mesh in meshes], dtype=Obstacle)
        positions = wp.zeros(len(QUERIES), dtype=wp.vec3, requires_grad=True)
        wp.launch(project_onto_each, len(QUERIES), [obstacles, vec3s(QUERIES)], [positions])
        return positions

    def twin(first, second):
        return np.where(np.arange(len(QUERIES))[:, None] % 2, nearest(QUERIES, second), nearest(QUERIES, first))

    check_gradient(program, twin, variable(POINTS), variable(POINTS[:, ::-1]))
    with wp.Tape() as tape:
        output = program(variable(POINTS), variable(POINTS))
    tape.backward(grads={output: wp.ones_like(output)})
    tape.zero()
    assert (bystander.points.grad.numpy() == 1.0).all()


@wp.kernel
def twist(points: wp.array[wp.vec3]):
    p = points[wp.tid()]
    points[wp.tid()] = wp.vec3(p[2] + 0.3 * p[0] * p[1], p[0], p[1])


def twisted(p):
    return np.stack([p[:, 2] + 0.3 * p[:, 0] * p[:, 1], p[:, 0], p[:, 1]], axis=1)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_mesh_may_be_refitted_between_recorded_launches(in_place):
    def program(queries, points):
        mesh = wp.Mesh(points, ints(FACES))
        for _ in range(3):
            queries = projected(mesh, queries)
            moved = mesh.points if in_place else wp.clone(mesh.points)
            wp.launch(twist, len(points), [moved])
            mesh.refit() if in_place else setattr(mesh, "points", moved)
        return queries

    def twin(queries, points):
        for _ in range(3):
            queries, points = nearest(queries, points), twisted(points)
        return queries

    check_gradient(program, twin, variable(QUERIES[:6]), variable(POINTS), tolerance=1e-3)


def expected_for_points():
    return finite_differences(lambda points: nearest(QUERIES, points).sum(), POINTS)[0]


def test_a_tape_outlives_its_mesh_and_what_happens_to_that_after_recording():
    points = variable(POINTS)
    mesh = wp.Mesh(points, ints(FACES))
    with wp.Tape() as tape:
        positions = projected(mesh, vec3s(QUERIES))
    mesh.points = vec3s(twisted(POINTS))
    points.fill_(7.0)
    del mesh
    gc.collect()
    for _ in range(2):
        tape.backward(grads={positions: wp.ones_like(positions)})
        np.testing.assert_allclose(points.grad.numpy(), expected_for_points(), atol=1e-3)
        tape.zero()
        assert not points.grad.numpy().any()


@pytest.mark.parametrize("when", ["before recording", "after recording", "manual adjoint"])
def test_the_points_may_get_their_gradient_after_the_mesh_is_made(when):
    mesh, queries = wp.Mesh(vec3s(POINTS), ints(FACES)), vec3s(QUERIES)
    mesh.points.requires_grad = when == "before recording"
    with wp.Tape() as tape:
        positions = projected(mesh, queries)
    mesh.points.requires_grad = True
    positions.grad.fill_(1.0)
    if when == "manual adjoint":
        wp.launch(project, len(queries), [mesh.id, queries], [positions], adjoint=True)
    else:
        tape.backward()
    np.testing.assert_allclose(mesh.points.grad.numpy(), expected_for_points(), atol=1e-3)


def test_an_id_may_be_a_constant_of_the_kernel():
    mesh = wp.Mesh(variable(POINTS), ints(FACES))
    constant = wp.uint64(mesh.id)

    @wp.kernel
    def first_corner(out: wp.array[float]):
        out[0] = wp.length_sq(wp.mesh_get_point(constant, 0))

    out = wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(first_corner, 1, [out])
    mesh.points.zero_()
    tape.backward(out)
    np.testing.assert_allclose(mesh.points.grad.numpy()[0], 2 * POINTS[0])


@wp.kernel
def square_through_id(mesh: wp.uint64):
    points = wp.mesh_get(mesh).points
    points[wp.tid()] = wp.cw_mul(points[wp.tid()], points[wp.tid()])


@wp.kernel
def square_beside_id(mesh: wp.uint64, points: wp.array[wp.vec3]):
    own = wp.mesh_get(mesh).points[wp.tid()]
    points[wp.tid()] = wp.cw_mul(own, own)


def test_a_kernel_may_overwrite_the_points_that_it_reaches_by_the_id():
    def program(points):
        mesh = wp.Mesh(points, ints(FACES))
        positions = projected(mesh, vec3s(QUERIES))
        wp.launch(square_through_id, len(points), [mesh.id])
        wp.launch(square_beside_id, len(points), [mesh.id, points])
        return positions, wp.clone(points)

    check_gradient(program, lambda points: (nearest(QUERIES, points), points**4), variable(POINTS))


@wp.kernel
def repel(grid: wp.uint64, x: wp.array[wp.vec3], moved: wp.array[wp.vec3]):
    i = wp.hash_grid_point_id(grid, wp.tid())
    push, damping = wp.vec3(), float(1.0)
    for j in wp.hash_grid_query(grid, x[i], 0.5):
        gap = wp.length(x[i] - x[j])
        if j == i or gap >= 0.5:
            continue
        push += (x[i] - x[j]) * (0.5 - gap) ** 2.0
        damping *= 0.5 + gap
    moved[i] = wp.vec3(x[i][1], x[i][2], -x[i][0]) + push * damping


def test_a_grid_may_be_rebuilt_between_recorded_loops_over_neighbours():
    def program(x):
        grid = wp.HashGrid(4, 5, 3)
        for step in range(3):
            grid.build(x, 0.5 / (step + 1))
            moved = wp.zeros_like(x)
            wp.launch(repel, len(x), [grid.id, x], [moved])
            x = moved
        grid.build(wp.zeros(100, dtype=wp.vec3), 1.0)
        return x

    def twin(x):
        for _ in range(3):
            offsets = x[:, None] - x
            gaps = np.minimum(np.linalg.norm(offsets, axis=-1) + np.eye(len(x)), 0.5)
            push = (offsets * (0.5 - gaps[..., None]) ** 2).sum(axis=1)
            x = x[:, [1, 2, 0]] * [1, 1, -1] + push * (0.5 + gaps).prod(axis=1, keepdims=True)
        return x

    check_gradient(program, twin, variable(np.random.default_rng(2).uniform(-0.6, 0.6, (30, 3))))


@wp.kernel
def gather_overlaps(bvh: wp.uint64, centres: wp.array[wp.vec3], totals: wp.array[float]):
    i, j = wp.tid(), 0
    query = wp.bvh_query_sphere(bvh, centres[i], 0.6)
    while wp.bvh_query_next(query, j):
        totals[i] += wp.dot(centres[i], centres[j])


def test_a_tree_may_be_rebuilt_between_recorded_loops_over_its_items():
    def program(centres):
        bvh, totals = wp.Bvh(centres, centres), wp.zeros(len(centres), requires_grad=True)
        for _ in range(2):
            wp.launch(gather_overlaps, len(centres), [bvh.id, centres], [totals])
            wp.launch(twist, len(centres), [centres])
            bvh.rebuild()
        return totals

    def twin(x):
        return sum(((p @ p.T) * (np.linalg.norm(p[:, None] - p, axis=-1) <= 0.6)).sum(axis=1) for p in (x, twisted(x)))

    check_gradient(program, twin, variable(soup(7)[0]))


@wp.kernel
def signed_distances(mesh: wp.uint64, queries: wp.array[wp.vec3], out: wp.array[float]):
    query = queries[wp.tid()]
    for _ in range(len(queries) // 6):
        found = wp.mesh_query_point(mesh, query, 10.0)
        out[wp.tid()] += found.sign * wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - query)
        query *= 0.7


def test_a_backward_pass_does_not_search_again_and_so_keeps_no_old_boxes():
    def program(queries, points):
        out = wp.zeros(len(queries), requires_grad=True)
        wp.launch(signed_distances, len(queries), [mesh.id, queries], [out])
        mesh._tree.boxes.numpy()["upper"] = -1e9  # The tape cannot see this.
        return out

    def twin(queries, points):
        signs = [1 - 2 * np.round(winding_numbers(x, points[FACES])) for x in (queries, 0.7 * queries)]
        return sum(sign * distances(x, points[FACES]).min(axis=1) for sign, x in zip(signs, (queries, 0.7 * queries)))

    mesh = wp.Mesh(variable(POINTS), ints(FACES))
    check_gradient(program, twin, variable(QUERIES), mesh.points)
    with wp.Tape() as tape:
        program(variable(QUERIES), mesh.points)
        mesh.refit()
    saved = sum(step.target._layout.high for step in tape.recording.steps if isinstance(step, Move))
    assert saved < mesh._tree.boxes.capacity / 2


def test_the_steps_of_a_checkpoint_may_build_a_grid_and_refit_a_mesh():
    def gradients(run):
        x, points = variable(0.4 * QUERIES), variable(POINTS)
        moved, grid, mesh = wp.zeros_like(x), wp.HashGrid(4, 4, 4), wp.Mesh(points, ints(FACES))

        def step(t):
            grid.build(x, 0.5 + 0.1 * t)
            wp.launch(repel, len(x), [grid.id, x], [moved])
            wp.launch(project, len(x), [mesh.id, moved], [x])
            wp.launch(twist, len(points), [points])
            mesh.refit()

        with wp.Tape() as tape:
            run(step, 5)
        tape.backward(grads={x: wp.ones_like(x)})
        return np.concatenate([x.grad.numpy(), points.grad.numpy()])

    expected = gradients(lambda step, steps: list(map(step, range(steps))))
    assert abs(expected).max() > 0.1
    np.testing.assert_allclose(gradients(wp.autograd.checkpoint), expected, atol=1e-4)


def test_a_graph_replays_a_refit_with_its_tape():
    points = variable(twisted(POINTS))
    mesh, queries = wp.Mesh(points, ints(FACES)), vec3s(QUERIES)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            mesh.refit()
            positions = projected(mesh, queries)
            wp.launch(twist, len(points), [points])
            mesh.refit()
        tape.backward(grads={positions: wp.ones_like(positions)})
    for _ in range(2):
        points.assign(POINTS)
        points.grad.zero_()
        wp.capture_launch(capture.graph)
        np.testing.assert_allclose(points.grad.numpy(), expected_for_points(), atol=1e-3)


def test_forward_mode_follows_the_query_and_the_points_through_a_refit():
    mesh, queries = wp.Mesh(vec3s(POINTS), ints(FACES)), vec3s(QUERIES)
    directions = np.cos(QUERIES).astype(np.float64), np.sin(3 * POINTS).astype(np.float64)

    def run():
        wp.launch(twist, len(mesh.points), [mesh.points])
        mesh.refit()
        return projected(mesh, queries)

    [tangent] = wp.autograd.jvp(run, [queries, mesh.points], list(map(vec3s, directions)))
    ahead, behind = (nearest(QUERIES + h * directions[0], twisted(POINTS + h * directions[1])) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(tangent.numpy(), (ahead - behind) / 2e-6, atol=1e-3)
