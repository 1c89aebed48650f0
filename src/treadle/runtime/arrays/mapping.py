"""`map` and the operators of arrays: a function of elements becomes a kernel, written for the types at hand."""

from __future__ import annotations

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
from treadle.runtime.arrays.base import ArrayBase
from treadle.runtime.arrays.creation import empty
from treadle.runtime.devices import DeviceLike, get_device
from treadle.runtime.kernels.closures import as_function
from treadle.runtime.kernels.compiled import compiling
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.launching import launch
from treadle.runtime.memory.shadows import holds_floats
from treadle.types.arrays import array_type
from treadle.types.composites import is_composite, scalar_of
from treadle.types.functions import BUILTINS, Definition, Function
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.values import describe, type_of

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
    arrays: list[Any] = [given for given in inputs if isinstance(given, ArrayBase)]
    if not arrays:
        raise ValueError("`map` needs at least one array among its inputs")
    shape = _common_shape([given.shape for given in arrays])
    device = arrays[0].device if device is None else get_device(device)
    function = as_function(func)
    described, results = _signature(function, tuple(_describe(given, shape) for given in inputs))
    if out is None:
        outputs, types = None, [array_type(dtype, len(shape)) for dtype in results]
    else:
        outputs = _check_outputs(out, results, shape)
        types = [given._kernel_type_ for given in outputs]
    kernel = _kernel(function, described, tuple(types))
    if return_kernel:
        return kernel
    if outputs is None:
        is_active = any(given.requires_grad for given in arrays)
        outputs = [empty(shape, dtype, device, requires_grad=is_active and holds_floats(dtype)) for dtype in results]
    launch(kernel, shape, inputs, outputs)
    return out if out is not None else outputs if outputs[1:] else outputs[0]


def operate(builtin: Function, *operands: Any, out: Any = None) -> Any:
    if any(type_of(operand) is None for operand in operands):
        return NotImplemented
    return map(builtin, *operands, out=out)


def _common_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"`map` cannot broadcast the shapes {', '.join(str(each) for each in shapes)}") from None


def _describe(given: Any, shape: tuple[int, ...]) -> _Input:
    if (dtype := type_of(given)) is None:
        raise TypeError(f"`map` takes arrays and values of kernel types, not {describe(given)}")
    if not isinstance(given, ArrayBase):
        return _Input(dtype, None, type(given) in (int, float))
    own = enumerate(given.shape, len(shape) - len(given.shape))
    return _Input(dtype, tuple(axis if extent == shape[axis] else None for axis, extent in own), False)


def _check_outputs(out: Any, results: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    outputs = list(out) if isinstance(out, list | tuple) else [out]
    if len(outputs) != len(results):
        raise TypeError(f"the function returns {len(results)} value(s), but `out` has {len(outputs)} array(s)")
    for given, dtype in zip(outputs, results):
        if not isinstance(given, ArrayBase) or given.shape != shape or type_of(given).dtype is not dtype:
            raise TypeError(f"the result is an array of {type_name(dtype)} with shape {shape}, but `out` is {given!r}")
    return outputs


@lru_cache(maxsize=_REMEMBERED)
def _signature(function: Function, inputs: tuple[_Input, ...]) -> tuple[tuple[_Input, ...], list[Any]]:
    """The inputs and the types of the results. Python's numbers take the arrays' scalar type if they must."""
    numeric = [each.element for each in inputs if each.axes and (is_scalar(each.element) or is_composite(each.element))]
    try:
        return inputs, _result_types(function, inputs)
    except CompileError:
        for scalar in dict.fromkeys(scalar_of(dtype) for dtype in numeric):
            for kinds in {"f": ("f", "fi"), "b": ()}.get(scalar.kind, ("i",)):
                adapted = tuple(
                    each._replace(type=scalar) if each.is_literal and each.type.kind in kinds else each
                    for each in inputs
                )
                try:
                    return adapted, _result_types(function, adapted)
                except CompileError:
                    continue
        raise


def _result_types(function: Function, inputs: Sequence[_Input]) -> list[Any]:
    trees = [parameter_tree("argument", each.element) for each in inputs]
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
    parameters = {f"in{k}": each.type for k, each in enumerate(inputs)} | {f"out{k}": t for k, t in enumerate(outputs)}
    arguments = [
        f"in{k}" if each.axes is None else f"in{k}[{', '.join('0' if a is None else f'i{a}' for a in each.axes)}]"
        for k, each in enumerate(inputs)
    ]
    lines = [
        f"def mapped({', '.join(parameters)}):\n",
        f"    {index} = tid()\n",
        f"    {', '.join(f'out{k}[{index}]' for k in range(len(outputs)))} = function({', '.join(arguments)})\n",
    ]
    text = "".join(lines)
    file = f"<map {hash(text) % 2**64:x}>"
    linecache.cache[file] = len(text), None, lines, file
    names: dict[str, Any] = {"__name__": __name__, "function": function, "tid": BUILTINS["tid"]}
    exec(compile(text, file, "exec", dont_inherit=True), names)
    names["mapped"].__annotations__ = parameters
    return Kernel(names["mapped"], f"map_{function.key}", enable_backward=True)
