"""Programs as data. `generator` draws them, `oracle` runs them on NumPy, and `interpreter` runs them on Treadle.

A program is a tuple of operations on a fixed set of named arrays. `kernels` shows what each launch computes.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

ROWS, COLUMNS = 4, 10
GRIDS = ("a", "borrowed", "retained", "field", "u", "v")
RESULTS = ("u", "v")  # Where the results of `jvp`, `hvp` and PyTorch go.
TENSORS = ("a", "borrowed")  # What a `torch_function` is given.
POINTS = ("points", "other_points")
LOSSES = ("loss", "other_loss")
SHAPES = dict.fromkeys(GRIDS, (ROWS, COLUMNS)) | dict.fromkeys(POINTS, (3, 3)) | dict.fromkeys(LOSSES, (1,))
LONGEST_VIEW = 18
COUNTERS = 4


def numbers(seed, shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def initial_values():
    return {name: numbers(seed, shape) for seed, (name, shape) in enumerate(SHAPES.items())}


def indices(seed):
    """A table of indices that fit every view."""
    return np.random.default_rng(seed).integers(0, ROWS, LONGEST_VIEW)


@dataclass(frozen=True)
class View:
    """A slice of a row or a column, or of the flattened array if neither is given."""

    array: str
    row: int | None = None
    column: int | None = None
    start: int = 0
    stop: int = ROWS * COLUMNS
    step: int = 1

    def of(self, whole):
        if self.row is not None:
            return self.of_line(whole[self.row])
        return self.of_line(whole.flatten() if self.column is None else whole[:, self.column])

    def of_line(self, line):
        return line[self.start : self.stop][:: self.step]

    def __repr__(self):
        line = ".flat" if self.column is None else f"[:, {self.column}]"
        line = line if self.row is None else f"[{self.row}]"
        return f"{self.array}{line}[{self.start}:{self.stop}]" + ("" if self.step == 1 else f"[::{self.step}]")


class Operation:
    def __init_subclass__(cls):
        dataclass(frozen=True)(cls)


class Combine(Operation):
    a: View
    b: View
    out: View
    via: str  # "arguments", "struct", "clone", "temporary" or "unrecorded"


class Accumulate(Operation):
    source: View
    out: View


class Scatter(Operation):
    source: View
    out: View


class Iterate(Operation):
    """A launch whose loop runs as often as a counter says."""

    source: View
    out: View
    counter: int


class Advance(Operation):
    array: str
    source_row: int
    target_row: int
    shift: int


class AddToLoss(Operation):
    source: View
    loss: str


class CustomSine(Operation):
    """A launch whose gradient comes from `record_func`."""

    source: View
    out: View
    tape: int


class Copy(Operation):
    source: View
    out: View


class Fill(Operation):
    out: View
    value: float


class Assign(Operation):
    out: View
    seed: int
    via: str  # "assign", "copy" (from an array without a gradient) or "element" (the first alone)


class SetIndices(Operation):
    seed: int


class SetCounters(Operation):
    counts: tuple


class SetLink(Operation):
    """Put other arrays in the array of structs."""

    source: View
    out: View


class FollowLink(Operation):
    pass


class MovePoints(Operation):
    source: View
    points: str


class AssignPoints(Operation):
    points: str
    seed: int


class ReplacePoints(Operation):
    points: str


class SampleMesh(Operation):
    out: View


class SetExtent(Operation):
    extent: int


class RelaxField(Operation):
    source_row: int
    target_row: int


class ScaleField(Operation):
    row: int


class Record(Operation):
    tape: int
    resumes: bool
    body: tuple


class Backward(Operation):
    """With no loss and no seeded views, this starts from what the gradients hold."""

    tape: int
    loss: str | None = None
    seeded: tuple = ()
    seed: int = 0


class ZeroTape(Operation):
    tape: int


class ZeroGradients(Operation):
    pass


class Step(Operation):
    body: tuple


class Checkpoint(Operation):
    snapshots: int | None
    body: tuple  # Of steps.


class Capture(Operation):
    graph: int
    body: tuple


class Replay(Operation):
    graph: int


class If(Operation):
    counter: int
    body: tuple
    otherwise: tuple


class While(Operation):
    counter: int
    depth: int  # Each loop of a nest counts down in an element of its own.
    body: tuple


class Jvp(Operation):
    inputs: tuple
    outputs: tuple  # Names of arrays, or such as "a.grad".
    seed: int
    body: tuple


class Hvp(Operation):
    inputs: tuple
    loss: str
    seed: int
    body: tuple


class TorchFunction(Operation):
    seed: int
    body: tuple


def blocks_of(operation):
    return {name: getattr(operation, name) for name in ("body", "otherwise") if hasattr(operation, name)}


def walk(program):
    for operation in program:
        yield operation
        for block in blocks_of(operation).values():
            yield from walk(block)


def uses_mesh(program):
    return any(isinstance(each, MovePoints | AssignPoints | ReplacePoints | SampleMesh) for each in walk(program))


def listing(program, indent=""):
    lines = []
    for operation in program:
        blocks = blocks_of(operation)
        names = [field.name for field in fields(operation) if field.name not in blocks]
        arguments = ", ".join(f"{name}={getattr(operation, name)!r}" for name in names)
        lines.append(f"{indent}{type(operation).__name__}({arguments})\n")
        for name, block in blocks.items():
            if name != "body":
                lines.append(f"{indent}{name}\n")
            lines.append(listing(block, indent + "    "))
    return "".join(lines)


def shrink(program, fails):
    """Drop operations, at any depth, for as long as the program still fails."""
    while (smaller := _drop_operations(program, fails)) != program:
        program = smaller
    return program


def _drop_operations(block, fails):
    for position in reversed(range(len(block))):
        before, operation, after = block[:position], block[position], block[position + 1 :]
        if fails(before + after):
            block = before + after
        else:
            block = (*before, _drop_within(before, operation, after, fails), *after)
    return block


def _drop_within(before, operation, after, fails):
    for name, block in blocks_of(operation).items():

        def fails_with(smaller, operation=operation, name=name):
            return fails((*before, replace(operation, **{name: smaller}), *after))

        operation = replace(operation, **{name: _drop_operations(block, fails_with)})
    return operation
