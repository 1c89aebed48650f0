"""A user's function of one array, kept as its commands.

A backward pass comes long after the call, when the function's Python variables may mean other arrays. The commands also
tell which arrays it reads, so that tapes can bring back their values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.functions import value_and_grad
from treadle.runtime.api.creation import empty_like, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import OnTop, is_tracing, stack, submit
from treadle.runtime.memory.buffers import real_buffers
from treadle.runtime.memory.regions import now
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.runtime.transforms.tangents import Tangents
from treadle.solvers import kernels
from treadle.solvers.vectors import Array, flat
from treadle.types.scalars import float64

Function = Callable[[Array], Array]


class ReadsArrays(RuntimeError):
    """A function cannot be captured."""


class Tracing(Capture):
    """A capture that refuses to let Python read arrays."""

    is_tracing = True


@contextmanager
def tracing(name: str) -> Iterator[Capture]:
    try:
        with OnTop(stack.top, capture := Tracing()):
            yield capture
    except (RuntimeError, NotImplementedError) as error:
        if "`jit`" not in str(error):
            raise
        purpose = "under `jit`" if is_tracing() else "in a graph or where derivatives are taken"
        advice = "Use kernels, or put that part in a `custom_gradient` function."
        raise ReadsArrays(f"{purpose}, {name} cannot read an array in Python. {advice}") from error


class Subroutine:
    """Its argument and its result are rows of numbers. Each call returns the same array."""

    def __init__(self, name: str, function: Function, example: Array) -> None:
        start = now()
        self.name = name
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
        if stack.top.records and any(buffer.grad is not None for buffer in real_buffers(self.reads)):
            for buffer in self._own:
                buffer.requires_grad = True  # type: ignore[attr-defined]
        launch(kernels.store, len(flat(argument)), [flat(argument), flat(self._argument)])
        if self.trace.is_opaque:  # Its adjoints belong to these very launches, which a replay would plan again.
            for command in self.trace.commands:
                submit(command)
        else:
            self.trace.replay()
        return self.result

    @contextmanager
    def undone(self) -> Iterator[None]:
        """The calls within this block leave no trace in memory, where a tape may need what an earlier one left."""
        before = Snapshot()
        EXECUTOR.submit_all(before.saves([self._argument, *self._writes]))
        try:
            yield
        finally:
            EXECUTOR.submit_all(before.restores())


def jacobian_product(name: str, function: Function, point: Array, is_transposed: bool) -> Subroutine:
    """Products with the Jacobian of a function at a point, or with its transpose."""

    def forward(direction: Array) -> Array:
        moving = clone(point, requires_grad=False)
        with Tangents({flat(moving): direction}) as tangents:
            result = tangents[flat(function(moving).contiguous())]
        return result

    def weighted_sum(x: Array, weights: Array) -> Array:
        total = zeros(1, float64, point.device)
        launch(kernels.inner, len(weights), [0, flat(function(x).contiguous()), weights, total])
        return total

    def backward(weights: Array) -> Array:
        return value_and_grad(weighted_sum)(point, weights)[1]  # type: ignore[no-any-return]

    with OnTop(EXECUTOR):
        return Subroutine(name, backward if is_transposed else forward, flat(point))
