"""Decorators for the functions that serve builtins: helpers, custom gradients and replays."""

from collections.abc import Callable
from typing import Any

from treadle.types.functions import Definition, Function

Python = Callable[..., Any]


def helper(python: Python) -> Function:
    """Define a function that is compiled as builtins are, but that kernels cannot reach by its name."""
    return Function(Definition(python, is_builtin=True))


def private_intrinsic(python: Python) -> Function:
    """Define a helper that runs at compile time, and emits IR through its first argument, the scope."""
    function = helper(python)
    function.overloads[0].is_intrinsic = True
    return function


def gradient_of(function: Function) -> Callable[[Python], None]:
    """Give the latest overload of a builtin a custom gradient, as `func_grad` does for a user's function."""
    return lambda python: setattr(function.overloads[-1], "gradient", Definition(python, is_builtin=True))


def replay_of(function: Function, if_used: tuple[int, ...] = ()) -> Callable[[Python], None]:
    """Say what a backward pass computes in place of the latest overload of a builtin, as `func_replay` does.

    With `if_used`, this applies only where one of those items of the result is used.
    """

    def define(python: Python) -> None:
        function.overloads[-1].replay = Definition(python, is_builtin=True)
        function.overloads[-1].replay_for = if_used

    return define
