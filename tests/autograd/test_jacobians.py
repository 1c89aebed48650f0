import numpy as np
import pytest
from gradients.support import Reals, assert_grad, backward_from, blank, variable

import treadle as wp
from treadle.autograd import gradcheck, gradcheck_tape, jacobian, jacobian_fd, jacobian_plot

either = pytest.mark.parametrize("method", [jacobian, jacobian_fd])
QUIET = {"raise_exception": False, "show_summary": False}


def assert_blocks(found, expected):
    assert sorted(found) == sorted(expected)
    for pair, block in found.items():
        np.testing.assert_allclose(block.numpy(), expected[pair], atol=1e-6)


@wp.kernel
def stretch(gain: Reals, v: wp.array[wp.vec2d], scale: wp.float64, stretched: wp.array[wp.vec2d], total: Reals):
    i = wp.tid()
    stretched[i] = gain[i] * v[i]
    wp.atomic_add(total, 0, scale * gain[i] * gain[i])


def stretching():
    v, stretched = (wp.array([[1, 2], [3, 4]], dtype=wp.vec2d, requires_grad=True) for _ in range(2))
    return {"dim": 2, "inputs": [variable([5, 7]), v, 0.5], "outputs": [stretched, variable([9])]}


STRETCH = {
    (0, 0): [[1, 0], [2, 0], [0, 3], [0, 4]],
    (0, 1): [[5, 7]],
    (1, 0): np.diag([5, 5, 7, 7]).reshape(4, 2, 2),
    (1, 1): np.zeros((1, 2, 2)),
}


@either
def test_every_pair_and_nothing_changes(method):
    launch = stretching()
    arrays = [*launch["inputs"][:2], *launch["outputs"]]
    for each in arrays:
        each.grad.fill_(3.0)
    before = [each.numpy().tolist() for each in arrays]
    with wp.Tape() as tape:
        assert_blocks(method(stretch, **launch), STRETCH)
    assert [each.numpy().tolist() for each in arrays] == before and not tape.launches
    assert all((each.grad.numpy() == 3).all() for each in arrays)


@either
def test_masks(method):
    found = method(stretch, **stretching(), input_output_mask=[("v", 0), (0, "total")])
    assert_blocks(found, {pair: STRETCH[pair] for pair in [(1, 0), (0, 1)]})
    with pytest.raises(ValueError, match=r"output 'gain'.*stretched, total"):
        method(stretch, **stretching(), input_output_mask=[("v", "gain")])


def test_entries_past_a_limit_are_nan():
    rows = jacobian(stretch, **stretching(), max_outputs_per_var=3)[1, 0].numpy().reshape(4, 4)
    columns = jacobian_fd(stretch, **stretching(), max_inputs_per_var=3)[1, 0].numpy().reshape(4, 4)
    for matrix in (rows, columns.T):
        np.testing.assert_allclose(matrix, [*np.diag([5, 5, 7, 7])[:3], [np.nan] * 4], atol=1e-6)
    assert gradcheck(stretch, **stretching(), max_inputs_per_var=1, max_outputs_per_var=3, **QUIET)


@wp.kernel
def square_in_place(x: Reals):
    x[wp.tid()] *= x[wp.tid()]


@either
def test_without_outputs_they_are_the_arrays_that_a_kernel_writes(method):
    assert_blocks(method(square_in_place, 2, [variable([2, 3])]), {(0, 0): np.diag([4, 6])})


def fourth_power(x):
    wp.launch(square_in_place, len(x), [x])
    result = wp.clone(x)
    wp.launch(square_in_place, len(x), [result])
    return x, result


@either
def test_a_function_that_overwrites_its_input(method):
    x = variable([2, 3])
    assert_blocks(method(fourth_power, inputs=[x]), {(0, 0): np.diag([4, 6]), (0, 1): np.diag([32, 108])})
    assert x.numpy().tolist() == [2, 3]
    method(fourth_power, inputs=[x], restore_inputs=False)
    assert x.numpy()[1] >= 9


@either
def test_inputs_come_back_after_an_error(method):
    def fails(x):
        x.zero_()
        raise KeyError("midway")

    x = variable([2, 3])
    with pytest.raises(KeyError, match="midway"):
        method(fails, inputs=[x])
    assert x.numpy().tolist() == [2, 3]


def test_a_tape_that_is_waiting_for_its_backward_pass_is_not_disturbed():
    launch = stretching()
    with wp.Tape() as tape:
        wp.launch(stretch, **launch)
    assert gradcheck(fourth_power, inputs=launch["inputs"][:1], **QUIET)
    backward_from(tape, launch["outputs"][1])
    assert_grad(launch["inputs"][0], [5, 7])


