"""Machine code, kept on disk between runs.

The key is a hash of the whole LLVM module, the target and LLVM's version, so nothing that shapes the code can be left
out of it. A cache that is damaged or cannot be written only costs time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from functools import cache
from pathlib import Path

from treadle import config
from treadle.backends.cpu.pool import Pool, pool_text
from treadle.backends.cpu.target import PASSES, Target, compile_text, host, llvm

_SUFFIX = ".treadle"
_pool_lock = threading.RLock()


def cache_directory() -> Path:
    if chosen := config.kernel_cache_dir or os.environ.get("TREADLE_CACHE_PATH"):
        return Path(chosen)
    parent = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(parent, "treadle")


def machine_code(text: str, target: Target | None = None, assembly: bool = False) -> bytes:
    target = target or host()
    options = f"{target} {target.function_attributes}{assembly} {llvm().llvm_version_info} {PASSES}"
    key = hashlib.sha256(f"{options}\n{text}".encode()).digest()
    path = cache_directory() / f"{key.hex()}{_SUFFIX}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(key + stored[32:]).digest():
            return stored[32:]
    code: bytes = compile_text(text, target, True).encode() if assembly else compile_text(text, target)
    draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}{_SUFFIX}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(key + code).digest() + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return code


def clear_kernel_cache() -> None:
    """Delete the machine code on disk. Other files in the cache's folder stay."""
    with contextlib.suppress(OSError):
        for path in cache_directory().glob(f"*{_SUFFIX}"):
            path.unlink(missing_ok=True)


def thread_pool() -> Pool:
    with _pool_lock:
        return _load_pool()


@cache
def _load_pool() -> Pool:
    text = pool_text(host())
    return Pool(text, machine_code(text))
