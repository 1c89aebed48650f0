"""`jvp` and `hvp`, against JAX in float64 and against closed forms."""

import numpy as np
import pytest
from gradients.support import Reals, add_products, blank, drawn, variable

import treadle as wp
from treadle.autograd import hvp, jvp

f64, N, STEPS = wp.float64, 19, 4


def constant(values, dtype=f64):
    return wp.array(np.asarray(values, np.float64), dtype=dtype)


@wp.struct
class Bead:
    position: wp.vec2d
    speed: wp.vec2d
    rounds: int


@wp.kernel
def thread_beads(start: wp.array[wp.vec2d], beads: wp.array[Bead]):
    i = wp.tid()
    beads[i].position = start[i]
    beads[i].rounds = i % 4


@wp.kernel
def gather_forces(beads: wp.array[Bead], stiffness: Reals, force: wp.array[wp.vec2d]):
    i = wp.tid()
    offset = beads[i + 1].position - beads[i].position
    pull = stiffness[i] * (wp.length(offset) - f64(0.3)) * wp.normalize(offset)
    force[i] += pull
    force[i + 1] -= pull


@wp.kernel
def move(beads: wp.array[Bead], force: wp.array[wp.vec2d]):
    i = wp.tid()
    bead = beads[i]
    for _ in range(bead.rounds):
        bead.speed.x *= wp.cos(bead.speed.y)
    bead.speed += f64(0.2) * force[i]
    bead.position += f64(0.2) * bead.speed
    beads[i] = bead


@wp.kernel
def score(beads: wp.array[Bead], heights: Reals, loss: Reals):
    i = wp.tid()
    heights[i] = wp.exp(beads[i].position.y)
    loss[0] += heights[i] * wp.length_sq(beads[i].speed)


def chain(start, stiffness, heights, loss):
    beads, force = wp.zeros(N, dtype=Bead), wp.zeros(N, dtype=wp.vec2d)
    wp.launch(thread_beads, N, [start, beads])

    def step(t):
        force.zero_()
        wp.launch(gather_forces, N - 1, [beads, stiffness, force])
        wp.launch(move, N, [beads, force])

    wp.autograd.checkpoint(step, STEPS)
    wp.launch(score, N, [beads, heights, loss])


def chain_in_jax(jnp, position, stiffness):
    speed = jnp.zeros_like(position)
    for _ in range(STEPS):
        offset = position[1:] - position[:-1]
        length = jnp.linalg.norm(offset, axis=1, keepdims=True)
        pull = stiffness[:, None] * (length - 0.3) * offset / length
        force = jnp.pad(pull, [(0, 1), (0, 0)]) - jnp.pad(pull, [(1, 0), (0, 0)])
        speed = speed.at[:, 0].multiply(jnp.cos(speed[:, 1]) ** (np.arange(N) % 4)) + 0.2 * force
        position = position + 0.2 * speed
    heights = jnp.exp(position[:, 1])
    return heights, jnp.sum(heights * jnp.sum(speed**2, axis=1))


def test_a_simulation_with_loops_structs_and_overwrites_agrees_with_jax():
    jax = pytest.importorskip("jax")
    point, direction = (drawn(N, 2), drawn(N - 1, seed=1)), (drawn(N, 2, seed=2) - 1, drawn(N - 1, seed=3) - 1)

    def twin(*given):
        return chain_in_jax(jax.numpy, *given)

    @jax.jit
    def products(point, direction):
        return jax.jvp(twin, point, direction), jax.jvp(jax.grad(lambda *x: twin(*x)[1], (0, 1)), point, direction)

    was_wide = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        (values, tangents), (_, curvatures) = jax.tree.map(np.asarray, products(point, direction))
    finally:
        jax.config.update("jax_enable_x64", was_wide)

    inputs, (heights, loss) = [constant(point[0], wp.vec2d), constant(point[1])], (blank(N), blank(1))
    vectors = [constant(direction[0], wp.vec2d), constant(direction[1])]
    first = jvp(lambda: chain(*inputs, heights, loss), inputs=inputs, tangents=vectors, outputs=[heights, loss])
    np.testing.assert_allclose(loss.numpy(), values[1], rtol=1e-12)
    second = hvp(lambda: chain(*inputs, heights, loss), inputs=inputs, vectors=vectors, loss=loss)
    for found, expected in zip([*first, *second], [*tangents, *curvatures], strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-10, atol=1e-12)
    np.testing.assert_array_equal(vectors[1].numpy(), direction[1])
    assert not loss.grad.numpy().any() and not heights.grad.numpy().any()


