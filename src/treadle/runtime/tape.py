"""The tape, which records launches and then runs their adjoints from last to first."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.errors import GradientWarning
from treadle.runtime import recording
from treadle.runtime.allocation import Allocation
from treadle.runtime.arrays import array
from treadle.runtime.captured_tapes import capture_backward
from treadle.runtime.cuts import find_cut
from treadle.runtime.journal import Clear, Lease, Undo
from treadle.runtime.recorded import RecordedLaunch
from treadle.runtime.retention import Retention
from treadle.runtime.transfers import before_write, clear, copy
from treadle.types.scalars import is_scalar
from treadle.types.structs import Struct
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
        self._lease = Lease()
        self.journal = self._lease.journal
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
        self.journal.add(step)
        for given in arrays:
            self.gradients[given] = given.grad
            self.journal.watch(step, given)

    def get_adjoint(self, a: Any) -> Any:
        """Return the gradient of an array, or a struct of those of its fields, and have `zero` clear it."""
        if isinstance(a, array):
            if a.grad is not None:
                self.gradients[a] = a.grad
            return a.grad
        if isinstance(a, Struct):
            return type(a)(**{name: self.get_adjoint(getattr(a, name)) for name in a._fields_})
        return a

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None:
        """Do nothing: scopes only group the launches in Warp's drawing of a tape."""

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        """Do nothing, as `record_scope_begin` does."""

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
        self.journal.check()
        seeds = dict(grads or {})
        _check_seeds(loss, seeds)
        arrays = dict.fromkeys([given for step in self.launches for given in step.reached])
        with recording.paused():
            kept = {
                _root(given).grad._memory: _root(given).grad
                for given in arrays
                if given.retain_grad and _root(given).requires_grad
            }
            _attach_gradients(seeds)
            seeded = [*seeds, *([] if loss is None else [loss])]
            self.gradients.update({given: grad for given in (*arrays, *seeded) if (grad := given.grad) is not None})
            if not self._has_looked_for_cuts:
                self._warn_of_cuts(seeded)
            run = partial(_differentiate, loss, seeds, list(kept.values()))
            if recording.current.graph is None:
                run(list(self.journal.steps))
            elif kept or (self.journal.capture is None and any(map(_relies_on_indices, self.launches))):
                capture_backward(self._lease, partial(_leave_to_python, run, list(self.gradients.values())))
            else:
                capture_backward(self._lease, run)

    def _warn_of_cuts(self, seeded: list[Any]) -> None:
        self._has_looked_for_cuts = True
        launches = [step for step in self.journal.steps if isinstance(step, RecordedLaunch)]
        if any(step.met is not None or step.arrays[k]._grad is None for step in launches for k in step.plan.written):
            if cut := find_cut(launches, seeded):
                warnings.warn(cut, GradientWarning, stacklevel=3)

    def zero(self) -> None:
        """Set to zero the gradients that backward passes have filled."""
        clear(self.gradients.values())

    def reset(self) -> None:
        """Set the gradients to zero, and forget what has been recorded."""
        self.zero()
        self._lease, was_open, self.journal.is_open = Lease(), self.journal.is_open, False
        self.journal = self._lease.journal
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


def _attach_gradients(seeds: Mapping[Any, Any]) -> None:
    for target, seed in seeds.items():
        if target.grad is None and target._base is None and seed.strides == target.strides:
            target.grad = seed
        else:
            _root(target).requires_grad = True


def _differentiate(loss: Any, seeds: Mapping[Any, Any], kept: list[array[Any]], steps: list[Any]) -> None:
    retentions = [Retention(grad) for grad in kept]
    if loss is not None:
        loss.grad.fill_(1)
    for target, seed in seeds.items():
        if target.grad is not seed:
            copy(target.grad, seed)
    try:
        _run_backward(steps, {retention.memory: retention.begin() for retention in retentions})
    finally:
        for retention in retentions:
            retention.finish()


def _run_backward(steps: list[Any], retained: Mapping[Allocation, int]) -> None:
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


def _relies_on_indices(step: Any) -> bool:
    """Whether the layout of a launch's log may have been chosen for what its arrays of indices held."""
    return isinstance(step, RecordedLaunch) and step.log is not None and bool(step.plan.usage.tables)


def _leave_to_python(run: Callable[[list[Any]], None], grads: list[array[Any]], steps: list[Any]) -> None:
    """Capture a backward pass that has to look at what arrays hold."""

    def replay() -> None:
        with recording.paused():
            run(steps)

    for grad in grads:
        before_write(grad)
    recording.current.graph.add_call(replay)
