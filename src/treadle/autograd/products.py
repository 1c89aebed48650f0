"""Products of a Jacobian, or of a Hessian, with a vector."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from treadle.autograd.second_order import RecordedTangents
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.transfers import clone
from treadle.runtime.memory.shadows import holds_floats
from treadle.runtime.memory.spans import overlap
from treadle.runtime.recording import paused
from treadle.runtime.tapes.tangents import Tangents
from treadle.types.scalars import is_scalar
from treadle.types.values import describe

Arrays = Sequence[array[Any]] | array[Any]


def jvp(run: Callable[..., Any], inputs: Arrays, tangents: Any, outputs: Arrays | None = None) -> list[array[Any]]:
    """Call `run`, and return how each output changes as the inputs change along their `tangents`, by forward mode.

    `run` launches kernels, and takes either no arguments or the inputs. Without `outputs`, they are what it returns.
    A tangent is an array like its input, or data for one. No array needs `requires_grad`.
    """
    inputs, directions = _pairs(inputs, tangents, "tangents")
    outputs = None if outputs is None else _arrays(outputs, "`outputs`")
    with Tangents(dict(zip(inputs, directions))) as followed:
        returned = _call(run, inputs)
    if outputs is None:
        outputs = _arrays(returned, "without `outputs`, what `run` returns")
    return [clone(followed[output]) for output in outputs]


def hvp(run: Callable[..., Any], inputs: Arrays, vectors: Any, loss: array[Any] | None = None) -> list[array[Any]]:
    """Call `run`, and return the product of the Hessian of `loss` with `vectors`: an array for each input.

    The arguments are as for `jvp`, and `loss` is an array of one number. The method is forward mode over reverse mode.
    """
    inputs, directions = _pairs(inputs, vectors, "vectors")
    if loss is not None:
        _check_loss(loss)
    followed = RecordedTangents(dict(zip(inputs, directions)))
    with followed:
        returned = _call(run, inputs)
    followed.differentiate(_check_loss(returned if loss is None else loss))
    return [clone(followed.tangent_of_gradient(each)) for each in inputs]


def _call(run: Callable[..., Any], inputs: Sequence[array[Any]]) -> Any:
    if not callable(run):
        raise TypeError(f"`run` must be a function that launches kernels, not {describe(run)}")
    parameters = inspect.signature(run).parameters.values()
    takes_inputs = any(p.default is p.empty and p.kind < inspect.Parameter.KEYWORD_ONLY for p in parameters)
    return run(*inputs) if takes_inputs else run()


def _arrays(given: Any, name: str) -> list[array[Any]]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for each in listed:
        if not isinstance(each, array) or not holds_floats(each.dtype):
            raise TypeError(f"{name} must be arrays that hold floats, but there is {describe(each)}")
    return listed


def _pairs(inputs: Arrays, directions: Any, name: str) -> tuple[list[array[Any]], list[array[Any]]]:
    """Return the inputs, and a copy of the direction of each."""
    if isinstance(inputs, array) and not isinstance(directions, list | tuple):
        directions = [directions]
    inputs = _arrays(inputs, "`inputs`")
    if not isinstance(directions, list | tuple) or len(directions) != len(inputs):
        raise ValueError(f"`{name}` must be a list with an array for each of the {len(inputs)} inputs")
    if any(a is b or overlap(a, b) for a, b in combinations(inputs, 2)):
        raise ValueError("two of the `inputs` share elements, which cannot change in two directions at once")
    with paused():
        return inputs, [
            clone(given, requires_grad=False)
            if isinstance(given, array)
            else array(given, own.dtype, device=own.device)
            for own, given in zip(inputs, directions)
        ]


def _check_loss(loss: Any) -> array[Any]:
    if not isinstance(loss, array) or loss.size != 1 or not is_scalar(loss.dtype) or not holds_floats(loss.dtype):
        raise ValueError(f"the loss must be an array of a single float, not {loss!r}")
    return loss
