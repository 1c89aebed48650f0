"""An operation's derivatives beyond its gradient. Each runs it again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.autograd import hvp, jvp
from treadle.interop.operation import Operation, Sizes
from treadle.interop.pullback import ArraysByPosition
from treadle.library.intrinsics import thread_indices
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros, zeros_like
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.kernels.kernel import Kernel
from treadle.types.composites import scalar_of
from treadle.types.scalars import float64


def add_products(a: Any, b: Any, total: Any) -> None:
    """Add the inner product of two arrays to `total[0]`, in float64."""
    index = thread_indices(a)
    total[0] += float64(a[index]) * float64(b[index])


_ADD_PRODUCTS = Kernel(add_products, module=__name__, enable_backward=True)


def tangents(
    operation: Operation, inputs: Sequence[Any], sizes: Sizes, directions: ArraysByPosition, wanted: Sequence[int]
) -> ArraysByPosition:
    """How the outputs at `wanted` change as some inputs do."""
    run, varied = _prepared(operation, inputs, sizes, list(directions))
    found = jvp(lambda: [output for k, output in enumerate(run()) if k in wanted], varied, list(directions.values()))
    return dict(zip(wanted, found))


def gradient_tangents(
    operation: Operation,
    inputs: Sequence[Any],
    sizes: Sizes,
    seeds: ArraysByPosition,
    directions: ArraysByPosition,
    wanted: Sequence[int],
) -> ArraysByPosition:
    """How the gradients of the inputs at `wanted` change as some inputs do, for the outputs' `seeds`."""
    positions = sorted({*directions, *wanted})
    run, varied = _prepared(operation, inputs, sizes, positions)

    def weighted_sum() -> array[Any]:
        outputs = run()
        total = zeros(1, float64)
        for k, seed in seeds.items():
            numbers, weights = (x.flatten().view(scalar_of(x.dtype)).flatten() for x in (outputs[k], seed))
            launch(_ADD_PRODUCTS, numbers.size, [numbers, weights, total])
        return total

    vectors = [directions[k] if k in directions else zeros_like(inputs[k]) for k in positions]
    return dict(zip(positions, hvp(weighted_sum, varied, vectors)))


def _prepared(
    operation: Operation, inputs: Sequence[Any], sizes: Sizes, positions: Sequence[int]
) -> tuple[Callable[[], list[array[Any]]], list[array[Any]]]:
    """A run on copies of the inputs that vary, since one tensor may be given for several, and those copies."""
    args = [clone(arg) if k in positions else arg for k, arg in enumerate(inputs)]
    return lambda: operation.run(args, operation.new_outputs(sizes), sizes.launch), [args[k] for k in positions]
