"""Allocations, regions of them, and what a device does with those."""

from __future__ import annotations

import ctypes
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from treadle.passes.footprints import Box
from treadle.runtime.memory.layout import Layout, bytes_layout, layout_of

now = itertools.count(1).__next__
"""A clock that orders events, such as allocations and the starts of tapes."""

Work = Any
"""A step that a device has prepared for its own `batch`. No other code looks inside it."""


class MemorySpace(ABC):
    """The part of a device's interface that moves bytes. It tells no tape or graph: commands do that."""

    host: ClassVar[MemorySpace]
    ordinal: int
    stops_at_failure: bool
    """Whether the rest of a batch is left out once a launch has failed."""
    has_control_flow = False
    """Whether it offers `branching` and `looping`. Otherwise Python reads each condition."""
    is_in_foreign_graph = False
    """Whether its work now goes into a graph that another library is capturing."""

    @abstractmethod
    def allocate(self, size: int, is_zeroed: bool = True) -> Allocation:
        """Return new memory, aligned for any type."""

    @abstractmethod
    def host_view(self, low: int, high: int, owners: object) -> NDArray[np.uint8] | None:
        """Return borrowed bytes as a NumPy array that keeps their owners alive, if Python can reach them."""

    @abstractmethod
    def read(self, source: Region) -> NDArray[Any]:
        """Return opaque elements on the host. They may be a view, which must not be written."""

    def read_later(self, source: Region, use: Callable[[NDArray[np.uint8]], object]) -> None:
        """For a check, have a function called with the bytes of a small, contiguous region, by the next wait."""
        use(self.read(source).reshape(-1).view(np.uint8))

    @abstractmethod
    def copy(self, target: Region, source: Region) -> None:
        """Copy elements of one size and shape. The regions may overlap, and one of them may be on the host."""

    @abstractmethod
    def fill(self, targets: Sequence[Region], element: bytes) -> None:
        """Set every element of some regions. An empty `element` stands for zeros of any size."""

    @abstractmethod
    def copying(self, target: Region, source: Region, is_replayed: bool) -> list[Work] | None:
        """Prepare a `copy`, unless it needs Python. Work that is not replayed need not be worth preparing."""

    @abstractmethod
    def filling(self, targets: Sequence[Region], element: bytes, is_replayed: bool) -> list[Work] | None:
        """Prepare a `fill` in the same way."""

    def with_scratch(self, size: int, prepare: Callable[[Allocation], Sequence[Work]]) -> Work | None:
        """Prepare steps of a replay that need some memory only while they run, if a batch can share that out."""
        return None

    def branching(self, condition: Region, then: Sequence[Work], otherwise: Sequence[Work]) -> list[Work]:
        """Prepare a choice between steps, by whether a number is not zero."""
        raise NotImplementedError

    def looping(self, condition: Region, body: Sequence[Work]) -> list[Work]:
        """Prepare steps that repeat while a number is not zero. The loop ends if one of them fails."""
        raise NotImplementedError

    @abstractmethod
    def batch(self, works: Sequence[Work]) -> Callable[[], None]:
        """Return a function that runs prepared steps in turn, with no Python between them."""


class Watcher:
    """Is told before a command writes to the allocations that list it: a write barrier."""

    level: Any = None
    """The handler that tells it. With None, it is told nothing."""

    def before_write(self, command: Any, target: Region) -> None:
        raise NotImplementedError

    def before_sharing(self, memory: Allocation) -> None:
        """Another library is about to get this memory, and its writes will pass the barrier by."""


class _Changes(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int64),)  # Native code adds to it too.


watch_changes = _Changes()
"""Counts when allocations get watchers or counters of foreign writes, so that a list of those can be cached."""


