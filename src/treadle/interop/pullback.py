"""One recorded run of an operation. Its backward passes have gradients of their own, and change no `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.errors import warn_of_gradient
from treadle.runtime.api.array import array
from treadle.runtime.api.tape import Tape
from treadle.runtime.commands.command import RecordedFunction
from treadle.runtime.commands.handlers import paused, submit
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import holds_floats
from treadle.runtime.memory.regions import Allocation, now
from treadle.runtime.memory.shadows import Shadows
from treadle.runtime.transforms.backward import Backward
from treadle.runtime.transforms.gradients import PrivateGradients
from treadle.runtime.transforms.transposition import buffers_of

ArraysByPosition = Mapping[int, array[Any]]
"""Arrays for some of the inputs, or for some of the outputs, by position."""


class Pullback:
    """Records `run`, which maps `inputs` to outputs. Calling the result gives vector-Jacobian products."""

    def __init__(self, inputs: Sequence[Any], run: Callable[[], list[array[Any]]]) -> None:
        self.inputs = inputs
        self._start = now()
        with paused(), Tape() as self._tape:
            self.outputs = run()
        self.recording = self._tape.recording

    def __call__(self, seeds: ArraysByPosition, results: ArraysByPosition) -> None:
        """Add to `results` the gradients of those inputs, given the cotangents of some outputs."""
        wanted: dict[Buffer, Buffer] = {self.inputs[k]: result for k, result in results.items()}
        steps = self.recording.steps
        written = [*self.outputs, *(target for step in steps if not step.is_internal for target in step.writes())]
        for step in steps:
            if isinstance(step, RecordedFunction):
                written += [buffer for buffer in step.reached if buffer._layout.is_writable]
        roots = {buffer._root for buffer in buffers_of(steps)}
        constant = {root._memory for root in roots} - {target._memory for target in written}
        self._check(roots, wanted, constant)
        shadows = Shadows()

        def gradient_of(root: Buffer) -> Buffer | None:
            """All that is written gets a new gradient, as do the arrays that the steps of checkpoints make later."""
            if root._memory in constant or root in wanted:
                return wanted.get(root)
            return shadows.of(root) if holds_floats(root.dtype) else None

        cotangents = [(self.outputs[k], seed) for k, seed in seeds.items()]
        with paused():
            submit(Backward(self.recording, cotangents, PrivateGradients(gradient_of)))

    def _check(self, roots: set[Buffer], wanted: Mapping[Buffer, Buffer], constant: set[Allocation]) -> None:
        active = {root._memory for root in wanted}
        for root in roots.difference(value for value in self.inputs if isinstance(value, Buffer)):
            is_varied = root._memory not in constant and holds_floats(root.dtype)
            if root._origin is not None and (is_varied or root._memory in active):
                raise RuntimeError("an operation cannot differentiate through an array that is stored in another array")
            has_gradient = root.grad is not None and (root._memory.birth < self._start or bool(root._memory.owners))
            if root._memory in constant and (has_gradient or root._memory in active):
                fact = (
                    f"an operation reads {root!r}, which gets no gradient from it because it is not one of its inputs"
                )
                warn_of_gradient(f"{fact}: pass it as one, or detach it")
