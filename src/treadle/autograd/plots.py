"""Jacobians as images, in a grid with a column for each input and a row for each output."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.autograd.subjects import Function, FunctionUnderTest, Pair, name_of, parameter_names
from treadle.runtime.api.array import array
from treadle.utils.components import Numbers, as_matrix


def jacobian_plot(
    jacobians: Mapping[Pair, array[Any]],
    kernel: Function,
    inputs: Sequence[Any] | None = None,
    show_plot: bool = True,
    show_colorbar: bool = True,
    scale_colors_per_submatrix: bool = False,
    title: str | None = None,
    colormap: str = "coolwarm",
    log_scale: bool = False,
) -> Any:
    """Draw what `jacobian` or `jacobian_fd` returned for a kernel or a function, and its `inputs`.

    Return the Matplotlib figure, or None if there are no Jacobians. `log_scale` shows the magnitudes' logarithms.
    """
    if inputs is None:
        raise ValueError("`inputs` must be provided, to tell the names of the inputs from those of the outputs")
    matrices = {pair: as_matrix(block) for pair, block in jacobians.items()}
    if log_scale:
        matrices = {pair: np.log10(np.where(matrix == 0, np.nan, np.abs(matrix))) for pair, matrix in matrices.items()}
    names = parameter_names(kernel, len(inputs))
    title = _title(name_of(kernel)) if title is None else title
    return _draw(matrices, *names, title, show_plot, show_colorbar, scale_colors_per_submatrix, colormap)


def plot_matrices(tested: FunctionUnderTest, matrices: Mapping[Pair, Numbers], suffix: str = "") -> None:
    """Show a matrix for each pair of an input and an output of the function under test."""
    inputs = [variable.name for variable in tested.inputs]
    outputs = [variable.name for variable in tested.outputs]
    _draw(matrices, inputs, outputs, _title(tested.name) + suffix)


def _title(name: str) -> str:
    return f"{name} kernel Jacobian"


def _draw(
    matrices: Mapping[Pair, Numbers],
    input_names: Sequence[str],
    output_names: Sequence[str],
    title: str,
    shows: bool = True,
    has_colour_bar: bool = True,
    scales_each: bool = False,
    colours: str = "coolwarm",
) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("plotting a Jacobian needs Matplotlib: install `treadle[plot]`") from None
    if not matrices:
        return None
    widths = dict(sorted((i, matrix.shape[1]) for (i, _), matrix in matrices.items()))
    heights = dict(sorted((j, matrix.shape[0]) for (_, j), matrix in matrices.items()))
    ratios = {"width_ratios": list(widths.values()), "height_ratios": list(heights.values())}
    figure, grid = pyplot.subplots(len(heights), len(widths), squeeze=False, layout="constrained", gridspec_kw=ratios)
    figure.suptitle(title)
    for j, row in zip(heights, grid):
        for i, axes in zip(widths, row):
            if (i, j) not in matrices:
                axes.axis("off")
                continue
            low, high = _limits([matrices[i, j]] if scales_each else matrices.values())
            image = axes.imshow(matrices[i, j], cmap=colours, vmin=low, vmax=high, aspect="auto", interpolation="none")
            axes.set_xlabel(input_names[i] if i < len(input_names) else f"input_{i}")
            axes.set_ylabel(output_names[j] if j < len(output_names) else f"output_{j}")
            axes.locator_params(integer=True, min_n_ticks=1)
            if has_colour_bar and scales_each:
                figure.colorbar(image, ax=axes)
    if has_colour_bar and not scales_each:
        figure.colorbar(image, ax=grid)
    if shows:
        pyplot.show()
    return figure


def _limits(matrices: Iterable[Numbers]) -> tuple[float, float]:
    finite = np.concatenate([matrix[np.isfinite(matrix)] for matrix in matrices])
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
