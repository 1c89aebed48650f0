"""An operation as functions of PyTorch's autograd: itself, its gradient, and the derivatives that end there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from treadle.interop.operation import Dims, Operation, OutputDims, Sizes
from treadle.interop.torch_calls import Call, checked, requires_grad


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_eagerly(
    operation: Operation, args: Sequence[Any], launch_dims: Dims, output_dims: OutputDims
) -> tuple[Any, ...]:
    """Return the outputs of an operation, as a node of PyTorch's autograd graph."""
    args = checked(operation, args)
    return _apply(operation, operation.sizes(args, launch_dims, output_dims), *args)


def _apply(operation: Operation, sizes: Sizes, *args: Any) -> tuple[Any, ...]:
    return tuple(_Forward.apply(Call(operation, sizes, torch.is_grad_enabled() and requires_grad(args)), *args))


class _Function(torch.autograd.Function):  # type: ignore[misc]
    """Its first argument is a call, or what to do with one. It keeps the others for its derivatives."""

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        context.task, *args = inputs
        context.others = {k: arg for k, arg in enumerate(args) if not torch.is_tensor(arg)}
        context.floats = [k for k, output in enumerate(outputs) if output.is_floating_point()]
        context.output_count = len(outputs)
        tensors = [None if k in context.others else arg for k, arg in enumerate(args)]
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)


class _Forward(_Function):
    @staticmethod
    def forward(call: Call, *args: Any) -> tuple[Any, ...]:
        return tuple(call.outputs(args))

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        args = _saved_args(context)
        wanted = _positions(context.needs_input_grad[1:])
        return None, *_scatter(_Backward.apply(_Vjp(context.task, wanted), *args, *cotangents), wanted, len(args))

    @staticmethod
    def jvp(context: Any, _: Any, *directions: Any) -> tuple[Any, ...]:
        call = context.task
        floats = context.floats
        for position in _positions([direction is not None for direction in directions]):
            call.operation.check_differentiable(position)
        return _scatter(
            _terminal(call.tangents, floats, _saved_args(context), directions), floats, context.output_count
        )

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], call: Call, *args: Any) -> Any:
        return _for_each_member(partial(_apply, call.operation, call.sizes), batch, axes[1:], args)


@dataclass
class _Vjp:
    call: Call
    wanted: Sequence[int]

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """What belongs to the inputs, and what to the cotangents."""
        count = len(self.call.operation.inputs)
        return operands[:count], operands[count:]


class _Backward(_Function):
    """The gradients, as a function of the inputs and, linearly, of the cotangents."""

    @staticmethod
    def forward(vjp: _Vjp, *operands: Any) -> tuple[Any, ...]:
        return tuple(vjp.call.gradients(*vjp.split(operands), vjp.wanted))

    @staticmethod
    def backward(context: Any, *weights: Any) -> tuple[Any, ...]:
        """A Hessian is symmetric, so the weights serve as a direction for the inputs."""
        vjp = context.task
        call = context.task.call
        args, cotangents = vjp.split(_saved_args(context))
        inputs, seeds = map(_positions, vjp.split(context.needs_input_grad[1:]))
        directions = _scatter(weights, vjp.wanted, len(args))
        of_inputs = _terminal(call.gradient_tangents, inputs, args, cotangents, directions)
        of_seeds = _terminal(call.tangents, seeds, args, directions)
        return None, *_scatter(of_inputs, inputs, len(args)), *_scatter(of_seeds, seeds, len(cotangents))

    @staticmethod
    def jvp(context: Any, _: Any, *changes: Any) -> tuple[Any, ...]:
        vjp = context.task
        directions, seeds = vjp.split(changes)
        args, cotangents = vjp.split(_saved_args(context))
        parts = _Backward.apply(vjp, *args, *seeds)
        others = _terminal(vjp.call.gradient_tangents, vjp.wanted, args, cotangents, directions)
        return tuple(map(torch.add, parts, others)) if others else parts

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], *args: Any) -> Any:
        return _for_each_member(_Backward.apply, batch, axes, args)


class _Terminal(_Function):
    """A derivative that has none of its own. It must say so, or it would pass for a constant."""

    @staticmethod
    def forward(compute: Callable[..., Any], *operands: Any) -> tuple[Any, ...]:
        return tuple(compute(iter(operands)))

    @staticmethod
    def backward(context: Any, *derivatives: Any) -> Any:
        raise RuntimeError("an operation from `torch_function` has no third derivatives, and none of its tangents")

    jvp = backward

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], *args: Any) -> Any:
        return _for_each_member(_Terminal.apply, batch, axes, args)


def _terminal(method: Callable[..., Any], wanted: Sequence[int], *groups: Sequence[Any]) -> Sequence[Any]:
    """`method(*groups, wanted)`, or nothing if the last group, a direction, is all zeros."""
    if not wanted or all(direction is None for direction in groups[-1]):
        return ()

    def compute(operands: Iterator[Any]) -> Any:
        return method(*(list(itertools.islice(operands, len(group))) for group in groups), wanted)

    return tuple(_Terminal.apply(compute, *itertools.chain(*groups)))


def _saved_args(context: Any) -> list[Any]:
    return [context.others.get(k, saved) for k, saved in enumerate(context.saved_tensors)]


def _positions(flags: Sequence[bool]) -> list[int]:
    return [k for k, flag in enumerate(flags) if flag]


def _scatter(values: Sequence[Any], positions: Sequence[int], length: int) -> tuple[Any, ...]:
    return tuple(map(dict(zip(positions, values)).get, range(length)))


def _for_each_member(function: Callable[..., Any], batch: Any, axes: Sequence[Any], args: Sequence[Any]) -> Any:
    members = [
        function(*(arg.select(axis, k) if isinstance(axis, int) else arg for arg, axis in zip(args, axes)))
        for k in range(batch.batch_size)
    ]
    return tuple(map(torch.stack, zip(*members))), 0
