"""`map` and the operators of arrays: a function of elements becomes a kernel, written for the types at hand."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import CompileError
from treadle.frontend.calls import call
from treadle.frontend.functions import FunctionScope, parameter_tree
from treadle.frontend.objects import Tree, typed
from treadle.frontend.scope import Compilation
from treadle.ir.builder import Builder
from treadle.runtime.api.launchers import launch_checked
from treadle.runtime.api.transfers import clone, data_of
from treadle.runtime.devices.device import Device, DeviceLike, get_device
from treadle.runtime.kernels.closures import as_function
from treadle.runtime.kernels.compiling import compiling
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer, IndexedBuffer
from treadle.runtime.memory.layout import holds_floats, layout_of
from treadle.runtime.memory.regions import overlap
from treadle.types.arrays import array_type
from treadle.types.composites import is_composite, scalar_of
from treadle.types.functions import BUILTINS, Definition, Function
from treadle.types.generics import type_name
from treadle.types.scalars import float32, float64, is_scalar
from treadle.types.structs import is_struct
from treadle.types.values import coerce, describe, type_of

_REMEMBERED = 512


class _Input(NamedTuple):
    type: Any
    """The type of the kernel's parameter."""
    axes: tuple[int | None, ...] | None
    """For an array, the axis of the result that each of its own follows, or None where it is repeated."""
    is_literal: bool

    @property
    def element(self) -> Any:
        return self.type if self.axes is None else self.type.dtype


def map(
    func: Callable[..., Any],
    *inputs: Any,
    out: Any = None,
    return_kernel: bool = False,
    block_dim: int | None = None,
    device: DeviceLike = None,
) -> Any:
    """Apply a builtin, a `func`, a Python function or a lambda to each element of some arrays.

    Shapes broadcast as in NumPy, and inputs that are not arrays are passed as they are. The result is an array, or a
    list of them if the function returns several values: new ones, unless `out` gives them. A tape records the launch.
    With `return_kernel`, nothing runs, and the kernel is returned. It takes the inputs and then the outputs.
    """
    mapping = _mapping(as_function(func), inputs, out)
    space = None if device is None else get_device(device)
    return mapping.kernel if return_kernel else mapping.run(inputs, out, space)


def operate(builtin: Function, operands: tuple[Any, ...], out: Any = None) -> Any:
    try:
        mapping = _mapping(builtin, operands, out)
    except TypeError:
        if any(type_of(operand) is None for operand in operands):
            return NotImplemented
        raise
    return mapping.run(operands, out)


def _mapping(function: Function, inputs: Sequence[Any], out: Any) -> _Mapping:
    operands = inputs if out is None else (*inputs, *_listed(out))
    key: list[Any] = [function, len(inputs), out is None]
    for operand in operands:
        if isinstance(operand, Buffer):
            key.append(operand._layout)
        else:
            key.append((type_of(operand), operand.shape) if isinstance(operand, IndexedBuffer) else type(operand))
    if (mapping := _mappings.get(tuple(key))) is None:
        if len(_mappings) >= _REMEMBERED:
            _mappings.clear()
        mapping = _mappings[tuple(key)] = _Mapping(function, inputs, out)
    return mapping


class _Mapping:
    """All that follows from a function, and from the types and the layouts of its operands."""

    def __init__(self, function: Function, inputs: Sequence[Any], out: Any) -> None:
        self.arrays = [k for k, operand in enumerate(inputs) if isinstance(operand, Buffer | IndexedBuffer)]
        if not self.arrays:
            raise ValueError("`map` needs at least one array among its inputs")
        self.shape = shape = _common_shape([inputs[k].shape for k in self.arrays])
        described, results = _signature(function, tuple(_describe(operand, shape) for operand in inputs))
        self.results = [(layout_of(dtype, shape), holds_floats(dtype), not is_struct(dtype)) for dtype in results]
        """The layout of each, whether it can have a gradient, and whether the kernel sets all of its bytes."""
        if out is None:
            types = [array_type(dtype, len(shape)) for dtype in results]
        else:
            types = [operand._kernel_type_ for operand in _check_outputs(out, results, shape)]
        self.kernel = _kernel(function, described, tuple(types))
        self.conversions = [
            (k, spec.type)
            for k, spec in enumerate(described)
            if spec.axes is None and not (type(inputs[k]) is float and spec.type in (float32, float64))
        ]

    def run(self, inputs: Sequence[Any], out: Any, device: Device | None = None) -> Any:
        args = list(inputs)
        for k, dtype in self.conversions:
            args[k] = coerce(args[k], dtype)
        if out is None:
            first = data_of(inputs[self.arrays[0]])
            space = device or first._memory.device
            is_active = False
            for k in self.arrays:
                is_active = is_active or inputs[k].grad is not None
            for layout, is_real, is_filled in self.results:
                args.append(first._blank(layout, space, is_active and is_real, is_filled))
            out = args[len(inputs) :] if self.results[1:] else args[-1]
        else:
            for output in _listed(out):
                for k in self.arrays:
                    args[k] = _read_before(args[k], output)
                args.append(output)
        launch_checked(self.kernel, self.shape, tuple(args), len(inputs))
        return out


