"""A tape as a Graphviz diagram. Each write makes a new node for its array, so the arrows all point forward in time."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.runtime.commands.command import Assign, Command, Fill, RecordedFunction
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.buffers import Buffer
from treadle.types.generics import type_name

Marker = tuple[int, str | None, Any]
"""The position among a tape's steps at which a scope begins, its name and its metadata. No name marks an end."""
LONGEST_REPEAT = 64


class _Step(NamedTuple):
    label: str
    tooltip: str
    reads: dict[str, Buffer]
    writes: dict[str, Buffer]


class _Group(NamedTuple):
    """A scope, or several rounds of the same steps, of which the first is drawn."""

    label: str
    rounds: list[list[_Step | _Group]]


def end_scope(markers: list[Marker], position: int, remove_if_empty: bool) -> None:
    if 2 * sum(name is None for _, name, _ in markers) == len(markers):
        raise RuntimeError("`record_scope_end` has no scope to end: call `record_scope_begin` first")
    if remove_if_empty and markers[-1][0] == position and markers[-1][1] is not None:
        markers.pop()
    else:
        markers.append((position, None, None))


def draw(
    steps: Sequence[Command],
    markers: Sequence[Marker],
    labels: Mapping[Buffer, str],
    tracked: Collection[Buffer],
    *,
    folds_repeats: bool,
    hides_readonly: bool,
    prefers_long_names: bool,
    direction: str,
) -> str:
    """Return DOT code. An array that has no label is called by the name of a parameter that it was passed to."""
    if direction not in ("LR", "RL", "TB", "BT"):
        raise ValueError(f'the direction of a graph is "LR", "RL", "TB" or "BT", not {direction!r}')
    described = list(map(_describe, steps))
    names: dict[Any, str] = {}
    for step in filter(None, described):
        for name, buffer in (*step.reads.items(), *step.writes.items()):
            if len(name) > len(names.setdefault(buffer._root, name)) and prefers_long_names:
                names[buffer._root] = name
    names.update({buffer._root: str(label) for buffer, label in labels.items()})
    written = {buffer._root for step in filter(None, described) for buffer in step.writes.values()}
    hidden = set(names) - written - {buffer._root for buffer in tracked} if hides_readonly else set()
    items = _nest(described, markers)
    diagram = _Diagram(names, hidden)
    diagram.add(_fold(items) if folds_repeats else items)
    heading = [f"rankdir={direction};", 'node [fontname="Helvetica", style=filled];']
    return "\n".join(["digraph tape {", *(f"  {line}" for line in (*heading, *diagram.nodes, *diagram.edges)), "}\n"])


def _describe(step: Command) -> _Step | None:
    if isinstance(step, Launch):
        names = [parameter.name for parameter in step.compiled.signature.arrays]
        reads, writes = ({names[k]: step.buffers[k] for k in side} for side in (step.plan.read, step.plan.written))
        where = step.compiled.where
        return _Step(step.compiled.name, f"dim={step.dim}, {where.file}:{where.line}", reads, writes)
    if isinstance(step, Fill | Assign):
        targets = {str(k or ""): target for k, target in enumerate(step.writes()) if isinstance(target, Buffer)}
        return _Step("write from Python", "constants", {}, targets) if targets else None
    buffers = {str(k): buffer for k, buffer in enumerate(step.reached)}
    if isinstance(step, RecordedFunction):
        return _Step(getattr(step.backward, "__name__", "function"), "from record_func", buffers, buffers)
    return _Step(step.name.removeprefix("a "), "", buffers, buffers) if buffers else None


def _nest(steps: Sequence[_Step | None], markers: Sequence[Marker]) -> list[_Step | _Group]:
    stack: list[list[_Step | _Group]] = [[]]
    done = 0
    for position, name, _ in markers:
        stack[-1] += filter(None, steps[done:position])
        done = position
        if name is None:
            stack.pop()
        else:
            stack.append([])
            stack[-2].append(_Group(name, [stack[-1]]))
    stack[-1] += filter(None, steps[done:])
    return stack[0]


