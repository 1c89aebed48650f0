"""Jacobians: a row at a time by backward passes, or a column at a time by central differences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.autograd.plots import plot_matrices
from treadle.autograd.subjects import Function, FunctionUnderTest, Mask, Pair, restorer
from treadle.runtime.api.array import array
from treadle.runtime.api.tape import Tape
from treadle.runtime.commands.command import Reset
from treadle.runtime.commands.handlers import submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.devices.device import DeviceLike
from treadle.utils import components
from treadle.utils.components import Numbers

Matrices = dict[Pair, Numbers]


def jacobian(
    function: Function,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    input_output_mask: Mask | None = None,
    device: DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_outputs_per_var: int = -1,
    plot_jacobians: bool = False,
    metadata: Any = None,
    restore_inputs: bool = True,
) -> dict[Pair, array[Any]]:
    """Return, under the key `(i, j)`, the Jacobian of output `j` with respect to input `i`, by reverse mode.

    `function` is a kernel, launched with `dim`, `inputs` and `outputs`, or a Python function of `inputs` that returns
    arrays. Only arrays with `requires_grad` count. Each Jacobian has the dtype of its input, a column for each element
    of that input, and a row for each float of its output. Rows past a positive `max_outputs_per_var` are NaN.
    `input_output_mask` lists the pairs that are wanted, by name or by position.

    The arguments and all gradients are left as they were, unless `function` is a Python function and `restore_inputs`
    is false. `metadata` is not used.
    """
    tested = FunctionUnderTest(
        function, dim, inputs, outputs, restore_inputs, device=device, max_blocks=max_blocks, block_dim=block_dim
    )
    return _present(tested, by_backward_passes(tested, input_output_mask, max_outputs_per_var), plot_jacobians)


def jacobian_fd(
    function: Function,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    input_output_mask: Mask | None = None,
    device: DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_inputs_per_var: int = -1,
    eps: float = 1e-4,
    plot_jacobians: bool = False,
    metadata: Any = None,
    restore_inputs: bool = True,
) -> dict[Pair, array[Any]]:
    """Return what `jacobian` does, estimated by central differences with a step of `eps` to each side.

    For the floats of an input past a positive `max_inputs_per_var`, the entries are NaN.
    """
    tested = FunctionUnderTest(
        function, dim, inputs, outputs, restore_inputs, device=device, max_blocks=max_blocks, block_dim=block_dim
    )
    return _present(tested, by_differences(tested, input_output_mask, max_inputs_per_var, eps), plot_jacobians)


def by_backward_passes(tested: FunctionUnderTest, mask: Mask | None, max_rows: int) -> Matrices:
    """Return the Jacobians that `mask` selects, by one backward pass for each row."""
    with tested.isolated():
        with Tape() as tape:
            outputs = tested.run()
        matrices = _nan_matrices(tested, mask)
        _require_adjoints(tape)
        arrays = [buffer for step in tape.launches for buffer in step.reached]
        arrays += [variable.value for variable in (*tested.inputs, *outputs) if variable.is_differentiable]
        grads = list(dict.fromkeys(buffer.grad for buffer in arrays if buffer.grad is not None))
        restore = restorer(grads)
        try:
            for j in sorted({j for _, j in matrices}):
                output = outputs[j].value
                for row in first_indices(components.count(output), max_rows):
                    submit(Reset(grads))
                    components.write(output.grad, np.eye(1, components.count(output), row))
                    tape.backward()
                    for i in [i for i, other in matrices if other == j]:
                        matrices[i, j][row] = components.read(tested.inputs[i].value.grad)
        finally:
            restore()
    return matrices


def by_differences(tested: FunctionUnderTest, mask: Mask | None, max_columns: int, eps: float) -> Matrices:
    """Return the Jacobians that `mask` selects, by one central difference for each column."""
    if not 0 < eps < math.inf:
        raise ValueError(f"`eps` must be positive and finite, but is {eps}")
    with tested.isolated():
        tested.run()
        matrices = _nan_matrices(tested, mask)
    for i in sorted({i for i, _ in matrices}):
        varied = tested.inputs[i].value
        wanted = [j for other, j in matrices if other == i]
        for column in first_indices(components.count(varied), max_columns):
            up, above = _run_shifted(tested, varied, column, eps, wanted)
            down, below = _run_shifted(tested, varied, column, -eps, wanted)
            with np.errstate(invalid="ignore", divide="ignore"):
                for j, high, low in zip(wanted, above, below):
                    matrices[i, j][:, column] = (high - low) / (up - down)
    return matrices


def first_indices(count: int, limit: int) -> range:
    """The first `limit` of `count` indices, or all of them if `limit` is not positive."""
    return range(min(count, limit) if limit > 0 else count)


def _run_shifted(
    tested: FunctionUnderTest, varied: array[Any], column: int, step: float, wanted: Sequence[int]
) -> tuple[float, list[Numbers]]:
    """Return the shifted number as its type has rounded it, and the outputs."""

    def put(number: float) -> float:
        numbers = components.read(varied)
        numbers[column] = number
        components.write(varied, numbers)
        return float(components.read(varied)[column])

    with tested.isolated():
        middle = float(components.read(varied)[column])
        try:
            while (shifted := put(middle + step)) == middle and math.isfinite(middle):
                step *= 2
            outputs = tested.run()
            return shifted, [components.read(outputs[j].value) for j in wanted]
        finally:
            put(middle)


def _nan_matrices(tested: FunctionUnderTest, mask: Mask | None) -> Matrices:
    return {
        (i, j): np.full((components.count(tested.outputs[j].value), components.count(tested.inputs[i].value)), np.nan)
        for i, j in tested.pairs(mask)
    }


def _require_adjoints(tape: Tape) -> None:
    for step in tape.launches:
        if not isinstance(step, Launch) or step.compiled.has_backward:
            continue
        if any(step.buffers[k].grad is not None for k in step.plan.written):
            raise ValueError(
                f"kernel `{step.compiled.name}` has no Jacobian, because `enable_backward` is false\n"
                f"{step.compiled.where}"
            )


def _present(tested: FunctionUnderTest, matrices: Matrices, plots: bool) -> dict[Pair, array[Any]]:
    if plots:
        plot_matrices(tested, matrices)
    return {(i, j): components.as_block(matrix, tested.inputs[i].value) for (i, j), matrix in matrices.items()}
