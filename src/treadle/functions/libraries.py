"""What guards must know of other libraries, whose code they do not read."""

from __future__ import annotations

import array
import contextvars
import ctypes
import functools
import gc
import io
import logging
import os
import random
import sys
import sysconfig
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

import numpy as np

from treadle.functions import trees

NAMESPACES = ("types", "argparse")
"""The modules whose objects hold the user's attributes, and have no state of their own."""
_PACKAGES = {"treadle", "numpy", "scipy", "torch", "jax", "matplotlib"}
_MOST_COMPARED = 1 << 16
"""Elements of a tensor. A larger one is known by PyTorch's count of its changes."""
_NEVER_THE_SAME = (time.time, time.perf_counter, time.monotonic, os.urandom)
_Cached = type(functools.cache(len))


def is_library(module: str) -> bool:
    """Whether its code depends on no variable that a user changes. A user's file may have a standard module's name."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PACKAGES
    file = getattr(sys.modules.get(package), "__file__", None)
    return package != "__main__" and (file is None or file.startswith(_standard_folders()))


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    return sys.base_prefix, os.path.dirname(os.__file__), sysconfig.get_path("stdlib")


def is_inert(value: object) -> bool:
    """Whether it has no bearing on what a function computes."""
    return isinstance(value, CodeType | logging.Logger) or (isinstance(value, io.IOBase) and value in _outputs())


def _outputs() -> tuple[object, ...]:
    return sys.stdout, sys.stderr


def has_foreign_state(value: object) -> bool:
    """Whether a library's methods may read any of its attributes."""
    modules = [str(kind.__module__) for kind in type(value).__mro__[:-1]]
    plain = ("treadle", "builtins", "abc", "typing", "enum", *NAMESPACES)
    return any(is_library(module) and module.partition(".")[0] not in plain for module in modules)


def state_of(value: Any) -> Callable[[], object] | None:
    """For an object that holds bytes, a function that gives a key of them. With `object`, no two keys are equal."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _content_of(value)
    if isinstance(value, array.array | bytearray | memoryview | ctypes.Array | ctypes._SimpleCData):
        return functools.partial(bytes, value)
    if isinstance(value, random.Random):
        return object if isinstance(value, random.SystemRandom) else value.getstate
    package = str(type(value).__module__).partition(".")[0]
    if package == "numpy" and isinstance(value, np.random.RandomState | np.random.Generator):
        return functools.partial(_random_state, value)
    if hasattr(type(value), "data_ptr"):
        return functools.partial(_tensor_state, value)
    if package == "torch" and hasattr(value, "get_state"):
        return lambda: value.get_state().tolist()
    draws_entropy = "numpy.random" in sys.modules and value is np.random.default_rng
    return object if draws_entropy or isinstance(value, Iterator) or any(value is f for f in _NEVER_THE_SAME) else None


def _content_of(value: np.ndarray[Any, Any]) -> Callable[[], object]:
    """An array that cannot be written, and is no view of another, costs nothing."""
    if not value.flags.writeable and value.base is None:
        return lambda: (value.shape, value.flags.writeable)
    if value.nbytes < _MOST_COMPARED or value.itemsize not in (1, 2, 4, 8):
        return functools.partial(trees.value_of, value)
    before = value.view(f"u{value.itemsize}").copy()
    return lambda: np.array_equal(value.view(before.dtype), before)


def _random_state(generator: Any) -> object:
    state = (
        generator.bit_generator.state
        if isinstance(generator, np.random.Generator)
        else generator.get_state(legacy=False)
    )
    return list(map(trees.value_of, trees.leaves(state)))


def _tensor_state(tensor: Any) -> object:
    values = repr(tensor.tolist()) if tensor.is_cpu and tensor.numel() <= _MOST_COMPARED >> 6 else None
    return tensor.data_ptr(), tensor.shape, tensor._version, values


def addresses_of(value: Any) -> list[int]:
    if isinstance(value, np.ndarray):
        return [value.ctypes.data] if value.size else []
    return [value.data_ptr()] if hasattr(type(value), "data_ptr") else []


def items_of(value: Any) -> Callable[[], Iterable[object]] | None:
    """For a container that is written in C, a function that gives what it holds."""
    if isinstance(value, np.ndarray):
        return lambda: value.flat
    if isinstance(value, weakref.ref):
        return lambda: [value()]
    if isinstance(value, contextvars.ContextVar):
        return lambda: [value.get(None)]
    if isinstance(value, MappingProxyType | MappingView | _Cached):
        return functools.partial(gc.get_referents, value)
    return None


def read_by(function: FunctionType) -> list[object]:
    """The state outside its closure that a library's function reads."""
    return [os.environ] if function is os.getenv else list(getattr(function, "registry", {}).values())


def global_random_state() -> object:
    """Libraries draw from these without being given them."""
    torch = sys.modules.get("torch")
    of_numpy = _random_state(np.random)
    return random.getstate(), of_numpy, torch and torch.get_rng_state().numpy().tobytes()
