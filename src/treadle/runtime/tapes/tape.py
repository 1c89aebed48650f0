"""The tape, which records launches and then runs their adjoints from last to first."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from treadle.errors import GradientWarning
from treadle.runtime import recording
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.transfers import clear
from treadle.runtime.graphs.captured_tapes import capture_backward
from treadle.runtime.tapes import diagram
from treadle.runtime.tapes.backward import BackwardPass, RecordedFunction
from treadle.runtime.tapes.by_hand import Gradients, adjoint_of
from treadle.runtime.tapes.cuts import find_cut
from treadle.runtime.tapes.journal import Journal, Lease
from treadle.runtime.tapes.mixups import find_split_gradient, refuse_gradients_as_values
from treadle.runtime.tapes.recorded import RecordedLaunch
from treadle.types.scalars import is_scalar
from treadle.types.structs import arrays_in
from treadle.types.values import describe

_LAUNCHES = RecordedLaunch, RecordedFunction


class Tape:
    """Records the launches and copies of this Python thread within a `with` block, to differentiate them."""

    def __init__(self) -> None:
        self._lease = Lease()
        self.journal = self._lease.journal
        self.scopes: list[diagram.Marker] = []
        self.gradients = Gradients()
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

    @contextmanager
    def diverted(self, journal: Journal) -> Iterator[None]:
        """Within this block the tape records on another journal, and is afterwards as it was."""
        own, outer = vars(self).copy(), recording.current.tape
        self.journal, self.gradients, self.scopes, recording.current.tape = journal, Gradients(), [], self
        try:
            yield
        finally:
            vars(self).update(own)
            recording.current.tape = outer

    @property
    def launches(self) -> list[Any]:
        """What has been recorded: launches, and the functions given to `record_func`."""
        return [step for step in self.journal.steps if isinstance(step, _LAUNCHES)]

    def record_func(self, backward: Callable[[], Any], arrays: Sequence[array[Any]]) -> None:
        """Have backward passes call a function at this point. It will find `arrays` holding what they hold now."""
        if recording.current.tangents is not None:
            recording.refuse_in_forward_mode("`record_func`")
        for given in arrays:
            if not isinstance(given, array) or not given.requires_grad:
                raise RuntimeError(f"`record_func` takes arrays with `requires_grad`, but was given {describe(given)}")
        step = RecordedFunction(backward, list(arrays))
        self.journal.add(step)
        for given in arrays:
            self.gradients[given] = given.grad
        self.journal.watch(step, arrays)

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
        arrays = dict.fromkeys(chain.from_iterable([getattr(step, "reached", ()) for step in self.journal.steps]))
        for target in seeds:
            if target.grad is None:
                (target if target._base is None else target._base).requires_grad = True
        seeded = [*seeds, *([] if loss is None else [loss])]
        self.gradients.update({given: grad for given in (*arrays, *seeded) if (grad := given.grad) is not None})
        refuse_gradients_as_values(self.journal, self.gradients.values())
        if not self._has_looked_for_cuts:
            self._has_looked_for_cuts = True
            if cut := find_cut(self.journal.steps, seeded) or find_split_gradient(self.journal.steps, arrays):
                warnings.warn(cut, GradientWarning, stacklevel=2)
        backward = BackwardPass(self.journal, loss, seeds, arrays, list(self.gradients.values()))
        if recording.current.graph is None:
            backward.run(list(self.journal.steps))
        else:
            capture_backward(self._lease, backward.capture)

    def get_adjoint(self, a: Any) -> Any:
        """Return an array's gradient, or a struct that holds those of a struct's arrays. `zero` will clear them."""
        arrays = [a] if isinstance(a, array) else arrays_in(a, type(a))
        self.gradients.update({each: each.grad for each in arrays if each is not None and each.requires_grad})
        return adjoint_of(a)

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None:
        """Group what is recorded from here to `record_scope_end`, for `visualize`."""
        self.scopes.append((len(self.journal.steps), str(scope_name), metadata or {}))

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        """End the innermost scope."""
        diagram.end_scope(self.scopes, len(self.journal.steps), remove_scope_if_empty)

    def visualize(
        self,
        filename: str | Path | None = None,
        simplify_graph: bool = True,
        hide_readonly_arrays: bool = False,
        array_labels: Mapping[Any, str] | None = None,
        choose_longest_node_name: bool = True,
        ignore_graph_scopes: bool = False,
        track_inputs: Sequence[Any] | None = None,
        track_outputs: Sequence[Any] | None = None,
        track_input_names: Sequence[str] | None = None,
        track_output_names: Sequence[str] | None = None,
        graph_direction: str = "LR",
    ) -> str:
        """Return the tape as a Graphviz diagram, and write it to `filename` if that is given.

        `simplify_graph` draws steps that repeat only once. Tracked arrays are drawn even if read-only ones are hidden.
        """
        inputs, outputs = track_inputs or (), track_outputs or ()
        labels = dict([*zip(inputs, track_input_names or ()), *zip(outputs, track_output_names or ())])
        code = diagram.draw(
            self.journal.steps,
            () if ignore_graph_scopes else self.scopes,
            labels | dict(array_labels or {}),
            [*inputs, *outputs],
            folds_repeats=simplify_graph,
            hides_readonly=hide_readonly_arrays,
            prefers_long_names=choose_longest_node_name,
            direction=graph_direction,
        )
        if filename is not None:
            Path(filename).write_text(code, encoding="utf-8")
        return code

    def zero(self) -> None:
        """Set to zero the gradients that backward passes have filled."""
        clear(self.gradients.values())

    def reset(self) -> None:
        """Set the gradients to zero, and forget what has been recorded."""
        if recording.current.tape is self:
            recording.refuse_in_forward_mode("`reset` of the open tape")
        self.zero()
        self._lease, was_open, self.journal.is_open = Lease(), self.journal.is_open, False
        self.journal = self._lease.journal
        self.journal.is_open, self.gradients, self.failed_kernel = was_open, Gradients(), None
        self.scopes = []
        self._has_looked_for_cuts = False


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