def _fold(items: Sequence[_Step | _Group]) -> list[_Step | _Group]:
    items = [item if isinstance(item, _Step) else _Group(item.label, [_fold(item.rounds[0])]) for item in items]
    outlines = list(map(_outline, items))

    def rounds(start: int, period: int) -> int:
        count = 1
        first = outlines[start : start + period]
        while outlines[start + count * period : start + (count + 1) * period] == first:
            count += 1
        return count

    folded: list[_Step | _Group] = []
    start = 0
    while start < len(items):
        periods = range(1, min(LONGEST_REPEAT, (len(items) - start) // 2) + 1)
        repeats = [(period, count) for period in periods if (count := rounds(start, period)) > 1]
        period, count = max(repeats, key=lambda repeat: repeat[0] * repeat[1], default=(1, 1))
        parts = [list(items[at : at + period]) for at in range(start, start + count * period, period)]
        folded.append(_Group(f"repeated {count}x", parts) if count > 1 else items[start])
        start += count * period
    return folded


def _outline(item: _Step | _Group) -> Any:
    return item.label if isinstance(item, _Step) else (item.label, list(map(_outline, item.rounds[0])))


def _steps_in(items: Sequence[_Step | _Group]) -> Iterator[_Step]:
    for item in items:
        if isinstance(item, _Step):
            yield item
        else:
            for repeat in item.rounds:
                yield from _steps_in(repeat)


class _Diagram:
    def __init__(self, names: Mapping[Any, str], hidden: Collection[Any]) -> None:
        self.names = names
        self.hidden = hidden
        self.nodes: list[str] = []
        self.edges: list[str] = []
        self.latest: dict[Any, str] = {}
        """The node of each array's present content."""
        self.results: dict[tuple[int, str], str] = {}
        """The node for each write of each step."""

    def add(self, items: Sequence[_Step | _Group]) -> None:
        for item in items:
            if isinstance(item, _Step):
                self._add_step(item)
                continue
            self.nodes.append(f"subgraph cluster_{len(self.nodes)} {{ label={_quoted(item.label)}; style=rounded;")
            self.add(item.rounds[0])
            self.nodes.append("}")
            for later in item.rounds[1:]:
                for drawn, step in zip(_steps_in(item.rounds[0]), _steps_in(later)):
                    for name, buffer in step.writes.items():
                        if node := self.results.get((id(drawn), name)):
                            self.latest[buffer._root] = self.results[id(step), name] = node

    def _add_step(self, step: _Step) -> None:
        box = self._add_node(step.label, step.tooltip, "box", "lightgoldenrod1")
        for name, buffer in step.reads.items():
            if buffer._root not in self.hidden:
                source = self.latest.get(buffer._root) or self._add_array(buffer)
                self.edges.append(f"{source} -> {box} [label={_quoted(name)}];")
        for name, buffer in step.writes.items():
            if (earlier := self.latest.get(buffer._root)) and name not in step.reads:
                self.edges.append(f"{earlier} -> {box} [style=dashed];")  # Some of it may survive the write.
            self.results[id(step), name] = target = self._add_array(buffer)
            self.edges.append(f"{box} -> {target} [label={_quoted(name)}];")

    def _add_array(self, buffer: Buffer) -> str:
        whole = buffer._root
        tooltip = f"array: dtype={type_name(whole.dtype)}, shape={whole.shape}, requires_grad={whole.grad is not None}"
        colour = "palegreen" if whole.grad is not None else "gray90"
        self.latest[whole] = self._add_node(self.names[whole], tooltip, "ellipse", colour)
        return self.latest[whole]

    def _add_node(self, label: str, tooltip: str, shape: str, colour: str) -> str:
        node = f"n{len(self.nodes)}"
        looks = f"shape={shape}, fillcolor={colour}"
        self.nodes.append(f"{node} [label={_quoted(label)}, tooltip={_quoted(tooltip)}, {looks}];")
        return node


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'
