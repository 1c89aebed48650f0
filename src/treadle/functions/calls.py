"""One trace of a function for `jit`: what it is valid for, and how its results are put together."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from treadle.functions import trees
from treadle.functions.executable import Executable
from treadle.functions.guards import Guard, Surroundings, buffers_within, first_broken
from treadle.functions.libraries import global_random_state
from treadle.functions.lowering import Lowered
from treadle.functions.stand_ins import fixed_among, twins_of, with_gradients
from treadle.functions.substitution import Substitution
from treadle.functions.tracing import Tracer
from treadle.runtime.commands.command import Copy
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.traces import Trace
from treadle.runtime.memory.borrowing import allocation_at
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.handles import is_behind_id
from treadle.runtime.memory.layout import Layout
from treadle.runtime.memory.regions import Allocation, overlap
from treadle.types.composites import Composite
from treadle.types.values import describe

_SHARED = "memory that it also reaches as a NumPy array or a tensor"


class Arguments(NamedTuple):
    tree: tuple[Sequence[Any], dict[str, Any]]
    leaves: Sequence[Buffer]
    """Its arrays, and their gradients."""
    objects: Sequence[object]
    """What else guards must follow."""


class Impure(NamedTuple):
    """A call that has run, but whose trace cannot stand for another."""

    result: Any
    reason: str


class _Arrays(NamedTuple):
    """Those that differ from call to call."""

    arguments: Sequence[Buffer]
    results: Sequence[Buffer]


@dataclass(eq=False)
class Traced:
    """A trace that can stand for other calls."""

    executable: Executable
    guards: list[Guard]
    fixed: dict[int, Buffer]
    """The leaves that have no stand-in, by position."""
    outside: Collection[Allocation]
    """The memory that the function reaches by itself."""
    build_result: trees.Builder
    gradients: list[tuple[trees.Builder, trees.Builder, bool]]
    """Arrays, the gradients that the function has given them, and whether those are retained."""
    alive: object

    def mismatch(self, leaves: Sequence[Buffer]) -> str | None:
        for position, leaf in enumerate(leaves):
            memory = leaf._memory
            if position in self.fixed:
                is_same = memory is self.fixed[position]._memory and leaf._address == self.fixed[position]._address
            else:
                is_same = not (memory in self.outside or memory.references or is_behind_id(memory))
            if not is_same:
                return "an argument that the function also reaches in another way"
        return first_broken(self.guards)

    def __call__(self, leaves: Sequence[Buffer]) -> Any:
        free = [leaf for k, leaf in enumerate(leaves) if k not in self.fixed] if self.fixed else leaves
        arrays = _Arrays(leaves, self.executable(free))
        for holder, grad, is_retained in self.gradients:
            holder(arrays).grad = grad(arrays)
            holder(arrays)._retain_grad = is_retained
        return self.build_result(arrays)


def _view_of_argument(position: int, layout: Layout, offset: int, has_grad: bool, arrays: _Arrays) -> Buffer:
    view = arrays.arguments[position]._view(layout.shape, layout.strides, offset, layout.type.dtype)
    if not has_grad and view.grad is not None:
        view.grad = None
    return view


def trace(function: Callable[..., Any], name: str, arguments: Arguments, fuses: bool) -> Traced | Impure:
    roots = {name: function} | {f"argument {k} of {name}": found for k, found in enumerate(arguments.objects)}
    reached = Surroundings(roots).memory() | set(filter(is_behind_id, (leaf._memory for leaf in arguments.leaves)))
    while True:
        attempt = _Attempt(function, name, arguments, roots, fixed_among(arguments.leaves, reached))
        if not (missed := attempt.missed_aliases()):
            break
        reached |= missed
    reason = attempt.impurity()
    if attempt.shares_with_python():
        if reason:
            raise RuntimeError(
                f"under `jit`, `{name}` cannot both write to {_SHARED} and change Python's state: {reason}"
            )
        return Impure(function(*arguments.tree[0], **arguments.tree[1]), f"it writes to {_SHARED}")
    if reason:
        return Impure(attempt.run_once(), reason)
    complete, lowered = attempt.lower()
    del attempt  # What still lives after this is known to Python.
    pinned = lowered.pinned()
    traced = complete(Executable(lowered, pinned, fuses))
    if pinned and not lowered.has_opaque_steps:
        return Impure(traced(arguments.leaves), "it keeps an array that it has made or been given")
    return traced


class _Attempt:
    """One run of the function's Python, on stand-ins."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arguments: Arguments,
        roots: dict[str, object],
        fixed: Collection[Allocation],
    ) -> None:
        self._name = name
        self._arguments = arguments
        self._stand_ins = twins_of([leaf for leaf in arguments.leaves if leaf._memory not in fixed])
        self._first_gradients = {stand_in: stand_in._grad for stand_in in self._stand_ins.values()}
        self._positions: dict[Allocation, dict[Buffer, int]] = {}
        """For the memory of stand-ins, the place of each among the leaves."""
        for position, leaf in enumerate(arguments.leaves):
            if (stand_in := self._stand_ins.get(leaf)) is not None:
                self._positions.setdefault(stand_in._memory, {})[stand_in] = position
        stand_ins = self._stand_ins  # A cycle through `self` would keep the trace's memory alive.
        self._passed = Substitution(arguments.tree, lambda leaf: stand_ins.get(leaf, leaf))
        self._before = Surroundings(roots)
        random_state = global_random_state()
        self._tracer = Tracer()
        self._trace: Trace
        args, named = self._passed.tree
        self._result, self._trace = self._tracer.run(partial(function, *args, **named))
        self._draws = global_random_state() != random_state
        self._after = Surroundings(roots)

    def shares_with_python(self) -> bool:
        """Whether Python may have read, through NumPy or a tensor, what the commands were still to write."""
        written = {target._memory for target in self._trace.effects[1]}
        return any(allocation_at(address, address + 1) in written for address in self._after.foreign_addresses)

    def missed_aliases(self) -> set[Allocation]:
        """The memory of arguments that the function has reached in a way that no guard follows."""
        return {leaf._memory for leaf in self._stand_ins} & self._tracer.references.keys()

    def impurity(self) -> str | None:
        if changed := self._before.first_changed():
            return f"it changes `{changed}`"
        if len(self._before.guards) != len(self._after.guards):
            return "it adds to what it can reach"
        if self._draws:
            return "it draws random numbers in Python"
        if self._passed.has_changed():
            return "it changes a container among its arguments"
        for leaf in trees.leaves(self._result):
            if isinstance(leaf, Buffer):
                if leaf._memory.birth > self._tracer.start and (leaf._memory.references or leaf._memory.owners):
                    return "it returns an array that holds arrays, or borrows its memory"
            elif trees.value_of(leaf) is None and id(leaf) not in self._before.seen:
                return f"it returns {describe(leaf)}, which is neither an array, a number nor a container of those"
        return None

    def run_once(self) -> Any:
        """Have the effects of the plain function."""
        originals = {stand_in: leaf for leaf, stand_in in self._stand_ins.items()}
        kept = [*self._after.buffers, *self._before.logged_arrays()]
        kept += [b for holder in self._trace.effects[1] for b in self._stored_in(holder._memory)]
        unknown = [leaf for leaf in trees.leaves(self._result) if not isinstance(leaf, Buffer)]
        kept += buffers_within(unknown)
        if any(buffer._memory in self._positions for buffer in kept):
            raise RuntimeError(
                f"under `jit`, `{self._name}` cannot keep an array that it is given as an argument, not even on a tape "
                "or in a mesh: copy its values, or return it"
            )
        try:
            self._trace.run()
        finally:
            for stand_in, leaf in originals.items():
                if any(overlap(stand_in, target) for target in self._trace.effects[1]) and leaf._layout.is_writable:
                    EXECUTOR.submit(Copy(leaf, stand_in))
        for stand_in, leaf in originals.items():
            if stand_in._grad is not self._first_gradients[stand_in]:
                leaf.grad = originals.get(stand_in.grad, stand_in.grad)
        return self._passed.restore(self._result, self._original_of, self._after.seen)

    def _original_of(self, buffer: Buffer) -> Buffer:
        leaf = self._leaf_in_argument(buffer)
        return buffer if leaf is None else leaf(_Arrays(self._arguments.leaves, ()))

    def _stored_in(self, memory: Allocation) -> list[Buffer]:
        if self._tracer.is_own(memory):
            return []
        return [buffer for held in memory.references.values() for buffer in getattr(held, "buffers", [held])]

    def _leaf_in_argument(self, buffer: Buffer) -> trees.Builder | None:
        if (sharing := self._positions.get(buffer._memory)) is None:
            return None
        base = buffer if buffer in sharing else buffer._root if buffer._root in sharing else next(iter(sharing))
        position = sharing[base]
        if base is buffer:
            return lambda arrays: arrays.arguments[position]
        offset = buffer._address - base._address
        return partial(_view_of_argument, position, buffer._layout, offset, buffer.grad is not None)

    def lower(self) -> tuple[Callable[[Executable], Traced], Lowered]:
        tracer = self._tracer
        stand_ins = list(self._stand_ins.values())
        outside = tracer.references.keys() - self._positions.keys()
        guards = self._after.guards + [
            Guard("the arrays in a mesh or in structs", partial(_references, memory), tracer.references[memory], False)
            for memory in outside
            if tracer.references[memory]
        ]
        regraded = [own for own in stand_ins if own._grad is not self._first_gradients[own]]
        returned = with_gradients([*trees.arrays(self._result), *regraded])
        own = {leaf: k for k, leaf in enumerate(leaf for leaf in returned if tracer.is_own(leaf._memory))}

        def builder_of(leaf: Any) -> trees.Builder:
            if not isinstance(leaf, Buffer):
                is_mutable = isinstance(leaf, np.ndarray | Composite) and id(leaf) not in self._after.seen
                return lambda _: copy.copy(leaf) if is_mutable else leaf
            if leaf in own:
                return partial(_result, own[leaf])
            return self._leaf_in_argument(leaf) or (lambda _: leaf)

        holders = [*regraded, *(leaf for leaf in own if leaf._grad is not None)]
        complete = partial(
            Traced,
            guards=guards,
            fixed={k: leaf for k, leaf in enumerate(self._arguments.leaves) if leaf not in self._stand_ins},
            outside=outside,
            build_result=trees.builder(self._result, builder_of),
            gradients=[(builder_of(leaf), builder_of(leaf._grad), leaf._retain_grad) for leaf in holders],
            alive=(self._after.seen, self._arguments.objects),
        )
        return complete, Lowered(tracer.steps(self._trace.commands), stand_ins, list(own), tracer.is_own)


def _result(position: int, arrays: _Arrays) -> Buffer:
    return arrays.results[position]


def _references(memory: Allocation) -> tuple[bytes, ...]:
    return tuple(memory.references)