_mappings: dict[tuple[Any, ...], _Mapping] = {}


def _listed(out: Any) -> Sequence[Any]:
    return out if isinstance(out, (list, tuple)) else (out,)


def _read_before(operand: Any, output: Any) -> Any:
    """As in NumPy, all inputs are read before any output is written. A thread may overwrite its own element."""
    source, target = data_of(operand), data_of(output)
    if not overlap(source, target):
        return operand
    are_plain = source is operand and target is output
    is_same = are_plain and source._address == target._address and source._layout is target._layout
    if is_same and not target._layout.overlaps_itself:
        return operand
    copy = clone(source)
    return copy if source is operand else copy._indexed(operand.indices)


def _common_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"`map` cannot broadcast the shapes {', '.join(str(each) for each in shapes)}") from None


def _describe(operand: Any, shape: tuple[int, ...]) -> _Input:
    if (dtype := type_of(operand)) is None:
        raise TypeError(f"`map` takes arrays and values of kernel types, not {describe(operand)}")
    if not isinstance(operand, Buffer | IndexedBuffer):
        return _Input(dtype, None, isinstance(operand, int | float | np.number) and not isinstance(operand, bool))
    own = enumerate(operand.shape, len(shape) - len(operand.shape))
    return _Input(dtype, tuple(axis if extent == shape[axis] else None for axis, extent in own), False)


def _check_outputs(out: Any, results: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    outputs = list(_listed(out))
    if len(outputs) != len(results):
        raise TypeError(f"the function returns {len(results)} value(s), but `out` has {len(outputs)} array(s)")
    for operand, dtype in zip(outputs, results):
        if (
            not isinstance(operand, Buffer | IndexedBuffer)
            or operand.shape != shape
            or type_of(operand).dtype is not dtype
        ):
            raise TypeError(
                f"the result is an array of {type_name(dtype)} with shape {shape}, but `out` is {operand!r}"
            )
    return outputs


@lru_cache(maxsize=_REMEMBERED)
def _signature(function: Function, inputs: tuple[_Input, ...]) -> tuple[tuple[_Input, ...], list[Any]]:
    """The inputs and the types of the results. Python's numbers take the arrays' scalar type if they must."""
    numeric = [spec.element for spec in inputs if spec.axes and (is_scalar(spec.element) or is_composite(spec.element))]
    try:
        return inputs, _result_types(function, inputs)
    except CompileError:
        for scalar in dict.fromkeys(scalar_of(dtype) for dtype in numeric):
            for kinds in {"f": ("f", "fi"), "b": ()}.get(scalar.kind, ("i",)):
                adapted = tuple(
                    spec._replace(type=scalar) if spec.is_literal and spec.type.kind in kinds else spec
                    for spec in inputs
                )
                try:
                    return adapted, _result_types(function, adapted)
                except CompileError:
                    continue
        raise


def _result_types(function: Function, inputs: Sequence[_Input]) -> list[Any]:
    trees = [parameter_tree("argument", spec.element) for spec in inputs]
    with compiling():
        builder = Builder([leaf for tree in trees for leaf in tree.leaves])
        scope = FunctionScope(Compilation(False), Definition(map, is_builtin=True), builder, in_rule=False)
        result = typed(call(scope, function, trees, {}))
    parts = result if isinstance(result, tuple) else (result,)
    if not parts or not all(isinstance(part, Tree) and isinstance(part.type, type) for part in parts):
        raise TypeError(f"`map` needs a function that returns values for arrays to hold, and `{function.key}` does not")
    return [part.type for part in parts]


@lru_cache(maxsize=_REMEMBERED)
def _kernel(function: Function, inputs: tuple[_Input, ...], outputs: tuple[Any, ...]) -> Kernel:
    index = ", ".join(f"i{axis}" for axis in range(outputs[0].ndim))
    parameters = {f"in{k}": spec.type for k, spec in enumerate(inputs)} | {f"out{k}": t for k, t in enumerate(outputs)}
    arguments = [
        f"in{k}" if spec.axes is None else f"in{k}[{', '.join('0' if a is None else f'i{a}' for a in spec.axes)}]"
        for k, spec in enumerate(inputs)
    ]
    lines = [
        f"def mapped({', '.join(parameters)}):\n",
        f"    {index} = tid()\n",
        f"    {', '.join(f'out{k}[{index}]' for k in range(len(outputs)))} = function({', '.join(arguments)})\n",
    ]
    text = "".join(lines)
    file = f"<map {hashlib.sha256(text.encode()).hexdigest()[:16]}>"  # The disk cache needs the same in each run.
    linecache.cache[file] = len(text), None, lines, file
    names: dict[str, Any] = {"__name__": __name__, "function": function, "tid": BUILTINS["tid"]}
    exec(compile(text, file, "exec", dont_inherit=True), names)
    names["mapped"].__annotations__ = parameters
    return Kernel(names["mapped"], f"map_{function.key}", enable_backward=True)
