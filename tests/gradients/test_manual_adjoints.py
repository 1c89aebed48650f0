"""`launch(..., adjoint=True)`, which has no tape and so reads memory as it stands."""

import warnings

import numpy as np
import pytest
from differences import finite_differences
from gradients.support import Ints, Reals, assert_grad, backward_from, blank, drawn, integers, variable

import treadle as wp


@wp.kernel
def square(x: Reals, out: Reals):
    out[wp.tid()] = x[wp.tid()] * x[wp.tid()]


def test_the_gradients_are_those_of_the_arguments_unless_others_are_given():
    x, out = variable([2, 3]), blank(2)
    out.grad.fill_(1.0)
    wp.launch(square, 2, [x], [out], adjoint=True)
    adj_x, adj_out = wp.zeros(2, dtype=wp.float64), wp.full(2, 10.0, dtype=wp.float64)
    wp.launch(square, 2, [x], [out], [adj_x], [adj_out], adjoint=True)
    assert_grad(x, [4, 6])
    assert adj_x.numpy().tolist() == [40, 60] and adj_out.numpy().tolist() == [10, 10] and not out.numpy().any()


@wp.struct
class Pair:
    x: Reals
    scale: wp.float64


def test_the_adjoint_of_a_struct():
    @wp.kernel
    def scale(pair: Pair, out: Reals):
        out[0] = pair.scale * pair.x[0]

    x, out, tape = variable([2]), blank(1), wp.Tape()
    out.grad.fill_(1.0)
    adjoint = tape.get_adjoint(Pair(x, 3.0))
    wp.launch(scale, 1, [Pair(wp.clone(x), 3.0)], [out], [adjoint], [tape.get_adjoint(out)], adjoint=True)
    assert_grad(x, [3])
    assert tape.gradients[Pair(x, 0.0)].x is x.grad
    tape.zero()
    assert_grad(x, [0])


PARENTS = [0, 0, 1, 1, 3]


def poses_in_numpy(joints):
    poses = np.ones(len(PARENTS))
    for child in range(1, len(PARENTS)):
        poses[child] = poses[PARENTS[child]] * np.sin(joints[child])
    return poses.sum()


@pytest.mark.parametrize("is_manual", [False, True], ids=["tape", "manual adjoint"])
def test_a_kinematic_tree_whose_poses_are_read_as_they_are_written(is_manual):
    @wp.kernel
    def kinematics(joints: Reals, parents: Ints, poses: Reals):
        for child in range(1, parents.shape[0]):
            poses[child] = poses[parents[child]] * wp.sin(joints[child])

    args = joints, _, poses = variable(drawn(5)), integers(PARENTS), variable([1, 0, 0, 0, 0])
    with wp.Tape() as tape:
        wp.launch(kinematics, 1, args)
    if is_manual:
        poses.grad.fill_(1.0)
        with pytest.warns(wp.GradientWarning, match="kinematics"):
            wp.launch(kinematics, 1, args, adjoint=True)
    else:
        backward_from(tape, poses)
    np.testing.assert_allclose(joints.grad.numpy(), finite_differences(poses_in_numpy, drawn(5))[0], atol=1e-8)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if is_manual else "ignore")
        wp.launch(kinematics, 1, args, adjoint=True)


@wp.kernel
def overwrites(x: Reals, count: Ints):
    x[0] = x[0] * x[0]


@wp.kernel
def counts(x: Reals, count: Ints):
    x[wp.atomic_add(count, 0, 1)] = wp.float64(2.0) * x[1]


@wp.kernel(enable_backward=False)
def frozen(x: Reals, count: Ints):
    x[0] = x[1]


@pytest.mark.parametrize(
    ("kernel", "fact"), [(overwrites, "has overwritten"), (counts, "of an atomic"), (frozen, "enable_backward")]
)
def test_an_adjoint_that_cannot_be_right_is_refused(kernel, fact):
    x = variable([2, 3])
    x.grad.fill_(1.0)
    with pytest.raises(RuntimeError, match=rf"(?s){kernel.key}.*{fact}.*test_manual_adjoints\.py"):
        wp.launch(kernel, 1, [x, integers([0])], adjoint=True)
    assert_grad(x, [1, 1])


@wp.kernel
def cube(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = x[wp.tid()] ** 3.0


@pytest.mark.parametrize("step", [1, 2])
def test_given_adjoints_may_be_strided_and_a_seed_survives(step):
    x, seed, result = wp.array([1.0, 2.0], dtype=float), wp.ones(2 * step)[::step], wp.ones(2 * step)[::step]
    wp.launch(cube, 2, [x], [wp.zeros(2)], [result], [seed], adjoint=True)
    assert (result.numpy().tolist(), seed.numpy().tolist()) == ([4, 13], [1, 1])
