"""What tells this copy of Treadle, as it is now, from any other and from itself after an edit.

It is imported before the rest. So a file that is edited during a run has a later time of change than the stamp knows,
and no later run takes what this one compiled for its own.
"""

import os
import sys
from collections.abc import Iterator

FOLDER = os.path.dirname(__file__) + os.sep


def _files(folder: str) -> Iterator[tuple[str, int, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".pyc", ".ll")):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files(entry.path)


def _stamp() -> str:
    try:
        return f"{sys.version} {sorted(_files(FOLDER))}"
    except OSError:
        return os.urandom(16).hex()


STAMP = _stamp()
