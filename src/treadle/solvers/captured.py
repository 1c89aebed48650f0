"""`Method.solve` as a loop of a graph, for a GPU, where each look at the residual would make the host wait."""

from collections.abc import Sequence
from typing import Any

from treadle.library.definitions import helper
from treadle.library.public import sqrt
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.graphs import capture_if, capture_while
from treadle.runtime.api.launching import launch
from treadle.runtime.devices.device import Device
from treadle.solvers import stopping
from treadle.solvers.kernels import Scalars
from treadle.solvers.krylov import Method, Settings
from treadle.solvers.linearised import System
from treadle.solvers.vectors import Array
from treadle.types.scalars import float64, int32
from treadle.utils.common import own_kernel

RESIDUAL, TOLERANCE, LOAD, PEAK, SCALE = range(5)
"""The norms. The first three are in the order of a `Progress`."""
ITERATIONS, LEFT, IS_FRESH, HAS_FAILED = range(4)
"""The counts. `LEFT` is that of the iterations before the next check."""

is_unsolved = helper(stopping.is_unsolved)
has_moved = helper(stopping.has_moved)
has_drifted = helper(stopping.has_drifted)


def can_be_captured(kind: type[Method], system: System, settings: Settings, device: Device) -> bool:
    """The methods for unsymmetric matrices take decisions of their own in Python."""
    is_plain = system.batch_offsets is None and not (settings.restart or settings.on_check)
    return kind.is_symmetric and is_plain and settings.may_capture and device.is_cuda and device.has_control_flow


def submit_solve(method: Method, gives_squares: bool, results: Sequence[Array], kept: Sequence[Array]) -> None:
    """`results` are those that the user gets. What is `kept` for derivatives are the fields of a `Progress`."""
    settings, device = method.settings, method.b.device
    norms, counts = empty(5, float64, device), empty(4, int32, device)
    [method.limits] = method.scalars(1)

    def plan() -> None:
        bounds = settings.maxiter, min(settings.check_every, settings.maxiter)
        launch(plan_iterations, 1, [*bounds, method.squares, norms, counts])

    def iterate() -> None:
        method.iterate()
        launch(count_iteration, 1, [counts])

    def until_the_next_check() -> None:
        capture_if(counts[IS_FRESH:], method.start)
        capture_while(counts[LEFT:], iterate)
        launch(check_residual, 1, [method.squares, norms, counts])
        capture_if(counts[IS_FRESH:], method.update_residual)
        plan()

    method.clear(method.denominators, method.sums, counts)
    method.update_residual()
    launch(begin, 1, [settings.tol, settings.atol, method.squares, method.loads, method.limits, norms, counts])
    plan()
    capture_while(counts[LEFT:], until_the_next_check)
    launch(report, 1, [gives_squares, norms, counts, *results])
    for progress in kept:
        launch(keep_progress, 1, [norms, counts, progress])


@own_kernel
def begin(
    tol: float64, atol: float64, squares: Scalars, loads: Scalars, limits: Scalars, norms: Scalars, counts: array[int]
) -> None:
    residual, load = sqrt(squares[0]), sqrt(loads[0])
    tolerance = tol * (residual if load == 0.0 else load)
    norms[TOLERANCE] = atol if tolerance < atol else tolerance
    norms[LOAD] = load
    norms[SCALE] = max(load, residual)
    limits[0] = norms[TOLERANCE] * norms[TOLERANCE]
    counts[IS_FRESH] = 1


@own_kernel
def plan_iterations(maxiter: int, check_every: int, squares: Scalars, norms: Scalars, counts: array[int]) -> None:
    residual = sqrt(squares[0])
    norms[RESIDUAL] = residual
    if counts[IS_FRESH] != 0:
        norms[PEAK] = residual
    if is_unsolved(residual, norms[TOLERANCE]) and counts[HAS_FAILED] == 0:
        counts[LEFT] = min(check_every, maxiter - counts[ITERATIONS])


@own_kernel
def count_iteration(counts: array[int]) -> None:
    counts[ITERATIONS] += 1
    counts[LEFT] -= 1


@own_kernel
def check_residual(squares: Scalars, norms: Scalars, counts: array[int]) -> None:
    found = sqrt(squares[0])
    norms[PEAK] = max(norms[PEAK], found)
    has_stalled = not has_moved(found, norms[RESIDUAL])
    must_restart = has_stalled or has_drifted(found, norms[TOLERANCE], norms[PEAK], norms[SCALE])
    has_failed = has_stalled and counts[IS_FRESH] != 0
    counts[HAS_FAILED] = int(has_failed)
    counts[IS_FRESH] = int(must_restart and not has_failed)


@own_kernel
def report(
    gives_squares: bool, norms: Scalars, counts: array[int], iterations: array[int], residual: Any, bound: Any
) -> None:
    iterations[0] = counts[ITERATIONS]
    residual[0] = residual.dtype(norms[RESIDUAL] * norms[RESIDUAL] if gives_squares else norms[RESIDUAL])
    bound[0] = bound.dtype(norms[TOLERANCE] * norms[TOLERANCE] if gives_squares else norms[TOLERANCE])


@own_kernel
def keep_progress(norms: Scalars, counts: array[int], progress: Scalars) -> None:
    progress[0] = float64(counts[ITERATIONS])
    for k in range(LOAD + 1):
        progress[1 + k] = norms[k]
