"""The solves that derivatives need. Each is checked by its true residual, and no caller is there to look at that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treadle.runtime.api.creation import zeros_like
from treadle.runtime.api.launching import launch
from treadle.solvers import kernels
from treadle.solvers.implicit import not_converged
from treadle.solvers.krylov import Method, MinimalResiduals, Progress, Settings, StabilisedBiconjugateGradients
from treadle.solvers.products import Product
from treadle.solvers.vectors import EPSILON, Array

RESTART = 64
ROUNDING = 4.0
"""How much two residuals may differ by rounding alone."""


def default_tolerance(scalar: Any) -> float:
    return float(EPSILON[scalar] ** 0.75)


def has_converged(progress: Progress, scalar: Any) -> bool:
    """A tolerance may be too small to be reached."""
    allowed = np.maximum(progress.tolerances, default_tolerance(scalar) * progress.loads)
    return bool((np.isfinite(progress.residuals) & (progress.residuals <= allowed)).all())


def allowed_drift(progress: Progress, scalar: Any) -> Any:
    """The residual that a method updates is smaller than the true one, and for a singular system by far."""
    return np.maximum(ROUNDING * progress.tolerances, EPSILON[scalar] ** 0.25 * progress.loads)


class System(NamedTuple):
    A: Product
    M: Product
    batch_offsets: Array | None = None


class Attempt(NamedTuple):
    kind: type[Method]
    system: System
    settings: Settings
    true_matrix: Product | None = None
    """If the method uses another one, that is taken to be the same."""


def general_attempts(system: System, settings: Settings) -> list[Attempt]:
    """Each of these two methods fails on some systems that the other solves."""
    return [
        Attempt(StabilisedBiconjugateGradients, system, replace(settings, restart=None)),
        Attempt(MinimalResiduals, system, replace(settings, restart=max(RESTART, settings.restart or 0))),
    ]


def first_solution(subject: str, attempts: Iterable[Attempt], b: Array, advice: str) -> Array:
    failures = []
    for kind, (A, M, batch_offsets), settings, true_matrix in attempts:
        x = zeros_like(b)
        if batch_offsets is not None:
            launch(kernels.keep_the_rest, len(x), [batch_offsets, b, zeros_like(b), x])
        method = kind(A, M, b, x, batch_offsets, settings)
        progress = method.solve()
        residuals = method.find_residual()
        allowed = allowed_drift(progress, b.dtype)
        if true_matrix is not None:
            allowed = np.minimum(allowed, ROUNDING * np.maximum(residuals, progress.tolerances))
            method.A = true_matrix
            residuals = method.find_residual()
        if has_converged(progress, b.dtype) and (residuals <= allowed).all():
            return x
        failures.append(progress._replace(residuals=residuals).worst()[1:])
        if not np.isfinite(progress.loads).all():
            break
    raise not_converged(subject, *min(failures, key=lambda failure: np.nan_to_num(failure[0], nan=np.inf)), advice)
