"""Guards: the Python values that a function may read, and the check that they are still what they were.

The search starts from the function and its arguments. It follows the variables that some reachable code names, all
items of containers, and the attributes that any reachable code names. So it may find more than a call reads.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from treadle.functions import trees
from treadle.functions.reads import names_in
from treadle.functions.transformed import Transformed
from treadle.runtime.api.handles import Handle
from treadle.runtime.api.tape import Tape
from treadle.runtime.memory.buffers import Buffer, IndexedBuffer
from treadle.runtime.memory.references import reachable_buffers
from treadle.runtime.memory.regions import Allocation
from treadle.types.composites import Composite
from treadle.types.structs import Struct

_LIBRARIES = sys.stdlib_module_names | {"treadle", "numpy", "scipy", "torch", "jax", "matplotlib"}
"""Their code depends on no variable that a user changes."""
_STATEFUL = ("treadle.optim", "treadle.geometry")
"""Their code reads attributes that users set."""
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_ABSENT = object()


class Guard(NamedTuple):
    subject: str
    read: Callable[[], object]
    value: object
    is_binding: bool
    """Whether `read` gives an object, which must be the same or of the same value. Otherwise it gives a key."""


def first_broken(guards: Iterable[Guard]) -> str | None:
    for subject, read, value, is_binding in guards:
        found = read()
        if found is not value and (_key(found) != _key(value) if is_binding else found != value):
            return subject
    return None


def _key(value: object) -> Hashable:
    """A NumPy array may be borrowed, and so counts by identity as well."""
    return id(value) if isinstance(value, np.ndarray) else trees.value_of(value) or id(value)


class Surroundings:
    """All that some roots lead to, as it is now."""

    def __init__(self, roots: Mapping[str, object], follows_all: bool = False) -> None:
        self.guards: list[Guard] = []
        self.buffers: list[Buffer] = []
        self.seen: dict[int, object] = {}
        """By id. This keeps alive the objects whose ids are in keys."""
        self._logs: list[tuple[str, Any, int]] = []
        self._attributes = {"__wrapped__", "vars"} if follows_all else {"__wrapped__"}
        self._appended: set[str] = set()
        self._holders: list[tuple[str, object, set[str]]] = []
        self._pending = deque(roots.items())
        while self._pending:
            while self._pending:
                subject, value = self._pending.popleft()
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self._visit(subject, value)
            for holder in self._holders:
                self._follow_attributes(*holder)

    def memory(self) -> set[Allocation]:
        found = [*self.buffers, *reachable_buffers(self.buffers)]
        return {side._memory for buffer in found for side in (buffer, buffer.grad) if side is not None}

    def first_changed(self) -> str | None:
        """A list that has only been appended to counts as changed if it has gained an array."""
        grown = (subject for subject, log, length in self._logs if trees.arrays(list(log)[length:]))
        return first_broken(self.guards) or next(grown, None)

    def logged_arrays(self) -> list[Buffer]:
        return [leaf for _, log, _ in self._logs for leaf in trees.arrays(list(log))]

    def _bind(self, subject: str, read: Callable[[], object], is_guarded: bool = True) -> None:
        value = read()
        if is_guarded:
            self.guards.append(Guard(subject, read, value, True))
        self._pending.append((subject, value))

    def _bind_log(self, subject: str, read: Callable[[], object]) -> None:
        if isinstance(log := read(), list | deque):
            self._logs.append((subject, log, len(log)))
        else:
            self._bind(subject, read)

    def _watch(self, subject: str, read: Callable[[], object]) -> None:
        self.guards.append(Guard(subject, read, read(), False))

    def _visit(self, subject: str, value: Any) -> None:
        if isinstance(value, Buffer):
            if hasattr(value, "_layout"):
                self.buffers.append(value)
                self._watch(subject, lambda: (bytes(value), value._retain_grad, *value._memory.references))
        elif trees.value_of(value) is not None:
            if isinstance(value, np.ndarray | Composite):
                self._watch(subject, partial(trees.value_of, value))
        elif isinstance(value, FunctionType):
            self._visit_function(subject, value)
        elif (state := _state_of(value)) is not None:
            self._watch(subject, state)
            if isinstance(value, Tape):
                self.buffers += [buffer for step in value.recording.steps for buffer in step.reached]
            elif isinstance(value, Handle):
                self.buffers += value.record.buffers
        else:
            self._pending.extend((subject, part) for part in _fixed_parts(value))
            self._visit_items(subject, value)
            self._visit_holder(subject, value)

    def _visit_function(self, subject: str, function: FunctionType) -> None:
        module = function.__globals__.get("__name__") or ""
        names = names_in(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if module.startswith(_STATEFUL):
            self._attributes |= names.attributes
        elif is_library(module):
            if not module.startswith("treadle"):  # It may be a decorator's wrapper.
                self._pending.extend((subject, held) for held in map(_content, cells.values()) if callable(held))
        else:
            self._attributes |= names.attributes | (names.variables & _REFLECTION)
            self._appended |= names.appended
            for name in sorted(names.variables | names.appended):
                if name in cells or name in function.__globals__:
                    read = partial(_content, cells[name]) if name in cells else partial(function.__globals__.get, name)
                    (self._bind if name in names.variables else self._bind_log)(name, read)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            self._pending.extend((f"a default of {function.__name__}", default) for default in defaults)
            self._pending.extend((name, sys.modules.get(name)) for name in names.modules)
            self._holders.append((subject, function, set()))

    def _visit_items(self, subject: str, value: Any) -> None:
        if isinstance(value, dict):
            self._watch(subject, lambda: [*map(_key, value), *map(_key, value.values())])
            self._pending.extend((subject, part) for pair in value.items() for part in pair)
        elif isinstance(value, list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._watch(subject, lambda: list(map(_key, value)))
            self._pending.extend((subject, part) for part in value)

    def _visit_holder(self, subject: str, value: Any) -> None:
        if isinstance(value, type):
            self._pending.extend((base.__name__, base) for base in value.__mro__[1:-1])
            if not _is_followed(str(value.__module__)):
                return
            methods = [member for name, member in vars(value).items() if name.startswith("__") and callable(member)]
            self._pending.extend((subject, method) for method in methods)
        elif not isinstance(value, ModuleType):
            self._pending.append((type(value).__name__, type(value)))
            if _is_followed(str(type(value).__module__)) and hasattr(value, "__dict__"):
                self._watch(f"the attributes of {subject}", partial(len, vars(value)))
        if not isinstance(value, Transformed):
            self._holders.append((subject, value, set()))

    def _follow_attributes(self, subject: str, holder: Any, done: set[str]) -> None:
        is_module = isinstance(holder, ModuleType)
        is_guarded = not (is_module and is_library(holder.__name__))
        own = getattr(holder, "__dict__", {})
        slots = {name for kind in type(holder).__mro__ for name in _slots(kind)}
        names = own.keys() | slots
        is_reflected = not (is_module or _REFLECTION.isdisjoint(self._attributes)) and _is_open(holder)
        for name in sorted(name for name in names - done if isinstance(name, str)):
            read = partial(getattr, holder, name, _ABSENT) if name in slots else partial(own.get, name, _ABSENT)
            if name in self._attributes or (is_reflected and not name.startswith("__")):
                self._bind(f"{subject}.{name}", read, is_guarded)
                done.add(name)
            elif name in self._appended and f"{name}.append" not in done:
                self._bind_log(f"{subject}.{name}", read)
                done.add(f"{name}.append")


def _state_of(value: Any) -> Callable[[], object] | None:
    """For an object that hides its state, a function that gives a key of that."""
    if isinstance(value, Tape):
        return lambda: (id(value.recording), len(value.launches), len(value.gradients))
    if isinstance(value, Handle):
        return lambda: value.record.packed
    if isinstance(value, random.Random):
        return object if isinstance(value, random.SystemRandom) else value.getstate
    if str(type(value).__module__).startswith("numpy.random"):
        if isinstance(value, np.random.RandomState):
            return lambda: _random_state(value.get_state(legacy=False))
        if isinstance(value, np.random.Generator):
            return lambda: _random_state(value.bit_generator.state)
    if hasattr(type(value), "data_ptr"):  # A PyTorch tensor.
        return lambda: (value.data_ptr(), value.shape, value._version)
    if isinstance(value, Iterator) and not hasattr(value, "write"):
        return object  # Nothing tells where it stands, so no two keys are equal.
    return None


def _random_state(state: Any) -> object:
    return list(map(trees.value_of, trees.leaves(state)))


def _fixed_parts(value: Any) -> list[object]:
    """What an object holds in places that cannot be changed, and that the code which uses it does not name."""
    if isinstance(value, Transformed):
        return [value.function] if value.is_staged else []
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, Struct | IndexedBuffer):
        return [vars(value)]
    owner = getattr(type(value), "__self__", None) and value.__self__
    is_wrapper = isinstance(value, staticmethod | classmethod) or hasattr(type(value), "__func__")
    return [None if isinstance(owner, ModuleType) else owner, value.__func__ if is_wrapper else None]


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _slots(kind: type) -> list[str]:
    if "__slots__" not in vars(kind):
        return []
    return [name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType)]


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and module != "__main__"


def _is_followed(module: str) -> bool:
    return module.startswith(_STATEFUL) or not is_library(module)


def _is_open(holder: object) -> bool:
    """Whether its attributes are the user's."""
    module = str((holder if isinstance(holder, type) else type(holder)).__module__)
    return not is_library(module) or module in ("types", "argparse")
