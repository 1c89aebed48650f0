"""A user's function of one array, kept as its commands.

A backward pass comes long after the call, when the function's Python variables may mean other arrays. The commands also
tell which arrays it reads, so that tapes can bring back their values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from treadle.errors import CompileError
from treadle.functions import value_and_grad
from treadle.runtime.api.creation import empty_like, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import OnTop, stack, submit
from treadle.runtime.memory.buffers import real_buffers
from treadle.runtime.memory.regions import now, span
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.runtime.transforms.tangents import Tangents
from treadle.solvers import kernels
from treadle.solvers.paths import call_unbroken
from treadle.solvers.vectors import Array, flat, shaped_like
from treadle.types.scalars import float64

Function = Callable[[Array], Array]


class NotCapturable(RuntimeError):
    pass


class Tracing(Capture):
    """A capture that refuses to let Python read arrays."""

    is_tracing = True


@contextmanager
def tracing(name: str) -> Iterator[Capture]:
    try:
        with OnTop(stack.top, capture := Tracing()):
            yield capture
    except CompileError:
        raise
    except RuntimeError as error:
        fact = f"for derivatives, graphs and `jit`, {name} is captured as `jit` would, and that has failed"
        raise NotCapturable(f"{fact}: {error}") from error


class Subroutine:
    """Its argument and its result are rows of numbers. Each call returns the same array."""

    def __init__(self, name: str, function: Function, example: Array) -> None:
        start = now()
        self.name = name
        self._function = function
        self._argument = empty_like(example, requires_grad=False, pinned=False)
        with tracing(name) as capture:
            self.result = flat(function(self._argument).contiguous())
        self.trace = capture.finish()
        reads, self._writes = self.trace.effects
        self.reads = [
            region for region in (*reads, self.result) if region._memory.birth < start or region._memory.owners
        ]
        self._own = [b._root for b in real_buffers([self._argument, *self._writes]) if b._memory.birth > start]

    def __call__(self, argument: Array) -> Array:
        if self._needs_gradients(argument):
            for buffer in self._own:
                buffer.requires_grad = True  # type: ignore[attr-defined]
        launch(kernels.store, len(flat(argument)), [flat(argument), flat(self._argument)])
        if self.trace.is_opaque:  # Its adjoints belong to these very launches, which a replay would plan again.
            for command in self.trace.commands:
                submit(command)
        else:
            self.trace.replay()
        return self.result

    def differentiable(self, argument: Array) -> Array:
        """Commands that hold a derivative cannot be differentiated, but the function that submits them can.

        So for such a function this must be called while its variables mean what they did.
        """
        if self.trace.is_opaque:
            own = clone(shaped_like(argument, self._argument), requires_grad=self._needs_gradients(argument))
            return flat(self._function(own).contiguous())
        return self(argument)

    def _needs_gradients(self, argument: Array) -> bool:
        return stack.top.records and any(buffer.grad is not None for buffer in real_buffers([argument, *self.reads]))

    def refuse_to_read(self, x: Array) -> None:
        """A derivative would take what it finds there for another input."""
        if any(region._memory is x._memory and span(region) == span(x) for region in self.reads if x.size):
            raise ValueError(f"{self.name} must read the unknowns through its argument, and not `x` itself")

    @contextmanager
    def undone(self) -> Iterator[None]:
        """The calls within this block leave no trace in memory, where a tape may need what an earlier one left."""
        before = Snapshot()
        stack.top.level.submit_all(before.saves([self._argument, *self._writes]))
        try:
            yield
        finally:
            stack.top.level.submit_all(before.restores())


class Jacobian:
    """Of a subroutine, at what `point` holds."""

    def __init__(self, subroutine: Subroutine) -> None:
        self.point = empty_like(subroutine.result, requires_grad=False, pinned=False)
        self.product = cache(partial(_product, subroutine.name, subroutine.differentiable, self.point))
        """Given whether it is transposed, the subroutine that multiplies by it."""
        self._is_urgent = subroutine.trace.is_opaque

    def prepare(self, is_transposed: bool) -> None:
        """Capture a product now, if a backward pass would be too late for that."""
        if self._is_urgent:
            self.product(is_transposed)


def _product(name: str, function: Function, point: Array, is_transposed: bool) -> Subroutine:
    def forward(direction: Array) -> Array:
        moving = clone(point, requires_grad=False)
        with Tangents({moving: direction}) as tangents:
            result = tangents[function(moving)]
        return result

    def weighted_sum(x: Array, weights: Array) -> Array:
        total = zeros(1, float64, point.device)
        launch(kernels.inner, len(weights), [0, call_unbroken(name, function, x), weights, total])
        return total

    def backward(weights: Array) -> Array:
        return value_and_grad(weighted_sum)(point, weights)[1]  # type: ignore[no-any-return]

    with OnTop(EXECUTOR):
        return Subroutine(name, backward if is_transposed else forward, point)
