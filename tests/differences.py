"""An oracle for gradients that shares nothing with the compiler: central differences of a NumPy twin, in float64."""

import numpy as np

import treadle as wp


def finite_differences(function, *inputs, step=1e-6):
    """The gradient of the scalar `function(*inputs)` with respect to each input. `function` may modify its inputs."""
    inputs = [np.array(given, np.float64) for given in inputs]
    gradients = [np.zeros_like(given) for given in inputs]
    for given, gradient in zip(inputs, gradients):
        for index in np.ndindex(given.shape):
            middle, values = given[index], []
            reach = step * max(1.0, abs(middle))
            for shifted in (middle + reach, middle - reach):
                given[index] = shifted
                values.append(float(function(*(each.copy() for each in inputs))))
            given[index] = middle
            gradient[index] = (values[0] - values[1]) / (2 * reach)
    return gradients


def check_gradient(program, twin, *inputs, tolerance=None):
    """Assert that `program`, recorded on a tape, has the values and the gradients of `twin`.

    `inputs` are arrays with `requires_grad`. `program(*inputs)` launches kernels and returns an array, or a tuple of
    them. `twin` does the same to float64 NumPy copies of the inputs. The outputs are weighted by seeded random numbers.
    """
    initial = [given.numpy().astype(np.float64) for given in inputs]
    with wp.Tape() as tape:
        outputs = _as_tuple(program(*inputs))
    if tolerance is None:
        tolerance = 1e-6 if all(given.numpy().dtype == np.float64 for given in (*inputs, *outputs)) else 2e-4
    for output, expected in zip(outputs, _as_tuple(twin(*(given.copy() for given in initial))), strict=True):
        _assert_close(output.numpy(), np.reshape(expected, output.numpy().shape), tolerance, "values")

    rng = np.random.default_rng(0)
    weights = [rng.uniform(0.5, 1.5, output.numpy().shape).astype(output.numpy().dtype) for output in outputs]
    tape.backward(grads={output: wp.array(weight, dtype=output.dtype) for output, weight in zip(outputs, weights)})

    def loss(*given):
        return sum(np.ravel(weight) @ np.ravel(output) for weight, output in zip(weights, _as_tuple(twin(*given))))

    for position, (given, expected) in enumerate(zip(inputs, finite_differences(loss, *initial))):
        _assert_close(given.grad.numpy(), expected, tolerance, f"gradient of input {position}")


def _as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _assert_close(actual, expected, tolerance, what):
    scale = max(1.0, np.abs(expected).max(initial=0.0))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=False, err_msg=what)
