"""What queries need that the kernel language cannot express: unchecked loads, and a choice without a branch."""

from treadle.frontend.memory import Array
from treadle.frontend.objects import Tree
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import NULL, Value, const
from treadle.library.definitions import private_intrinsic
from treadle.types.datatypes import ElementType, StoredType
from treadle.types.scalars import int64, pointer


def _load(builder: Builder, address: Value, offset: Value, dtype: StoredType) -> Tree:
    offsets, types = zip(*dtype._leaves_)
    return Tree(dtype, builder.effect(ops.LOAD, (address, NULL, offset), offsets, types))


@private_intrinsic
def peek(scope: Scope, array: Array, index: Tree, dtype: ElementType | None = None) -> Tree:
    """An element of a contiguous array, with no check of the index and no gradient. `dtype` reinterprets the array."""
    dtype = dtype or array.type.dtype
    size = array.field("shape").leaves[0]
    stride = const(int64, dtype._size_)
    offset = scope.builder.apply(ops.INDEX, array.leaves[2], index.leaves[0], size, stride, attr=ops.PROVED)
    return _load(scope.builder, array.leaves[0], offset, dtype)


@private_intrinsic
def load_record(scope: Scope, address: Tree, dtype: StoredType) -> Tree:
    return _load(scope.builder, scope.builder.cast(address.leaves[0], pointer), zero(int64), dtype)


@private_intrinsic
def either(scope: Scope, condition: Tree, a: Tree, b: Tree) -> Tree:
    """`where`, without a branch."""
    return Tree(
        a.type, [scope.builder.apply(ops.SELECT, condition.leaves[0], *pair) for pair in zip(a.leaves, b.leaves)]
    )
