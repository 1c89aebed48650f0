"""Local arrays, whose data and gradient lie in buffers that belong to one thread."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import CompileError, Position
from treadle.frontend.memory import Array, Element, is_array
from treadle.frontend.objects import OwnSyntax, Tree, structure
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import TRUE, Block, Value, const
from treadle.ir.expr import Expr
from treadle.types.arrays import array_type
from treadle.types.datatypes import ElementType
from treadle.types.scalars import int32, int64

MAX_LOCAL_BYTES = 64 * 1024
"""For all the local arrays of a kernel. They and their gradients lie on the stack, once for each SIMD lane."""


def local_array(
    builder: Builder, dtype: ElementType, shape: Sequence[int], element: Callable[[Value], Values]
) -> Array:
    """Make a local array. `element` gives the scalars of the element at each position, counted row by row."""
    count = math.prod(shape)
    if min(shape) < 0:
        raise CompileError(f"an array cannot have the shape {shape}")
    array = _allocated(builder, dtype, shape)

    def fill(iteration: Value) -> Values:
        position = builder.cast(iteration, int32)
        _at(builder, array, position).access(builder, ops.STORE, range(len(dtype._leaves_)), element(position))
        return [TRUE]

    builder.loop(const(int64, count), [], fill)
    return array


def local_element(builder: Builder, dtype: ElementType, name: str) -> Element:
    """Allocate one value, which is not set."""
    return Element(_allocated(builder, dtype, [1]), [zero(int32)], name)


def _allocated(builder: Builder, dtype: ElementType, shape: Sequence[int]) -> Array:
    _check_size(size := max(math.prod(shape), 1) * dtype._size_, [])
    data, grad = (builder.apply(ops.BUFFER, attr=ops.Buffer(size)) for _ in range(2))
    return dense_array(builder, dtype, (data, grad, zero(int64)), [const(int32, extent) for extent in shape])


def check_local_memory(kernel: Block) -> None:
    """Refuse a kernel whose local arrays together could overflow the stack of a worker."""
    total = 0
    for inst in kernel.walk():
        if inst.op is ops.BUFFER:
            total += inst.buffer.size
            _check_size(total // 2, [inst.where] if inst.where else [])  # Half of the buffers are gradients.


def _check_size(size: int, where: Sequence[Position]) -> None:
    if size > MAX_LOCAL_BYTES:
        fact = f"the local arrays of a kernel may take {MAX_LOCAL_BYTES:,} bytes, but here they reach {size:,}"
        raise CompileError(fact, "Pass the kernel an array with a row for each thread.", where)


def copy_if_local(builder: Builder, value: Any) -> Any:
    """A whole local array is a value, which assignment copies. Any other array is a view."""
    if isinstance(structure(value), OwnSyntax):
        return value.type.assigned(builder, value)
    if not is_array(value) or not (buffer := value.leaves[0].made_by(ops.BUFFER)):
        return value
    dtype = value.type.dtype
    extents = value.field("shape").leaves
    shape = [extent.constant for extent in extents]
    if None in shape or math.prod(shape) * dtype._size_ != buffer.buffer.size:
        return value
    if list(value.leaves) != dense_array(builder, dtype, (*value.leaves[:2], zero(int64)), extents).leaves:
        return value
    scalars = range(len(dtype._leaves_))
    return local_array(builder, dtype, shape, lambda k: _at(builder, value, k).access(builder, ops.LOAD, scalars))


def dense_array(builder: Builder, dtype: ElementType, start: Values, extents: Values) -> Array:
    """The array whose elements follow one another from `start`, which is its data, gradient and offset."""
    strides = [const(int64, dtype._size_)]
    for extent in reversed(extents[1:]):
        strides.insert(0, (Expr(builder, extent).cast(int64) * strides[0]).value)
    sizes = [builder.cast(extent, int32) for extent in extents]
    return Tree(array_type(dtype, len(extents)), [*start, *sizes, *strides])


def _at(builder: Builder, array: Array, position: Value) -> Element:
    count = const(int32, math.prod(extent.constant for extent in array.field("shape").leaves))
    return Element(dense_array(builder, array.type.dtype, array.leaves[:3], [count]), [position], "local")
