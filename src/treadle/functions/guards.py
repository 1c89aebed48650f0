"""Guards: the Python values that a function may read, and the check that they are still what they were.

The search starts from the function and its arguments. In the user's code it follows the variables that are named, and
in the user's objects the attributes that any reachable code names. Of containers, and of other libraries' objects, it
follows all that they hold. So it may find more than a call reads.
"""

from __future__ import annotations

import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from treadle.functions import libraries, trees
from treadle.functions.libraries import is_library, state_of
from treadle.functions.reads import names_in
from treadle.functions.transformed import Transformed
from treadle.runtime.api.handles import Handle
from treadle.runtime.api.tape import Tape
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer, IndexedBuffer
from treadle.runtime.memory.references import reachable_buffers
from treadle.runtime.memory.regions import Allocation
from treadle.types.composites import Composite
from treadle.types.functions import Function
from treadle.types.structs import Struct

_STATEFUL = ("treadle.optim", "treadle.geometry", "treadle.runtime.api.launching.Launch")
"""Their code reads attributes that users set."""
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_KERNEL_INTERNALS = ("__wrapped__", "func", "only", "module")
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


def _unchanged(items: Callable[[], Iterable[object]]) -> Callable[[], bool]:
    before = list(items())

    def check() -> bool:
        found = list(items())
        if len(found) != len(before):
            return False
        return all(map(operator.is_, found, before)) or list(map(_key, found)) == list(map(_key, before))

    return check


