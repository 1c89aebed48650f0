"""JAX arrays as arrays, and kernels as operations of JAX. Expected gradients are JAX's own."""

import os
import subprocess
import sys

import numpy as np
import pytest
from shared_kernels import restart, simulate, simulate_twin, spin, spin_twin, step

import treadle as wp

jax = pytest.importorskip("jax")
jnp = jax.numpy


def random(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.uniform(0.5, 1.5, shape), jnp.float32) for shape in shapes]


def assert_same_with_gradients(function, twin, *inputs):
    def evaluate(run):
        outputs, pull_back = jax.vjp(lambda *given: jax.tree.leaves(run(*given)), *inputs)
        return [*outputs, *pull_back(random(*(output.shape for output in outputs)))]

    for actual, expected in zip(evaluate(function), evaluate(jax.jit(twin)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["bool", "uint16", "bfloat16", "float32"])
def test_memory_is_shared_both_ways(name):
    given = jnp.arange(12).reshape(4, 3).astype(name)
    shared = wp.from_jax(given)
    assert wp.dtype_to_jax(shared.dtype) == given.dtype and wp.dtype_from_jax(given.dtype) is shared.dtype
    assert shared.ptr == given.unsafe_buffer_pointer() == wp.to_jax(shared).unsafe_buffer_pointer()
    np.testing.assert_array_equal(wp.to_jax(shared[::-2, 1:]), given[::-2, 1:], strict=True)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_operations_match_their_twins(transform):
    spun, stepped = wp.jax_kernel(spin, 2), wp.jax_kernel(step, in_out_argnames=["state"])
    simulated, restarted = wp.jax_callable(simulate, output_dims=1), wp.jax_callable(restart, in_out_argnames=["total"])
    for function, twin, shapes in [
        (lambda v, w: spun(v, w, 2.0), lambda v, w: spin_twin(jnp, v, w, 2.0), [(5, 3), 5]),
        (lambda v, w: spun(v, w, 2.0)[1], lambda v, w: spin_twin(jnp, v, w, 2.0)[1], [(5, 3), 5]),
        (lambda x: stepped(x, x), lambda x: jnp.sin(x) * x, [5]),
        (lambda *x: simulated(*x, 3), lambda *x: simulate_twin(jnp, *x, 3), [5, 5]),
        (restarted, lambda x, total: (x * x).sum()[None], [5, 1]),
    ]:
        assert_same_with_gradients(transform(function), twin, *random(*shapes))


def test_batches_with_shared_and_traced_arguments():
    def batched(function):
        inner = jax.vmap(function, (1, None, None))
        return lambda v, w: jax.vmap(inner, (None, 0, 0))(v, w, jnp.arange(2.0) + 1)

    twin = batched(lambda *x: spin_twin(jnp, *x))
    assert_same_with_gradients(batched(wp.jax_kernel(spin, 2)), twin, *random((5, 4, 3), (2, 5)))


def test_jacobian_through_a_scan():
    stepped, [rate] = wp.jax_kernel(step, in_out_argnames=["state"]), random(4)

    def jacobian(advance):
        return jax.jacrev(lambda rate: jax.lax.scan(lambda x, _: (advance(rate, x), None), rate, length=3)[0])(rate)

    np.testing.assert_allclose(jacobian(lambda *x: stepped(*x)[0]), jacobian(lambda r, x: jnp.sin(x) * r), rtol=2e-5)


def test_wide_scalars_arrive_whole():
    @wp.kernel
    def high_bits(number: wp.uint64, shift: wp.vec2i, out: wp.array[int]):
        out[0] = int(number >> wp.uint64(shift[1]))

    assert wp.jax_kernel(high_bits, launch_dims=1)(5 << 40, (0, 40))[0] == 5


def test_mistakes_are_reported():
    function, [v, w] = wp.jax_kernel(spin, 2), random((4, 3), 4)
    with pytest.raises(TypeError, match=r"`spin`.*`w`.*expected elements of float32, but got int32"):
        function(v, jnp.arange(4), 1.0)
    with pytest.raises(TypeError, match=r"`v`.*ends in \(3,\)"):
        function(v.T, w, 1.0)
    with pytest.raises(TypeError, match="no gradient for `scale`"):
        jax.grad(lambda scale: function(v, w, scale)[0].sum())(1.0)
    with pytest.raises(ValueError, match="in_out_argnames"):
        wp.jax_kernel(spin, 2, in_out_argnames=["length"])
    with pytest.raises(Exception, match="out of bounds for `w`"):
        jax.block_until_ready(function(v, w[:2], 1.0))
    np.testing.assert_allclose(function(v, w, 1.0)[1], jnp.linalg.norm(v, axis=1), rtol=1e-6)


def test_a_checkpoint_keeps_none_of_the_buffers_of_an_operation_in_its_steps():
    @wp.kernel
    def double(x: wp.array[float], y: wp.array[float]):
        y[0] = 2.0 * x[0]

    @wp.kernel
    def multiply(x: wp.array[float], factor: float):
        x[0] *= factor

    operation, x = wp.jax_kernel(double), wp.ones(1, requires_grad=True)

    def advance(t):
        wp.launch(multiply, 1, [x, float(operation(jnp.full(1, t + 1.0))[0][0])])

    with wp.Tape() as tape:
        wp.autograd.checkpoint(advance, 3)
    tape.backward(x)
    assert x.grad.list() == [2 * 4 * 6]
    assert {region._memory for region in tape.recording.steps[0].reached} == {x._memory}


def on_four_devices():
    spec, mesh = jax.sharding.PartitionSpec, jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    stepped, spun = wp.jax_kernel(step, in_out_argnames=["state"]), wp.jax_kernel(spin, 2)

    def programs(step, spin):
        def scanned(rate, state):
            return jax.lax.scan(lambda state, _: (step(rate, state), None), state, length=2)[0]

        def with_a_sharded_number(v, w):
            return spin(v, w, jax.lax.axis_index("a") + 1.0)[0]

        batched = jax.vmap(step, (None, 0))
        yield step, (spec(), spec("a")), spec("a"), (2, 4)
        yield step, (spec("a"), spec("b")), spec(("a", "b")), (4, 4)
        yield step, (spec(), spec()), spec(), (4, 4)
        yield scanned, (spec(), spec("b")), spec("b"), (2, 4)
        yield batched, (spec(), spec("a")), spec("a"), (3, (4, 3))
        yield lambda *x: jax.lax.psum(step(*x), "a"), (spec("a"), spec()), spec(), (4, 2)
        yield with_a_sharded_number, (spec(), spec()), spec("a"), ((2, 3), 2)

    own = programs(lambda *x: stepped(*x)[0], spun)
    twins = programs(lambda rate, state: jnp.sin(state) * rate, lambda *x: spin_twin(jnp, *x))
    for (function, inputs, outputs, shapes), (twin, *_) in zip(own, twins):
        for checks in (True, False):
            shard = jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=checks)
            assert_same_with_gradients(shard(function), shard(twin), *random(*shapes))


def test_gradients_under_shard_map():
    settings = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"import runpy; runpy.run_path({__file__!r})['on_four_devices']()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings | {"JAX_PLATFORMS": "cpu"}, check=True)


def test_read_only_memory_can_be_given_to_jax():
    host = wp.array(np.arange(64, dtype=np.float32)).numpy()
    host.flags.writeable = False
    np.testing.assert_array_equal(wp.to_jax(wp.from_dlpack(host)), host)


def test_the_default_grid_has_the_axes_of_tid():
    @wp.kernel
    def row_sums(table: wp.array2d[float], sums: wp.array[float]):
        for j in range(table.shape[1]):
            sums[wp.tid()] += table[wp.tid(), j]

    assert_same_with_gradients(wp.jax_kernel(row_sums), lambda table: table.sum(1), *random((3, 4)))
