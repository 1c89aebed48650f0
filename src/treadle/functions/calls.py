"""One trace of a function for `jit`: what it is valid for, and how its results are put together."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from treadle.functions import trees
from treadle.functions.executable import Executable
from treadle.functions.guards import Guard, Surroundings, first_broken
from treadle.functions.lowering import Lowered
from treadle.functions.stand_ins import fixed_among, twins_of, with_gradients
from treadle.functions.tracing import Tracer
from treadle.runtime.commands.command import Copy
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.traces import Trace
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.handles import buffers_behind_ids
from treadle.runtime.memory.regions import Allocation, overlap
from treadle.types.values import describe


class Arguments(NamedTuple):
    tree: tuple[Sequence[Any], dict[str, Any]]
    leaves: Sequence[Buffer]
    """Its arrays, and their gradients."""
    objects: Sequence[object]
    """What counts by identity."""


class Impure(NamedTuple):
    """A call that has run, but whose trace cannot stand for another."""

    result: Any
    reason: str


class Traced:
    """A trace that can stand for other calls."""

    def __init__(self, guards: list[Guard], fixed: dict[int, Buffer], outside: Collection[Allocation]) -> None:
        self.guards = guards
        self.fixed = fixed
        """The leaves that have no stand-in, by position."""
        self.outside = outside
        self.alive: object = None
        self.executable: Executable
        self.form: Any
        """The result, with a `_Leaf` for each array that is not from outside."""
        self.gradients: list[tuple[_Leaf, _Leaf | Buffer | None, bool]] = []
        """Arrays, the gradients that the function has given them, and whether those are retained."""

    def mismatch(self, leaves: Sequence[Buffer]) -> str | None:
        for position, leaf in enumerate(leaves):
            if (fixed := self.fixed.get(position)) is not None:
                is_same = leaf._memory is fixed._memory and leaf._address == fixed._address
            else:
                is_same = not (leaf._memory in self.outside or leaf._memory.references or buffers_behind_ids([leaf]))
            if not is_same:
                return "an argument that the function also reaches in another way"
        return first_broken(self.guards)

    def __call__(self, leaves: Sequence[Buffer]) -> Any:
        results = self.executable(
            [leaf for k, leaf in enumerate(leaves) if k not in self.fixed] if self.fixed else leaves
        )

        def value(leaf: Any) -> Any:
            if isinstance(leaf, _Leaf):
                return leaf.find(leaves, results)
            return copy.copy(leaf) if trees.value_of(leaf) is not None else leaf

        for holder, grad, is_retained in self.gradients:
            value(holder).grad = value(grad)
            value(holder)._retain_grad = is_retained
        return trees.map_leaves(value, self.form)


class _Leaf:
    """An array that differs from call to call: an argument, a view of one, or a result in new memory."""

    def __init__(self, position: int, is_argument: bool, view: tuple[Any, ...] = ()) -> None:
        self._position = position
        self._is_argument = is_argument
        self._view = view

    def find(self, arguments: Sequence[Buffer], results: Sequence[Buffer]) -> Buffer:
        found = (arguments if self._is_argument else results)[self._position]
        return found._view(*self._view) if self._view else found


def trace(function: Callable[..., Any], name: str, arguments: Arguments, fuses: bool) -> Traced | Impure:
    roots = {name: function} | {f"argument {k} of {name}": found for k, found in enumerate(arguments.objects)}
    reached = Surroundings(roots).memory() | {b._memory for b in buffers_behind_ids(arguments.leaves)}
    while True:
        attempt = _Attempt(function, name, arguments, roots, fixed_among(arguments.leaves, reached))
        if not (missed := attempt.missed_aliases()):
            break
        reached |= missed
    if reason := attempt.impurity():
        return Impure(attempt.run_once(), reason)
    traced, lowered = attempt.lower()
    del attempt
    pinned = lowered.pinned()
    traced.executable = Executable(lowered, pinned, fuses)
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
        self._containers: dict[int, tuple[Any, Any]] = {}
        """By the id of each that the function is given: it, and the caller's."""
        self._passed = self._copy(arguments.tree)
        self._form_before = _identity_of(self._passed)
        self._before = Surroundings(roots)
        self._tracer = Tracer()
        self._trace: Trace
        self._result, self._trace = self._tracer.run(partial(function, *self._passed[0], **self._passed[1]))
        self._after = Surroundings(roots)

    def _copy(self, node: Any) -> Any:
        if isinstance(node, Buffer):
            return self._stand_ins.get(node, node)
        if (parts := trees.children(node)) is None:
            return node
        made = trees.with_children(node, {key: self._copy(part) for key, part in parts.items()})
        self._containers[id(made)] = made, node
        return made

    def missed_aliases(self) -> set[Allocation]:
        """The memory of arguments that the function has reached in a way that no guard follows."""
        return {leaf._memory for leaf in self._stand_ins} & self._tracer.references.keys()

    def impurity(self) -> str | None:
        if changed := self._before.first_changed():
            return f"it changes `{changed}`"
        if len(self._before.guards) != len(self._after.guards):
            return "it adds to what it can reach"
        if _identity_of(self._passed) != self._form_before:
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
        memories = {stand_in._memory for stand_in in originals}
        kept = [*self._after.buffers, *self._before.logged_arrays()]
        kept += [b for holder in self._trace.effects[1] for b in self._stored_in(holder._memory)]
        unknown = [leaf for leaf in trees.leaves(self._result) if not isinstance(leaf, Buffer)]
        kept += Surroundings({"": unknown}, follows_all=True).buffers
        if any(buffer._memory in memories for buffer in kept):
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
        restored: dict[int, Any] = {}
        self._restore(self._passed, originals, restored)
        return self._restore(self._result, originals, restored)

    def _stored_in(self, memory: Allocation) -> list[Buffer]:
        if self._tracer.is_own(memory):
            return []
        return [buffer for held in memory.references.values() for buffer in getattr(held, "buffers", [held])]

    def _restore(self, node: Any, originals: dict[Buffer, Buffer], restored: dict[int, Any]) -> Any:
        """The caller's own arrays and containers in place of those that the function was given."""
        if isinstance(node, Buffer):
            leaf = self._leaf_in_argument(node)
            return node if leaf is None else leaf.find(self._arguments.leaves, ())
        if (parts := trees.children(node)) is None or id(node) in self._after.seen:
            return node
        if id(node) not in restored:
            parts = {key: self._restore(part, originals, restored) for key, part in parts.items()}
            if id(node) in self._containers and not isinstance(node, tuple):
                restored[id(node)] = self._containers[id(node)][1]
                trees.set_children(restored[id(node)], parts)
            else:
                restored[id(node)] = trees.with_children(node, parts)
        return restored[id(node)]

    def _leaf_in_argument(self, buffer: Buffer) -> _Leaf | None:
        stand_ins = [self._stand_ins.get(leaf) for leaf in self._arguments.leaves]
        sharing = {own: k for k, own in enumerate(stand_ins) if own is not None and own._memory is buffer._memory}
        if buffer in sharing:
            return _Leaf(sharing[buffer], True)
        if not sharing:
            return None
        base = buffer._root if buffer._root in sharing else next(iter(sharing))
        return _Leaf(sharing[base], True, (buffer.shape, buffer.strides, buffer._address - base._address, buffer.dtype))

    def lower(self) -> tuple[Traced, Lowered]:
        tracer = self._tracer
        stand_ins = list(self._stand_ins.values())
        outside = tracer.references.keys() - {stand_in._memory for stand_in in stand_ins}
        guards = self._after.guards + [
            Guard("the arrays in a mesh or in structs", partial(_references, memory), tracer.references[memory], False)
            for memory in outside
            if tracer.references[memory]
        ]
        fixed = {k: leaf for k, leaf in enumerate(self._arguments.leaves) if leaf not in self._stand_ins}
        traced = Traced(guards, fixed, outside)
        traced.alive = self._after.seen, self._arguments.objects
        regraded = [own for own in stand_ins if own._grad is not self._first_gradients[own]]
        returned = with_gradients([*trees.arrays(self._result), *regraded])
        own = {leaf: None for leaf in returned if tracer.is_own(leaf._memory)}
        positions = {leaf: k for k, leaf in enumerate(own)}

        def describe_leaf(leaf: Buffer | None) -> Any:
            if leaf is None:
                return None
            return _Leaf(positions[leaf], False) if leaf in positions else self._leaf_in_argument(leaf) or leaf

        holders = [*regraded, *(leaf for leaf in own if leaf._grad is not None)]
        traced.gradients = [(describe_leaf(b), describe_leaf(b._grad), b._retain_grad) for b in holders]
        traced.form = trees.map_arrays(describe_leaf, self._result)
        return traced, Lowered(tracer.steps(self._trace.commands), stand_ins, list(own), tracer.is_own)


def _references(memory: Allocation) -> tuple[bytes, ...]:
    return tuple(memory.references)


def _identity_of(tree: Any) -> object:
    found: list[Buffer] = []
    return trees.structure(tree, found, []), list(map(id, found))