def loss_of(kernel, dim=1):
    def run(*arrays):
        wp.launch(kernel, dim, [*arrays, loss := blank(1)])
        return loss

    return run


def hessian(run, point):
    return np.stack([hvp(run, [constant(point)], [unit])[0].numpy() for unit in np.eye(len(point))])


@wp.func
def misfit(a: f64):
    return (wp.sqrt(a) - f64(2.0)) ** f64(2.0)


@wp.kernel
def misfits(x: Reals, loss: Reals):
    loss[0] = misfit(x[0]) + wp.log(x[1]) * wp.log(x[1]) + (f64(1.0) / x[2] - f64(0.5)) ** f64(2.0)


@wp.kernel
def slope_of_misfit(x: Reals, loss: Reals):
    loss[0] = wp.grad(misfit)(x[0])


def test_a_residual_that_is_exactly_zero_keeps_its_curvature():
    np.testing.assert_allclose(hessian(loss_of(misfits), [4, 1, 2]), np.diag([1 / 8, 2, 1 / 8]), rtol=1e-14)
    x = variable([4])
    with wp.Tape() as tape:
        slope = loss_of(slope_of_misfit)(x)
    tape.backward(slope)
    assert x.grad.numpy()[0] == jvp(loss_of(slope_of_misfit), x, [[1.0]])[0].numpy()[0] == 1 / 8


@wp.func
def stepped_square(a: f64):
    return wp.round(a * a)


@wp.func_grad(stepped_square)
def as_if_smooth(a: f64, result: f64):
    wp.adjoint[a] += f64(2.0) * a * result


@wp.kernel
def cube_in_place(x: Reals, loss: Reals):
    x[0] = stepped_square(x[0])
    loss[0] = stepped_square(x[0]) ** f64(2.0)


def test_a_custom_gradient_counts_wherever_its_function_is_called():
    assert hessian(loss_of(cube_in_place), [2]) == 8 * 7 * 2**6


@wp.kernel
def through_a_local_array(x: Reals, loss: Reals):
    powers = wp.zeros(shape=5, dtype=f64)
    powers[0] = x[0]
    for k in range(1, x.shape[0] + 3):
        powers[k] = powers[k - 1] * x[k % 2]
    loss[0] = powers[4]


def test_a_local_array():
    np.testing.assert_allclose(hessian(loss_of(through_a_local_array), [2, 3]), [[108, 72], [72, 16]])


@wp.kernel
def cubes(x: Reals, loss: Reals):
    loss[0] += x[wp.tid()] ** f64(3.0)


def test_an_input_that_is_set_inside_keeps_its_direction_as_on_a_tape():
    x = blank(2)

    def run():
        x.assign([1.0, 2.0])
        return loss_of(cubes, 2)(x)

    assert jvp(run, [x], [[1, 1]])[0].numpy().tolist() == [15]
    assert hvp(run, [x], [[1, 1]])[0].numpy().tolist() == [6, 12]


def test_what_does_not_depend_on_the_inputs_has_zeros():
    x, other = variable([1]), variable([2])
    for product in (jvp, hvp):
        assert product(lambda: loss_of(cubes)(other), [x], [[1]])[0].numpy().tolist() == [0]


@wp.struct
class Holder:
    values: Reals


