"""The tape, which records commands and then submits their transpose."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from treadle.errors import UnsupportedError, warn_of_gradient
from treadle.runtime.api import diagram
from treadle.runtime.api.array import array
from treadle.runtime.api.manual_adjoints import adjoint_of
from treadle.runtime.commands import printer
from treadle.runtime.commands.command import Command, Move, RecordedFunction, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import active, is_tracing, push, remove, stack, submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.commands.traces import OPAQUE
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.transforms.backward import Backward
from treadle.runtime.transforms.gradients import Gradients
from treadle.runtime.transforms.recorder import IN_PART, Recorder, stand_on
from treadle.runtime.transforms.recording import Recording
from treadle.runtime.transforms.tangents import NO_FUNCTIONS, Tangents
from treadle.runtime.transforms.transposition import buffers_of
from treadle.types.scalars import is_scalar
from treadle.types.structs import Struct, arrays_in
from treadle.types.values import describe, to_bytes


class GradientsByArray(dict[Any, Any]):
    """From arrays to their gradients. A struct can be looked up too, and gives its `adjoint_of`."""

    def __missing__(self, key: object) -> object:
        if isinstance(key, Struct):
            return adjoint_of(key)
        raise KeyError(f"{key!r} has no gradient on this tape")


class _Listing(list[Command]):
    """A copy of a tape's steps. What was added to it would silently get no gradient."""

    def _refuse(self, *steps: object) -> NoReturn:
        raise UnsupportedError("a tape's `launches` cannot be added to: launch while it records, or use `record_func`")

    append = extend = insert = _refuse


