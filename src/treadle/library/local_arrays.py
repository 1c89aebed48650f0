"""Arrays that a kernel makes: in memory of the thread's own, or at an address."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.buffers import dense_array, local_array
from treadle.frontend.memory import index_value
from treadle.frontend.objects import describe, known, leaves, scalar, structure, typed
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import NULL, Value
from treadle.types.arrays import MAX_DIMENSIONS, ArrayType, array_type
from treadle.types.composites import is_composite
from treadle.types.datatypes import ElementType
from treadle.types.functions import intrinsic
from treadle.types.generics import as_type, is_element, type_name
from treadle.types.scalars import ScalarType, int64, pointer, uint64
from treadle.types.structs import array_fields


def fixedarray(dtype: Any = Any, shape: int | Sequence[int] | None = None) -> ArrayType:
    """Annotate a local array. It is an array like any other, so only the length of `shape` matters."""
    return array_type(as_type(dtype), len(shape) if isinstance(shape, Sequence) else 1)


@intrinsic
def zeros(scope: Scope, shape: Any, dtype: Any = float) -> Any:
    """Make an array of zeros that belongs to this thread. Its shape must be known at compile time."""
    element = _element_type(dtype)
    sizes = tuple(map(scalar, _extents(scope, shape)))
    blank = [zero(leaf) for _, leaf in element._leaves_]
    return local_array(scope.builder, element, known(sizes, "the shape of a local array"), lambda position: blank)


@intrinsic
def array(scope: Scope, ptr: Any, shape: Any, dtype: Any) -> Any:
    """View the memory at an address as an array. Nothing checks that the memory is there."""
    builder = scope.builder
    element = _element_type(dtype)
    address = typed(ptr, uint64)
    if structure(address) is not uint64:
        raise CompileError(f"an address is a uint64, not {describe(ptr)}")
    data, offset = _split_address(builder, address.leaves[0])
    if data is None:
        start = (builder.cast(offset, pointer), NULL, zero(int64))
    else:
        start = (data, _gradient_of(scope, data, element), builder.cast(offset, int64))
    return dense_array(builder, element, start, _extents(scope, shape))


def _split_address(builder: Builder, address: Value) -> tuple[Value | None, Value]:
    """The pointer that an address was computed from, if that can be seen, and the rest of the sum."""
    if (cast := address.made_by(ops.CAST)) and cast.operands[0].type is pointer:
        return cast.operands[0], zero(uint64)
    if step := address.made_by(ops.ADD) or address.made_by(ops.SUB):
        (first, a), (second, b) = (_split_address(builder, operand) for operand in step.operands)
        if second is None or (first is None and step.op is ops.ADD):
            return first or second, builder.apply(step.op, a, b)
    return None, address


def _gradient_of(scope: Scope, data: Value, dtype: ElementType) -> Value:
    """The gradient that goes with `data` in some variable, if its array is made of the same scalars as `dtype`."""
    for variable in scope.variables.values():
        for _, source, start in array_fields(structure(variable)):
            if variable.leaves[start] is data and _scalar_types(source.dtype) == _scalar_types(dtype):
                return leaves(variable)[start + 1]
    return NULL


def _scalar_types(dtype: ElementType) -> set[ScalarType]:
    return {leaf for _, leaf in dtype._leaves_}


def _element_type(dtype: Any) -> ElementType:
    if not is_element(element := as_type(dtype)):
        raise CompileError(f"an array cannot have elements of {type_name(dtype)}")
    return element


def _extents(scope: Scope, shape: Any) -> list[Value]:
    sizes = scope.items(shape) if isinstance(shape, tuple | list) or is_composite(structure(shape)) else [shape]
    if not 1 <= len(sizes) <= MAX_DIMENSIONS:
        raise CompileError(f"an array has 1 to {MAX_DIMENSIONS} dimensions, not {len(sizes)}")
    return list(map(index_value, sizes))
