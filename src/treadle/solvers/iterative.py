"""The iterative solvers, as users call them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.handlers import stack
from treadle.runtime.kernels.kernel import Kernel
from treadle.solvers import kernels, krylov
from treadle.solvers.captured import can_be_captured, submit_solve
from treadle.solvers.implicit import Root, differentiate_root, not_converged, solve_as_one_step
from treadle.solvers.krylov import Progress, Settings
from treadle.solvers.linearised import (
    Attempt,
    System,
    allowed_drift,
    default_tolerance,
    first_solution,
    general_attempts,
    has_converged,
)
from treadle.solvers.operators import LinearOperator
from treadle.solvers.orders import derivative_order
from treadle.solvers.products import IDENTITY, Called, Captured, product_of
from treadle.solvers.subroutines import NotCapturable, tracing
from treadle.solvers.systems import LinearSolverState, Operator, residual_of
from treadle.solvers.vectors import EPSILON, Array, count_of, flat, norm
from treadle.types.composites import scalar_of
from treadle.types.scalars import float64, int32
from treadle.types.values import describe

Callback = Callable[[int, float, float], object] | Kernel | None

_ADVICE = "Raise `maxiter`, give a preconditioner `M`, loosen `tol`, or use `direct`."
_SYMMETRIC = " If `A` is not symmetric and definite, use `bicgstab` or `gmres`."
_SINGULAR = "`A` may be singular or badly conditioned. Give a preconditioner `M`, use float64, or use `direct`."
_LOOSEST = 1e-3
"""The relative tolerance for a derivative. A loose one may do after a warm start, but this solve has none."""


class _Iterative(LinearSolverState):
    _method: ClassVar[type[krylov.Method]]

    def __init__(
        self,
        A: Operator,
        b: Array,
        x: Array,
        tol: float | None = None,
        atol: float | None = None,
        maxiter: float | None = 0,
        M: Operator | None = None,
        callback: Callback = None,
        check_every: int = 10,
        use_cuda_graph: bool = True,
        is_left_preconditioner: bool = False,
        *,
        restart: int | None = None,
    ) -> None:
        super().__init__(A, b, x, M)
        if tol is None and atol is None:
            tol = default_tolerance(scalar_of(b.dtype))
        if restart is not None and _integer("restart", restart) < 1:
            raise ValueError(f"`restart` must be positive, but is {restart}")
        self._gives_squares = _amount("check_every", _integer("check_every", check_every)) == 0
        self._settings = Settings(
            _amount("tol", tol),
            _amount("atol", atol),
            math.ceil(min(_amount("maxiter", maxiter), 2**31 - 1)) or count_of(b),
            int(check_every) or Settings.check_every,
            restart and int(restart),
            is_left_preconditioner,
            use_cuda_graph,
            _reporter(callback, b),
        )

    def _solve(self, A: LinearOperator, b: Array, x: Array, M: LinearOperator | None) -> Any:
        is_differentiated = derivative_order() > 0
        is_later = stack.top.is_deferred
        matrix = product_of(A, b)
        if isinstance(matrix, Called) and (is_later or is_differentiated):
            matrix = matrix.captured("the `matvec` of `A`")
            matrix.subroutine.refuse_to_read(x)
        preconditioner = IDENTITY if M is None else product_of(M, b)
        if isinstance(preconditioner, Called) and (is_later or (is_differentiated and self._settings.may_capture)):
            with nullcontext() if is_later else suppress(NotCapturable):
                preconditioner = preconditioner.captured("the `matvec` of `M`")
        solve = _Solve(self._method, System(matrix, preconditioner, A.batch_offsets), b, x, self._settings)
        if not (is_later or self._gives_squares):
            return solve.submit(is_differentiated, False, ()).worst()
        results = _arrays_for(b, A.batch_count if self._gives_squares else 1)
        solve.submit(is_differentiated, self._gives_squares, results)
        return results


class _Solve:
    """One call. How it went is kept in an array, where a tape finds it even after a graph has run it again."""

    def __init__(self, method: type[krylov.Method], system: System, b: Array, x: Array, settings: Settings) -> None:
        self._method = method
        self._system = system
        self._b = b
        self._x = x
        self._settings = settings
        self._scalar = scalar_of(b.dtype)
        self._progress: Any = None

    def submit(self, is_differentiated: bool, gives_squares: bool, results: tuple[Array, ...]) -> Any:
        """Return the progress, if the solve has run."""
        A, M, batch_offsets = self._system
        reads = [*A.reads, *M.reads, *([] if batch_offsets is None else [batch_offsets])]
        b, x = self._b, self._x
        count = 1 if batch_offsets is None else len(batch_offsets) - 1
        kept = [empty(1 + 3 * count, float64, b.device)] if is_differentiated else []
        start = clone(x) if is_differentiated and batch_offsets is not None else None

        def run() -> None:
            _check_batches(batch_offsets, count_of(b))
            with A.undone(), M.undone():
                self._progress = self._method(A, M, flat(b), flat(x), batch_offsets, self._settings).solve()
            _report(self._progress, gives_squares, results)
            for outcome in kept:
                outcome.assign(np.hstack(self._progress))

        def residual(point: Array) -> Array:
            result = residual_of(A, b, point)
            if start is not None:
                result.requires_grad |= start.requires_grad
                launch(kernels.keep_the_rest, len(result), [batch_offsets, flat(point), flat(start), result])
            return result

        trace = None
        if stack.top.is_deferred and can_be_captured(self._method, self._system, self._settings, b.device):
            with tracing(self._method.name) as capture, A.undone(), M.undone():
                submit_solve(self._method(A, M, flat(b), flat(x), None, self._settings), gives_squares, results, kept)
            trace = capture.finish()
        solve_as_one_step(self._method.name, run, [b, *reads], [x, *kept, *results], trace)
        if is_differentiated:
            [self._kept] = kept
            differentiate_root(self._method.name, x, residual, self._solve_again, [*reads, *kept])
        return self._progress

    def _outcome(self) -> list[float]:
        numbers = self._kept._values()
        progress = Progress(int(numbers[0]), *numbers[1:].reshape(3, -1))
        allowed = np.linalg.norm(allowed_drift(progress, self._scalar))
        return [has_converged(progress, self._scalar), *progress.worst(), float(allowed), float(progress.loads.max())]

    def _solve_again(self, root: Root, load: Array, is_transposed: bool) -> Array:
        is_good, iterations, residual, tolerance, allowed, first_load = self._outcome()
        name = self._method.name
        subject = f"there is no derivative through {name}, which after {iterations:.0f} iterations"
        if not is_good:
            raise not_converged(subject, residual, tolerance, _ADVICE + _SYMMETRIC * self._method.is_symmetric)
        if first_load and not (residual := norm(root.residual)) <= allowed:
            raise not_converged(subject, residual, tolerance, _SINGULAR)
        own = self._settings
        relative = own.tol or max(own.atol / (first_load or 1.0), default_tolerance(self._scalar))
        relative = min(max(relative, EPSILON[self._scalar]), _LOOSEST)
        maxiter = max(2 * own.maxiter, min(10 * len(load) + 100, 10_000))  # The first solve may have had a warm start.
        settings = replace(own, tol=relative, atol=0.0, maxiter=maxiter, check_every=10, on_check=None)
        subject = f"the solve for the {'gradient' if is_transposed else 'tangent'} of {name}"
        with self._system.A.undone(), self._system.M.undone():
            return first_solution(subject, self._attempts(settings, is_transposed), load, _SINGULAR)

    def _attempts(self, settings: Settings, is_transposed: bool) -> Iterator[Attempt]:
        system = self._system
        if is_transposed:
            # Any preconditioner gives the right solution, and a user's function need not be linear.
            M = system.M if isinstance(system.M, Called | Captured) else system.M.transposed()
            system = System(system.A.transposed(), M, system.batch_offsets)
        if self._method.is_symmetric:
            yield Attempt(self._method, self._system, settings, system.A if is_transposed else None)
        yield from general_attempts(system, settings)[:: -1 if self._method is krylov.MinimalResiduals else 1]


def _check_batches(batch_offsets: Array | None, size: int) -> None:
    if batch_offsets is not None:
        offsets = batch_offsets._values()
        if offsets[0] != 0 or offsets[-1] > size or (np.diff(offsets) < 0).any():
            raise ValueError(f"`batch_offsets` must rise from 0 to at most the {size} numbers of `b`, but is {offsets}")


def _arrays_for(b: Array, count: int) -> tuple[Array, ...]:
    return empty(1, int32, b.device), *(empty(count, scalar_of(b.dtype), b.device) for _ in range(2))


def _report(progress: Progress, gives_squares: bool, results: tuple[Array, ...]) -> None:
    found = (progress.iterations, progress.residuals**2, progress.tolerances**2) if gives_squares else progress.worst()
    with np.errstate(over="ignore"):
        for result, values in zip(results, found):
            result.assign(array(np.atleast_1d(values), result.dtype, device="cpu"))


def _reporter(callback: Callback, b: Array) -> Callable[[Progress], None] | None:
    if callback is None:
        return None
    if not callable(callback):
        raise TypeError(f"`callback` must be a function or a kernel, not {describe(callback)}")

    def report(progress: Progress) -> None:
        if isinstance(callback, Kernel):
            _report(progress, True, results := _arrays_for(b, len(progress.residuals)))
            launch(callback, 1, results)
        else:
            callback(*progress.worst())

    return report


def _integer(name: str, number: Any) -> int:
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, not {describe(number)}")
    return int(number)


def _amount(name: str, number: Any) -> float:
    if number is None:
        return 0.0
    if not isinstance(number, numbers.Real):
        raise TypeError(f"`{name}` must be a number, not {describe(number)}")
    if not float(number) >= 0:
        raise ValueError(f"`{name}` must be at least zero, but is {number}")
    return float(number)


class CG(_Iterative):
    """What `cg` gives with `run=False`. Call it, perhaps with another `A`, `b`, `x` or `M`."""

    _method = krylov.ConjugateGradients


class CR(_Iterative):
    """What `cr` gives with `run=False`."""

    _method = krylov.ConjugateResiduals


class BiCGSTAB(_Iterative):
    """What `bicgstab` gives with `run=False`. It can be given another `M` only if it has one."""

    _method = krylov.StabilisedBiconjugateGradients

    def _solve(self, A: LinearOperator, b: Array, x: Array, M: LinearOperator | None) -> Any:
        if M is not None and self._operands[3] is None:
            raise ValueError("this solver was made without `M`, and so cannot be given one")
        return super()._solve(A, b, x, M)


class GMRES(_Iterative):
    """What `gmres` gives with `run=False`."""

    _method = krylov.MinimalResiduals

    def __init__(
        self,
        A: Operator,
        b: Array,
        x: Array,
        tol: float | None = None,
        atol: float | None = None,
        restart: int = 31,
        maxiter: float | None = 0,
        M: Operator | None = None,
        callback: Callback = None,
        check_every: int = 31,
        use_cuda_graph: bool = True,
        is_left_preconditioner: bool = False,
    ) -> None:
        rest = M, callback, check_every, use_cuda_graph, is_left_preconditioner
        super().__init__(A, b, x, tol, atol, maxiter, *rest, restart=_integer("restart", restart))


def cg(
    A: Operator,
    b: Array,
    x: Array,
    tol: float | None = None,
    atol: float | None = None,
    maxiter: float | None = 0,
    M: Operator | None = None,
    callback: Callback = None,
    check_every: int = 10,
    use_cuda_graph: bool = True,
    run: bool = True,
    *,
    restart: int | None = None,
) -> Any:
    """Solve `A x = b` by conjugate gradients, from what `x` holds. `A` must be symmetric and positive definite.

    It ends once the norm of the residual is at most `max(atol, tol * norm(b))`, or after `maxiter` iterations, by
    default as many as there are unknowns. It returns the iterations, that norm and that bound, which it also gives to
    `callback` every `check_every` iterations. In a graph or under `jit` they come as arrays. With `check_every=0` they
    always do, the last two are squared, and `callback` can be a kernel. `M` approximates the inverse of `A`. `restart`
    has the residual computed anew after so many iterations. Without `use_cuda_graph`, a `matvec` is called for each
    product, and not captured. Without `run`, a solver is returned, to be called later.
    """
    solver = CG(A, b, x, tol, atol, maxiter, M, callback, check_every, use_cuda_graph, restart=restart)
    return solver() if run else solver


def cr(
    A: Operator,
    b: Array,
    x: Array,
    tol: float | None = None,
    atol: float | None = None,
    maxiter: float | None = 0,
    M: Operator | None = None,
    callback: Callback = None,
    check_every: int = 10,
    use_cuda_graph: bool = True,
    run: bool = True,
    *,
    restart: int | None = None,
) -> Any:
    """As `cg`, by conjugate residuals. `A` must be symmetric."""
    solver = CR(A, b, x, tol, atol, maxiter, M, callback, check_every, use_cuda_graph, restart=restart)
    return solver() if run else solver


def bicgstab(
    A: Operator,
    b: Array,
    x: Array,
    tol: float | None = None,
    atol: float | None = None,
    maxiter: float | None = 0,
    M: Operator | None = None,
    callback: Callback = None,
    check_every: int = 10,
    use_cuda_graph: bool = True,
    is_left_preconditioner: bool = False,
    run: bool = True,
) -> Any:
    """As `cg`, by stabilised biconjugate gradients, for any square `A`."""
    solver = BiCGSTAB(A, b, x, tol, atol, maxiter, M, callback, check_every, use_cuda_graph, is_left_preconditioner)
    return solver() if run else solver


def gmres(
    A: Operator,
    b: Array,
    x: Array,
    tol: float | None = None,
    atol: float | None = None,
    restart: int = 31,
    maxiter: float | None = 0,
    M: Operator | None = None,
    callback: Callback = None,
    check_every: int = 31,
    use_cuda_graph: bool = True,
    is_left_preconditioner: bool = False,
    run: bool = True,
) -> Any:
    """As `cg`, by generalised minimal residuals, for any square `A`. It keeps `restart` vectors."""
    rest = M, callback, check_every, use_cuda_graph, is_left_preconditioner
    solver = GMRES(A, b, x, tol, atol, restart, maxiter, *rest)
    return solver() if run else solver
