"""Positions in the user's code, and the errors and warnings that point at them."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple


class Position(NamedTuple):
    """A span of one line of source. Columns count UTF-8 bytes, as Python's parser does."""

    file: str
    line: int
    function: str
    text: str = ""
    start: int = 0
    end: int = 0

    def __str__(self) -> str:
        heading = f'  File "{self.file}", line {self.line}, in {self.function}'
        if not self.text.strip():
            return heading
        encoded = self.text.rstrip().encode()
        before = encoded[: self.start].decode(errors="replace").lstrip()
        marked = encoded[self.start : self.end or None].decode(errors="replace")
        return f"{heading}\n    {self.text.strip()}\n    {' ' * len(before)}{'^' * max(len(marked), 1)}"


def fact_at(where: Position | None, fact: str) -> str:
    """An entry in a report."""
    return f"  line {where.line}: {fact}\n      {where.text.strip()}" if where else f"  {fact}"


class CompileError(RuntimeError, TypeError):
    """A mistake in the text of a kernel or a function.

    `positions` lead from the kernel, through each call, to the mistake. `advice` says what to do about it.
    """

    def __init__(self, fact: str, advice: str = "", positions: Sequence[Position] = ()) -> None:
        super().__init__(fact)
        self.fact, self.advice, self.positions = fact, advice, list(positions)

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.fact, *map(str, self.positions), self.advice]))


class GradientWarning(RuntimeWarning):
    """A gradient may not be the one that the program's author had in mind."""


class UnsupportedError(NotImplementedError, AttributeError):
    """A part of Warp that Treadle does not have was asked for by name."""


def warn_of_gradient(message: str) -> None:
    warn_user(message, GradientWarning)


def warn_user(message: str, category: type[Warning]) -> None:
    """Give a warning at the user's line that led here."""
    package = os.path.dirname(__file__) + os.sep
    frame = sys._getframe()
    depth = 1
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith(package) or "contextlib" in frame.f_code.co_filename
    ):
        frame = frame.f_back
        depth += 1
    warnings.warn(message, category, stacklevel=depth)
