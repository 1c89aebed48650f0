"""The function under test: a launch or a call, which can be run again and again from the same state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from treadle.runtime.api.arguments import convert_arguments
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.commands.handlers import paused, stack, submit
from treadle.runtime.kernels.blocks import Cooperative
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.references import reachable_buffers
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.types.structs import array_fields, arrays_in
from treadle.types.values import describe, type_of
from treadle.utils import components

Function = Kernel | Callable[..., Any]
Pair = tuple[int, int]
"""The position of an input, and that of an output."""
Mask = Sequence[tuple[str | int, str | int]]


class Variable(NamedTuple):
    """A named input or output."""

    name: str
    value: Any

    @property
    def is_differentiable(self) -> bool:
        """Whether it is an array that has floats and a gradient."""
        return isinstance(self.value, array) and self.value.requires_grad and components.count(self.value) > 0


class FunctionUnderTest:
    """A launch or a call. Arrays within struct arguments count as further inputs or outputs, after the arguments."""

    def __init__(
        self,
        function: Function,
        dim: Any,
        inputs: Sequence[Any] | None,
        outputs: Sequence[Any] | None,
        restores: bool = True,
        **launch_options: Any,
    ) -> None:
        self.function = function
        self.dim = dim
        self.name = name_of(function)
        self.launch_options = {option: value for option, value in launch_options.items() if value is not None}
        inputs = list(inputs or ())
        outputs = list(outputs or ())
        input_names, output_names = parameter_names(function, len(inputs))
        if isinstance(function, Kernel):
            if dim is None:
                raise ValueError(f"`dim` is needed to launch kernel `{self.name}`")
            compiled = function.compiled_for([*inputs, *outputs])
            args: Sequence[Any] = [*inputs, *outputs]
            count = len(args)
            if isinstance(compiled, Cooperative):
                compiled, _, args = compiled.for_launch(dim, self.launch_options.get("block_dim"), args)
            compiled, converted = convert_arguments(compiled, args, may_copy=False)
            self.args = converted[:count]
            self.inputs = _variables(input_names, self.args)
            self.outputs = _variables(output_names, self.args[len(inputs) :])
            if not outputs:
                effects = compiled.effects
                written = {compiled.signature.arrays[k].name for k in effects.positions(effects.written)}
                self.outputs = [variable for variable in self.inputs if variable.name in written]
            restores = True
        else:
            self.args = inputs
            self.inputs = _variables(input_names, inputs)
            self.outputs = _results(outputs)
        arrays = [variable.value for variable in (*self.inputs, *self.outputs) if isinstance(variable.value, array)]
        self.restore = restorer([*arrays, *reachable_buffers(arrays)] if restores else ())

    def run(self) -> list[Variable]:
        """Return the outputs, which for a Python function may be new arrays each time."""
        if isinstance(self.function, Kernel):
            launch(self.function, self.dim, self.args, **self.launch_options)
        elif (returned := self.function(*self.args)) is not None:
            self.outputs = _results(list(returned) if isinstance(returned, list | tuple) else [returned])
        return self.outputs

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Keep what happens within from the caller's tape, and put the arrays back afterwards."""
        try:
            with paused():
                yield
        finally:
            self.restore()

    def pairs(self, mask: Mask | None) -> list[Pair]:
        """The pairs that a mask selects, or else all that can be differentiated. A function must have been run."""
        if mask:
            chosen = [(self._find(a, self.inputs, "input"), self._find(b, self.outputs, "output")) for a, b in mask]
        else:
            chosen = [(i, j) for i in range(len(self.inputs)) for j in range(len(self.outputs))]
        return sorted(
            {(i, j) for i, j in chosen if self.inputs[i].is_differentiable and self.outputs[j].is_differentiable}
        )

    def _find(self, wanted: str | int, variables: Sequence[Variable], role: str) -> int:
        for position, variable in enumerate(variables):
            if wanted in (position, variable.name):
                return position
        names = ", ".join(variable.name for variable in variables) or "none"
        raise ValueError(f"the mask names the {role} {wanted!r}, but the {role}s of `{self.name}` are: {names}")


def restorer(buffers: Iterable[Buffer]) -> Callable[[], None]:
    """Return a function that gives some buffers back what they hold now."""
    if stack.top.is_deferred:
        raise RuntimeError("a graph cannot capture a Jacobian or a check of gradients, which Python computes")
    writable = [buffer for buffer in buffers if buffer._layout.is_writable]
    snapshot = Snapshot()
    for move in snapshot.saves(writable):
        submit(move)

    def restore() -> None:
        if writable:
            for move in snapshot.restores():
                submit(move)

    return restore


def name_of(function: Function) -> str:
    """The name of a kernel or a Python function, for messages."""
    if isinstance(function, Kernel):
        return function.key
    if not callable(function):
        raise TypeError(f"expected a kernel or a Python function, but got {describe(function)}")
    return str(getattr(function, "__name__", type(function).__name__))


def parameter_names(function: Function, input_count: int) -> tuple[list[str], list[str]]:
    """The names of the inputs, and those of a kernel's outputs."""
    if isinstance(function, Kernel):
        return function.names[:input_count], function.names[input_count:]
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL][:input_count]
    return names + [f"input_{position}" for position in range(len(names), input_count)], []


def _results(values: Sequence[Any]) -> list[Variable]:
    return _variables([f"output_{position}" for position in range(len(values))], values)


def _variables(names: Sequence[str], values: Sequence[Any]) -> list[Variable]:
    variables = list(map(Variable, names, values))
    for name, value in zip(names, values):
        dtype = type_of(value)
        for (path, _, _), inner in zip(array_fields(dtype), arrays_in(value, dtype)):
            if path:
                variables.append(Variable(".".join([name, *path]), inner))
    return variables
