"""Tensors as arrays, and kernels as operations of PyTorch. Expected gradients are PyTorch's own."""

import gc
import subprocess
import sys
from functools import partial

import pytest
from shared_kernels import Floats, add_squares, restart, simulate, simulate_twin, spin, spin_twin, step

import treadle as wp
from treadle.runtime.api.tape import open_tape

torch = pytest.importorskip("torch")


def random(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator, dtype=dtype).add(0.5).requires_grad_() for shape in shapes]


def assert_same_with_gradients(function, twin, *inputs):
    def evaluate(run):
        outputs = run(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        seeds = random(*(output.shape for output in outputs))
        return outputs, torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)

    torch.testing.assert_close(evaluate(function), evaluate(twin))


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
def test_memory_is_shared_both_ways(name):
    tensor = torch.arange(24).reshape(4, 6).to(getattr(torch, name))[1::2, ::3]
    for shared in (wp.from_torch(tensor), wp.from_dlpack(tensor)):
        assert (shared.ptr, shared.dtype) == (tensor.data_ptr(), getattr(wp, name))
        for back in (wp.to_torch(shared), torch.from_dlpack(shared), torch.from_dlpack(wp.to_dlpack(shared))):
            assert back.data_ptr() == tensor.data_ptr() and back.dtype == tensor.dtype and torch.equal(back, tensor)


def test_each_side_keeps_the_memory_alive():
    shared, tensor = wp.from_torch(torch.full((1 << 18,), 2.0)), wp.to_torch(wp.full(1 << 18, 3.0))
    gc.collect()
    assert (shared.numpy() == 2).all() and (tensor == 3).all()


def test_tape_fills_the_gradients_of_tensors():
    x, total = torch.arange(8.0)[::2].requires_grad_(), wp.zeros(1, requires_grad=True)
    x.grad = torch.ones(4)
    with wp.Tape() as tape:
        wp.launch(add_squares, 4, [x, total])
        wp.launch(add_squares, 4, [wp.from_torch(x), total])
    tape.backward(total)
    assert x.grad.tolist() == [1, 9, 17, 25]
    assert wp.to_torch(total).grad.data_ptr() == total.grad.ptr


def test_tape_detects_a_change_in_place():
    [x], total = random(4), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(add_squares, 4, [x, total])
    x.detach().mul_(2)
    with pytest.raises(RuntimeError, match=r"add_squares.*inplace"):
        tape.backward(total)


@pytest.mark.parametrize(
    "wrong, complaint",
    [
        (torch.ones(4, 3, dtype=torch.float64), "expected elements of float32, but got float64"),
        (torch.ones(4, 2), r"ends in \(3,\).*\(4, 2\)"),
        (torch.ones(2, 4, 3), r"expected (a 1-D array|the shape \(\*, 3\))"),
        (torch.ones(4, 3, device="meta"), 'device "cpu".*"meta"'),
        (torch.ones(4, 3).to_sparse(), "dense"),
    ],
)
def test_wrong_tensors_are_named(wrong, complaint):
    with pytest.raises(TypeError, match=f"`spin`.*`v`.*{complaint}"):
        wp.launch(spin, 4, [wrong, torch.ones(4), 1.0, torch.ones(4, 3), torch.ones(4)])
    with pytest.raises(TypeError, match=f"`spin`.*`v`.*{complaint}"):
        wp.torch_function(spin, 2)(wrong, torch.ones(4), 1.0)


def test_wrong_strides_are_named():
    with pytest.raises(TypeError, match=r"`turned`.*contiguous"):
        wp.launch(spin, 4, [torch.ones(4, 3), torch.ones(4), 1.0, torch.ones(3, 4).T, torch.ones(4)])
    with pytest.raises(TypeError, match="expanded"):
        wp.from_torch(torch.ones(1).expand(3), requires_grad=True)


