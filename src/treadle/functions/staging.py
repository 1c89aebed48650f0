"""`jit`: a function is traced once for each form of its arguments, and then replayed.

    staging ─▶ calls ─▶ tracing ─▶ lowering ─▶ dead_work ─▶ fusion ─▶ memory_reuse ─▶ executable

`guards` keeps a trace from being used once something that Python read has changed.
"""

from __future__ import annotations

import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from treadle import config
from treadle.functions import trees
from treadle.functions.calls import Arguments, Impure, Traced, trace
from treadle.functions.report import describe_trace
from treadle.functions.stand_ins import form_of, with_gradients
from treadle.functions.transformed import Transformed
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack
from treadle.runtime.devices.device import LEGACY_STREAM, Device, Stream, chosen
from treadle.runtime.memory.buffers import Buffer

MAX_TRACES = 64
"""For one function. The oldest is forgotten."""
MAX_IMPURE_CALLS = 3
"""In a row. The first calls of a function may set up its state."""
TRACES_BEFORE_WARNING = 8
_settings = operator.attrgetter(*config._COMPILED_IN)


def jit(fun: Callable[..., Any] | None = None, fuse: bool = True) -> Callable[..., Any]:
    """Return a function that does what `fun` does, with its launches replayed natively in place of its Python.

    `fun` is traced again for other shapes or aliasing of its arrays, and for other values of the Python numbers and
    variables that it reads. It must not read an array in Python. Without `fuse`, no launches are merged.
    """
    if fun is None:
        return partial(jit, fuse=fuse)
    return fun if isinstance(fun, Jitted) and fun.fuses == fuse else Jitted(fun, fuse)


class Jitted(Transformed):
    transform = "jit"

    def __init__(self, function: Callable[..., Any], fuses: bool) -> None:
        super().__init__(function)
        self.fuses = fuses
        self._traces: dict[Hashable, list[Traced]] = {}
        self._ages: list[tuple[Hashable, Traced]] = []
        self._latest: Traced | None = None
        self._lock = threading.Lock()
        """A trace has one set of temporary arrays."""
        self._streams: dict[Device, weakref.ref[Stream]] = {}
        self._calls = 0
        self._trace_count = 0
        self._impure_calls = 0
        self._has_warned = False

    def options(self) -> tuple[object, ...]:
        return (self.fuses,)

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Another transform must see the function's own commands. A second thread does not wait for the first."""
        if stack.top is not EXECUTOR or not self._lock.acquire(False):
            return self.function(*args, **named)
        try:
            return self._call(args, named)
        finally:
            self._lock.release()

    def _call(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        arrays: list[Buffer] = []
        objects: list[object] = []
        try:
            structure = trees.structure((args, named) if named else args, arrays, objects)
        except RecursionError:
            raise ValueError(f"an argument of `{self.name}` is a container or a dataclass that holds itself") from None
        leaves = with_gradients(arrays)
        key = (
            structure,
            bool(named),
            form_of(arrays, leaves),
            chosen.device,
            _settings(config),
        )
        self._calls += 1
        reason: str | None = "the shapes or the Python values of its arguments"
        for traced in self._traces.get(key, ()):
            if (reason := traced.mismatch(leaves)) is None:
                break
        else:
            if self._has_given_up():
                return self.function(*args, **named)
            found = trace(self.function, self.name, Arguments((args, named), leaves, objects), self.fuses)
            if isinstance(found, Impure):
                self._note_impure(found.reason)
                return found.result
            self._remember(key, traced := found, reason)
        self._latest = traced
        self._impure_calls = 0
        self._follow_streams(traced)
        return traced(leaves)

    def _has_given_up(self) -> bool:
        """It tries again ever more rarely, since the function may only have been setting up its state."""
        if self._impure_calls < MAX_IMPURE_CALLS or self._impure_calls.bit_count() == 1:
            return False
        self._impure_calls += 1
        return True

    def _follow_streams(self, traced: Traced) -> None:
        """The last call may still be using the temporary arrays, in another stream."""
        for device in traced.executable.gpus:
            stream = device.stream
            last = self._streams[device]() if device in self._streams else stream
            # A stream that is gone may have been destroyed, but CUDA's default stream comes after its work.
            device.order(stream.cuda_stream, last.cuda_stream if last else LEGACY_STREAM)
            self._streams[device] = weakref.ref(stream)

    def _remember(self, key: Hashable, traced: Traced, reason: str | None) -> None:
        self._trace_count += 1
        self._traces.setdefault(key, []).insert(0, traced)
        self._ages.append((key, traced))
        if len(self._ages) > MAX_TRACES:
            oldest_key, oldest = self._ages.pop(0)
            self._traces[oldest_key].remove(oldest)
            if not self._traces[oldest_key]:
                del self._traces[oldest_key]
        if self._trace_count >= TRACES_BEFORE_WARNING and 2 * self._trace_count > self._calls:
            self._warn(
                f"`jit` has traced `{self.name}` {self._trace_count} times in {self._calls} calls, last for a change "
                f"in {reason}. Keep what changes in an array, and pass that or write to it in place."
            )

    def _note_impure(self, reason: str) -> None:
        self._impure_calls += 1
        if self._impure_calls == MAX_IMPURE_CALLS:
            self._warn(
                f"`jit` would have to trace `{self.name}` at every call, and so will just call it: {reason}. "
                "Keep its state in arrays that it writes in place, and return the rest."
            )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _explain_(self) -> str:
        if self._latest is None:
            raise RuntimeError(
                f"`{self.name}` has no trace: call it first, outside any other transform, and see if it warns"
            )
        return describe_trace(self.name, self._latest.executable)
