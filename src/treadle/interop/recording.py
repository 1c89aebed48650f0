"""A tape that belongs to one run of an operation, and whose backward passes leave every `.grad` as they found it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from treadle.errors import GradientWarning
from treadle.passes.accesses import INDIRECT
from treadle.runtime.arrays.array import array
from treadle.runtime.memory.shadows import Shadows, holds_floats
from treadle.runtime.recording import paused
from treadle.runtime.tapes.recorded import RecordedLaunch
from treadle.runtime.tapes.tape import Tape

Places = Mapping[int, array[Any]]
"""Arrays for some of the inputs, or for some of the outputs, by position."""


class Recording:
    def __init__(self, inputs: Sequence[Any], run: Callable[[], list[array[Any]]]) -> None:
        with paused(), Tape() as self.tape:
            self.inputs, self.outputs = inputs, run()
        self._arguments = [given for given in inputs if isinstance(given, array)]

    def pull_back(self, seeds: Places, results: Places) -> None:
        """Add to `results` the gradients of those inputs, given the cotangents of some outputs."""
        with paused(), self._lent_gradients({self.inputs[k]: result for k, result in results.items()}):
            self.tape.backward(grads={self.outputs[k]: seed for k, seed in seeds.items()})

    @contextmanager
    def _lent_gradients(self, results: Mapping[array[Any], array[Any]]) -> Iterator[None]:
        """All that was written gets a new gradient and the rest none, so that nothing is lost or counted twice."""
        reached, written = [*self.outputs, *results], list(self.outputs)
        for step in self.tape.launches:
            reached += step.reached
            if isinstance(step, RecordedLaunch):
                written += [step.arrays[k] for k in step.plan.written]
                written += step.reached[len(step.arrays) :] if INDIRECT in step.plan.effects.written else ()
            else:
                written += [given for given in step.reached if given._layout.is_writable]
        varied = {given._memory for given in written if holds_floats(given.dtype)}
        # An array that is stored in another keeps the gradient with which it was stored.
        active = varied.union(given._memory for given in results)
        if any(given._origin is not None and given._memory in active for given in reached):
            raise RuntimeError("an operation cannot differentiate through an array that is stored in another array")
        roots = {given if given._base is None else given._base for given in reached}
        for root in roots.difference(self._arguments):
            if root._memory not in varied and (root.requires_grad or root._memory in active):
                fact = (
                    f"an operation reads {root!r}, which gets no gradient from it because it is not one of its inputs"
                )
                warnings.warn(f"{fact}: pass it as one, or detach it", GradientWarning, stacklevel=1)
        found, shadows = {root: root.grad for root in roots}, Shadows()
        try:
            for root in roots:
                root.grad = shadows.of(root) if root._memory in varied else results.get(root)
            yield
        finally:
            for root, grad in found.items():
                root.grad = grad
            for view in reached:
                view._follow_base()
            self.tape.gradients.clear()