def test_kernel_passes_gradcheck():
    @wp.kernel
    def blend(m: wp.array[wp.mat22d], index: wp.array[int], out: wp.array[wp.float64], copied: wp.array[int]):
        i = wp.tid()
        out[i] = wp.determinant(m[index[i]] * m[i])
        copied[i] = index[i]

    function, index = wp.torch_function(blend, 2), torch.tensor([2, 0, 2], dtype=torch.int32)
    inputs = random((3, 2, 2), dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda m: function(m, index), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda m: function(m, index)[0], inputs, check_fwd_over_rev=True)


def test_second_derivatives_of_functions_and_of_shared_inputs():
    simulated, spun = wp.torch_function(simulate, output_dims=1), wp.torch_function(spin, 2)

    def derivatives(simulate, spin):
        def energy(x):
            return simulate(x, x, 2).square().sum() + spin(x.expand(3, 3), x, 2.0)[0].square().sum()

        [x] = random(3)
        [force] = torch.autograd.grad(energy(x), x, create_graph=True)
        return torch.autograd.grad(force.square().sum(), x), torch.func.hessian(energy)(x), torch.func.jacfwd(energy)(x)

    twins = partial(simulate_twin, torch), partial(spin_twin, torch)
    torch.testing.assert_close(derivatives(simulated, spun), derivatives(*twins), rtol=1e-4, atol=1e-5)


def test_operations_match_their_twins():
    spun, stepped = wp.torch_function(spin, 2), wp.torch_function(step, in_out_argnames=["state"])
    assert_same_with_gradients(
        lambda v, w: spun(v.T, w.expand(5), 2.0),
        lambda v, w: spin_twin(torch, v.T, w.expand(5), 2.0),
        *random((3, 5), 1),
    )
    assert_same_with_gradients(lambda x: stepped(x, stepped(x, x)), lambda x: (x.sin() * x).sin() * x, *random(5))
    simulated = wp.torch_function(simulate, output_dims=1)
    assert_same_with_gradients(lambda *x: simulated(*x, 3), lambda *x: simulate_twin(torch, *x, 3), *random(5, 5))
    restarted = wp.torch_function(restart, in_out_argnames=["total"])
    assert_same_with_gradients(restarted, lambda x, total: (x * x).sum()[None], *random(5, 1))


def test_transforms_of_torch_func():
    spun, (v, w) = wp.torch_function(spin, 2), random((4, 2, 3), 4)

    def transformed(function):
        def loss(v, w):
            return sum(part.square().sum() for part in function(v, w, 2.0))

        def batch_loss(v, w):
            return torch.vmap(loss, (1, None))(v, w).prod()

        per_member = torch.vmap(torch.func.grad(loss, (0, 1)), (1, None))(v, w)
        jacobian = torch.func.jacrev(lambda w: function(v[:, 0], w, 2.0)[0])(w)
        return per_member, jacobian, torch.func.grad(batch_loss)(v, w), torch.autograd.grad(batch_loss(v, w), w)

    torch.testing.assert_close(transformed(spun), transformed(lambda *x: spin_twin(torch, *x)))


def test_inputs_by_name_and_empty_ones():
    spun = wp.torch_function(spin, 2)
    for size in (0, 2):
        inputs = random((size, 3), size)
        assert_same_with_gradients(lambda v, w: spun(v, scale=2, w=w), lambda *x: spin_twin(torch, *x, 2), *inputs)
    with pytest.raises(TypeError, match="given 3 arguments and `w`"):
        spun(*inputs, 1.0, w=inputs[1])


def test_nothing_is_counted_twice():
    scratch, [x, captured] = wp.zeros(1, requires_grad=True), random(3, 3)
    captured.grad = torch.ones(3)

    def run(x: Floats):
        scratch.zero_()
        wp.launch(add_squares, 3, [x, scratch])
        wp.launch(add_squares, 3, [captured, scratch])
        return scratch, scratch

    function = wp.torch_function(run, num_outputs=0)
    total = sum([*function(x), *function(2 * x)])
    for times in (1, 2):
        with pytest.warns(wp.GradientWarning, match="not one of its inputs"):
            total.backward(retain_graph=True)
        torch.testing.assert_close(x.grad, times * 20 * x.detach())
    assert captured.grad.tolist() == [1, 1, 1] and not scratch.grad.numpy().any()