class Tape:
    """Records the launches and copies of this Python thread within a `with` block, to differentiate them.

    `str(tape)` lists its commands.
    """

    def __init__(self) -> None:
        self.recording = Recording()
        self.scopes: list[diagram.Marker] = []
        self.gradients = GradientsByArray()
        """The gradient of each array that the backward passes have been given."""
        self._owner = weakref.ref(self)

    def __enter__(self) -> Tape:
        if self.recording.is_open:
            raise RuntimeError("this tape is already recording, and cannot be entered again until that block has ended")
        self.recording.open()
        self.recording.is_nested |= stack.top.records
        push(Recorder(self.recording, self._owner))
        return self

    def __exit__(self, *exception: object) -> None:
        for recorder in self._recorders():
            if not any(exception):
                recorder.finish()
            remove(recorder)
        self.recording.close()

    def __str__(self) -> str:
        return printer.show(self._current().steps)

    def _recorders(self) -> list[Recorder]:
        return [recorder for recorder in active(Recorder) if recorder.owner is self._owner]

    def _current(self) -> Recording:
        """Its own recording, unless a capture that began inside it has taken all the launches."""
        own = self.recording
        others = [recording for recording in own.stand_ins if recording.steps and not recording.is_followed]
        if not others:
            return own
        steps = own.steps[others[0].followed_length :]
        replays = [step for step in steps if step.name == OPAQUE]
        if len(others) > 1 or len(replays) > 1 or any(step.reached and step not in replays for step in steps):
            others[0].invalid = IN_PART
        return others[0]

    @property
    def launches(self) -> list[Command]:
        """What has been recorded: launches, and the functions given to `record_func`."""
        return _Listing(step for step in self._current().steps if isinstance(step, Launch | RecordedFunction))

    def record_func(self, backward: Callable[[], Any], arrays: Sequence[array[Any]]) -> None:
        """Have backward passes call a function at this point. It will find `arrays` holding what they hold now."""
        if active(Tangents):
            raise RuntimeError(NO_FUNCTIONS)
        for named in arrays:
            if not isinstance(named, array) or not named.requires_grad:
                raise RuntimeError(f"`record_func` takes arrays with `requires_grad`, but was given {describe(named)}")
        recorders = self._recorders()
        recording = recorders[0].recording if recorders else self._current()
        if recording is self.recording:  # A checkpoint's steps may make arrays that must not last.
            self.gradients.update({named: named.grad for named in arrays})
        _replace_last_graph(recording, arrays)
        if recorders:
            submit(RecordedFunction(backward, list(arrays), self._owner))
        else:
            stand_on(recording, recording.level or stack.top.level)
            recording.append(RecordedFunction(backward, list(arrays)), arrays)
            for named in arrays:  # A closed tape may have stopped watching them.
                named._memory.watch(recording.barrier)

    def backward(self, loss: array[Any] | None = None, grads: Mapping[Any, Any] | None = None) -> None:
        """Add to each array's `.grad` the gradient with respect to what the array held before the tape.

        The gradient is that of `loss`, an array of one number, or of the arrays in `grads` weighted by their entries.
        With neither, it starts from what the outputs' `.grad` hold. Afterwards all arrays have their values still.
        """
        self._refuse_in_checkpoint("backward")
        cotangents = dict(grads or {})
        _check_seeds(loss, cotangents)
        seeds: list[tuple[Buffer, Buffer | bytes]] = [] if loss is None else [(loss, to_bytes(1, loss.dtype))]
        for target, seed in cotangents.items():
            if target.grad is None:
                target._root.requires_grad = True
            seeds.append((target, seed if seed.shape == target.shape else seed.contiguous().reshape(target.shape)))
        command = Backward(self._current(), seeds, Gradients())
        self.gradients.update(command.found)
        submit(command)

    def _refuse_in_checkpoint(self, method: str) -> None:
        own = [self.recording, *self.recording.stand_ins]
        if any(recorder.recording not in own for recorder in self._recorders()):
            raise RuntimeError(f"`{method}` of a tape cannot be used inside the steps of a checkpoint on that tape")

    def get_adjoint(self, a: Any) -> Any:
        """Return an array's gradient, or a struct that holds those of a struct's arrays. `zero` will clear them."""
        arrays = [a] if isinstance(a, array) else arrays_in(a, type(a))
        self.gradients.update({found: found.grad for found in arrays if found is not None and found.requires_grad})
        return adjoint_of(a)

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None:
        """Group what is recorded from here to `record_scope_end`, for `visualize`."""
        self.scopes.append((len(self._current().steps), str(scope_name), metadata or {}))

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        """End the innermost scope."""
        diagram.end_scope(self.scopes, len(self._current().steps), remove_scope_if_empty)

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
            self._current().steps,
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
        recording = self._current()
        self.gradients.update(Gradients().of_all(recording.later_buffers))
        outlasts_replays = recording.level is EXECUTOR or recording.captured_length is not None
        if stack.top.is_deferred and outlasts_replays and not is_tracing():  # A pass may come before the next replay.
            self.gradients.update(Gradients().of_all(buffers_of(recording.steps)))
        if self.gradients:
            submit(Reset(list(self.gradients.values())))

    def reset(self) -> None:
        """Set the gradients to zero, and forget what has been recorded."""
        self._refuse_in_checkpoint("reset")
        self.zero()
        earlier = self.recording
        self.recording = Recording()
        self.gradients = GradientsByArray()
        self.scopes = []
        if earlier.is_open:
            earlier.close()
            self.recording.open()
        for recorder in self._recorders():
            recorder.recording = self.recording
            recorder.journal = None


def open_tape() -> Tape | None:
    """The innermost tape that records this thread's commands."""
    recorders = [recorder for recorder in active(Recorder) if not recorder.is_paused]
    tape = next((recorder.owner() for recorder in recorders if isinstance(recorder.owner, weakref.ref)), None)
    return tape if isinstance(tape, Tape) else None


def _replace_last_graph(recording: Recording, arrays: Sequence[Buffer]) -> None:
    """A function that is recorded right after a graph, for its inputs and its outputs, is its gradient."""
    steps = recording.steps[recording.last_graph]
    written = {target._memory for step in steps if isinstance(step, Launch) for target in step.writes()}
    touched = {buffer._memory for step in steps for buffer in step.reached}
    named = {buffer._memory for buffer in arrays}
    if recording.last_graph.stop == len(recording.steps) and named <= touched and named & written and len(named) > 1:
        recording.steps[recording.last_graph] = [step for step in steps if isinstance(step, Move)]
        recording.last_graph = slice(0)
        warn_of_gradient("`record_func` follows a graph, so the tape calls it in place of the adjoints of that graph")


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
