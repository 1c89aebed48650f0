"""One call of an operation on tensors, and its derivatives, before PyTorch knows of either."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from treadle.interop import jvp_hvp
from treadle.interop.operation import Operation, Parameter, Sizes
from treadle.interop.pullback import Pullback
from treadle.interop.torch import borrow, check_tensor, dtype_from_torch, dtype_to_torch, stream_from_torch, to_torch
from treadle.runtime.api.array import array
from treadle.runtime.api.devices import ScopedDevice
from treadle.runtime.api.streams import ScopedStream
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import paused, submit
from treadle.runtime.devices import CPU
from treadle.types.datatypes import ElementType
from treadle.types.values import coerce

Tensors = Sequence[Any]
"""One for each input, or for each output. A derivative that is zero or not wanted is None."""


@dataclass
class Call:
    """An operation with the shapes of one call."""

    operation: Operation
    sizes: Sizes
    is_recorded: bool = False
    run: Pullback | None = None
    """The tape of the forward pass. Without one, a gradient runs the operation again."""

    def new_outputs(self, args: Tensors) -> list[Any]:
        """Return a tensor of zeros for each output."""
        device = _device(self.operation, args)
        outputs = self.operation.outputs
        return [
            torch.zeros(shape, dtype=dtype_to_torch(output.scalar), device=device)
            for output, shape in zip(outputs, self.sizes.outputs)
        ]

    def outputs(self, args: Tensors) -> list[Any]:
        """Run the operation, on a tape if `is_recorded`, and return its outputs."""
        operation = self.operation
        tensors = self.new_outputs(args)
        with self._inputs(args) as inputs:
            shared = [borrow(tensor, output.dtype) for output, tensor in zip(operation.outputs, tensors)]
            # Forward mode raises at this if an input varies, since PyTorch would not carry the tangents on.
            submit(Custom(f"`{operation.name}` on tensors", None, [a for a in inputs if isinstance(a, array)], shared))
            if self.is_recorded:
                self.run = operation.record(inputs, shared, self.sizes.launch)
            results = self.run.outputs if self.run else operation.run(inputs, shared, self.sizes.launch)
            return tensors or list(map(to_torch, results))

    def gradients(self, args: Tensors, cotangents: Tensors, wanted: Sequence[int]) -> list[Any]:
        """Those of the inputs at the positions `wanted`."""
        gradients = [args[k].new_zeros(args[k].shape) for k in wanted]
        with self._inputs(args) as inputs, self._recording(inputs) as run:
            results = {k: borrow(gradient, inputs[k].dtype) for k, gradient in zip(wanted, gradients)}
            run(_present(cotangents, run.outputs), results)
        return gradients

    def tangents(self, args: Tensors, directions: Tensors, wanted: Sequence[int]) -> list[Any]:
        """Those of the outputs at the positions `wanted`, as the inputs move along `directions`."""
        with self._inputs(args) as inputs:
            found = jvp_hvp.tangents(self.operation, inputs, self.sizes, _present(directions, inputs), wanted)
            return list(map(to_torch, found))

    def gradient_tangents(
        self, args: Tensors, cotangents: Tensors, directions: Tensors, wanted: Sequence[int]
    ) -> list[Any]:
        """How `gradients` change as the inputs move along `directions`."""
        with self._inputs(args) as inputs:
            seeds = {k: _readable(seed.reshape(-1)) for k, seed in enumerate(cotangents) if seed is not None}
            found = jvp_hvp.gradient_tangents(
                self.operation, inputs, self.sizes, seeds, _present(directions, inputs), wanted
            )
            return [to_torch(found[k]).reshape(args[k].shape) for k in wanted]

    @contextmanager
    def _inputs(self, args: Tensors) -> Iterator[list[Any]]:
        """The arguments as a launch takes them, in a block whose work goes where PyTorch's would."""

        def convert(parameter: Parameter, arg: Any) -> Any:
            with self.operation.naming_errors(parameter):
                if parameter.is_array:
                    return _readable(arg, parameter.dtype)
                value = arg.tolist() if torch.is_tensor(arg) else arg
                return coerce(value, parameter.type) if hasattr(parameter.type, "_leaves_") else value

        device = _device(self.operation, args)
        inputs = list(map(convert, self.operation.inputs, args))
        scope = ScopedDevice(CPU) if device.type == "cpu" else ScopedStream(stream_from_torch(device), sync_exit=True)
        with paused(), scope:
            yield inputs

    def _recording(self, inputs: Sequence[Any]) -> AbstractContextManager[Pullback]:
        return nullcontext(self.run) if self.run else self.operation.recorded_again(inputs, self.sizes)


def checked(operation: Operation, args: Sequence[Any]) -> list[Any]:
    """Return the arguments, with their tensors contiguous, or raise if one does not fit its parameter."""
    for parameter, arg in zip(operation.inputs, args):
        if parameter.is_array:
            with operation.naming_errors(parameter):
                check_tensor(arg)
                operation.check_array(parameter, dtype_from_torch(arg.dtype), arg.shape)
                if arg.device != (first := _device(operation, args)):
                    raise TypeError(f'expected the device "{first}", as the first tensor has, but got "{arg.device}"')
        elif torch.is_grad_enabled() and requires_grad(arg):
            operation.check_differentiable(parameter.position)
    return [arg.contiguous() if parameter.is_array else arg for parameter, arg in zip(operation.inputs, args)]


def requires_grad(arg: Any) -> bool:
    """Whether an argument is, or holds, a tensor that requires a gradient."""
    if isinstance(arg, list | tuple):
        return any(map(requires_grad, arg))
    return bool(torch.is_tensor(arg) and arg.requires_grad)


def _device(operation: Operation, args: Tensors) -> Any:
    return next((args[p.position].device for p in operation.inputs if p.is_array), torch.device("cpu"))


def _readable(tensor: Any, dtype: ElementType | None = None) -> array[Any]:
    return borrow(tensor.resolve_neg().contiguous(), dtype, is_writable=False)


def _present(derivatives: Tensors, primals: Sequence[Any]) -> dict[int, array[Any]]:
    return {k: _readable(tensor, primals[k].dtype) for k, tensor in enumerate(derivatives) if tensor is not None}