def test_constants_in_an_array_of_structs_keep_their_gradients():
    @wp.kernel
    def weighted(x: Reals, holders: wp.array[Holder], loss: Reals):
        loss[0] = holders[0].values[0] * x[0] * x[0]

    weights = variable([3])
    holders = wp.array([Holder(values=weights)], dtype=Holder)
    assert hessian(lambda x: loss_of(weighted)(x, holders), [5]) == 6
    assert weights.grad.numpy() == 0


def test_the_points_of_a_mesh():
    @wp.kernel
    def height_squared(mesh: wp.uint64, loss: Reals):
        loss[0] = f64(wp.mesh_eval_position(mesh, 0, 0.5, 0.25).z) ** f64(2.0)

    points = wp.array([[0, 0, 2], [1, 0, 2], [0, 1, 2]], dtype=wp.vec3)
    mesh, lift = wp.Mesh(points, wp.array([0, 1, 2], dtype=int)), [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert jvp(lambda: loss_of(height_squared)(mesh.id), [points], [lift])[0].numpy() == 2
    [product] = hvp(lambda: loss_of(height_squared)(mesh.id), [points], [lift])
    assert product.numpy()[:, 2].tolist() == [0.5, 0.25, 0.25]


def test_a_tile_that_is_changed_in_place():
    @wp.kernel
    def square_of_squares(x: Reals, loss: Reals):
        t = wp.tile_load(x, 2)
        t *= t
        total = wp.tile_sum(t)
        wp.tile_store(loss, total * total)

    def run(x):
        wp.launch_tiled(square_of_squares, 1, [x, loss := blank(1)], block_dim=4)
        return loss

    np.testing.assert_allclose(hessian(run, [1, 2]), [[28, 16], [16, 52]])


@wp.kernel
def logarithm(matrices: wp.array[wp.mat33d]):
    U, sigma, V = wp.svd3(matrices[0])
    matrices[0] = U * wp.diag(wp.vec3d(wp.log(sigma[0]), wp.log(sigma[1]), wp.log(sigma[2]))) * wp.transpose(V)


def test_a_decomposition_has_tangents_at_repeated_values():
    matrix, change = constant([np.eye(3)], wp.mat33d), drawn(3, 3)
    [found] = jvp(lambda: wp.launch(logarithm, 1, [matrix]), [matrix], [[change]], [matrix])
    np.testing.assert_allclose(found.numpy()[0], (change + change.T) / 2, atol=1e-6)


def test_what_cannot_be_followed_is_refused():
    x = variable([1])
    for product in (jvp, hvp):
        with pytest.raises(RuntimeError, match="`record_func` cannot be used inside"):
            product(lambda: wp.Tape().record_func(print, [x]), [x], [x], x)


@pytest.mark.parametrize("product", [jvp, hvp])
def test_mistakes(product):
    x, run = variable([1, 2]), loss_of(cubes)
    with pytest.raises(ValueError, match="for each of the 1 inputs"):
        product(run, [x], [x, x])
    with pytest.raises(ValueError, match="the dtype and the shape"):
        product(run, [x], [x[:1]])
    with pytest.raises(ValueError, match="share elements"):
        product(run, [x, x[1:]], [x, x[1:]])
    with pytest.raises(TypeError, match="hold floats"):
        product(run, [wp.zeros(2, dtype=int)], [x])
    with pytest.raises((TypeError, ValueError), match="None"):
        product(lambda: None, [x], [x])


@pytest.mark.parametrize("outer, inner", [(jvp, hvp), (hvp, hvp), (hvp, jvp)])
def test_third_derivatives_are_refused(outer, inner):
    x, direction = variable([2]), variable([1])

    def energy():
        wp.launch(add_products, 1, [x, x, total := blank(1)])
        return total

    with pytest.raises(RuntimeError, match="no third derivatives"):
        outer(lambda: inner(energy, [x], [direction])[0], [x], [direction])