class Allocation:
    """A block of memory. All views of one block share this, which is how launches and tapes see overlap."""

    __slots__ = (
        "__weakref__",
        "absorbed",
        "address",
        "birth",
        "device",
        "filled_by",
        "foreign_writes",
        "host",
        "is_exposed",
        "is_shared",
        "owners",
        "references",
        "size",
        "storage",
        "watchers",
    )

    def __init__(
        self, device: MemorySpace, address: int, size: int, storage: object, host: NDArray[np.uint8] | None = None
    ) -> None:
        self.device = device
        self.address = address
        self.size = size
        self.storage = storage
        """The memory is valid while this lives."""
        self.host = host
        self.birth = now()
        self.watchers: set[Watcher] = set()
        self.references: dict[bytes, Any] = {}
        """The arrays, or the records of a handle, that are stored here, by their bytes. Kernels can reach them."""
        self.filled_by: object = None
        """For the gradient of an input, when the last tape that added to it was recorded."""
        self.foreign_writes: Callable[[], int] | None = None
        """Counts the writes of a library that keeps such a count."""
        self.absorbed: Sequence[Allocation] = ()
        """Borrowed blocks that turned out to be parts of this one."""
        self.owners: Sequence[object] = ()
        """What the memory is borrowed from."""
        self.is_exposed = False
        """Whether Python may be holding a view of it, or a mirror follows it."""
        self.is_shared = False
        """Whether another library can write to it."""

    def watch(self, watcher: Watcher) -> None:
        self.watchers.add(watcher)
        watch_changes.count += 1

    def share(self) -> None:
        for watcher in tuple(self.watchers):
            watcher.before_sharing(self)
        self.is_shared = True

    def await_copies(self) -> None:
        """Wait until the CPU may use it."""

    @property
    def is_constant(self) -> bool:
        """Whether it is the runtime's own copy of some values from Python, which nothing writes."""
        return type(self) is Allocation and self.host is not None and not self.host.flags.writeable

    def region(self, low: int, high: int) -> Region:
        return Region(self, low, bytes_layout(high - low))

    @property
    def whole(self) -> Region:
        return self.region(self.address, self.address + self.size)


class Region:
    """Strided elements in an allocation. Arrays are regions too, and so the names here are private."""

    __slots__ = ("_address", "_layout", "_memory")

    def __init__(self, memory: Allocation, address: int, layout: Layout) -> None:
        self._memory = memory
        self._address = address
        self._layout = layout


def span(region: Region) -> tuple[int, int]:
    """The addresses at which a region starts and ends."""
    return region._address + region._layout.low, region._address + region._layout.high


def part_of(layout: Layout, box: Box) -> tuple[int, Layout]:
    """The offset and the layout of a box of elements."""
    shape = tuple([last - first + 1 for first, last in box])
    if shape == layout.shape:
        return 0, layout
    offset = sum([first * stride for (first, _), stride in zip(box, layout.strides)])
    return offset, layout_of(layout.type.dtype, shape, layout.strides)


def boxed(region: Region, box: Box) -> Region:
    offset, layout = part_of(region._layout, box)
    return Region(region._memory, region._address + offset, layout)


def opaque_dtype(size: int) -> str:
    return f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"


def host_elements(region: Region) -> NDArray[Any]:
    """A NumPy view of a region of the host's memory, in which each element is opaque."""
    memory = region._memory
    layout = region._layout
    if not layout.size:
        return np.empty(layout.shape, opaque_dtype(layout.item_size))
    offset = region._address - memory.address
    return np.ndarray(layout.shape, opaque_dtype(layout.item_size), memory.host, offset, layout.strides)


def host_region(values: NDArray[Any]) -> Region:
    """The bytes of a contiguous NumPy array, as a region that no tape can know of."""
    content = values.reshape(-1).view(np.uint8)
    return Allocation(MemorySpace.host, values.ctypes.data, values.nbytes, values, content).whole


def contents(region: Region) -> NDArray[Any]:
    """The opaque elements of a region on any device, for reading."""
    return region._memory.device.read(region)


def checksum(region: Region) -> int:
    return zlib.crc32(np.ascontiguousarray(contents(region)).view(np.uint8).data)


def outline(address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any, owner: object = None) -> Any:
    """A NumPy array at some addresses, for reasoning about them. To touch an element, or to print it, may crash."""
    interface = {"shape": shape, "strides": strides, "typestr": np.dtype(dtype).str, "data": (address, False)}
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface | {"version": 3}))


def overlap(a: Region, b: Region) -> bool:
    return a._memory is b._memory and layouts_overlap(a._address, a._layout, b._address, b._layout)


def layouts_overlap(at_a: int, a: Layout, at_b: int, b: Layout) -> bool:
    if at_a + a.high <= at_b + b.low or at_b + b.high <= at_a + a.low or not (a.size and b.size):
        return False
    if not (a.period or b.period) or (at_a == at_b):
        return True
    first = outline(at_a, a.shape, a.strides, opaque_dtype(a.item_size))
    second = outline(at_b, b.shape, b.strides, opaque_dtype(b.item_size))
    try:
        return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
    except RuntimeError:
        return True


def covers(outer: Region, inner: Region) -> bool:
    """Whether one region is known to hold every byte of another."""
    if outer._layout.period:
        return outer._address == inner._address and outer._layout is inner._layout
    return span(outer)[0] <= span(inner)[0] and span(inner)[1] <= span(outer)[1]
