"""Implicit differentiation: the derivatives of a solution come from its equations, and never from its iterations.

Let `r(x) = 0` at the solution, and let `J` be the Jacobian of `r` there. After the solve, which no derivative sees, we
submit a Newton step `x - J⁻¹ r(x)` whose value is taken to be zero, and whose `J` is a constant. Its derivative is that
of the solution, and the commands of `r` carry it to all the arrays that they read. Each further step makes one more
order of derivatives exact, so the only rule that is needed is that of a constant linear map.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from treadle.functions.steps import flattened
from treadle.runtime.api.creation import empty_like, zeros_like
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.command import Custom, DerivativeOf, Fill, Prepared, Reset
from treadle.runtime.commands.executor import works_alone
from treadle.runtime.commands.handlers import active, submit
from treadle.runtime.commands.traces import Trace
from treadle.runtime.kernels.utility_kernels import add_elements
from treadle.runtime.memory.buffers import Buffer, real_buffers
from treadle.runtime.memory.regions import Allocation, Region
from treadle.runtime.transforms.gradients import on_floats
from treadle.runtime.transforms.tangents import Tangents
from treadle.solvers import kernels
from treadle.solvers.orders import derivative_order, open_derivatives
from treadle.solvers.paths import call_unbroken
from treadle.solvers.vectors import Array, flat, norm
from treadle.sparse.matrix import open_graph
from treadle.utils.common import building


class ConvergenceError(RuntimeError):
    """A system is singular or not finite, or a derivative needs a solve that has not converged."""


def not_converged(subject: str, residual: float, tolerance: float, advice: str) -> ConvergenceError:
    if not residual < float("inf"):
        fact = f"its residual is {residual}. The system is singular, or has a number that is not finite"
        return ConvergenceError(f"{subject} has not converged: {fact}.")
    fact = f"its residual is {residual:.3g}, and the tolerance {tolerance:.3g}"
    return ConvergenceError(f"{subject} has not converged: {fact}.\n{advice}")


def check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
        raise ValueError(f"`tolerance` must be None or a number that is at least zero, not {tolerance!r}")


class Root(NamedTuple):
    point: Array
    """A copy of the solution."""
    residual: Array
    """What is left there, as a row of numbers."""


Solve = Callable[[Root, Array, bool], Array]
"""Given a row of numbers, it returns `J⁻¹` times that or, if it is told to, the transpose's. It raises if it cannot."""


def solve_as_one_step(
    name: str,
    solve: Callable[[], object],
    reads: Iterable[Region],
    writes: Sequence[Buffer],
    trace: Trace | None = None,
) -> None:
    """Submit a solver as one command whose results are constants.

    It runs on the bare executor, now or at each replay, and so may read arrays. No tape or checkpoint sees inside it.
    A `trace` does the same, and takes its place in a batch if it needs no Python.
    """

    def vjp(gradient_of: DerivativeOf) -> None:
        if gradients := [grad for grad in map(gradient_of, real_buffers(writes)) if grad is not None]:
            submit(Reset(gradients))

    def jvp(tangent_of: DerivativeOf) -> None:
        submit(Fill([tangent for tangent in map(tangent_of, real_buffers(writes)) if tangent is not None]))

    command = _Solver(name, solve, _as_bytes([*writes, *reads]), writes, vjp, jvp)
    command.trace = trace
    with building():
        submit(command)


class _Solver(Custom):
    trace: Trace | None

    def prepare(self, is_replayed: bool) -> Prepared | None:
        if not (is_replayed and self.trace):
            return None
        device = self.writes()[0]._memory.device
        works = works_alone(flattened(self.trace.commands), device)
        return None if works is None else (device, works)


def differentiate_root(
    name: str, x: Array, residual: Callable[[Array], Array], solve: Solve, reads: Sequence[Region]
) -> None:
    """Give `x`, which holds a root of `residual`, the derivatives of that root. It does nothing if none is being taken.

    `residual` is called before this returns, and its result has as many numbers as `x`. `solve` is called later, on the
    bare executor, when a derivative passes. It then finds `reads` holding what they hold now, and must
    leave them so. It should first check that the root has converged.
    """
    if not (order := derivative_order()):
        return
    with building():
        point = solution = clone(x, requires_grad=False, pinned=False)
    for remaining in reversed(range(order)):
        left = flat(call_unbroken(name, residual, point).contiguous())
        step = zeros_like(left, pinned=False)
        may_vary = open_graph() is not None or any(tangents.varies(left) for tangents in active(Tangents))
        equations = _Equations(name, Root(solution, left), solve, reads, order, may_vary)
        submit(_Inverse(equations, left, step, is_transposed=False, is_zero=True))
        target = x if not remaining and x.is_contiguous else empty_like(point, requires_grad=left.requires_grad)
        launch(kernels.solution, len(step), [flat(point), step, flat(target)])
        point = target
    if point is not x:
        copy(x, point)


class _Equations(NamedTuple):
    name: str
    root: Root
    solve: Solve
    reads: Sequence[Region]
    order: int
    may_vary: bool
    """Whether forward mode reaches the residual. A tangent of zero there proves nothing unless the root is sound."""


class _Inverse(Custom):
    """`target = J⁻¹ source`, or the same with the transpose."""

    def __init__(
        self, equations: _Equations, source: Array, target: Array, is_transposed: bool, is_zero: bool = False
    ) -> None:
        def run() -> None:
            if (is_transposed or not equations.may_vary) and norm(source) == 0.0:
                target.zero_()
            else:
                copy(target, equations.solve(equations.root, source._with_grad(None), is_transposed))

        def vjp(gradient_of: DerivativeOf) -> None:
            if (seed := gradient_of(target)) is None:
                return
            if (result := gradient_of(source)) is not None:
                found = empty_like(seed, requires_grad=False)
                _submit_derivative(equations, seed, found, not is_transposed)
                for command in on_floats(add_elements, found, result):
                    submit(command)
            submit(Reset([seed]))

        def jvp(tangent_of: DerivativeOf) -> None:
            _submit_derivative(equations, tangent_of(source), tangent_of(target), is_transposed)

        self._needed = [*equations.root, *equations.reads]
        reads = [source, *_as_bytes(self._needed)]
        super().__init__(equations.name, None if is_zero else run, reads, [target], vjp, jvp)
        self.reached = [source, target, *(region for region in self._needed if isinstance(region, Buffer))]

    def needs(self, memory: Allocation) -> Iterable[Region]:
        return [region for region in self._needed if region._memory is memory]


def _submit_derivative(equations: _Equations, source: Any, target: Any, is_transposed: bool) -> None:
    if open_derivatives() >= equations.order:
        raise RuntimeError(
            f"{equations.name} has no second derivatives in a graph, or in a checkpoint under nested `value_and_grad`: "
            "call it directly, or use `hvp`"
        )
    submit(_Inverse(equations, source, target, is_transposed))


def _as_bytes(regions: Iterable[Region]) -> list[Region]:
    """A command that reads these, and not their buffers, is known to pass no derivative to them."""
    return [Region(region._memory, region._address, region._layout) for region in regions]
