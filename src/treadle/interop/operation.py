"""A kernel, or a function that launches some, as a function from inputs to outputs, with its vector-Jacobian product.

This is all that the bridges to PyTorch and JAX have in common. It knows neither library.
"""

from __future__ import annotations

import numbers
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from treadle.interop.foreign import check_scalar, element_shape, outer_shape
from treadle.interop.pullback import Pullback
from treadle.ir import ops
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.handlers import stack
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.kernels.signatures import ArgumentError
from treadle.types.arrays import ArrayType
from treadle.types.composites import scalar_of
from treadle.types.datatypes import ElementType
from treadle.types.functions import Definition
from treadle.types.generics import as_type, is_concrete, type_name
from treadle.types.scalars import ScalarType, float32, float64, int32, int64, is_scalar
from treadle.types.structs import array_fields
from treadle.types.values import coerce, describe, to_bytes, type_of

Shape = tuple[int, ...]
Dims = int | Sequence[int] | None
OutputDims = Dims | Mapping[str, Dims]

_PLAIN = {float32: float, float64: float, int32: int, int64: int}
"""The Python types that need no conversion."""
_MOST_KNOWN = 256


class Parameter:
    """A parameter of an operation, with its declared type."""

    def __init__(self, position: int, name: str, declared: Any) -> None:
        self.position = position
        self.name = name
        self.type = declared
        self.is_array = isinstance(declared, ArrayType)
        self.dtype: ElementType = declared.dtype if self.is_array else declared
        """The type of an array's elements, or else of the value."""
        self.scalar: Any = scalar_of(self.dtype)
        self.holds_numbers = is_concrete(declared) and hasattr(declared, "_leaves_") and not any(array_fields(declared))
        self._plain: Any = _PLAIN.get(declared) if is_scalar(declared) else None

    @property
    def has_gradient(self) -> bool:
        """Whether it takes an array of floats."""
        return self.is_array and self.scalar.kind == "f"

    def pack(self, value: Any) -> bytes:
        """Return the bytes of an argument that is passed by value."""
        if type(value) is self._plain and abs(value) < 2**31:
            return struct.pack(self.type.code, value)
        if not self.holds_numbers:
            raise TypeError(f"expected numbers alone, but the parameter is declared {type_name(self.type)}")
        return to_bytes(coerce(value, self.type), self.type)


class Sizes(NamedTuple):
    """The shapes of one call: of its launch, and of its arrays with the axes of their vectors and matrices."""

    launch: Shape
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]


