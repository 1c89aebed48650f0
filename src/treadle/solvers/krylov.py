"""Krylov methods, on the bare executor.

All numbers of an iteration stay in arrays. So the iterations between two checks of the residual are one native batch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.functions.steps import flattened
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.executor import EXECUTOR, works_alone
from treadle.runtime.memory.regions import Work
from treadle.solvers import kernels, stopping
from treadle.solvers.products import IDENTITY, Product, Weights
from treadle.solvers.subroutines import NotCapturable, tracing
from treadle.solvers.vectors import EPSILON, Array
from treadle.types.scalars import float64, int32

LONGEST_BATCH = 16


class Progress(NamedTuple):
    """The arrays have an element for each independent system."""

    iterations: int
    residuals: NDArray[Any]
    tolerances: NDArray[Any]
    loads: NDArray[Any]
    """The norms of the right-hand sides."""

    def worst(self) -> tuple[int, float, float]:
        """The iterations, and the residual and the tolerance of the system that is furthest from converging."""
        k = int(np.argmax(self.residuals / np.maximum(self.tolerances, 1e-150))) if len(self.residuals) > 1 else 0
        return self.iterations, float(self.residuals[k]), float(self.tolerances[k])


@dataclass(frozen=True)
class Settings:
    tol: float
    atol: float
    maxiter: int
    check_every: int = 10
    restart: int | None = None
    is_left_preconditioner: bool = False
    may_capture: bool = True
    on_check: Callable[[Progress], None] | None = None


class Method:
    """One solve of `A x = b`, in place."""

    name = ""
    is_symmetric = False

    def __init__(
        self, A: Product, M: Product, b: Array, x: Array, batch_offsets: Array | None, settings: Settings
    ) -> None:
        self.A = A
        self.M = M
        self.b = b
        self.x = x
        self.settings = settings
        self.cycle = settings.restart
        self.size = len(b)
        self.count = self.width = 1
        """The number of systems, and the same with one for the unknowns that belong to none."""
        self.systems: Any = 0
        if batch_offsets is not None:
            self.width = len(batch_offsets)
            self.count = self.width - 1
            self.systems = empty(self.size, int32, b.device)
            launch(kernels.number_systems, self.size, [batch_offsets, self.systems])
        self.r, self.q = self.vectors(2)
        self.squares, self.loads, self.alphas, self.betas, self.unused = self.scalars(5)
        self.numerators, self.denominators, self.sums = self.scalars(3)
        self._batches: dict[int, Callable[[], None]] = {}
        self.allocate()

    def vectors(self, count: int) -> list[Array]:
        return [empty(self.size, self.b.dtype, self.b.device) for _ in range(count)]

    def scalars(self, count: int, *shape: int) -> list[Array]:
        return [empty((self.width, *shape), float64, self.b.device) for _ in range(count)]

    def each_number(self, kernel: Any, *args: Any) -> None:
        launch(kernel, self.size, [self.systems, *args])

    def each_system(self, kernel: Any, *args: Any) -> None:
        launch(kernel, self.width, args)

    def allocate(self) -> None:
        """Make the method's own arrays."""

    def start(self) -> None:
        """Begin anew from `r`, the true residual."""

    def iterate(self) -> None:
        raise NotImplementedError

    def run_cycle(self, length: int) -> int:
        """Take the iterations between two restarts, and return their number."""
        self.advance(length)
        return length

    def solve(self) -> Progress:
        settings = self.settings
        residuals = self.find_residual()
        loads = self._norms(self.loads)
        tolerances = np.maximum(settings.tol * np.where(loads == 0, residuals, loads), settings.atol)
        self.limits: Array = array(np.append(tolerances**2, [np.inf] * (self.width - self.count)), device=self.b.device)
        iterations = 0
        is_fresh = True
        peaks, scales = residuals, np.maximum(loads, residuals)
        while True:
            progress = Progress(iterations, residuals, tolerances, loads)
            if settings.on_check:
                settings.on_check(progress)
            if iterations >= settings.maxiter or not stopping.is_unsolved(residuals, tolerances).any():
                return progress
            if not iterations:
                self.A = self.A.for_iterations()
                self.M = self.M.for_iterations()
            if is_fresh:
                self.start()
            if self.cycle:
                iterations += self.run_cycle(self.cycle)
                found = self.find_residual()
            else:
                self.advance(length := min(settings.check_every, settings.maxiter - iterations))
                iterations += length
                found = self._norms(self.squares)
            has_stalled = not stopping.has_moved(found, residuals).any()
            if has_stalled and is_fresh:
                return progress._replace(iterations=iterations, residuals=found)
            peaks = np.maximum(peaks, found)
            has_drifted = stopping.has_drifted(found, tolerances, peaks, scales).any()
            if has_stalled or has_drifted:
                found = peaks = self.find_residual()
            is_fresh = has_stalled or has_drifted or bool(self.cycle)
            residuals = found

    def find_residual(self) -> NDArray[Any]:
        """Set `r` to `b - A x`, and return its norms."""
        self.update_residual()
        return self._norms(self.squares)

    def update_residual(self) -> None:
        self.clear(self.squares, self.loads)
        self.A(self.x, self.q)
        self.each_number(kernels.first_residual, self.count, self.b, self.q, self.r, self.squares, self.loads)

    def clear(self, *arrays: Array) -> None:
        for cleared in arrays:
            cleared.zero_()

    def _norms(self, squares: Array) -> NDArray[Any]:
        return np.sqrt(squares._values()[: self.count])  # type: ignore[no-any-return]

    def advance(self, count: int) -> None:
        for done in range(0, count, LONGEST_BATCH):
            length = min(count - done, LONGEST_BATCH)
            if isinstance(works := self._iteration, list):
                if length not in self._batches:
                    self._batches[length] = self.b.device.batch(works * length)
                self._batches[length]()
            else:
                for _ in range(length):
                    (works or self.iterate)()

    @cached_property
    def _iteration(self) -> list[Work] | Callable[[], None] | None:
        """As work for the device if no part of it needs Python, and None if it cannot be captured."""
        if not self.settings.may_capture:
            return None
        try:
            with tracing("`matvec`") as capture:
                self.iterate()
        except NotCapturable:
            return None
        trace = self._trace = capture.finish()  # It keeps the work's memory alive.
        for command in trace.commands:  # A batch tells no tape of its writes.
            EXECUTOR.barrier(command, command.writes())
        return works_alone(flattened(trace.commands), self.b.device) or trace.run

    def find_step_length(self, numerators: Array, alphas: Array) -> None:
        self.each_system(kernels.step_length, numerators, self.denominators, self.squares, self.limits, alphas)

    def find_growth(self) -> None:
        self.each_system(kernels.growth, self.sums, self.numerators, self.betas)