@wp.struct
class Particle:
    kind: int
    mass: wp.float64


@wp.struct
class Model:
    particles: wp.array[Particle]


@either
def test_an_array_of_structs_within_a_struct(method):
    @wp.kernel
    def weigh(model: Model, out: Reals):
        particle = model.particles[wp.tid()]
        out[wp.tid()] = particle.mass * wp.float64(particle.kind)

    model = Model(wp.array([Particle(2, 1.0), Particle(3, 1.0)], dtype=Particle, requires_grad=True))
    found = method(weigh, 2, [model], [blank(2)], input_output_mask=[("model.particles", "out")])
    np.testing.assert_allclose(found[1, 0].numpy()["mass"], np.diag([2, 3]), atol=1e-6)


def test_a_step_too_small_for_its_type_is_widened():
    def copied(x):
        return wp.clone(x)

    x = wp.array([1000.0], dtype=wp.float16, requires_grad=True)
    assert jacobian_fd(copied, inputs=[x])[0, 0].numpy().tolist() == [[1]]


@wp.func
def cube(x: wp.float64):
    return x * x * x


@wp.func_grad(cube)
def mistaken_cube_grad(x: wp.float64, adj: wp.float64):
    wp.adjoint[x] += x * x * adj


@wp.kernel
def mistaken(x: Reals, y: Reals):
    y[wp.tid()] = cube(x[wp.tid()])


def test_the_summary_points_at_the_worst_entry(capsys):
    with pytest.raises(ValueError, match="mistaken") as caught:
        gradcheck(mistaken, 2, [variable([0, 2])], [blank(2)])
    summary = capsys.readouterr().out
    assert summary.strip() == str(caught.value)
    assert " ".join(summary.splitlines()[2].split()) == "x y (1, 1) 4 12 8 FAILED: 1 of 4 entries differ"


def test_a_gradient_that_is_not_finite_fails():
    @wp.kernel
    def root(x: Reals, y: Reals):
        y[0] = wp.sqrt(wp.abs(x[0]))

    with pytest.raises(ValueError, match="the gradient is not finite"):
        gradcheck(root, 1, [blank(1)], [blank(1)], show_summary=False)


def test_what_cannot_be_checked_is_refused():
    @wp.kernel(enable_backward=False)
    def frozen(x: Reals, y: Reals):
        y[0] = x[0]

    with pytest.raises(ValueError, match="nothing to check"):
        gradcheck(mistaken, 1, [wp.ones(1, dtype=wp.float64)], [blank(1)], **QUIET)
    with pytest.raises(ValueError, match=r"frozen.*enable_backward"):
        jacobian(frozen, 1, [blank(1)], [blank(1)])
    with pytest.raises(ValueError, match="`dim` is needed"):
        jacobian(mistaken, inputs=[blank(1)], outputs=[blank(1)])
    with pytest.raises(ValueError, match="`eps` must be positive"):
        jacobian_fd(mistaken, 1, [blank(1)], [blank(1)], eps=0)
    assert_blocks(jacobian_fd(frozen, 1, [blank(1)], [blank(1)]), {(0, 0): [[1]]})


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, False),
        ({"reverse_launches": True}, False),
        ({"blacklist_kernels": ["mistaken"]}, True),
        ({"whitelist_kernels": ["stretch"]}, True),
        ({"whitelist_kernels": ["mistaken"]}, False),
        ({"skip_to_launch_index": 1}, True),
        ({"input_output_masks": {"mistaken": [("y", "y")]}}, True),
    ],
)
def test_checking_a_tape(options, passes):
    with wp.Tape() as tape:
        wp.launch(mistaken, 1, [variable([2]), blank(1)])
        wp.launch(stretch, **stretching())
        fourth_power(variable([1.1]))
    assert gradcheck_tape(tape, **options, **QUIET) is passes


def test_plots(monkeypatch):
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    shown, launch = [], stretching()
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf().get_suptitle()))
    found = jacobian(stretch, **launch, input_output_mask=[(0, 1), (1, 0)])
    figure = jacobian_plot(found, stretch, launch["inputs"], show_plot=False, log_scale=True)
    [first, second] = [axes for axes in figure.axes if axes.images]
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in (first, second)] == [
        ("v", "stretched"),
        ("gain", "total"),
    ]
    np.testing.assert_allclose(second.images[0].get_array(), np.log10([[5, 7]]))
    gradcheck(square_in_place, 1, [variable([2])], plot_absolute_error=True, **QUIET)
    assert shown == ["square_in_place kernel Jacobian absolute error"]
    pyplot.close("all")
