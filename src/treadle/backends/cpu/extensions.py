"""Native code that calls Python's stable C API, and that Python calls as it does a built-in function."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.backends.cpu.target import link

ONE_ARGUMENT = 0x8  # METH_O
MANY_ARGUMENTS = 0x80  # METH_FASTCALL


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Extension:
    """It stays loaded until the process ends."""

    def __init__(
        self, text: str, code: bytes, entries: Mapping[str, int], exports: Sequence[str] = (), **imports: int
    ) -> None:
        """`entries` says how each of its functions for Python takes its arguments."""
        api = {
            name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
            for name in set(re.findall(r"@(Py\w+)", text))
        }
        self.library = link(code, [*entries, *exports], api | imports)
        self._methods = {
            name: _MethodDefinition(name.encode(), self.library[name], flags, None) for name, flags in entries.items()
        }
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def function(self, name: str, bound: object = None) -> Any:
        """An entry, which gets `bound` before its arguments. It costs a third of what a call through ctypes does."""
        return self._new_function(ctypes.addressof(self._methods[name]), bound, None)


def slot_offset(cls: type, name: str) -> int:
    """Where the instances of a class, and of its subclasses, hold one of its `__slots__`."""
    probe: object = object.__new__(cls)
    setattr(probe, name, marker := object())
    words = (ctypes.c_uint64 * (cls.__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(id(marker))