def test_gradient_passes_through_borrowed_scratch_and_recorded_functions():
    def run(x: Floats, total: Floats):
        scratch = torch.zeros(1)
        wp.launch(add_squares, 3, [x, scratch])
        wp.launch(add_squares, 1, [scratch, total])
        open_tape().record_func(lambda: total.grad.assign(3 * total.grad.numpy()), [total])

    [x] = random(3)
    wp.torch_function(run, output_dims=1)(x).backward()
    torch.testing.assert_close(x.grad, 12 * (x * x).sum() * x)


def test_gradient_reaches_the_points_of_a_mesh():
    @wp.kernel
    def height(mesh: wp.uint64, out: Floats):
        out[0] = wp.mesh_eval_position(mesh, 0, 0.5, 0.125)[2]

    kept = wp.Mesh(wp.array(torch.eye(3).numpy(), wp.vec3), wp.array([0, 1, 2], int))

    def with_a_new_mesh(points: wp.array[wp.vec3], out: Floats):
        mesh = wp.Mesh(points, kept.indices)
        wp.launch(height, 1, [mesh.id, out])

    def with_the_kept_mesh(points: wp.array[wp.vec3], out: Floats):
        wp.copy(kept.points, points)
        kept.refit()
        wp.launch(height, 1, [kept.id, out])

    weights = torch.tensor([[0.5, 0.125, 0.375]])
    for run in (with_a_new_mesh, with_the_kept_mesh):
        function = wp.torch_function(run, output_dims=1)
        assert_same_with_gradients(
            lambda p, f=function: f(p) * f(2 * p), lambda p: 2 * (weights @ p[:, 2]) ** 2, *random((3, 3))
        )


def test_an_array_within_an_array_of_structs_is_refused():
    @wp.struct
    class Holder:
        values: Floats

    @wp.kernel
    def first(holders: wp.array[Holder], out: Floats):
        out[0] = holders[0].values[0]

    def run(x: Floats, out: Floats):
        wp.launch(first, 1, [wp.array([Holder(x)], Holder), out])

    with pytest.raises(RuntimeError, match="stored in another array"):
        wp.torch_function(run)(*random(1)).backward()


def test_operation_detects_changes_in_place():
    def square_twice(x: Floats, first: Floats, second: Floats):
        wp.launch(add_squares, 1, [x, first])
        wp.launch(add_squares, 1, [first, second])

    function, [x] = wp.torch_function(square_twice, 2), random(1)
    function(x)[1].mul_(2).backward()
    torch.testing.assert_close(x.grad, 8 * x.detach() ** 3)
    for changed in range(2):
        first, second = function(x)
        (x, first)[changed].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            second.backward()


def test_what_has_no_gradient_is_an_error():
    function, [v, w, scale] = wp.torch_function(spin, 2), random((2, 3), 2, ())
    with pytest.raises(TypeError, match="no gradient for `scale`"):
        function(v, w, scale)
    [gradient] = torch.autograd.grad(function(v, w, 1.0)[1].sum(), v, create_graph=True)
    [second] = torch.autograd.grad(gradient.square().sum(), v, create_graph=True)
    with pytest.raises(RuntimeError, match="third derivatives"):
        (second * v).sum().backward()
    with pytest.raises(TypeError, match="`step` writes to `state`, whose memory is read-only"):
        wp.torch_function(overwrite_input)(w)
    with pytest.raises(TypeError, match=r"3 inputs \(v, w, scale\)"):
        function(v, w)


def overwrite_input(x: Floats, y: Floats):
    wp.launch(step, 1, [y, x])


def test_operation_compiles_without_a_break():
    spun, simulated = wp.torch_function(spin, 2), wp.torch_function(simulate)

    def model(v, w, scale):
        turned, length = spun(v * 2, w, scale)
        return turned + simulated(length, w, 2, output_dims=1)

    def twin(v, w, scale):
        turned, length = spin_twin(torch, v * 2, w, scale)
        return turned + simulate_twin(torch, length, w, 2)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for size, scale in ((4, 0.5), (6, 1.5), (7, 2.5)):
        inputs = random((size, 3), size)
        assert_same_with_gradients(lambda *x, s=scale: compiled(*x, s), lambda *x, s=scale: twin(*x, s), *inputs)


