"""An operation as a function of tensors.

Run eagerly, it keeps a tape for its backward pass. Under `torch.compile` it is a custom operator, which can keep
nothing but tensors, and so records the operation afresh to go backward.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from treadle.interop.foreign import element_shape
from treadle.interop.operation import Operation, Parameter, Sizes
from treadle.interop.recording import Recording
from treadle.interop.torch import borrow, check_tensor, dtype_from_torch, dtype_to_torch, to_torch
from treadle.runtime import recording
from treadle.types.scalars import is_scalar
from treadle.types.values import coerce

_operations: WeakValueDictionary[str, Operation] = WeakValueDictionary()
_serial_numbers = itertools.count()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def as_function(*description: Any) -> Callable[..., Any]:
    """The arguments are those of an `Operation`."""
    operation = Operation(*description)
    # PyTorch caches compiled graphs on disk, so the key must settle whatever a graph knows of the operation.
    key = f"{operation.name} {next(_serial_numbers)} {[output.scalar.__name__ for output in operation.outputs]}"
    _operations[key] = operation
    is_traceable = bool(operation.outputs) and all(is_scalar(parameter.scalar) for parameter in operation.inputs)

    def call(*args: Any, launch_dims: Any = None, output_dims: Any = None, **named: Any) -> Any:
        if is_traceable and torch.compiler.is_compiling():
            results = _trace(key, args, named, launch_dims, output_dims)
        else:
            results = _run_eagerly(operation, operation.bind(args, named), launch_dims, output_dims)
        return results[0] if len(results) == 1 else results

    call.__name__, call.__doc__ = operation.name, operation.target.__doc__
    return call


def _checked(operation: Operation, args: Sequence[Any]) -> list[Any]:
    for parameter, given in zip(operation.inputs, args):
        if parameter.is_array:
            with operation.taking(parameter):
                check_tensor(given)
                operation.check_array(parameter, dtype_from_torch(given.dtype), given.shape)
        elif torch.is_grad_enabled() and _requires_grad(given):
            operation.check_differentiable(parameter.position)
    return [given.contiguous() if parameter.is_array else given for parameter, given in zip(operation.inputs, args)]


def _requires_grad(given: Any) -> bool:
    return (
        any(map(_requires_grad, given))
        if isinstance(given, list | tuple)
        else torch.is_tensor(given) and given.requires_grad
    )


def _inputs(operation: Operation, args: Sequence[Any]) -> list[Any]:
    def convert(parameter: Parameter, given: Any) -> Any:
        with operation.taking(parameter):
            if parameter.is_array:
                return borrow(given.resolve_neg().contiguous(), parameter.dtype, is_writable=False)
            value = given.tolist() if torch.is_tensor(given) else given
            return coerce(value, parameter.type) if hasattr(parameter.type, "_leaves_") else value

    return list(map(convert, operation.inputs, args))


def _blanks(operation: Operation, shapes: Sequence[Sequence[int]]) -> list[Any]:
    return [
        torch.zeros(shape, dtype=dtype_to_torch(p.scalar), device="cpu") for p, shape in zip(operation.outputs, shapes)
    ]


def _shared(parameters: Sequence[Parameter], tensors: Sequence[Any]) -> list[Any]:
    return [borrow(tensor, parameter.dtype) for parameter, tensor in zip(parameters, tensors)]


def _run(operation: Operation, sizes: Sizes, args: Sequence[Any]) -> list[Any]:
    blanks = _blanks(operation, sizes.outputs)
    with recording.paused():
        results = operation.run(_inputs(operation, args), _shared(operation.outputs, blanks), sizes.launch)
    return blanks or list(map(to_torch, results))


# Eagerly


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(operation: Operation, args: Sequence[Any], launch_dims: Any, output_dims: Any) -> tuple[Any, ...]:
    args = _checked(operation, args)
    return _apply(operation, operation.sizes(args, launch_dims, output_dims), *args)


def _apply(operation: Operation, sizes: Sizes, *args: Any) -> tuple[Any, ...]:
    return tuple(_Forward.apply(_Call(operation, sizes, torch.is_grad_enabled() and _requires_grad(args)), *args))


@dataclass
class _Call:
    operation: Operation
    sizes: Sizes
    is_recorded: bool
    run: Recording | None = None
    """The tape of the forward pass. A call that `vmap` has split into members has none."""


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(call: _Call, *args: Any) -> tuple[Any, ...]:
        operation, sizes = call.operation, call.sizes
        if not call.is_recorded:
            return tuple(_run(operation, sizes, args))
        blanks = _blanks(operation, sizes.outputs)
        call.run = operation.record(_inputs(operation, args), _shared(operation.outputs, blanks), sizes.launch)
        return tuple(blanks or map(to_torch, call.run.outputs))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Any) -> None:
        context.call, *args = inputs
        context.others = {k: given for k, given in enumerate(args) if not torch.is_tensor(given)}
        context.save_for_backward(*(None if k in context.others else given for k, given in enumerate(args)))
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        args = [context.others.get(k, saved) for k, saved in enumerate(context.saved_tensors)]
        wanted = [k for k, is_wanted in enumerate(context.needs_input_grad[1:]) if is_wanted]
        gradients = dict(zip(wanted, _Backward.apply(context.call, frozenset(wanted), *args, *cotangents)))
        return None, *map(gradients.get, range(len(args)))

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], call: _Call, *args: Any) -> Any:
        return _for_each_member(partial(_apply, call.operation, call.sizes), batch, axes[1:], args)


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """A function of its own, or a gradient would pass for a constant and make second derivatives wrong."""

    @staticmethod
    def forward(call: _Call, wanted: frozenset[int], *given: Any) -> tuple[Any, ...]:
        count = len(call.operation.inputs)
        return tuple(_gradients(call, given[:count], given[count:], sorted(wanted)))

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        raise RuntimeError("an operation from `torch_function` has no second derivatives")

    @staticmethod
    def vmap(batch: Any, axes: Sequence[Any], *args: Any) -> Any:
        return _for_each_member(_Backward.apply, batch, axes, args)


def _for_each_member(function: Callable[..., Any], batch: Any, axes: Sequence[Any], args: Sequence[Any]) -> Any:
    members = [
        function(*(given.select(axis, k) if isinstance(axis, int) else given for given, axis in zip(args, axes)))
        for k in range(batch.batch_size)
    ]
    return tuple(map(torch.stack, zip(*members))), 0


def _gradients(call: _Call, args: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
    """The gradients of the inputs at the positions `wanted`. A cotangent may be None."""
    operation, gradients = call.operation, [args[k].new_zeros(args[k].shape) for k in wanted]
    results = dict(zip(wanted, _shared([operation.inputs[k] for k in wanted], gradients)))

    def seeds(outputs: Sequence[Any]) -> dict[int, Any]:
        return {k: _seed(seed, outputs[k].dtype) for k, seed in enumerate(cotangents) if seed is not None}

    if call.run is not None:
        call.run.pull_back(seeds(call.run.outputs), results)
    else:
        with operation.recorded_again(_inputs(operation, args), call.sizes) as run:
            run.pull_back(seeds(run.outputs), results)
    return gradients


def _seed(cotangent: Any, dtype: Any) -> Any:
    return borrow(cotangent.resolve_neg().contiguous(), dtype, is_writable=False)


# Under `torch.compile`. The operators take the shapes of all the outputs in one list.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _trace(key: str, args: Sequence[Any], named: Any, launch_dims: Any, output_dims: Any) -> tuple[Any, ...]:
    operation = _operations[key]
    args = _checked(operation, operation.bind(args, named))
    sizes = operation.sizes(args, launch_dims, output_dims)
    tensors = [given if p.is_array else _as_tensor(given).detach() for p, given in zip(operation.inputs, args)]
    return tuple(_forward(key, tensors, list(sizes.launch), [extent for shape in sizes.outputs for extent in shape]))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return torch.stack(list(map(_as_tensor, value)))
    dtype = torch.float64 if isinstance(value, float | torch.SymFloat) else torch.int64
    return value if torch.is_tensor(value) else torch.scalar_tensor(value, dtype=dtype, device="cpu")


def _sizes(operation: Operation, grid: Sequence[int], extents: Sequence[int]) -> Sizes:
    remaining = iter(extents)
    ranks = [output.type.ndim + len(element_shape(output.dtype)) for output in operation.outputs]
    return Sizes(tuple(grid), tuple(tuple(itertools.islice(remaining, rank)) for rank in ranks))


def _run_forward(key: str, args: Sequence[Any], grid: Sequence[int], extents: Sequence[int]) -> list[Any]:
    return _run(operation := _operations[key], _sizes(operation, grid, extents), args)


def _describe_forward(key: str, args: Sequence[Any], grid: Sequence[int], extents: Sequence[int]) -> list[Any]:
    return _blanks(operation := _operations[key], _sizes(operation, grid, extents).outputs)


def _run_backward(
    key: str, args: Sequence[Any], grid: Sequence[int], extents: Sequence[int], cotangents: Any, wanted: Sequence[int]
) -> list[Any]:
    operation, remaining = _operations[key], iter(cotangents)
    seeds = [next(remaining) if output.has_gradient else None for output in operation.outputs]
    return _gradients(_Call(operation, _sizes(operation, grid, extents), is_recorded=False), args, seeds, wanted)


def _describe_backward(
    key: str, args: Sequence[Any], grid: Any, extents: Any, cotangents: Any, wanted: Any
) -> list[Any]:
    return [args[k].new_zeros(args[k].shape) for k in wanted]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.key, args, ctx.grid, ctx.extents = inputs
    ctx.wanted = [k for k, given in enumerate(args) if given.requires_grad]
    ctx.save_for_backward(*args)


def _pull_back(context: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    args, outputs = list(context.saved_tensors), _operations[context.key].outputs
    seeds = [cotangent for output, cotangent in zip(outputs, cotangents) if output.has_gradient]
    gradients = dict(
        zip(context.wanted, _backward(context.key, args, context.grid, context.extents, seeds, context.wanted))
    )
    return None, list(map(gradients.get, range(len(args)))), None, None


_SHARED_PARAMETERS = "str key, Tensor[] args, SymInt[] grid, SymInt[] extents"
_forward = torch.library.custom_op(
    "treadle::forward", _run_forward, mutates_args=(), schema=f"({_SHARED_PARAMETERS}) -> Tensor[]"
)
_backward = torch.library.custom_op(
    "treadle::backward",
    _run_backward,
    mutates_args=(),
    schema=f"({_SHARED_PARAMETERS}, Tensor[] cotangents, int[] wanted) -> Tensor[]",
)
_forward.register_fake(_describe_forward)
_backward.register_fake(_describe_backward)
_forward.register_autograd(_pull_back, setup_context=_keep)
