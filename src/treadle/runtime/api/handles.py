"""The id of a mesh or its like, as its owner changes what kernels find there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from treadle.pickles import Picklable
from treadle.runtime.commands.command import Custom, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack, submit
from treadle.runtime.devices.device import Device
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.handles import Record, new_header, note_record, record_in, writing
from treadle.types.structs import StructType

owners: WeakValueDictionary[int, Identified] = WeakValueDictionary()
"""By id."""


class Identified(Picklable):
    """An object that kernels reach by its id."""

    _handle: Handle

    @property
    def id(self) -> int:
        """What kernels take, as a `uint64`. It is valid while this object lives."""
        return self._handle.id

    def _take_id(self, *description: Any, **fields: Any) -> None:
        """The arguments are those of a `Handle`."""
        self._handle = Handle(*description, **fields)
        owners[self._handle.id] = self

    def __copy__(self) -> Any:
        twin = super().__copy__()
        twin._original = self  # It has the same id, which must still lead to an object.
        return twin


class Handle:
    """An id, which is valid while this lives. All its state is in its header, where commands save and restore it."""

    def __init__(
        self,
        kind: int,
        record_type: StructType,
        device: Device,
        only_searched: Sequence[Buffer] = (),
        originals: dict[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        self.id, self._header = new_header(kind, record_type._size_, device)
        if stack.top is not EXECUTOR:  # The id is valid at once, though a graph may publish the rest only later.
            EXECUTOR.submit(Reset(*writing(self._header, Record(record_type(id=self.id), only_searched, {}))))
        self._write(Record(record_type(id=self.id, **fields), only_searched, originals or {}))

    @property
    def record(self) -> Record:
        """Python's look is declared, so that a checkpoint has the same record when it runs a step again."""
        if stack.top is not EXECUTOR and not stack.top.is_deferred:
            submit(Custom("a look at a mesh", reads=[self._header.whole]))
        return record_in(self._header)

    def publish(self, originals: dict[str, Any] | None = None, **fields: Any) -> None:
        """Change some fields of the record, for the launches that follow."""
        earlier = self.record
        content = type(earlier.content)(**vars(earlier.content) | fields)
        self._write(Record(content, earlier.only_searched, {**earlier.originals, **(originals or {})}))

    def _write(self, record: Record) -> None:
        note_record(self._header, record)
        submit(Reset(*writing(self._header, record)))
