"""The arrays by which `value_and_grad` differentiates.

The function gets a copy of each. So, as in JAX, the same array is a constant where it is closed over or passed again.
"""

from __future__ import annotations

from treadle.errors import warn_of_gradient
from treadle.functions.writes import Writes
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.handlers import stack
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.handles import buffers_behind_ids
from treadle.runtime.memory.layout import holds_floats
from treadle.runtime.memory.regions import overlap
from treadle.runtime.transforms.recording import Recording


class Variables:
    def __init__(self, function_name: str) -> None:
        self.arrays: list[Buffer] = []
        """What the function is given."""
        self._name = function_name
        self._originals: dict[Buffer, Buffer] = {}

    def add(self, original: Buffer) -> Buffer:
        """The points of a mesh are not copied, so that queries of that mesh depend on them."""
        if not holds_floats(original.dtype):
            return original
        variable = original
        if not any(overlap(original, behind) for behind in buffers_behind_ids([original])):
            variable = clone(original, requires_grad=stack.top.records and original.grad is not None, pinned=False)
            self._originals[variable] = original
        self.arrays.append(variable)
        return variable

    def original_of(self, buffer: Buffer) -> Buffer:
        return self._originals.get(buffer, buffer)

    def watched(self) -> Writes:
        self._writes = Writes([*self._originals, *self._originals.values()])
        return self._writes

    def check(self, recording: Recording) -> None:
        """Raise if the function could tell that it was given copies."""
        written = self._writes.found
        for variable, original in self._originals.items():
            steps = recording.uses.get(original._memory, ())
            is_reached = any(overlap(original, buffer) for step in steps for buffer in step.reached)
            subject = f"`{self._name}` is differentiated by {original!r}"
            if original in written or (variable in written and (is_reached or self._is_passed_again(variable))):
                raise RuntimeError(
                    f"{subject}, also reaches that memory in another way, and writes to it: pass a clone"
                )
            if is_reached and len(recording.uses[variable._memory]) == 1:
                fact = f"{subject}, but uses that array only in another way than as this argument"
                warn_of_gradient(f"{fact}, and so the gradient is zero")

    def _is_passed_again(self, variable: Buffer) -> bool:
        original = self._originals[variable]
        return any(overlap(original, other) for own, other in self._originals.items() if own is not variable)

    def write_back(self) -> None:
        """The caller sees what the function has done to its arguments."""
        for variable, original in self._originals.items():
            if variable in self._writes.found:
                copy(original, variable)
