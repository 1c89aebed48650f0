"""Treadle has no renderers. This module exists because many programs import it and then draw nothing."""

from typing import Any

from treadle.errors import UnsupportedError


def __getattr__(name: str) -> Any:
    raise UnsupportedError(f"`render.{name}` is not available: rendering is not supported by Treadle")