class Surroundings:
    """All that some roots lead to, as it is now."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.guards: list[Guard] = []
        self.buffers: list[Buffer] = []
        self.foreign_addresses: list[int] = []
        """Of the NumPy arrays and the tensors."""
        self.seen: dict[int, object] = {}
        """By id. This keeps alive the objects whose ids are in keys."""
        self._logs: list[tuple[str, Any, int]] = []
        self._attributes = {"__wrapped__", "__getattr__"}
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
        grown = (subject for subject, log, length in self._logs if buffers_within(list(log)[length:]))
        return first_broken(self.guards) or next(grown, None)

    def logged_arrays(self) -> list[Buffer]:
        return buffers_within([list(log)[length:] for _, log, length in self._logs])

    def _bind(self, subject: str, read: Callable[[], object], is_guarded: bool = True) -> None:
        value = read()
        if is_guarded:
            self.guards.append(Guard(subject, read, value, True))
        self._pending.append((subject, value))
        if isinstance(value, type) and _is_followed(value):  # Code that names a class may make an instance.
            self._pending.extend((subject, getattr(value, name, None)) for name in _CONSTRUCTORS)

    def _bind_log(self, subject: str, read: Callable[[], object]) -> None:
        if isinstance(log := read(), list | deque):
            self._logs.append((subject, log, len(log)))
        else:
            self._bind(subject, read)

    def _watch(self, subject: str, read: Callable[[], object]) -> None:
        self.guards.append(Guard(subject, read, read(), False))

    def _watch_items(self, subject: str, items: Callable[[], Iterable[object]]) -> None:
        self._watch(subject, _unchanged(items))
        self._pending.extend((subject, item) for item in items() if type(item) not in (int, float))

    def _visit(self, subject: str, value: Any) -> None:
        if type(value) in trees.NUMBERS_AND_TEXT or libraries.is_inert(value):
            return
        if isinstance(value, Buffer | Kernel | Function):
            self._follow_additions(subject, value)
        if isinstance(value, Kernel | Function):
            return
        if isinstance(value, Buffer):
            if hasattr(value, "_layout"):
                self.buffers.append(value)
                self._watch(subject, lambda: (bytes(value), value._retain_grad, *value._memory.references))
        elif isinstance(value, FunctionType):
            self._visit_function(subject, value)
        elif isinstance(value, Tape):
            self._watch(subject, lambda: (id(value.recording), len(value.launches), len(value.gradients)))
            self.buffers += [buffer for step in value.recording.steps for buffer in step.reached]
        elif isinstance(value, Handle):
            self._watch(subject, lambda: value.record.packed)
            self.buffers += value.record.buffers
        elif isinstance(value, Composite):
            self._watch(subject, partial(bytes, value))
        elif (state := state_of(value)) is not None:
            self._watch(subject, state)
            self.foreign_addresses += libraries.addresses_of(value)
        else:
            self._pending.extend((subject, part) for part in _fixed_parts(value))
            self._visit_items(subject, value)
            self._visit_holder(subject, value)

    def _follow_additions(self, subject: str, value: object) -> None:
        """A program may keep attributes of its own on an array or a kernel."""
        slots = (name for kind in type(value).__mro__ for name in _slots(kind))
        self._holders.append((subject, value, {*slots, *_KERNEL_INTERNALS}))

    def _visit_function(self, subject: str, function: FunctionType) -> None:
        module = function.__globals__.get("__name__") or ""
        names = names_in(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if f"{module}.{function.__qualname__}".startswith(_STATEFUL):
            self._attributes |= names.attributes
        elif is_library(module):
            if not module.startswith("treadle"):  # It may be a decorator's wrapper.
                self._pending.extend((subject, held) for held in map(_content, cells.values()) if callable(held))
                self._pending.extend((subject, held) for held in libraries.read_by(function))
        else:
            self._bind(subject, partial(getattr, function, "__code__"))
            self._attributes |= names.attributes | (names.variables & _REFLECTION)
            self._appended |= names.appended
            is_open = "globals" in names.variables
            for name in sorted(names.variables | names.appended | (function.__globals__.keys() if is_open else set())):
                if name in cells or (name in function.__globals__ and not name.startswith("__")):
                    read = partial(_content, cells[name]) if name in cells else partial(function.__globals__.get, name)
                    (self._bind_log if name in names.appended - names.variables else self._bind)(name, read)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            self._pending.extend((f"a default of {function.__name__}", default) for default in defaults)
            self._pending.extend((name, found) for name in names.modules for found in _imported(name, module))
            self._holders.append((subject, function, set()))

    def _visit_items(self, subject: str, value: Any) -> None:
        if isinstance(value, dict):
            self._watch_items(subject, lambda: [*dict.keys(value), *dict.values(value)])
        elif isinstance(value, tuple | frozenset):
            self._pending.extend((subject, part) for part in value)
        elif isinstance(value, list | set | deque):
            self._watch_items(subject, lambda: value)
        elif (items := libraries.items_of(value)) is not None:
            self._watch_items(subject, items)

    def _visit_holder(self, subject: str, value: Any) -> None:
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, type):
            self._pending.extend((base.__name__, base) for base in value.__mro__[1:-1])
            if not _is_followed(value):
                return
            special = [name for name in vars(value) if name.startswith("__") and name not in _CONSTRUCTORS]
            self._pending.extend((subject, vars(value)[name]) for name in special if callable(vars(value)[name]))
        elif not isinstance(value, ModuleType):
            self._pending.append((kind.__name__, kind))
        if isinstance(value, operator.attrgetter):
            self._attributes.add("vars")
        if not isinstance(value, ModuleType) and _is_open(value) and hasattr(value, "__dict__"):
            self._watch(f"the attributes of {subject}", partial(len, _attributes_of(value)))
        if not isinstance(value, Transformed):
            self._holders.append((subject, value, set()))

    def _follow_attributes(self, subject: str, holder: Any, done: set[str]) -> None:
        is_guarded = not (isinstance(holder, ModuleType) and is_library(holder.__name__))
        own = _attributes_of(holder)
        slots = {name for kind in type(holder).__mro__ for name in _slots(kind)}
        takes_all = _is_open(holder) and not _REFLECTION.isdisjoint(self._attributes)
        takes_all |= not isinstance(holder, type | ModuleType | FunctionType) and libraries.has_foreign_state(holder)
        for name in sorted(name for name in (own.keys() | slots) - done if isinstance(name, str)):
            read = partial(getattr, holder, name, _ABSENT) if name in slots else partial(own.get, name, _ABSENT)
            if name in self._attributes or (takes_all and not name.startswith("__")):
                self._bind(f"{subject}.{name}", read, is_guarded)
                done.add(name)
            elif name in self._appended and f"{name}.append" not in done:
                self._bind_log(f"{subject}.{name}", read)
                done.add(f"{name}.append")


def buffers_within(value: object) -> list[Buffer]:
    """Those that some data holds, in any attribute."""
    found = []
    seen = set()
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Buffer):
            found.append(part)
        elif id(part) not in seen:
            seen.add(id(part))
            pending += [] if isinstance(part, type | ModuleType | FunctionType) else gc.get_referents(part)
    return [buffer for buffer in found if hasattr(buffer, "_layout")]


def _fixed_parts(value: Any) -> list[object]:
    """What an object holds in places that cannot be changed, and that the code which uses it does not name."""
    if isinstance(value, Transformed):
        return [value.function] if value.is_staged else []
    if isinstance(value, Struct | IndexedBuffer) or _is_own_dataclass(type(value)):
        return [vars(value)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget, value.fset]
    owner = getattr(type(value), "__self__", None) and value.__self__
    is_wrapper = isinstance(value, staticmethod | classmethod) or hasattr(type(value), "__func__")
    return [None if isinstance(owner, ModuleType) else owner, value.__func__ if is_wrapper else None]


def _is_own_dataclass(kind: type) -> bool:
    """Such as a linear operator, all of whose fields Treadle's code reads."""
    return any(str(base.__module__).startswith("treadle.") and is_dataclass(base) for base in kind.__mro__)


def _imported(name: str, importer: str) -> list[object]:
    """The import may be relative."""
    packages = [importer.rsplit(".", depth)[0] for depth in range(importer.count(".") + 1)]
    return [sys.modules.get(full) for full in (name, *(f"{package}.{name}".rstrip(".") for package in packages))]


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _attributes_of(holder: object) -> Mapping[str, object]:
    """A proxy with slots may answer to any name, even `__dict__`."""
    found = getattr(holder, "__dict__", None)
    return found if isinstance(found, Mapping) else {}


def _slots(kind: type) -> list[str]:
    if "__slots__" not in vars(kind):
        return []
    return [name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType)]


def _is_followed(kind: type) -> bool:
    module = str(kind.__module__)
    return f"{module}.{kind.__qualname__}".startswith(_STATEFUL) or not is_library(module)


def _is_open(holder: object) -> bool:
    """Whether its attributes are the user's."""
    if isinstance(holder, ModuleType):
        return not is_library(holder.__name__)
    module = str((holder if isinstance(holder, type) else type(holder)).__module__)
    return not is_library(module) or module in libraries.NAMESPACES
