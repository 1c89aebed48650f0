"""What `explain` says of a function under `jit`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from treadle.functions.executable import Executable
from treadle.functions.steps import Step
from treadle.runtime.commands.printer import show

_LONGEST_PERIOD = 64
_FEWEST_REPEATS = 3


def describe_trace(name: str, executable: Executable) -> str:
    steps = executable.steps
    fused = [step for step in steps if step.fused]
    runs = list(_runs([_kind(step) for step in steps]))
    shown = [step for start, period, _ in runs for step in steps[start : start + period]]
    lines = iter(_commands_of(show(step.command for step in shown)))
    text = [
        f"{name}: {executable.traced_count} commands traced, {executable.dropped_count} dropped as dead, "
        f"{sum(len(step.fused) for step in fused)} fused into {len(fused)}, {len(steps)} left",
        f"Temporary arrays: {executable.temporary_bytes:,} bytes",
    ]
    for start, period, count in runs:
        indent = "  " if count > 1 else ""
        text += [f"repeat {count} times, on other memory:"] if count > 1 else []
        for step in steps[start : start + period]:
            text += [indent + line for line in next(lines)]
            parts = [f"{n} x {part}" if n > 1 else part for part, n in Counter(step.fused).items()]
            text += [f"{indent}  fused: {', '.join(parts)}"] if parts else []
    return "\n".join(text)


def _kind(step: Step) -> object:
    return type(step.command), step.effects, *[region._layout for region in step.writes]


def _commands_of(listing: str) -> list[list[str]]:
    """The lines of each command. Those of its bodies are indented."""
    found: list[list[str]] = []
    for line in listing.splitlines():
        if not line.startswith(" "):
            found.append([])
        found[-1].append(line)
    return found


def _runs(kinds: Sequence[object]) -> Iterator[tuple[int, int, int]]:
    """The start, the period and the number of repeats of each run."""
    start = 0
    while start < len(kinds):
        best = 1, 1
        for period in range(1, _LONGEST_PERIOD + 1):
            end = start + period
            while end < len(kinds) and kinds[end] == kinds[end - period]:
                end += 1
            count = (end - start) // period
            if count >= _FEWEST_REPEATS and period * count > best[0] * best[1]:
                best = period, count
        yield start, *best
        start += best[0] * best[1]
