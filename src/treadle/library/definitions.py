"""Decorators for the functions that serve builtins: helpers and custom gradients."""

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
