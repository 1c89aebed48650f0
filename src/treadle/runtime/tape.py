"""The tape, which records launches and then runs their adjoints from last to first."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import GradientWarning
from treadle.runtime import recording
from treadle.runtime.allocation import Allocation
from treadle.runtime.arrays import array
from treadle.runtime.cuts import find_cut
from treadle.runtime.journal import Clear, Journal, Undo
from treadle.runtime.recorded import RecordedLaunch
from treadle.runtime.retention import Retention
from treadle.runtime.transfers import clear, copy
from treadle.types.scalars import is_scalar
from treadle.types.values import describe


@dataclass
class RecordedFunction:
    backward: Callable[[], Any]
    reached: Sequence[array[Any]]

    def needs(self, given: array[Any]) -> list[tuple[int, int]]:
        return [(0, size - 1) for size in given.shape]


class Tape:
    """Records the launches and copies of this Python thread within a `with` block, to differentiate them."""

    def __init__(self) -> None:
        self.journal = Journal()
        self.gradients: dict[Any, Any] = {}
        """The gradient of each array that the last backward pass met."""
        self.failed_kernel: str | None = None
        self._has_looked_for_cuts = False

    def __enter__(self) -> Tape:
        recording.refuse_in_forward_mode("a tape")
        if recording.current.tape is not None:
            raise RuntimeError("a tape is already recording in this thread, and tapes cannot be nested")
        recording.current.tape, self.journal.is_open = self, True
        return self

    def __exit__(self, *exception: object) -> None:
        recording.current.tape, self.journal.is_open = None, False

    def __del__(self) -> None:
        self.journal.release()

    @property
    def launches(self) -> list[Any]:
        """What has been recorded: launches, and the functions given to `record_func`."""
        return [step for step in self.journal.steps if isinstance(step, RecordedLaunch | RecordedFunction)]

    def record_func(self, backward: Callable[[], Any], arrays: Sequence[array[Any]]) -> None:
        """Have backward passes call a function at this point. It will find `arrays` holding what they hold now."""
        for given in arrays:
            if not isinstance(given, array) or not given.requires_grad:
                raise RuntimeError(f"`record_func` takes arrays with `requires_grad`, but was given {describe(given)}")
        step = RecordedFunction(backward, list(arrays))
        self.journal.steps.append(step)
        for given in arrays:
            self.gradients[given] = given.grad
            self.journal.watch(step, given)

    def backward(self, loss: array[Any] | None = None, grads: Mapping[Any, Any] | None = None) -> None:
        """Add to each array's `.grad` the gradient with respect to what the array held before the tape.

        The gradient is that of `loss`, an array of one number, or of the arrays in `grads` weighted by their entries.
        With neither, it starts from what the outputs' `.grad` hold. Afterwards all arrays have their values still.
        """
        if self.failed_kernel:
            raise RuntimeError(
                f"cannot differentiate this tape: its launch of kernel `{self.failed_kernel}` did not finish"
            )
        recording.refuse_in_forward_mode("a tape")
        self.journal.check_versions()
        seeds = dict(grads or {})
        _check_seeds(loss, seeds)
        steps = list(self.journal.steps)
        arrays = dict.fromkeys([given for step in self.launches for given in step.reached])
        with recording.paused():
            kept = {
                _root(given).grad._memory: _root(given).grad
                for given in arrays
                if given.retain_grad and _root(given).requires_grad
            }
            retentions = [Retention(grad) for grad in kept.values()]
            _sow(loss, seeds)
            seeded = [*seeds, *([] if loss is None else [loss])]
            self.gradients.update({given: grad for given in (*arrays, *seeded) if (grad := given.grad) is not None})
            if not self._has_looked_for_cuts:
                self._warn_of_cuts(seeded)
            try:
                self._run_backward(steps, {retention.memory: retention.begin() for retention in retentions})
            finally:
                for retention in retentions:
                    retention.finish()

    def _warn_of_cuts(self, seeded: list[Any]) -> None:
        self._has_looked_for_cuts = True
        launches = [step for step in self.journal.steps if isinstance(step, RecordedLaunch)]
        if any(step.met is not None or step.arrays[k]._grad is None for step in launches for k in step.plan.written):
            if cut := find_cut(launches, seeded):
                warnings.warn(cut, GradientWarning, stacklevel=3)

    def _run_backward(self, steps: list[Any], retained: Mapping[Allocation, int]) -> None:
        undone = []
        try:
            for step in reversed(steps):
                if isinstance(step, RecordedLaunch):
                    step.backward(retained)
                elif isinstance(step, Undo):
                    step.swap()
                    undone.append(step)
                elif isinstance(step, Clear):
                    if step.target.grad is not None:
                        step.target.grad.zero_()
                else:
                    step.backward()
        finally:
            for step in reversed(undone):
                step.swap()

    def zero(self) -> None:
        """Set to zero the gradients that backward passes have filled."""
        clear(self.gradients.values())

    def reset(self) -> None:
        """Set the gradients to zero, and forget what has been recorded."""
        self.zero()
        self.journal.release()
        was_open, self.journal = self.journal.is_open, Journal()
        self.journal.is_open, self.gradients, self.failed_kernel = was_open, {}, None
        self._has_looked_for_cuts = False


def _root(given: array[Any]) -> array[Any]:
    return given if given._base is None else given._base


def _check_seeds(loss: Any, seeds: Mapping[Any, Any]) -> None:
    if loss is not None:
        if not isinstance(loss, array) or loss.size != 1 or not is_scalar(loss.dtype):
            raise RuntimeError(
                f"the loss must be an array of a single scalar, not {loss!r}: use `grads=` for any other"
            )
        if not loss.requires_grad:
            raise RuntimeError("the loss must be made with `requires_grad=True`")
    for target, seed in seeds.items():
        if not isinstance(target, array) or not isinstance(seed, array):
            raise TypeError(f"`grads` maps arrays to arrays, not {describe(target)} to {describe(seed)}")
        if seed.size != target.size or seed.dtype is not target.dtype:
            raise RuntimeError(f"a seed must have the shape and the dtype of its array, {target!r}, but is {seed!r}")


def _sow(loss: Any, seeds: Mapping[Any, Any]) -> None:
    if loss is not None:
        loss.grad.fill_(1)
    for target, seed in seeds.items():
        if target.grad is None and target._base is None and seed.strides == target.strides:
            target.grad = seed
        else:
            _root(target).requires_grad = True
            copy(target.grad, seed)
