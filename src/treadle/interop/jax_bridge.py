"""An operation as a function of JAX arrays. XLA calls back with its own buffers, so nothing is copied.

A traced computation can keep nothing but arrays for its backward pass, which therefore records the operation afresh.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from treadle.interop.foreign import Foreign, element_shape
from treadle.interop.jax import dtype_from_jax, dtype_to_jax
from treadle.interop.operation import Dims, Operation, OutputDims, Parameter, Shape, Sizes
from treadle.runtime.api.array import array
from treadle.runtime.api.capsules import CPU_DEVICE
from treadle.runtime.api.devices import ScopedDevice
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import OnTop
from treadle.runtime.devices import CPU
from treadle.types.scalars import is_scalar
from treadle.types.values import describe, from_bytes


class JaxFunction:
    """An operation as a compiled function of JAX arrays, with a custom vector-Jacobian product."""

    def __init__(self, operation: Operation, has_side_effect: bool) -> None:
        if not operation.outputs:
            raise ValueError(f"JAX must know the outputs of `{operation.name}`, so `num_outputs` cannot be 0")
        self.operation = operation
        self.has_side_effect = has_side_effect
        self.__name__ = operation.name
        self.__doc__ = operation.target.__doc__
        differentiable = jax.custom_vjp(self._apply, nondiff_argnums=(0,))
        differentiable.defvjp(self._apply_and_save, self._pull_back, symbolic_zeros=True)
        self._compiled = jax.jit(differentiable, static_argnums=0)

    def __call__(
        self,
        /,
        *args: Any,
        launch_dims: Dims = None,
        output_dims: OutputDims = None,
        vmap_method: str | None = None,
        **named: Any,
    ) -> Any:
        operands = list(map(self._as_operand, self.operation.inputs, self.operation.bind(args, named)))
        return self._compiled(self.operation.sizes(operands, launch_dims, output_dims), *operands)

    def _as_operand(self, parameter: Parameter, arg: Any) -> Any:
        """Other values than arrays are operands too, so that a new one needs no new compilation."""
        with self.operation.naming_errors(parameter):
            if parameter.is_array:
                if not isinstance(arg, jax.Array | np.ndarray):
                    raise TypeError(f"expected a JAX array, but got {describe(arg)}")
                operand = jnp.asarray(arg)
                self.operation.check_array(parameter, dtype_from_jax(operand.dtype), operand.shape)
                if (
                    not isinstance(operand, jax.core.Tracer)
                    and (device := next(iter(operand.devices()))).platform != "cpu"
                ):
                    raise TypeError(f'expected an array on the device "cpu", but got one on "{device}"')
                return operand
            if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arg)):
                return parameter.pack(arg)  # As bytes, which JAX does not narrow to 32 bits.
            operand = jnp.asarray(arg)
            shape = element_shape(parameter.type)
            is_float = jnp.issubdtype(operand.dtype, jnp.floating)
            if not is_scalar(parameter.scalar) or operand.shape != shape or (is_float and parameter.scalar.kind != "f"):
                raise TypeError(f"expected {parameter.type.__name__}, but got {operand.dtype} of shape {operand.shape}")
            # The second axis tells numbers from bytes.
            return operand.reshape(1, -1)

    def _apply(self, sizes: Sizes, *operands: Any) -> list[Any]:
        outputs = self.operation.outputs
        results = [jax.ShapeDtypeStruct(shape, dtype_to_jax(p.scalar)) for p, shape in zip(outputs, sizes.outputs)]
        return _call_back(partial(self._run, sizes.launch), results, operands, self.has_side_effect)

    def _apply_and_save(self, sizes: Sizes, *primals: Any) -> tuple[list[Any], Any]:
        operands = [primal.value for primal in primals]
        wanted = {
            k: None
            for k, primal in enumerate(primals)
            if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
        }
        for position in wanted:
            self.operation.check_differentiable(position)
        return self._apply(sizes, *operands), (operands, wanted)

    def _pull_back(self, sizes: Sizes, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        operands, wanted = residuals
        seeds = {
            k: cotangent
            for k, (output, cotangent) in enumerate(zip(self.operation.outputs, cotangents))
            if output.has_gradient and not isinstance(cotangent, SymbolicZero)
        }
        results = [jax.ShapeDtypeStruct(operands[k].shape, operands[k].dtype) for k in wanted]
        run = partial(self._run_backward, sizes, list(wanted), list(seeds))
        gradients = dict(zip(wanted, _call_back(run, results, [*operands, *seeds.values()])))
        return tuple(map(gradients.get, range(len(operands))))

    # These run when XLA calls back, on NumPy's views of its buffers.

    def _run(self, grid: Shape, results: Sequence[Any], operands: Sequence[Any]) -> None:
        operation = self.operation
        operation.run(self._inputs(operands), list(map(_shared, operation.outputs, results)), grid)

    def _run_backward(
        self, sizes: Sizes, wanted: list[int], seeded: list[int], results: Sequence[Any], operands: Sequence[Any]
    ) -> None:
        operation = self.operation
        cotangents = operands[len(operation.inputs) :]
        seeds = {k: _shared(operation.outputs[k], seed, is_writable=False) for k, seed in zip(seeded, cotangents)}
        gradients = {k: _shared(operation.inputs[k], result) for k, result in zip(wanted, results)}
        with operation.recorded_again(self._inputs(operands), sizes) as run:
            run(seeds, gradients)

    def _inputs(self, operands: Sequence[Any]) -> list[Any]:
        def read(parameter: Parameter, host: NDArray[Any]) -> Any:
            if parameter.is_array:
                return _shared(parameter, host, is_writable=False)
            packed = host if host.ndim == 1 else host.astype(dtype_to_jax(parameter.scalar).dtype)
            return from_bytes(parameter.type, packed.tobytes())

        return list(map(read, self.operation.inputs, operands))


def _shared(parameter: Parameter, host: NDArray[Any], is_writable: bool = True) -> array[Any]:
    # XLA frees its buffers when it likes, so none of them may pass for an owner.
    return Foreign.of(host, parameter.scalar)._replace(owner=None).as_array(parameter.dtype, is_writable)


def _call_back(
    run: Callable[..., None], results: list[Any], operands: Sequence[Any], has_side_effect: bool = False
) -> list[Any]:
    """Have `run(results, operands)` fill the results, which start as zeros, for each member of any batch."""
    ranks = [value.ndim for value in (*results, *operands)]

    def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        if outputs[0].__dlpack_device__()[0] != CPU_DEVICE[0]:
            raise TypeError('a kernel as an operation of JAX runs only on the device "cpu"')
        buffers = [np.asarray(buffer) for buffer in (*outputs, *inputs)]
        for output in buffers[: len(outputs)]:
            output[...] = 0
        # XLA may call back in the caller's thread, whose handlers must not keep its buffers.
        with OnTop(EXECUTOR), ScopedDevice(CPU):
            for members in _members(buffers, buffers[0].ndim - ranks[0]):
                run(members[: len(outputs)], members[len(outputs) :])

    return list(
        buffer_callback(callback, results, has_side_effect=has_side_effect, vmap_method="expand_dims")(*operands)
    )


def _members(buffers: list[Any], depth: int) -> Iterator[list[Any]]:
    """Each `vmap` adds a leading axis, whose size is 1 for an operand that the whole batch shares."""
    for index in np.ndindex(buffers[0].shape[:depth]):
        yield [buffer[(*(k % size for k, size in zip(index, buffer.shape)), ...)] for buffer in buffers]