class ConjugateGradients(Method):
    """A diagonal preconditioner is applied within the other kernels, so an iteration has three passes over memory."""

    name = "`cg`"
    is_symmetric = True

    def allocate(self) -> None:
        [self.p] = self.vectors(1)

    def start(self) -> None:
        self.clear(self.alphas, self.squares, self.numerators)
        self._step()

    def iterate(self) -> None:
        self.A.with_inner(self.systems, self.p, self.q, self.p, self.denominators)
        self.find_step_length(self.numerators, self.alphas)
        self._step()

    def _step(self) -> None:
        if isinstance(self.M, Weights):
            weights, z = self.M.weights, self.r
            self.each_number(kernels.cg_residual, self.alphas, self.q, weights, self.r, self.squares, self.sums)
        else:
            weights, z = IDENTITY.weights, self.q
            self.each_number(kernels.cg_residual, self.alphas, self.q, weights, self.r, self.squares, self.unused)
            self.M.with_inner(self.systems, self.r, z, self.r, self.sums)
        self.find_growth()
        self.each_number(kernels.cg_direction, self.alphas, self.betas, weights, z, self.p, self.x)


class ConjugateResiduals(Method):
    name = "`cr`"
    is_symmetric = True

    def allocate(self) -> None:
        self.p, self.ap, self.z = self.vectors(3)

    def start(self) -> None:
        self.clear(self.numerators)
        self.M(self.r, self.z)
        self._turn()

    def iterate(self) -> None:
        self.M.with_inner(self.systems, self.ap, self.q, self.ap, self.denominators)
        self.find_step_length(self.numerators, self.alphas)
        self.each_number(kernels.take_step, self.alphas, self.p, self.ap, self.x, self.r, self.squares)
        self.each_number(kernels.subtract_multiple, self.alphas, self.q, self.z)
        self._turn()

    def _turn(self) -> None:
        self.A.with_inner(self.systems, self.z, self.q, self.z, self.sums)
        self.find_growth()
        self.each_number(kernels.cr_directions, self.betas, self.z, self.q, self.p, self.ap)


