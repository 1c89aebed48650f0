"""One call of an operation on tensors, and its derivatives, before PyTorch knows of either."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from treadle.interop import products
from treadle.interop.operation import Operation, Parameter, Sizes
from treadle.interop.recording import Recording
from treadle.interop.torch import borrow, check_tensor, dtype_from_torch, dtype_to_torch, stream_from_torch, to_torch
from treadle.runtime import recording
from treadle.runtime.devices import CPU, ScopedDevice
from treadle.runtime.streams import ScopedStream
from treadle.types.values import coerce

Tensors = Sequence[Any]
"""One for each input, or for each output. A derivative that is zero or not wanted is None."""


@dataclass
class Call:
    operation: Operation
    sizes: Sizes
    is_recorded: bool = False
    run: Recording | None = None
    """The tape of the forward pass. Without one, a gradient runs the operation again."""

    def blanks(self, args: Tensors) -> list[Any]:
        device, outputs = _device(self.operation, args), self.operation.outputs
        return [
            torch.zeros(shape, dtype=dtype_to_torch(output.scalar), device=device)
            for output, shape in zip(outputs, self.sizes.outputs)
        ]

    def outputs(self, args: Tensors) -> list[Any]:
        operation, blanks = self.operation, self.blanks(args)
        with self._inputs(args) as inputs:
            shared = [borrow(blank, output.dtype) for output, blank in zip(operation.outputs, blanks)]
            if self.is_recorded:
                self.run = operation.record(inputs, shared, self.sizes.launch)
            results = self.run.outputs if self.run else operation.run(inputs, shared, self.sizes.launch)
            return blanks or list(map(to_torch, results))

    def gradients(self, args: Tensors, cotangents: Tensors, wanted: Sequence[int]) -> list[Any]:
        """Those of the inputs at the positions `wanted`."""
        gradients = [args[k].new_zeros(args[k].shape) for k in wanted]
        with self._inputs(args) as inputs, self._recording(inputs) as run:
            results = {k: borrow(gradient, inputs[k].dtype) for k, gradient in zip(wanted, gradients)}
            run.pull_back(_present(cotangents, run.outputs), results)
        return gradients

    def tangents(self, args: Tensors, directions: Tensors, wanted: Sequence[int]) -> list[Any]:
        """Those of the outputs at the positions `wanted`, as the inputs move along `directions`."""
        with self._inputs(args) as inputs:
            return list(
                map(
                    to_torch,
                    products.tangents(self.operation, inputs, self.sizes, _present(directions, inputs), wanted),
                )
            )

    def gradient_tangents(
        self, args: Tensors, cotangents: Tensors, directions: Tensors, wanted: Sequence[int]
    ) -> list[Any]:
        """How `gradients` change as the inputs move along `directions`."""
        with self._inputs(args) as inputs:
            seeds = {k: _readable(seed.reshape(-1)) for k, seed in enumerate(cotangents) if seed is not None}
            found = products.gradient_tangents(
                self.operation, inputs, self.sizes, seeds, _present(directions, inputs), wanted
            )
            return [to_torch(found[k]).reshape(args[k].shape) for k in wanted]

    @contextmanager
    def _inputs(self, args: Tensors) -> Iterator[list[Any]]:
        """The arguments as a launch takes them, in a block whose work goes where PyTorch's would."""

        def convert(parameter: Parameter, given: Any) -> Any:
            with self.operation.taking(parameter):
                if parameter.is_array:
                    return _readable(given, parameter.dtype)
                value = given.tolist() if torch.is_tensor(given) else given
                return coerce(value, parameter.type) if hasattr(parameter.type, "_leaves_") else value

        device, inputs = _device(self.operation, args), list(map(convert, self.operation.inputs, args))
        place = ScopedDevice(CPU) if device.type == "cpu" else ScopedStream(stream_from_torch(device), sync_exit=True)
        with recording.paused(), place:
            yield inputs

    def _recording(self, inputs: Sequence[Any]) -> Any:
        return nullcontext(self.run) if self.run else self.operation.recorded_again(inputs, self.sizes)


def checked(operation: Operation, args: Sequence[Any]) -> list[Any]:
    for parameter, given in zip(operation.inputs, args):
        if parameter.is_array:
            with operation.taking(parameter):
                check_tensor(given)
                operation.check_array(parameter, dtype_from_torch(given.dtype), given.shape)
                if given.device != (first := _device(operation, args)):
                    raise TypeError(f'expected the device "{first}", as the first tensor has, but got "{given.device}"')
        elif torch.is_grad_enabled() and requires_grad(given):
            operation.check_differentiable(parameter.position)
    return [given.contiguous() if parameter.is_array else given for parameter, given in zip(operation.inputs, args)]


def requires_grad(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(map(requires_grad, given))
    return bool(torch.is_tensor(given) and given.requires_grad)


def _device(operation: Operation, args: Tensors) -> Any:
    return next((args[p.position].device for p in operation.inputs if p.is_array), torch.device("cpu"))


def _readable(tensor: Any, dtype: Any = None) -> Any:
    return borrow(tensor.resolve_neg().contiguous(), dtype, is_writable=False)


def _present(derivatives: Tensors, primals: Sequence[Any]) -> dict[int, Any]:
    return {k: _readable(each, primals[k].dtype) for k, each in enumerate(derivatives) if each is not None}
