"""An operation as functions of PyTorch's autograd: itself, its gradient, and the derivatives that end there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from treadle.interop.operation import Operation, Sizes
from treadle.interop.torch_calls import Call, checked, requires_grad


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_eagerly(operation: Operation, args: Sequence[Any], launch_dims: Any, output_dims: Any) -> tuple[Any, ...]:
    args = checked(operation, args)
    return _apply(operation, operation.sizes(args, launch_dims, output_dims), *args)


def _apply(operation: Operation, sizes: Sizes, *args: Any) -> tuple[Any, ...]:
    return tuple(_Forward.apply(Call(operation, sizes, torch.is_grad_enabled() and requires_grad(args)), *args))


class _Function(torch.autograd.Function):  # type: ignore[misc]
    """Its first argument is a call, or what to do with one. It keeps the others for its derivatives."""

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        context.task, *args = inputs
        context.others = {k: given for k, given in enumerate(args) if not torch.is_tensor(given)}
        context.floats = [k for k, output in enumerate(outputs) if output.is_floating_point()]
        context.output_count = len(outputs)
        tensors = [None if k in context.others else given for k, given in enumerate(args)]
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)


class _Forward(_Function):
    @staticmethod
    def forward(call: Call, *args: Any) -> tuple[Any, ...]:
        return tuple(call.outputs(args))

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        args, wanted = _kept(context), _positions(context.needs_input_grad[1:])
        return None, *_spread(_Backward.apply(_Pull(context.task, wanted), *args, *cotangents), wanted, len(args))

    @staticmethod
    def jvp(context: Any, _: Any, *directions: Any) -> tuple[Any, ...]:
        call, floats = context.task, context.floats
        for position in _positions([direction is not None for direction in directions]):
            call.operation.check_differentiable(position)
        return _spread(_final(call.tangents, floats, _kept(context), directions), floats, context.output_count)

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], call: Call, *args: Any) -> Any:
        return _for_each_member(partial(_apply, call.operation, call.sizes), batch, axes[1:], args)


@dataclass
class _Pull:
    call: Call
    wanted: Sequence[int]

    def split(self, given: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """What belongs to the inputs, and what to the cotangents."""
        return given[: len(self.call.operation.inputs)], given[len(self.call.operation.inputs) :]


class _Backward(_Function):
    """The gradients, as a function of the inputs and, linearly, of the cotangents."""

    @staticmethod
    def forward(pull: _Pull, *given: Any) -> tuple[Any, ...]:
        return tuple(pull.call.gradients(*pull.split(given), pull.wanted))

    @staticmethod
    def backward(context: Any, *weights: Any) -> tuple[Any, ...]:
        """A Hessian is symmetric, so the weights serve as a direction for the inputs."""
        pull, call = context.task, context.task.call
        args, cotangents = pull.split(_kept(context))
        inputs, seeds = map(_positions, pull.split(context.needs_input_grad[1:]))
        directions = _spread(weights, pull.wanted, len(args))
        of_inputs = _final(call.gradient_tangents, inputs, args, cotangents, directions)
        of_seeds = _final(call.tangents, seeds, args, directions)
        return None, *_spread(of_inputs, inputs, len(args)), *_spread(of_seeds, seeds, len(cotangents))

    @staticmethod
    def jvp(context: Any, _: Any, *changes: Any) -> tuple[Any, ...]:
        pull, (directions, seeds) = context.task, context.task.split(changes)
        args, cotangents = pull.split(_kept(context))
        parts = _Backward.apply(pull, *args, *seeds)
        others = _final(pull.call.gradient_tangents, pull.wanted, args, cotangents, directions)
        return tuple(map(torch.add, parts, others)) if others else parts

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], *args: Any) -> Any:
        return _for_each_member(_Backward.apply, batch, axes, args)


class _Final(_Function):
    """A derivative that has none of its own. It must say so, or it would pass for a constant."""

    @staticmethod
    def forward(compute: Callable[..., Any], *given: Any) -> tuple[Any, ...]:
        return tuple(compute(iter(given)))

    @staticmethod
    def backward(context: Any, *derivatives: Any) -> Any:
        raise RuntimeError("an operation from `torch_function` has no third derivatives, and none of its tangents")

    jvp = backward

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], *args: Any) -> Any:
        return _for_each_member(_Final.apply, batch, axes, args)


def _final(method: Callable[..., Any], wanted: Sequence[int], *groups: Sequence[Any]) -> Sequence[Any]:
    """`method(*groups, wanted)`, or nothing if the last group, a direction, is all zeros."""
    if not wanted or all(direction is None for direction in groups[-1]):
        return ()

    def compute(given: Iterator[Any]) -> Any:
        return method(*(list(itertools.islice(given, len(group))) for group in groups), wanted)

    return tuple(_Final.apply(compute, *itertools.chain(*groups)))


def _kept(context: Any) -> list[Any]:
    return [context.others.get(k, saved) for k, saved in enumerate(context.saved_tensors)]


def _positions(flags: Sequence[bool]) -> list[int]:
    return [k for k, flag in enumerate(flags) if flag]


def _spread(values: Sequence[Any], positions: Sequence[int], length: int) -> tuple[Any, ...]:
    return tuple(map(dict(zip(positions, values)).get, range(length)))


def _for_each_member(function: Callable[..., Any], batch: Any, axes: Sequence[Any], args: Sequence[Any]) -> Any:
    members = [
        function(*(given.select(axis, k) if isinstance(axis, int) else given for given, axis in zip(args, axes)))
        for k in range(batch.batch_size)
    ]
    return tuple(map(torch.stack, zip(*members))), 0
