"""The values of a tensor that a backward pass will need. PyTorch does not see a launch overwrite them."""

from __future__ import annotations

from typing import Any

from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.devices import CPU
from treadle.runtime.memory.borrowing import adopt
from treadle.runtime.memory.regions import Region, Watcher


class _CopyOnWrite(Watcher):
    level: Any = EXECUTOR

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def before_write(self, command: Any, target: Region) -> None:
        self.tensor = self.tensor.clone()
        self.level = None


class SavedTensor:
    """It is copied before a launch writes to its memory, and notices PyTorch's own changes in place."""

    def __init__(self, tensor: Any) -> None:
        self._original = tensor.detach()
        self._watcher = _CopyOnWrite(self._original)
        storage = tensor.untyped_storage()
        self._memory = adopt(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), self._original, CPU)
        self._memory.watch(self._watcher)
        self._writes = self._count_writes()

    def _count_writes(self) -> tuple[int, int]:
        """Tensors that share memory need not share their version."""
        count = self._memory.foreign_writes
        return 0 if self._original.is_inference() else self._original._version, count() if count else 0

    def values(self, name: str) -> Any:
        """Return a tensor with the values that were saved by the operation of this name."""
        if self._count_writes() != self._writes:
            raise RuntimeError(
                f"the gradient of `{name}` needs a tensor that has been modified by an inplace operation "
                "since it was recorded: change a clone of the tensor instead"
            )
        return self._watcher.tensor

    def __del__(self) -> None:
        self._memory.watchers.discard(self._watcher)
