"""Comparing gradients with finite differences."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.autograd.jacobians import by_backward_passes, by_differences, first_indices
from treadle.autograd.plots import plot_matrices
from treadle.autograd.subjects import Function, FunctionUnderTest, Mask
from treadle.runtime.api.tape import Tape
from treadle.runtime.commands.launches import Launch
from treadle.runtime.devices.device import DeviceLike
from treadle.runtime.kernels import utility_kernels
from treadle.runtime.kernels.blocks import as_launched
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import float_views
from treadle.utils.components import Numbers


def gradcheck(
    function: Function,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    *,
    eps: float = 1e-4,
    atol: float = 1e-3,
    rtol: float = 1e-2,
    raise_exception: bool = True,
    input_output_mask: Mask | None = None,
    device: DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_inputs_per_var: int = -1,
    max_outputs_per_var: int = -1,
    plot_relative_error: bool = False,
    plot_absolute_error: bool = False,
    show_summary: bool = True,
    restore_inputs: bool = True,
) -> bool:
    """Return whether `jacobian` agrees with `jacobian_fd`, whose arguments these are.

    Each entry must be finite, and differ from its estimate by at most `atol + rtol * abs(estimate)`. If one does not,
    and `raise_exception` is true, a `ValueError` says which. Having nothing to compare is an error too.
    """
    tested = FunctionUnderTest(
        function, dim, inputs, outputs, restore_inputs, device=device, max_blocks=max_blocks, block_dim=block_dim
    )
    limits = (max_outputs_per_var, max_inputs_per_var)
    plots = (plot_relative_error, plot_absolute_error)
    passed = _Check(eps, atol, rtol, *limits, *plots, show_summary, raise_exception).run(tested, input_output_mask)
    if passed is None:
        raise ValueError(
            f"there is nothing to check: `{tested.name}` needs an input and an output with `requires_grad`"
        )
    return passed


def gradcheck_tape(
    tape: Tape,
    *,
    eps: float = 1e-4,
    atol: float = 1e-3,
    rtol: float = 1e-2,
    raise_exception: bool = True,
    input_output_masks: Mapping[str, Mask] | None = None,
    blacklist_kernels: Collection[str] | None = None,
    whitelist_kernels: Collection[str] | None = None,
    max_inputs_per_var: int = -1,
    max_outputs_per_var: int = -1,
    plot_relative_error: bool = False,
    plot_absolute_error: bool = False,
    show_summary: bool = True,
    reverse_launches: bool = False,
    skip_to_launch_index: int = 0,
) -> bool:
    """Run `gradcheck` on each launch of a tape, with the values that its arguments hold now.

    Masks and both lists name kernels by their `key`. Copies, recorded functions, kernels without a backward pass and
    launches with nothing to compare are passed over.
    """
    limits = (max_outputs_per_var, max_inputs_per_var)
    plots = (plot_relative_error, plot_absolute_error)
    check = _Check(eps, atol, rtol, *limits, *plots, show_summary, raise_exception)
    launches = tape.launches[skip_to_launch_index:]
    results = []
    for step in reversed(launches) if reverse_launches else launches:
        if not isinstance(step, Launch) or not isinstance(kernel := step.kernel, Kernel):
            continue
        if not step.compiled.has_backward or kernel.module.name == utility_kernels.__name__:
            continue
        if kernel.key not in (blacklist_kernels or ()) and kernel.key in (whitelist_kernels or [kernel.key]):
            blocks = step.compiled.blocks
            dim, outputs = as_launched(blocks, step.dim, step.outputs) if blocks else (step.dim, step.outputs)
            tested = FunctionUnderTest(kernel, dim, step.inputs, outputs, block_dim=blocks and blocks.block_dim)
            results.append(check.run(tested, (input_output_masks or {}).get(kernel.key)))
    if show_summary:
        print(f"Launches: {results.count(True)} passed, {results.count(False)} failed, of {len(launches)} recorded")
    return False not in results


@dataclass
class _Check:
    eps: float
    atol: float
    rtol: float
    max_rows: int
    max_columns: int
    plots_relative_error: bool
    plots_absolute_error: bool
    shows_summary: bool
    raises: bool

    def run(self, tested: FunctionUnderTest, mask: Mask | None) -> bool | None:
        """Return None if there is nothing to compare."""
        exact = by_backward_passes(tested, mask, self.max_rows)
        if not exact:
            return None
        estimated = by_differences(tested, mask, self.max_columns, self.eps)
        rows = [
            [tested.inputs[i].name, tested.outputs[j].name, *self._compare(exact[i, j], estimated[i, j])]
            for i, j in exact
        ]
        passed = all(row[-1] == "ok" for row in rows)
        summary = _summarise(tested, rows, passed)
        if self.shows_summary:
            print(summary)
        with np.errstate(all="ignore"):
            errors = {pair: np.abs(exact[pair] - estimated[pair]) for pair in exact}
            relative = {pair: errors[pair] / (np.abs(estimated[pair]) + 1e-8) for pair in exact}
        if self.plots_relative_error:
            plot_matrices(tested, relative, " relative error")
        if self.plots_absolute_error:
            plot_matrices(tested, errors, " absolute error")
        if self.raises and not passed:
            raise ValueError(summary)
        return passed

    def _compare(self, exact: Numbers, estimated: Numbers) -> list[str]:
        """Describe the entry that comes nearest to the tolerance, or goes farthest past it."""
        height = len(first_indices(exact.shape[0], self.max_rows))
        width = len(first_indices(exact.shape[1], self.max_columns))
        exact, estimated = exact[:height, :width], estimated[:height, :width]
        with np.errstate(all="ignore"):
            errors = np.abs(exact - estimated)
            shares = np.where(errors == 0, 0, errors / (self.atol + self.rtol * np.abs(estimated)))
        row, column = worst = np.unravel_index(np.argmax(shares), shares.shape)  # A NaN counts as the greatest.
        if not np.isfinite(exact[worst]):
            status = "FAILED: the gradient is not finite"
        elif not np.isfinite(estimated[worst]):
            status = "FAILED: the estimate is not finite"
        else:
            status = "ok" if shares[worst] <= 1 else f"FAILED: {np.sum(shares > 1)} of {shares.size} entries differ"
        return [f"({row}, {column})", f"{exact[worst]:.6g}", f"{estimated[worst]:.6g}", f"{errors[worst]:.2g}", status]


def _summarise(tested: FunctionUnderTest, rows: Sequence[Sequence[str]], passed: bool) -> str:
    rows = [["input", "output", "worst entry", "gradient", "estimate", "error", ""], *rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"Gradient check of `{tested.name}`: {'passed' if passed else 'FAILED'}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    arrays = [variable.value for variable in (*tested.inputs, *tested.outputs) if variable.is_differentiable]
    if not passed and any(field.dtype.bits < 64 for buffer in arrays for field in float_views(buffer)):
        lines.append("Rounding alone can cause a small error: try a larger `eps`, or float64.")
    return "\n".join(lines)
