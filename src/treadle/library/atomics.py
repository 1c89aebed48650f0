"""Atomic operations on array elements. Each acts on every scalar of the element alone, and returns what was there."""

from typing import Any

from treadle.errors import CompileError
from treadle.frontend import memory, places
from treadle.frontend.objects import Tree, describe
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.core import Op
from treadle.types.composites import scalar_of
from treadle.types.functions import intrinsic
from treadle.types.scalars import is_scalar


def _atomic(
    scope: Scope, op: Op, array: Any, args: tuple[Any, ...], named: dict[str, Any], negate: bool = False
) -> Tree:
    keywords = ("i", "j", "k", "l", "compare", "value")
    if unknown := named.keys() - keywords:
        raise CompileError(f"an atomic operation has no parameter `{unknown.pop()}`")
    args = (*args, *(named[key] for key in keywords if key in named))
    count = 2 if op is ops.COMPARE_EXCHANGE else 1
    if not memory.is_any_array(array) or len(args) != array.type.ndim + count:
        wanted = "an array, an index for each dimension and a value"
        raise CompileError(f"an atomic operation takes {wanted}, not {describe((array, *args))}")
    dtype = array.type.dtype
    component = scalar_of(dtype)
    kinds = ops.COMBINER[op].kinds if op in ops.COMBINER else ops.ANY
    if not is_scalar(component) or component.kind not in kinds or (count == 2 and not is_scalar(dtype)):
        raise CompileError(f"this atomic operation is not defined for {describe(array)}")
    values = [leaf for value in reversed(args[-count:]) for leaf in places.conformed(value, dtype).leaves]
    if negate:
        values = [scope.builder.apply(ops.NEG, value) for value in values]
    element = places.index(scope, array, args[:-count], scope.first_argument())
    return Tree(dtype, element.access(scope.builder, op, range(len(dtype._leaves_)), values))


@intrinsic
def atomic_add(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Add a value to an element: ``atomic_add(a, i, j, value)``."""
    return _atomic(scope, ops.FETCH_ADD, arr, indices_and_value, named)


@intrinsic
def atomic_sub(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Subtract a value from an element."""
    return _atomic(scope, ops.FETCH_ADD, arr, indices_and_value, named, negate=True)


@intrinsic
def atomic_min(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Lower an element to a value. Of threads that tie, the first receives the gradient."""
    return _atomic(scope, ops.FETCH_MIN, arr, indices_and_value, named)


@intrinsic
def atomic_max(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Raise an element to a value. Of threads that tie, the first receives the gradient."""
    return _atomic(scope, ops.FETCH_MAX, arr, indices_and_value, named)


@intrinsic
def atomic_and(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Clear in an element the bits that are clear in a value."""
    return _atomic(scope, ops.FETCH_AND, arr, indices_and_value, named)


@intrinsic
def atomic_or(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Set in an element the bits that are set in a value."""
    return _atomic(scope, ops.FETCH_OR, arr, indices_and_value, named)


@intrinsic
def atomic_xor(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Flip in an element the bits that are set in a value."""
    return _atomic(scope, ops.FETCH_XOR, arr, indices_and_value, named)


@intrinsic
def atomic_exch(scope: Scope, arr: Any, *indices_and_value: Any, **named: Any) -> Any:
    """Replace an element by a value."""
    return _atomic(scope, ops.EXCHANGE, arr, indices_and_value, named)


@intrinsic
def atomic_cas(scope: Scope, arr: Any, *indices_compare_and_value: Any, **named: Any) -> Any:
    """Replace a scalar element by a value if it has the bits of another: ``atomic_cas(a, i, compare, value)``."""
    return _atomic(scope, ops.COMPARE_EXCHANGE, arr, indices_compare_and_value, named)
