"""What is differentiated: a launch or a call, which can be run again and again from the same state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from treadle.autograd import components
from treadle.runtime import recording
from treadle.runtime.arrays.array import array
from treadle.runtime.kernels.blocks import Cooperative
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.arguments import reachable_arrays
from treadle.runtime.launches.launching import launch
from treadle.types.structs import array_fields, arrays_in
from treadle.types.values import describe, type_of

Function = Kernel | Callable[..., Any]
Pair = tuple[int, int]
"""The position of an input, and that of an output."""
Mask = Sequence[tuple[str | int, str | int]]


class Variable(NamedTuple):
    name: str
    value: Any

    @property
    def is_differentiable(self) -> bool:
        return isinstance(self.value, array) and self.value.requires_grad and components.count(self.value) > 0


class Subject:
    """The arrays within struct arguments count as further inputs or outputs, after the arguments themselves."""

    def __init__(
        self,
        function: Function,
        dim: Any,
        inputs: Sequence[Any] | None,
        outputs: Sequence[Any] | None,
        restores: bool = True,
        **launch_options: Any,
    ) -> None:
        self.function, self.dim, self.name = function, dim, name_of(function)
        self.launch_options = {option: value for option, value in launch_options.items() if value is not None}
        inputs, outputs = list(inputs or ()), list(outputs or ())
        input_names, output_names = parameter_names(function, len(inputs))
        if isinstance(function, Kernel):
            if dim is None:
                raise ValueError(f"`dim` is needed to launch kernel `{self.name}`")
            compiled = function.compiled_for([*inputs, *outputs])
            given: Sequence[Any] = [*inputs, *outputs]
            count = len(given)
            if isinstance(compiled, Cooperative):
                compiled, _, given = compiled.for_launch(dim, self.launch_options.get("block_dim"), given)
            self.args = compiled.signature.convert(given)[:count]
            self.inputs = _variables(input_names, self.args)
            self.outputs = _variables(output_names, self.args[len(inputs) :])
            if not outputs:
                effects = compiled.effects
                written = {compiled.signature.arrays[k].name for k in effects.positions(effects.written)}
                self.outputs = [each for each in self.inputs if each.name in written]
            restores = True
        else:
            self.args, self.inputs, self.outputs = inputs, _variables(input_names, inputs), _results(outputs)
        arrays = [each.value for each in (*self.inputs, *self.outputs) if isinstance(each.value, array)]
        self.start = components.Snapshot([*arrays, *reachable_arrays(arrays)] if restores else ())

    def run(self) -> list[Variable]:
        """Return the outputs, which for a Python function may be new arrays each time."""
        if isinstance(self.function, Kernel):
            launch(self.function, self.dim, self.args, **self.launch_options)
        elif (returned := self.function(*self.args)) is not None:
            self.outputs = _results(list(returned) if isinstance(returned, list | tuple) else [returned])
        return self.outputs

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Keep what happens within from the caller's tape, and put the arrays back afterwards."""
        try:
            with recording.paused():
                yield
        finally:
            self.start.restore()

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


def name_of(function: Function) -> str:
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
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL][:input_count]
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
