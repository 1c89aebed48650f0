"""Passing a function other arrays than its caller's, in such a way that the caller sees what it does to containers."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from treadle.functions import trees
from treadle.runtime.memory.buffers import Buffer


class Substitution:
    def __init__(self, tree: Any, substitute: Callable[[Buffer], Buffer]) -> None:
        self._substitute = substitute
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        """Containers, each by the id of the other."""
        self.tree = self._copy(tree)
        """What the function gets. A container in which nothing is substituted is the caller's own."""
        self._before = _identity_of(self.tree)

    def _copy(self, node: Any) -> Any:
        if isinstance(node, Buffer):
            return self._substitute(node)
        if (parts := trees.children(node)) is None:
            return node
        if id(node) not in self._copies:
            copies = {key: self._copy(part) for key, part in parts.items()}
            is_same = all(copies[key] is part for key, part in parts.items())
            made = self._copies[id(node)] = node if is_same else trees.with_children(node, copies)
            self._originals[id(made)] = node
        return self._copies[id(node)]

    def has_changed(self) -> bool:
        return _identity_of(self.tree)[0] != self._before[0]

    def restore(self, result: Any, original_of: Callable[[Buffer], Buffer], shared: Container[int] = ()) -> Any:
        """Change the caller's containers as the function has changed its own, and return its result in the same terms.

        `shared` has the ids of containers that both know anyway.
        """
        restored: dict[int, Any] = {}

        def visit(node: Any) -> Any:
            if isinstance(node, Buffer):
                return original_of(node)
            if (parts := trees.children(node)) is None or id(node) in shared:
                return node
            if id(node) not in restored:
                parts = {key: visit(part) for key, part in parts.items()}
                if id(node) in self._originals and trees.is_mutable(node):
                    restored[id(node)] = self._originals[id(node)]
                    trees.set_children(restored[id(node)], parts)
                else:
                    restored[id(node)] = trees.with_children(node, parts)
            return restored[id(node)]

        visit(self.tree)
        return visit(result)


def _identity_of(tree: Any) -> tuple[object, object]:
    """A key, and what keeps it valid."""
    found: list[Buffer] = []
    objects: list[object] = []
    return (trees.structure(tree, found, objects), list(map(id, found))), (found, objects)