class Operation:
    """The parameters are the `inputs`, then the `pure_outputs`, which start as zeros. `outputs` may include inputs."""

    def __init__(
        self,
        target: Any,
        num_outputs: int,
        in_out_argnames: Sequence[str] | None,
        launch_dims: Dims = None,
        output_dims: OutputDims = None,
        block_dim: int | None = None,
    ) -> None:
        self.target = target
        self.launch_dims = launch_dims
        self.output_dims = output_dims
        self.block_dim = block_dim
        self.is_kernel = isinstance(target, Kernel)
        if block_dim is not None and (isinstance(block_dim, bool) or not isinstance(block_dim, numbers.Integral)):
            raise TypeError(f"`block_dim` must be an integer or None, but is {block_dim!r}")
        if block_dim is not None and block_dim <= 0:
            raise ValueError(f"`block_dim` must be positive, but is {block_dim}")
        if not self.is_kernel and not hasattr(target, "__code__"):
            raise TypeError(f"expected a kernel or a Python function, but got {describe(target)}")
        self.name: str = target.__name__
        definition = target.definition if self.is_kernel else Definition(target)
        types = target.types if self.is_kernel else map(as_type, definition.parameter_annotations)
        self.parameters = [Parameter(k, *named) for k, named in enumerate(zip(definition.signature.parameters, types))]
        self.defaults = {n: p.default for n, p in definition.signature.parameters.items() if p.default is not p.empty}

        in_out = list(in_out_argnames or ())
        if not len(in_out) <= num_outputs <= len(self.parameters) or (self.is_kernel and not num_outputs):
            raise ValueError(
                f"`num_outputs` counts the outputs of `{self.name}`, in-out ones too, but is {num_outputs}"
            )
        split = len(self.parameters) - num_outputs + len(in_out)
        self.inputs = self.parameters[:split]
        self.pure_outputs = self.parameters[split:]
        self.outputs = [parameter for parameter in self.inputs if parameter.name in in_out] + self.pure_outputs
        if len(self.outputs) != num_outputs:
            raise ValueError(
                f"`in_out_argnames` is {in_out}, but must name, each once, parameters of `{self.name}` that come "
                f"before its pure outputs: {[parameter.name for parameter in self.inputs]}"
            )
        for parameter in self.parameters:
            self._check_type(parameter)
        self.arrays = [parameter.position for parameter in self.inputs if parameter.is_array]
        self.values = [parameter for parameter in self.inputs if not parameter.is_array]
        self.is_traceable = all(p.holds_numbers and (self.is_kernel or is_scalar(p.scalar)) for p in self.values)
        self.trace_count = 0
        self.known: dict[Hashable, Any] = {}
        """What a bridge has decided for the shapes of earlier calls."""

    def remember(self, key: Hashable, decided: Any) -> None:
        """Add to what is `known`, in place of all the rest if that has become much."""
        if len(self.known) >= _MOST_KNOWN:
            self.known = {}
        self.known[key] = decided

    def _check_type(self, parameter: Parameter) -> None:
        label = f"the parameter `{parameter.name}` of `{self.name}`"
        if parameter.type is Any or (parameter.is_array and not is_concrete(parameter.type)):
            raise TypeError(f"{label} needs a definite type: annotate it, or choose an `overload` of the kernel")
        if (parameter.is_array or parameter in self.outputs) and not (
            parameter.is_array and is_scalar(parameter.scalar)
        ):
            raise TypeError(
                f"{label} must be an array of scalars, vectors or matrices, not {type_name(parameter.type)}"
            )

    @contextmanager
    def naming_errors(self, parameter: Parameter) -> Iterator[None]:
        """Name the argument in any complaint about it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"`{self.name}` cannot take its argument `{parameter.name}`: {error}") from None

    def bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """Return the inputs of a call in order."""
        if stack.top.is_deferred:
            fact = "PyTorch and JAX use its results at once, and a graph would not have run"
            raise RuntimeError(f"`{self.name}` cannot be captured as an operation: {fact}. Launch the kernel itself.")
        if len(args) == len(self.inputs) and not named:
            return args
        rest = [parameter.name for parameter in self.inputs[len(args) :]]
        known = {**self.defaults, **named}
        if len(args) > len(self.inputs) or not set(named) <= set(rest) <= set(known):
            input_names = ", ".join(p.name for p in self.inputs) or "none"
            output_names = ", ".join(p.name for p in self.outputs) or "none"
            received = " and ".join([f"{len(args)} arguments", *(f"`{name}`" for name in named)])
            raise ArgumentError(
                f"`{self.name}` takes {len(self.inputs)} inputs ({input_names}) "
                f"and returns its outputs ({output_names}), but was given {received}. "
                "`num_outputs` says how many parameters are outputs."
            )
        return [*args, *(known[name] for name in rest)]

    def check_array(self, parameter: Parameter, scalar: ScalarType, shape: Sequence[int]) -> None:
        """Raise unless an array of these scalars, in this shape, fits the parameter."""
        check_scalar(scalar, parameter.dtype)
        if len(outer_shape(shape, parameter.dtype)) != parameter.type.ndim:
            wanted = ", ".join(["*"] * parameter.type.ndim + list(map(str, element_shape(parameter.dtype))))
            raise ArgumentError(f"expected the shape ({wanted}), for {parameter.type}, but got {tuple(shape)}")

    def check_differentiable(self, position: int) -> None:
        """Raise if the input at `position` is passed by value, and so has no gradient."""
        if not self.inputs[position].is_array:
            raise ArgumentError(
                f"`{self.name}` has no gradient for `{self.inputs[position].name}`, which is passed by value: "
                "make it an array of one element, or a constant"
            )

    def sizes(self, args: Sequence[Any], launch_dims: Dims = None, output_dims: OutputDims = None) -> Sizes:
        """What is not given, here or when the operation was made, follows the launch or the first array."""
        launch_dims = self.launch_dims if launch_dims is None else launch_dims
        output_dims = self.output_dims if output_dims is None else output_dims
        first = next((outer_shape(args[p.position].shape, p.dtype) for p in self.inputs if p.is_array), None)
        grid = self._default_grid(first, args) if launch_dims is None else _as_shape(launch_dims, "launch_dims")
        if grid is None and self.is_kernel:
            raise ValueError(f"`{self.name}` has no array among its inputs, and so needs `launch_dims`")
        if not isinstance(output_dims, Mapping):
            output_dims = {parameter.name: output_dims for parameter in self.pure_outputs}
        if unknown := output_dims.keys() - {parameter.name for parameter in self.outputs}:
            raise ValueError(f"`output_dims` names {sorted(unknown)}, which are not outputs of `{self.name}`")

        def shape_of(output: Parameter) -> Shape:
            if output in self.inputs:
                return (*outer_shape(args[output.position].shape, output.dtype), *element_shape(output.dtype))
            ndim = output.type.ndim
            inner = element_shape(output.dtype)
            requested = output_dims.get(output.name)
            defaults = [first, grid] if launch_dims is None else [grid, first]
            candidates = defaults if requested is None else [_as_shape(requested, "output_dims")]
            for shape in candidates:
                if shape is not None and len(shape) >= ndim and shape[ndim:] in ((), inner):
                    return (*shape[:ndim], *inner)
            raise ValueError(
                f"the output `{output.name}` of `{self.name}` has {ndim} dimension(s), "
                f"but its shape is taken to be {grid if requested is None else requested}: give it in `output_dims`"
            )

        inputs = tuple(tuple(args[k].shape) for k in self.arrays)
        return Sizes(grid or (), inputs, tuple(map(shape_of, self.outputs)))

    def _default_grid(self, first: Shape | None, args: Sequence[Any]) -> Shape | None:
        """The first array's leading axes, as many as `tid()` has: along any other, threads would repeat their work."""
        if first is None or not self.is_kernel:
            return first
        types = [p.type if is_concrete(p.type) else _type_of_value(args[p.position]) for p in self.parameters]
        compiled = self.target.compiled(types)
        if compiled.cooperates:  # The threads of a block need no index of their own.
            return first
        ndim = 1 + max((inst.axis for inst in compiled.lowered.block.walk() if inst.op is ops.TID), default=-1)
        if ndim > len(first):
            raise ValueError(
                f"`{self.name}` takes {ndim} indices from `tid()`, but its first array has {len(first)} dimension(s): "
                "give the grid in `launch_dims`"
            )
        return first[:ndim] or (1,)

    def new_outputs(self, sizes: Sizes) -> list[array[Any]]:
        """Return an array of zeros for each output."""
        return [zeros(shape[: p.type.ndim], p.dtype) for p, shape in zip(self.outputs, sizes.outputs)]

    def run(self, inputs: Sequence[Any], outputs: Sequence[array[Any]], grid: Shape) -> list[array[Any]]:
        """Fill `outputs`, which hold zeros, and return them, or else copies of the arrays that a function returns."""
        args = [*inputs, *self.pure_outputs]
        for parameter, output in zip(self.outputs, outputs):
            if parameter in self.inputs:
                copy(output, inputs[parameter.position])
            args[parameter.position] = output
        returned = launch(self.target, grid, args, block_dim=self.block_dim) if self.is_kernel else self.target(*args)
        if self.outputs:
            if returned is not None:
                raise TypeError(f"`{self.name}` returns a value, which would be lost: it must write to its outputs")
            return list(outputs)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not all(isinstance(result, array) for result in results):
            raise TypeError(f"`{self.name}` has no outputs, and so must return arrays, not {describe(returned)}")
        return [clone(result, requires_grad=False) for result in results]

    def record(self, inputs: Sequence[Any], outputs: Sequence[array[Any]], grid: Shape) -> Pullback:
        """Do as `run` does, on a tape, and return the pullback."""
        if not self.is_kernel:
            for parameter, arg in zip([*self.inputs, *self.outputs], [*inputs, *outputs]):
                if parameter.has_gradient:  # A function may look for one, as `Tape.record_func` does.
                    arg.requires_grad = True
        return Pullback(inputs, lambda: self.run(inputs, outputs, grid))

    @contextmanager
    def recorded_again(self, inputs: Sequence[Any], sizes: Sizes) -> Iterator[Pullback]:
        """A fresh run, for a backward pass that has no tape from the forward one."""
        run = self.record(inputs, self.new_outputs(sizes), sizes.launch)
        try:
            yield run
        finally:
            run.recording.release()  # Its write barrier must not stay on memory that the caller is about to free.


class _HashableDims(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def frozen(dims: Any) -> Any:
    """Return `launch_dims` or `output_dims` in a form that can be a key. A tensor could change in place."""
    if isinstance(dims, Mapping):
        return _HashableDims({name: frozen(shape) for name, shape in dims.items()})
    if hasattr(dims, "tolist"):
        return frozen(dims.tolist())
    return tuple(map(frozen, dims)) if isinstance(dims, Sequence) and not isinstance(dims, str) else dims


def _type_of_value(arg: Any) -> Any:
    """A tensor that is passed by value stands for its number."""
    return type_of(arg) or type_of(arg.tolist() if hasattr(arg, "tolist") else arg) or float32


def _as_shape(dims: Any, name: str) -> Shape:
    """Extents that a compiler is tracing stay symbolic."""
    shape = tuple(dims) if isinstance(dims, Sequence) else (dims,)
    if not shape or not all(hasattr(extent, "__index__") and extent >= 0 for extent in shape):
        raise ValueError(f"`{name}` must be one or more integers that are not negative, but is {dims!r}")
    return tuple(extent.item() if hasattr(extent, "item") else extent for extent in shape)
