"""Every public builtin of floats, against central differences of its own values in float64."""

from typing import Any, TypeVar

import numpy as np
import pytest
from applying import mapped

import treadle as wp
from treadle.library import public
from treadle.types.composites import Composite, Matrix, Quaternion, Transform, Vector, composite, is_composite
from treadle.types.functions import Function
from treadle.types.generics import Float, Scalar, as_type
from treadle.types.scalars import ScalarValue

SHAPES = {Vector: (3,), Matrix: (3, 3), Quaternion: (4,), Transform: (7,)}
FOR_INTEGERS = {"bit_and", "bit_or", "bit_xor", "invert", "lshift", "rshift"}
WITHOUT_FLOAT_RESULT = {"argmax", "argmin", "isfinite", "isinf", "isnan"}
POINTS, STEP = 4, 1e-6


def example_type(pattern):
    """A float64 type that an annotation admits, or None."""
    if pattern in (Float, Scalar, ScalarValue):
        return wp.float64
    if isinstance(pattern, TypeVar):
        return example_type(pattern.__constraints__[0]) if pattern.__constraints__ else example_composite(pattern)
    if not is_composite(pattern) or getattr(pattern, "dtype", Float) not in (Float, Scalar):
        return None
    family = getattr(pattern, "family", Vector if pattern is Composite else pattern)
    shape = getattr(pattern, "_shape_", (Any,))
    return composite(family, SHAPES[family] if Any in shape else shape, wp.float64)


def example_composite(variable):
    return example_type(variable.__bound__) if is_composite(variable.__bound__) else None


def signatures():
    for name, function in vars(public).items():
        if isinstance(function, Function) and name not in FOR_INTEGERS | WITHOUT_FLOAT_RESULT:
            for number, definition in enumerate(function.overloads):
                types = [example_type(as_type(annotation)) for annotation in definition.parameter_annotations]
                if types and None not in types and not definition.is_intrinsic:
                    yield pytest.param(function, types, id=f"{name}-{number}")


def test_the_walk_finds_the_builtins():
    assert len(list(signatures())) > 100


@pytest.mark.parametrize(("function", "types"), list(signatures()))
def test_gradient_matches_differences(function, types):
    rng = np.random.default_rng(1)
    points = [rng.uniform(0.1, 0.9, (POINTS, *getattr(dtype, "_shape_", ()))) for dtype in types]
    directions = [rng.normal(size=given.shape) for given in points]
    # One launch evaluates the points, and their neighbours on either side.
    inputs = [
        wp.array(np.concatenate([given, given + STEP * way, given - STEP * way]), dtype=dtype, requires_grad=True)
        for given, way, dtype in zip(points, directions, types)
    ]
    with wp.Tape() as tape:
        outputs = mapped(function, *inputs)
    values = [output.numpy().reshape(3, POINTS, -1).copy() for output in outputs]
    weights = [np.broadcast_to(rng.normal(size=value.shape[1:]), value.shape) for value in values]
    tape.backward(
        grads={out: wp.array(w.reshape(out.numpy().shape), dtype=out.dtype) for out, w in zip(outputs, weights)}
    )
    expected = sum(((value[1] - value[2]) * w[0]).sum(1) for value, w in zip(values, weights)) / (2 * STEP)
    found = sum(
        (given.grad.numpy()[:POINTS] * way).reshape(POINTS, -1).sum(1) for given, way in zip(inputs, directions)
    )
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)