class StabilisedBiconjugateGradients(Method):
    name = "`bicgstab`"

    def allocate(self) -> None:
        self.p, self.v, self.shadow, self.y, self.z = self.vectors(5)
        self.omegas, self.overlaps = self.scalars(2)

    def start(self) -> None:
        self.clear(self.numerators)
        copy(self.shadow, self.r)
        self._turn()
        self._shadow_norms = self._norms(self.squares)

    def advance(self, count: int) -> None:
        """Once the residual is orthogonal to its shadow but for rounding, the steps are noise, and may diverge."""
        super().advance(count)
        noise = EPSILON[self.b.dtype] * self._shadow_norms * self._norms(self.squares)
        if (np.abs(self.numerators._values()[: self.count]) < noise).any():
            self.start()

    def iterate(self) -> None:
        y = self._preconditioned(self.p, self.y)
        self.A.with_inner(self.systems, y, self.v, self.shadow, self.denominators)
        self.find_step_length(self.numerators, self.alphas)
        self.each_number(kernels.take_step, self.alphas, y, self.v, self.x, self.r, self.squares)
        z = self._preconditioned(self.r, self.z)
        self.clear(self.overlaps)
        if self.settings.is_left_preconditioner:
            self.A(z, self.q)
            self.M.with_inner(self.systems, self.q, self.y, z, self.overlaps)
            self.each_number(kernels.inner, self.y, self.y, self.denominators)
        else:
            self.A.with_inner(self.systems, z, self.q, self.r, self.overlaps)
            self.each_number(kernels.inner, self.q, self.q, self.denominators)
        self.find_step_length(self.overlaps, self.omegas)
        self.each_number(kernels.take_step, self.omegas, z, self.q, self.x, self.r, self.squares)
        self._turn()

    def _preconditioned(self, vector: Array, room: Array) -> Array:
        if self.M is IDENTITY:
            return vector
        self.M(vector, room)
        return room

    def _turn(self) -> None:
        self.each_number(kernels.inner, self.shadow, self.r, self.sums)
        self.find_growth()
        self.each_number(kernels.bicgstab_direction, self.alphas, self.omegas, self.betas, self.r, self.v, self.p)


class MinimalResiduals(Method):
    """Classical Gram-Schmidt, done twice, is as accurate as the modified one, and each pass is a single launch."""

    name = "`gmres`"

    def allocate(self) -> None:
        self.cycle = length = max(min(self.settings.restart or self.size, self.size), 1)
        self.w, self.v = self.vectors(2)
        self.basis = empty((length, self.size), self.b.dtype, self.b.device)
        self.lengths = zeros(self.width, int32, self.b.device)
        self.scales, self.goals = self.scalars(2)
        self.first, self.second, self.g, self.cosines, self.sines = self.scalars(5, length + 1)
        [self.triangle] = self.scalars(1, length, length)
        self.left: Product = self.M if self.settings.is_left_preconditioner else IDENTITY
        self.right: Product = IDENTITY if self.settings.is_left_preconditioner else self.M

    def start(self) -> None:
        self.clear(self.sums)
        self.left(self.r, self.w)
        self.each_number(kernels.inner, self.w, self.w, self.sums)
        state = self.lengths, self.scales, self.goals, self.g
        self.each_system(kernels.gmres_start, self.squares, self.limits, self.sums, *state)

    def iterate(self) -> None:
        self.each_number(kernels.extend_basis, self.lengths, self.scales, self.w, self.basis, self.v)
        if self.M is IDENTITY:
            self.A(self.v, self.w)
        else:
            inner, outer = (self.A, self.M) if self.settings.is_left_preconditioner else (self.M, self.A)
            inner(self.v, self.q)
            outer(self.q, self.w)
        for h, norms in ((self.first, self.unused), (self.second, self.sums)):
            launch(kernels.project, self.basis.shape, [self.systems, self.lengths, self.basis, self.w, h])
            self.each_number(kernels.subtract_projections, self.lengths, 1, self.basis, h, self.w, norms)
        column = self.first, self.second, self.sums, self.goals, EPSILON[float64]
        state = self.lengths, self.scales, self.g, self.cosines, self.sines, self.triangle
        self.each_system(kernels.gmres_rotate, *column, *state)

    def run_cycle(self, length: int) -> int:
        done = 0
        while done < length and self.scales._values().any():
            self.advance(count := min(length - done, self.settings.check_every, LONGEST_BATCH // 2))
            done += count
        self.each_system(kernels.gmres_solve, self.lengths, self.triangle, self.g, self.alphas)
        self.clear(self.w)
        self.each_number(kernels.subtract_projections, self.lengths, 0, self.basis, self.g, self.w, self.unused)
        self.right(self.w, self.v)
        self.each_number(kernels.take_step, self.alphas, self.v, self.v, self.x, self.r, self.unused)
        return max(done, 1)
