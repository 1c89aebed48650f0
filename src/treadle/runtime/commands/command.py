"""Commands, and those of them that move bytes or call Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.references import References
from treadle.runtime.memory.regions import Allocation, MemorySpace, Region, Work

DerivativeOf = Callable[[Buffer], Buffer | None]
"""From a buffer to its gradient or its tangent, or to None."""
Prepared = tuple[MemorySpace, Sequence[Work]]


class Command:
    """One effect on memory. It declares all that it may read and write."""

    __slots__ = ()
    name = "a command"
    """What messages call it."""
    reached: Sequence[Buffer] = ()
    """The buffers through which a derivative could pass."""
    is_internal = False
    """Whether the runtime moves these bytes for its own ends. Tapes do not record that, and tangents just follow."""

    def reads(self) -> Sequence[Region]:
        return ()

    def writes(self) -> Sequence[Region]:
        return ()

    def footprints(self, target: Region, may_read: bool) -> Iterable[Region]:
        """The parts of one of its `writes` that it may change. With `may_read`, it is about to run."""
        return (target,)

    def replaces(self, target: Region) -> bool:
        """Whether it is known to set every element of one of its `writes`, whatever they held."""
        return False

    def only_adds_to(self, target: Region) -> bool:
        """Whether it is known to do nothing else with a buffer, or with any view of it."""
        return False

    def needs(self, memory: Allocation) -> Iterable[Region]:
        """The parts of an allocation whose values its transpose may read, as this command leaves them."""
        return ()

    def run(self) -> None:
        raise NotImplementedError

    def prepare(self, is_replayed: bool) -> Prepared | None:
        """Return the same effect as work for a device's batch, unless it needs Python."""
        return None

    def prepare_conditional(self) -> Prepared | None:
        """The same for a branch or a loop of a replay, which may leave out any of its `writes`."""
        return None

    def moved_references(self) -> Sequence[tuple[Region, References, bool]]:
        """The arguments of `note_written` for each region in which it may store descriptors, or overwrite some."""
        return ()


class Copy(Command):
    """Regions of one shape and size of element, on any devices. They may overlap."""

    __slots__ = ("device", "source", "target")
    name = "a copy"

    def __init__(self, target: Region, source: Region) -> None:
        self.target = target
        self.source = source
        device = target._memory.device
        self.device = source._memory.device if device.ordinal < 0 else device

    @property
    def reached(self) -> Sequence[Buffer]:  # type: ignore[override]
        return [side for side in (self.target, self.source) if isinstance(side, Buffer)]

    def reads(self) -> Sequence[Region]:
        return (self.source,)

    def writes(self) -> Sequence[Region]:
        return (self.target,)

    def replaces(self, target: Region) -> bool:
        return True

    def run(self) -> None:
        self.device.copy(self.target, self.source)

    def prepare(self, is_replayed: bool) -> Prepared | None:
        works = self.device.copying(self.target, self.source, is_replayed)
        return None if works is None else (self.device, works)

    def moved_references(self) -> Sequence[tuple[Region, References, bool]]:
        references = self.source._memory.references
        return ((self.target, references, True),) if references or self.target._memory.references else ()


class Move(Copy):
    """A copy to or from an undo log or a snapshot."""

    __slots__ = ()
    name = "a move"
    reached = ()
    is_internal = True


class Assign(Copy):
    """A copy of values from Python, which are constants."""

    name = "a write from Python"
    reached = ()


class Fill(Command):
    """Sets each element to some bytes, or with none to zero. `references` are the arrays that those describe."""

    name = "a write from Python"

    def __init__(self, targets: Sequence[Region], element: bytes = b"", references: References | None = None) -> None:
        self.targets = targets
        self.element = element
        self.references = references or {}

    def writes(self) -> Sequence[Region]:
        return self.targets

    def replaces(self, target: Region) -> bool:
        return True

    @cached_property
    def views(self) -> set[View]:
        return {(target._address, target._layout) for target in self.targets}

    def run(self) -> None:
        if len(self.targets) == 1:
            self.targets[0]._memory.device.fill(self.targets, self.element)
            return
        for device, targets in self._by_device():
            device.fill(targets, self.element)

    def prepare(self, is_replayed: bool) -> Prepared | None:
        groups = self._by_device()
        if len(groups) != 1:
            return None
        [(device, _)] = groups
        works = device.filling(self.targets, self.element, is_replayed)
        return None if works is None else (device, works)

    def _by_device(self) -> list[tuple[MemorySpace, Sequence[Region]]]:
        devices = [target._memory.device for target in self.targets]
        if devices and devices.count(devices[0]) == len(devices):
            return [(devices[0], self.targets)]
        return [(device, [t for t in self.targets if t._memory.device is device]) for device in dict.fromkeys(devices)]

    def moved_references(self) -> Sequence[tuple[Region, References, bool]]:
        return [
            (target, self.references, True) for target in self.targets if self.references or target._memory.references
        ]


class Reset(Fill):
    """A fill of gradients, or of other memory that is the runtime's own."""

    name = "a reset"
    is_internal = True


class NewGradient(Reset):
    """Zeros for a gradient that was made during a capture. It is new at each replay, but not when a step is rerun."""


class Ready(Command):
    """Work on the host, for the executor. Nothing watches what it writes."""

    def __init__(self, works: Sequence[Work]) -> None:
        self.works = works

    def prepare(self, is_replayed: bool) -> Prepared | None:
        return MemorySpace.host, self.works


class Declared(Command):
    """A Python function, whose effects are what its author says."""

    def __init__(self, name: str, reads: Sequence[Region], writes: Sequence[Region]) -> None:
        self.name = name
        self._reads = reads
        self._writes = writes
        self.reached = [region for region in (*reads, *writes) if isinstance(region, Buffer)]

    def reads(self) -> Sequence[Region]:
        return self._reads

    def writes(self) -> Sequence[Region]:
        return self._writes


class Custom(Declared):
    """A Python function that touches memory directly, with its derivatives.

    `vjp` is called in a backward pass and `jvp` after the function, with the means to find gradients or tangents. Each
    does its work by submitting commands. A derivative that reaches a command without its rule is reported.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[], object] | None = None,
        reads: Sequence[Region] = (),
        writes: Sequence[Region] = (),
        vjp: Callable[[DerivativeOf], object] | None = None,
        jvp: Callable[[DerivativeOf], object] | None = None,
    ) -> None:
        super().__init__(name, reads, writes)
        self.function = function
        self.vjp = vjp
        self.jvp = jvp

    def run(self) -> None:
        if self.function is not None:
            self.function()

    def prepare(self, is_replayed: bool) -> Prepared | None:
        return None if self.function else (MemorySpace.host, ())


class RecordedFunction(Command):
    """A function that a backward pass calls. It finds its buffers as they are now, and works on their `grad`."""

    name = "a recorded function"

    def __init__(self, backward: Callable[[], object], buffers: Sequence[Buffer], owner: object = None) -> None:
        self.backward = backward
        self.reached = buffers
        self.owner = owner
        """The tape that it is meant for, until that has recorded it. Only tapes around that one record it too."""

    def reads(self) -> Sequence[Region]:
        return self.reached

    def needs(self, memory: Allocation) -> Iterable[Region]:
        return [buffer for buffer in self.reached if buffer._memory is memory]

    def run(self) -> None:
        pass

    def prepare(self, is_replayed: bool) -> Prepared | None:
        return MemorySpace.host, ()
