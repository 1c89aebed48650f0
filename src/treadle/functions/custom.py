"""Gradients that the user decides: `no_grad` and `custom_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy as shallow_copy
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from treadle.functions import trees
from treadle.functions.guards import Surroundings, first_broken
from treadle.functions.transformed import Transformed
from treadle.functions.writes import Writes
from treadle.runtime.api.creation import zeros_like
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.command import Custom, DerivativeOf
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import OnTop, Pause, active, is_tracing, paused, stack, submit
from treadle.runtime.commands.traces import Call
from treadle.runtime.kernels.utility_kernels import add_elements
from treadle.runtime.memory.buffers import Buffer, IndexedBuffer, is_real, real_buffers
from treadle.runtime.memory.regions import Allocation, Region
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.gradients import on_floats
from treadle.runtime.transforms.snapshots import Saver, Snapshot
from treadle.types.values import describe

_ENOUGH_EXAMPLES = 3


@contextmanager
def no_grad() -> Iterator[None]:
    """All that is computed within this block, or a function that it decorates, is constant to any derivative."""
    with paused(Pause.TAPES | Pause.TANGENTS | Pause.CONSTANTS):
        yield


def custom_gradient(fun: Callable[..., tuple[Any, Callable[[Any], Any]]]) -> Callable[..., Any]:
    """Give a function a gradient of its own. `fun` returns its result and a pullback, and the new function the result.

    The pullback takes the gradient of the result, and returns that of the argument, or for several positional arguments
    a tuple of them. None stands for zero. Both functions may use NumPy, even under `jit`, which calls them each time.
    """
    return CustomGradient(fun)


class CustomGradient(Transformed):
    transform = "custom_gradient"
    is_staged = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._written_outside: WeakSet[Buffer] = WeakSet()
        self._examples: WeakKeyDictionary[Capture, dict[Hashable, list[tuple[Any, Any]]]] = WeakKeyDictionary()

    def __call__(self, *args: Any, **named: Any) -> Any:
        if real_buffers(trees.arrays(named)):
            raise TypeError(f"the arrays of `{self.name}` must be positional arguments, for its pullback to cover them")
        args, named = trees.map_leaves(_as_it_is_now, (args, named))
        return self._at_each_replay(args, named) if stack.top.is_deferred else self._now(args, named)

    def _now(self, args: Sequence[Any], named: dict[str, Any]) -> Any:
        inputs = trees.arrays((args, named))
        has_grad = stack.top.records and any(leaf.grad is not None for leaf in inputs)
        with no_grad():
            with Writes(inputs) as writes:
                returned = self.function(*args, **named)
            if writes.found:
                raise RuntimeError(f"`{self.name}` has a custom gradient, and so cannot write to its arguments")
            if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
                raise TypeError(f"`{self.name}` must return its result and a pullback, not {describe(returned)}")
            result = trees.map_arrays(lambda leaf: clone(leaf, requires_grad=has_grad and is_real(leaf)), returned[0])
        submit(_Pullback(f"`{self.name}`, which has a custom gradient,", args, result, returned[1]))
        return result

    def _at_each_replay(self, args: Sequence[Any], named: dict[str, Any]) -> Any:
        inputs = trees.arrays((args, named))
        has_grad = any(leaf.grad is not None for leaf in inputs)
        example = self._example(args, named)
        result = trees.map_arrays(lambda leaf: zeros_like(leaf, requires_grad=has_grad and is_real(leaf)), example)
        others = [leaf for leaf in trees.leaves((args, named)) if not isinstance(leaf, Buffer)]
        refuse_later_changes(f"`{self.name}`", {self.name: self.function, f"an argument of {self.name}": others})
        targets = trees.arrays(result)
        form = _form(example)

        def call() -> None:
            found = self._now(args, named)
            if _form(found) != form:
                raise RuntimeError(
                    f"under `jit` or in a graph, `{self.name}` must always return the same shapes and numbers"
                )
            for target, source in zip(targets, trees.arrays(found)):
                copy(target, source)

        submit(Call(f"`{self.name}`", call, [*inputs, *self._written_outside], [*targets, *self._written_outside]))
        return result

    def _example(self, args: Sequence[Any], named: dict[str, Any]) -> Any:
        """Only a call tells the shapes of the result. Once a few agree, other numbers are taken not to matter."""
        captures = active(Capture)[::-1]
        arrays = _form(trees.arrays((args, named)))
        calls = self._examples.setdefault(captures[0], {}).setdefault(arrays, [])
        for arguments, result in calls:
            if _form(arguments) == _form((args, named)):
                return result
        if len(calls) < _ENOUGH_EXAMPLES or len({_form(result) for _, result in calls}) > 1:
            calls.append(((args, named), self._dry_run(captures, args, named)))
        return calls[-1][1]

    def _dry_run(self, captures: Sequence[Capture], args: Sequence[Any], named: dict[str, Any]) -> Any:
        """Run what has been captured and then the function, and undo all that."""
        before = Snapshot()
        try:
            with OnTop(EXECUTOR, Saver([before], lambda _: True)):
                for command in [command for capture in captures for command in capture.trace.commands]:
                    submit(command)
                with Writes(Surroundings({self.name: self.function}).buffers) as writes:
                    result = self._now(args, named)
                self._written_outside |= writes.found
                return result
        except Exception as error:
            if not is_tracing():
                fact = f"to learn the shapes of its result, a capture calls `{self.name}` on what the arrays hold now"
                raise RuntimeError(f"{fact}, and that has failed: {error}") from error
            raise
        finally:
            EXECUTOR.submit_all(before.restores())


def refuse_later_changes(name: str, roots: dict[str, object]) -> None:
    """A replay calls a function when the Python around it has long gone on."""
    guards = [guard for guard in Surroundings(roots).guards if first_broken([guard]) is None]

    def check() -> None:
        if changed := first_broken(guards):
            raise RuntimeError(
                f"under `jit` or in a graph, {name} is called at each replay, and so would not find "
                f"`{changed}` as it was at the call: pass that value as an argument"
            )

    active(Capture)[-1].at_finish.append(check)


def _as_it_is_now(leaf: Any) -> Any:
    """The caller may change a NumPy array or a vector before the function is called."""
    return leaf if trees.value_of(leaf) is None or not stack.top.is_deferred else shallow_copy(leaf)


def _form(tree: Any) -> Hashable:
    found: list[Buffer] = []
    return trees.structure(tree, found, []), *[(leaf.dtype, leaf.shape, leaf._memory.device) for leaf in found]


class _Pullback(Custom):
    """The pullback finds the arguments holding what they held at the call."""

    def __init__(self, name: str, args: Sequence[Any], result: Any, pullback: Callable[[Any], Any]) -> None:
        result = trees.map_arrays(lambda leaf: leaf, result)

        def vjp(gradient_of: DerivativeOf) -> None:
            if all(any(gradient_of(leaf) is not None for leaf in trees.arrays(side)) for side in (args, result)):
                _pull_back(name, args, result, pullback, gradient_of)

        super().__init__(name, None, trees.arrays(args), trees.arrays(result), vjp)

    def needs(self, memory: Allocation) -> Iterable[Region]:
        return [region for region in self.reads() if region._memory is memory]


def _pull_back(
    name: str, args: Sequence[Any], result: Any, pullback: Callable[[Any], Any], gradient_of: DerivativeOf
) -> None:
    def cotangent(leaf: Buffer) -> Any:
        gradient = gradient_of(leaf)
        return zeros_like(leaf, requires_grad=False) if gradient is None else clone(gradient)

    returned = pullback(trees.map_arrays(cotangent, result))
    is_bare = len(args) == 1 and not (isinstance(returned, tuple) and len(returned) == 1)
    is_bare |= len(args) == 1 and isinstance(args[0], tuple) and len(args[0]) == 1
    for leaf, found in list(_pairs(name, tuple(args), (returned,) if is_bare else returned)):
        if (gradient := gradient_of(leaf)) is not None:
            for command in on_floats(add_elements, found.to(leaf.device), gradient):
                submit(command)


def _pairs(name: str, tree: Any, gradients: Any) -> Iterator[tuple[Any, Any]]:
    """Each array in a tree, with its gradient in another tree of the same form."""
    if gradients is None or not real_buffers(trees.arrays(tree)):
        return
    if isinstance(tree, IndexedBuffer):
        raise TypeError(f"{name} cannot take an indexed array: pass its `contiguous()` copy")
    if isinstance(tree, Buffer):
        if not (isinstance(gradients, Buffer) and (gradients.dtype, gradients.shape) == (tree.dtype, tree.shape)):
            culprit = repr(gradients) if isinstance(gradients, Buffer) else describe(gradients)
            raise TypeError(f"the pullback of {name} must give an array like {tree!r}, or None, and not {culprit}")
        yield tree, gradients
        return
    parts = trees.children(tree) or {}
    found = trees.children(gradients)
    if found is None or found.keys() != parts.keys():
        fact = f"the pullback of {name} must give a gradient, or None, for each of {len(parts)} arguments or parts"
        raise TypeError(f"{fact}, and not {describe(gradients)}{f' of {len(found)}' if found is not None else ''}")
    for key, part in parts.items():
        yield from _pairs(name, part, found[key])