def test_a_compiled_gradient_outlives_the_function():
    [x] = random(3)
    total = torch.compile(lambda x: wp.torch_function(add_squares, output_dims=1)(x), backend="aot_eager")(x)
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(total, x), (2 * x,))


def by_dual_tensors(function):
    def tangent(x):
        with torch.autograd.forward_ad.dual_level():
            result = function(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
            return torch.autograd.forward_ad.unpack_dual(result).tangent

    return tangent


TRANSFORMS = {
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "dual tensors": by_dual_tensors,
    "jacfwd": lambda f: torch.func.jacfwd(f),
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum()),
    "vmap": lambda f: lambda x: torch.func.vmap(f)(torch.stack([x, 2 * x])),
    "hessian": lambda f: torch.func.hessian(lambda x: f(x).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_within_and_around_a_compiled_function(name):
    if name in ("jacfwd", "hessian") and torch.__version__ < "2.5":
        pytest.skip("PyTorch 2.4 fails at any graph break within `jacfwd`")
    transform, stepped = TRANSFORMS[name], wp.torch_function(step, in_out_argnames=["state"])
    x = torch.tensor([1.0, 2.0])
    expected = transform(lambda x: torch.sin(2 * x) * x + x.cos())(x)

    def function(x):
        return stepped(x, 2 * x) + x.cos()

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(transform(function), backend="aot_eager")(x), expected)
    torch.compiler.reset()
    (compiled := torch.compile(function, backend="aot_eager"))(x)
    torch.testing.assert_close(transform(compiled)(x), expected)


@pytest.mark.parametrize("name", ["jvp", "dual tensors"])
def test_forward_mode_is_refused_by_a_graph_that_was_made_without_it(name):
    stepped, graphs, x = wp.torch_function(step, in_out_argnames=["state"]), [], torch.tensor([1.0, 2.0])
    torch.compiler.reset()

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compile(lambda x: stepped(x, x), backend=keep)(x)
    refusal = "setup_context" if name == "jvp" and torch.__version__ < "2.5" else "cannot pass through `step`"
    with pytest.raises(RuntimeError, match=refusal):
        TRANSFORMS[name](lambda x: graphs[0](x)[0])(x)


def test_the_operators_stay_out_of_cuda_graphs():
    if not hasattr(torch.Tag, "cudagraph_unsafe"):
        pytest.skip("PyTorch has the tag from 2.8 on")
    wp.torch_function(add_squares)
    for operator in (torch.ops.treadle.forward, torch.ops.treadle.backward):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_the_default_grid_has_the_axes_of_tid():
    @wp.kernel
    def row_squares(table: wp.array2d[float], sums: Floats):
        i = wp.tid()
        for j in range(table.shape[1]):
            sums[i] += table[i, j] ** 2.0

    @wp.kernel
    def running_sums(table: wp.array2d[float], sums: wp.array2d[float]):
        i = wp.tid()
        for j in range(table.shape[1]):
            for k in range(j + 1):
                sums[i, j] += table[i, k]

    @wp.kernel
    def corners(table: wp.array2d[float], product: Floats):
        product[0] += table[0, 0] * table[2, 3]

    @wp.kernel
    def first_column(table: wp.array2d[float], sums: Floats):
        i, _ = wp.tid()
        sums[i] += table[i, 0]

    [table] = random((3, 4))
    assert_same_with_gradients(wp.torch_function(row_squares), lambda t: (t * t).sum(1), table)
    assert_same_with_gradients(wp.torch_function(running_sums), lambda t: t.cumsum(1), table)
    assert_same_with_gradients(wp.torch_function(corners, output_dims=1), lambda t: t[0, :1] * t[2, 3], table)
    assert_same_with_gradients(wp.torch_function(first_column, output_dims=3), lambda t: 4 * t[:, 0], table)
    compiled = torch.compile(wp.torch_function(row_squares), backend="aot_eager", fullgraph=True)
    assert_same_with_gradients(compiled, lambda t: (t * t).sum(1), table)


def test_a_kernel_with_a_generic_number_has_a_default_grid():
    @wp.kernel
    def scaled_column(table: wp.array2d[float], factor: wp.Float, sums: Floats):
        sums[wp.tid()] += table[wp.tid(), 0] * float(factor)

    for factor in (2.0, torch.tensor(2.0)):
        assert wp.torch_function(scaled_column)(torch.ones(2, 3), factor).tolist() == [2, 2]


def test_there_is_no_default_grid_with_more_axes_than_the_first_array():
    @wp.kernel
    def outer(x: Floats, table: wp.array2d[float]):
        i, j = wp.tid()
        table[i, j] = x[i] * x[j]

    [x] = random(3)
    with pytest.raises(ValueError, match=r"takes 2 indices from `tid\(\)`.* give the grid in `launch_dims`"):
        wp.torch_function(outer, output_dims=(3, 3))(x)
    assert_same_with_gradients(wp.torch_function(outer, launch_dims=(3, 3)), lambda x: torch.outer(x, x), x)


def test_the_products_of_torch_autograd_functional():
    functional, stepped = torch.autograd.functional, wp.torch_function(step, in_out_argnames=["state"])
    spun = wp.torch_function(spin, 2)

    def returning(x: Floats):
        return x * 2.0, x * x * x

    def loss(step, spin, pair):
        return lambda v, w: (step(w, step(spin(v, w, 2.0)[1], w)) ** 2).sum() + pair(w)[1].sum()

    own = loss(stepped, spun, wp.torch_function(returning, 0))
    twin = loss(lambda rate, state: state.sin() * rate, partial(spin_twin, torch), returning)
    inputs = tuple(random((4, 3), 4))
    directions = tuple(x.detach().flip(0) for x in inputs)
    for product in (functional.hvp, functional.vhp, functional.jvp):
        expected = product(twin, inputs, directions)
        torch.testing.assert_close(product(own, inputs, directions), expected, rtol=1e-4, atol=1e-4)
    for strategy in ("reverse-mode", "forward-mode"):
        hessian = partial(functional.hessian, inputs=inputs, vectorize=True, outer_jacobian_strategy=strategy)
        torch.testing.assert_close(hessian(own), hessian(twin), rtol=1e-4, atol=1e-4)


def test_a_tangent_has_a_gradient_for_its_direction_and_refuses_any_other():
    stepped, func = wp.torch_function(step, in_out_argnames=["state"]), torch.func
    x, v = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 5.0])

    def tangent(x, v):
        return func.jvp(lambda x: stepped(x, x), (x,), (v,))[1].sum()

    slope = x.cos() * x + x.sin()
    torch.testing.assert_close(func.grad(tangent, 1)(x, v), slope)
    torch.testing.assert_close(func.vmap(func.grad(tangent, 1), (None, 0))(x, v.expand(3, 2)), slope.expand(3, 2))

    def batched_curvature(x):
        [gradient] = torch.autograd.grad(stepped(x, x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient, x, torch.eye(2), create_graph=True, is_grads_batched=True)[0].sum()

    for refused in (
        lambda: func.grad(tangent)(x, v),
        lambda: func.grad(lambda x: func.vmap(tangent)(x.expand(3, 2), v.expand(3, 2)).sum())(x),
        lambda: func.jacrev(func.hessian(lambda x: stepped(x, x).sum()))(x),
        lambda: torch.autograd.grad(batched_curvature(leaf := x.clone().requires_grad_()), leaf),
    ):
        with pytest.raises(RuntimeError, match="no third derivatives"):
            refused()


def test_a_launch_takes_a_tensor_before_anything_has_named_the_bridge():
    script = """
import torch, treadle as wp

@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    y[0] = x[0] * x[0]

x, y = torch.tensor([3.0], requires_grad=True), wp.zeros(1, requires_grad=True)
with wp.Tape() as tape:
    wp.launch(square, 1, [x, y])
tape.backward(y)
print(x.grad.tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[6.0]\n", done.stderr
