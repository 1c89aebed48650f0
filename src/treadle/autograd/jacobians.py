"""Jacobians: a row at a time by backward passes, or a column at a time by central differences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.autograd import components
from treadle.autograd.components import Numbers
from treadle.autograd.plots import plot_subject
from treadle.autograd.subjects import Function, Mask, Pair, Subject
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.transfers import clear
from treadle.runtime.devices import DeviceLike
from treadle.runtime.tapes.recorded import RecordedLaunch
from treadle.runtime.tapes.tape import Tape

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
    subject = Subject(
        function, dim, inputs, outputs, restore_inputs, device=device, max_blocks=max_blocks, block_dim=block_dim
    )
    return _present(subject, by_backward_passes(subject, input_output_mask, max_outputs_per_var), plot_jacobians)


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
    subject = Subject(
        function, dim, inputs, outputs, restore_inputs, device=device, max_blocks=max_blocks, block_dim=block_dim
    )
    return _present(subject, by_differences(subject, input_output_mask, max_inputs_per_var, eps), plot_jacobians)


def by_backward_passes(subject: Subject, mask: Mask | None, max_rows: int) -> Matrices:
    with subject.trial():
        with Tape() as tape:
            outputs = subject.run()
        matrices = _unknown(subject, mask)
        _require_adjoints(tape)
        arrays = [given for step in tape.launches for given in step.reached]
        arrays += [each.value for each in (*subject.inputs, *outputs) if each.is_differentiable]
        grads = list(dict.fromkeys(given.grad for given in arrays if given.requires_grad))
        before = components.Snapshot(grads)
        try:
            for j in sorted({j for _, j in matrices}):
                output = outputs[j].value
                for row in first(components.count(output), max_rows):
                    clear(grads)
                    components.write(output.grad, np.eye(1, components.count(output), row))
                    tape.backward()
                    for i in [i for i, other in matrices if other == j]:
                        matrices[i, j][row] = components.read(subject.inputs[i].value.grad)
        finally:
            before.restore()
    return matrices


def by_differences(subject: Subject, mask: Mask | None, max_columns: int, eps: float) -> Matrices:
    if not 0 < eps < math.inf:
        raise ValueError(f"`eps` must be positive and finite, but is {eps}")
    with subject.trial():
        subject.run()
        matrices = _unknown(subject, mask)
    for i in sorted({i for i, _ in matrices}):
        given, wanted = subject.inputs[i].value, [j for other, j in matrices if other == i]
        for column in first(components.count(given), max_columns):
            (up, above), (down, below) = (_run_shifted(subject, given, column, step, wanted) for step in (eps, -eps))
            with np.errstate(invalid="ignore", divide="ignore"):
                for j, high, low in zip(wanted, above, below):
                    matrices[i, j][:, column] = (high - low) / (up - down)
    return matrices


def first(count: int, limit: int) -> range:
    return range(min(count, limit) if limit > 0 else count)


def _run_shifted(
    subject: Subject, given: array[Any], column: int, step: float, wanted: Sequence[int]
) -> tuple[float, list[Numbers]]:
    """Return the shifted number as its type has rounded it, and the outputs."""

    def put(number: float) -> float:
        numbers = components.read(given)
        numbers[column] = number
        components.write(given, numbers)
        return float(components.read(given)[column])

    with subject.trial():
        middle = float(components.read(given)[column])
        try:
            while (shifted := put(middle + step)) == middle and math.isfinite(middle):
                step *= 2
            outputs = subject.run()
            return shifted, [components.read(outputs[j].value) for j in wanted]
        finally:
            put(middle)


def _unknown(subject: Subject, mask: Mask | None) -> Matrices:
    return {
        (i, j): np.full((components.count(subject.outputs[j].value), components.count(subject.inputs[i].value)), np.nan)
        for i, j in subject.pairs(mask)
    }


def _require_adjoints(tape: Tape) -> None:
    for step in tape.launches:
        if not isinstance(step, RecordedLaunch) or step.compiled.has_backward:
            continue
        if any(step.arrays[k].requires_grad for k in step.plan.written):
            raise ValueError(
                f"kernel `{step.compiled.name}` has no Jacobian, because `enable_backward` is false\n"
                f"{step.compiled.where}"
            )


def _present(subject: Subject, matrices: Matrices, plots: bool) -> dict[Pair, array[Any]]:
    if plots:
        plot_subject(subject, matrices)
    return {(i, j): components.as_block(matrix, subject.inputs[i].value) for (i, j), matrix in matrices.items()}
