"""What the compiler makes, kept on disk between runs. A cache that is damaged or cannot be written only costs time.

Each stage has a key of its own, so a run takes up the work after the last stage that it finds.

| Stage | Its key | In |
|---|---|---|
| the front end | all that it took from Python | `lowering.py` |
| the passes | the IR | `compiled.py` |
| the cost of a layout | the IR and the layout | `devices/cpu/grids.py` |
| the emitter | the IR and the variant | each device's `code.py` |
| LLVM | its text, the target and its version | here |

All but the last also depend on Treadle's own files and on its settings.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from treadle import config
from treadle.backends.cpu.background import Pending
from treadle.backends.cpu.pool import Pool, pool_text
from treadle.backends.cpu.target import PASSES, Target, host, llvm, start_compiling
from treadle.installation import STAMP
from treadle.ir.core import Program
from treadle.ir.encoding import Unencodable, decode, digest_of, encode
from treadle.runtime.kernels.compiling import compiling

MAX_BYTES = 1 << 30
_LEAST_FILE = 16 << 10
"""What even a small file counts for, which bounds the number of files and so the time to list them."""
_SUFFIX = ".treadle"
_pending: WeakValueDictionary[bytes, Pending] = WeakValueDictionary()


def cache_directory() -> str:
    if chosen := config.kernel_cache_dir or os.environ.get("TREADLE_CACHE_PATH"):
        return chosen
    parent = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return os.path.join(parent, "treadle")


def read(key: bytes) -> bytes | None:
    try:
        with open(_path(key), "rb", buffering=0) as file:
            stored = file.read()
    except OSError:
        return None
    content = stored[32:]
    return content if stored[:32] == hashlib.sha256(key + content).digest() else None


def write(key: bytes, content: bytes) -> None:
    path = Path(_path(key))
    draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}{_SUFFIX}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(key + content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        if int.from_bytes(key[:2], "big") < 32:  # One write in 2,048.
            _trim(path.parent)


def _trim(folder: Path) -> None:
    """Each edit to a kernel leaves files behind. Beyond the limit, those go that have been unused for longest."""
    files = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # It was the draft of another thread or process.
            files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -max(file[0].st_atime, file[0].st_mtime)):
        total += max(status.st_size, _LEAST_FILE)
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def _path(key: bytes) -> str:
    return os.path.join(cache_directory(), key.hex() + _SUFFIX)


def key_for(stage: str, digest: bytes) -> bytes | None:
    """The key of what one of Treadle's own stages makes of something, unless it is not to be kept."""
    if not config.cache_kernels:
        return None
    settings = [getattr(config, name) for name in (*config._COMPILED_IN, "legacy_scalar_return_types")]
    return hashlib.sha256(_installed() + f"{stage} {settings}".encode() + digest).digest()


class Entry:
    """What a stage makes of a program and some details. Nothing is kept unless all of those can be encoded."""

    def __init__(self, stage: str, program: Program, *details: object) -> None:
        self._key = None
        with contextlib.suppress(Unencodable):
            self._key = key_for(stage, digest_of(program, *details))

    def load(self) -> Any:
        """None if it has not been stored."""
        return decode(stored) if self._key and (stored := read(self._key)) else None

    def store(self, made: object) -> None:
        if self._key:
            with contextlib.suppress(Unencodable):
                write(self._key, encode(made))


@cache
def _installed() -> bytes:
    return hashlib.sha256(f"{STAMP} {np.__version__}".encode(errors="surrogatepass")).digest()


def describe_target(target: Target) -> str:
    return f"{target} {target.function_attributes} {llvm().llvm_version_info} {PASSES}"


def key_of_code(text: str, target: Target, assembly: bool = False) -> bytes:
    return hashlib.sha256(f"{describe_target(target)} {assembly}\n{text}".encode()).digest()


def machine_code(text: str, target: Target | None = None, assembly: bool = False) -> bytes:
    return pending_code(text, target, assembly).result()


def pending_code(text: str, target: Target | None = None, assembly: bool = False) -> Pending:
    """Load a module's code, or else begin to compile it on another thread."""
    target = target or host()
    key = key_of_code(text, target, assembly)
    if (pending := _pending.get(key)) is None:
        if (code := read(key)) is not None:
            return Pending(code)
        pending = _pending[key] = start_compiling(text, target, assembly, partial(write, key))
    return pending


@cache
def start_runtime() -> list[Pending]:
    """Begin to compile all of the runtime's own code, once any is needed."""
    return [pending_code(text()) for text in RUNTIME_TEXTS]


def clear_kernel_cache() -> None:
    """Delete the compiled code on disk. Other files in the cache's folder stay."""
    with contextlib.suppress(OSError):
        for path in Path(cache_directory()).glob(f"*{_SUFFIX}"):
            path.unlink(missing_ok=True)


@cache
def _pool_text() -> str:
    return pool_text(host())


RUNTIME_TEXTS: list[Callable[[], str]] = [_pool_text]


@cache
def thread_pool() -> Pool:
    with compiling():  # Threads that come at once must get the same one.
        return _load_pool()


@cache
def _load_pool() -> Pool:
    start_runtime()
    text = _pool_text()
    return Pool(text, machine_code(text))
