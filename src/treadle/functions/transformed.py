"""What the results of `jit`, `value_and_grad` and `custom_gradient` have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from treadle.pickles import Picklable
from treadle.types.values import describe


class Transformed(Picklable):
    """It stands for a function: under its name, as a method, and in a pickle."""

    _pickled_as_ = "transformed"
    transform: str
    is_staged = True
    """Whether `jit` runs the function's Python only while it traces."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"`{self.transform}` takes a function, not {describe(function)}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: Any, **named: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self.transform}({self.function!r})"

    def options(self) -> tuple[object, ...]:
        """The other arguments of the transform."""
        return ()
