"""What each step of a checkpoint did at first, and the check that it does the same when it is run again.

A step may make arrays for its own use. Those are new each time, so they are matched by their order of appearance, and
by what they hold when a launch first reads them.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary, ref

import numpy as np

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.spans import checksum_of, raw_elements

ADVICE = (
    "A step must depend only on `t` and on what arrays hold. Choose among buffers by `t`, update arrays in place, "
    "and draw random numbers from `t`."
)


@dataclass(eq=False)
class _Role:
    """An allocation of the first run."""

    memory: ref[Allocation]
    first_step: int
    last_step: int
    checksum: int | None
    grad: ref[Allocation] | None
    is_written: bool = False


class _Event(NamedTuple):
    subject: str
    details: Any
    places: tuple[tuple[_Role, int], ...]
    """The allocation of each array, and the array's offset from the first one that was met in it."""


class Script:
    def __init__(self) -> None:
        self._steps: list[list[_Event]] = []
        self._roles: WeakKeyDictionary[Allocation, tuple[_Role, int]] = WeakKeyDictionary()
        self._distinct: dict[_Event, _Event] = {}
        self._denials: set[tuple[int, int]] = set()
        self._step = 0
        self._expected: Iterator[_Event] | None = None
        """What is left of the present step, if it has run before."""
        self._stand_ins: dict[_Role, tuple[Allocation, int]] = {}

    def begin(self, step: int) -> None:
        self._step, self._expected = step, iter(self._steps[step]) if step < len(self._steps) else None
        if self._expected is None:
            self._steps.append([])

    def end(self) -> None:
        self._stand_ins = {}
        if self._expected is not None and (missed := next(self._expected, None)):
            self._refuse(f"it left out {missed.subject}")

    def note(
        self,
        subject: str,
        details: Any,
        arrays: Sequence[array[Any]],
        read: Collection[int] = (),
        written: Collection[int] = (),
    ) -> None:
        """Add an event to the step, or check it. `read` and `written` are positions among the `arrays`."""
        if self._expected is None:
            places = tuple([self._place(given, k in read, k in written) for k, given in enumerate(arrays)])
            event = _Event(subject, details, places)
            self._steps[-1].append(self._distinct.setdefault(event, event))
            return
        expected = self._next(subject)
        for given, (role, offset) in zip(arrays, expected.places):
            if given._address - self._origin(given, role, subject) != offset:
                self._refuse(f"{subject} had another part of an array")
        if expected.details != details:
            self._refuse(f"{subject} had other sizes or values")

    def recall(self, ask: Callable[[], bool]) -> bool:
        """Return what `ask` answered at this point of the first run, or true if it was not asked."""
        if self._expected is not None:
            return (
                self._step,
                len(self._steps[self._step]) - operator.length_hint(self._expected),
            ) not in self._denials
        if not (answer := ask()):
            self._denials.add((self._step, len(self._steps[-1])))
        return answer

    def _next(self, subject: str) -> _Event:
        expected = next(self._expected or iter(()), None)
        if expected is None or expected.subject != subject:
            self._refuse(f"it came to {subject}, and the first time to {expected.subject if expected else 'its end'}")
        return expected

    def _place(self, given: array[Any], is_read: bool, is_written: bool) -> tuple[_Role, int]:
        if (known := self._roles.get(given._memory)) is None:
            # What the first step meets is mostly the state, which is large and needs no checksum.
            checksum = _checksum(given) if is_read and self._step else None
            grad = None if given.grad is None else ref(given.grad._memory)
            role = _Role(ref(given._memory), self._step, self._step, checksum, grad)
            known = self._roles[given._memory] = role, given._address
        role, origin = known
        role.last_step, role.is_written = self._step, role.is_written or is_written
        return role, given._address - origin

    def _origin(self, given: array[Any], role: _Role, subject: str) -> int:
        """Check that an array plays a role, and return the address that offsets are counted from."""
        memory = given._memory
        own, origin = self._roles.get(memory, (None, 0))
        if own is role:
            return origin
        if role not in self._stand_ins:
            is_taken = own is not None or any(memory is other for other, _ in self._stand_ins.values())
            if is_taken or role.first_step != role.last_step:
                self._refuse(f"{subject} had another array")
            if role.checksum is not None and role.checksum != _checksum(given):
                self._refuse(f"{subject} had a new array with other values")
            if _matters_outside(role):
                self._refuse(f"{subject} had a new array, but the gradient of the first one is still in use")
            self._stand_ins[role] = memory, given._address
        if self._stand_ins[role][0] is not memory:
            self._refuse(f"{subject} had another array")
        return self._stand_ins[role][1]

    def _refuse(self, difference: str) -> NoReturn:
        fact = f"step {self._step} of a checkpoint did something else when it was run again"
        raise RuntimeError(f"{fact}: {difference}\n{ADVICE}")


def _matters_outside(role: _Role) -> bool:
    """Whether the array of the first run has outlived its step, as an input or as a result that the loss depends on."""
    if role.memory() is not None and role.grad is not None and not role.is_written:
        gc.collect()
    grad = None if role.memory() is None or role.grad is None else role.grad()
    return grad is not None and (not role.is_written or bool(np.asarray(grad.bytes).any()))


def _checksum(given: array[Any]) -> int:
    return checksum_of(raw_elements(given))
