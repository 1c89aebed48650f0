"""Constructors that take the type of their result from their arguments."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle.errors import CompileError
from treadle.frontend.constructors import construct
from treadle.frontend.objects import Tree, describe, known, structure
from treadle.frontend.overloads import common_scalar
from treadle.frontend.scope import Scope
from treadle.types import composites, scalars
from treadle.types.composites import CompositeType, Transform, is_composite
from treadle.types.functions import intrinsic
from treadle.types.generics import as_type, type_name
from treadle.types.named import transformf
from treadle.types.scalars import ScalarType, float32, int32, is_scalar


@intrinsic
def vector(scope: Scope, *args: Any, length: Any = None, dtype: Any = None) -> Any:
    """Make a vector from its components, from one number for all of them, or of zeros."""
    if length is None:
        length = sum(len(arg.leaves) if isinstance(arg, Tree) else 1 for arg in args)
        if len(args) < 2 and not (args and is_composite(structure(args[0]))):
            raise CompileError("`vector` needs `length=` unless it is given its components")
    shape = known(length, "the length of a vector")
    return construct(scope.builder, composites.vector(shape, _element(args, dtype)), list(args), {})


@intrinsic
def matrix(scope: Scope, *args: Any, shape: Any = None, dtype: Any = None) -> Any:
    """Make a matrix from its entries, row by row, from one number for all of them, or of zeros."""
    if shape is None and len(args) == 1 and is_composite(structure(args[0])):
        shape = args[0].type._shape_
    if not isinstance(shape, tuple) or len(shape) != 2:
        raise CompileError("`matrix` needs `shape=(rows, columns)`")
    shape = known(shape, "the shape of a matrix")
    return construct(scope.builder, composites.matrix(shape, _element(args, dtype)), list(args), {})


@intrinsic
def quaternion(scope: Scope, *args: Any, dtype: Any = None, **parts: Any) -> Any:
    """Make a quaternion from `x, y, z, w`, from its parts `ijk, real`, from another `quat`, or of zeros."""
    args = (*args, *(parts.pop(name) for name in ("quat", "ijk", "real") if name in parts))
    return _with_parts(scope, composites.quaternion, args, dtype, parts)


@intrinsic
def transformation(scope: Scope, *args: Any, dtype: Any = None, **parts: Any) -> Any:
    """Make a transform from a translation `p` and a rotation `q`, or from seven numbers."""
    return _with_parts(scope, composites.transformation, args, dtype, parts)


def transform_expand(t: Iterable[float]) -> Transform:
    """Return the transform of seven numbers: the translation, and then the rotation. This is for Python only."""
    return transformf(*t)


def _with_parts(
    scope: Scope, family: Callable[[ScalarType], CompositeType], args: Sequence[Any], dtype: Any, parts: dict[str, Any]
) -> Tree:
    if args and isinstance(args[-1], type):
        *args, dtype = args
    element = _element([*args, *parts.values()], dtype, integers=float32)
    return construct(scope.builder, family(element), list(args), parts)


def _element(args: Sequence[Any], dtype: Any, integers: ScalarType = int32) -> ScalarType:
    """The scalar type of the result. `integers` is what it is when every argument is an integer literal."""
    if dtype is not None:
        if not is_scalar(scalar := as_type(dtype)):
            raise CompileError(f"`dtype` must be a scalar type, not {type_name(dtype)}")
        return scalar
    if len({leaf.type for arg in args if isinstance(arg, Tree) for leaf in arg.leaves}) > 1:
        raise CompileError(f"the arguments {describe(tuple(args))} must have one scalar type", "Or give `dtype=`.")
    if args and all(isinstance(arg, int) for arg in args):
        return scalars.bool if all(isinstance(arg, bool) for arg in args) else integers
    return common_scalar(list(args)) or float32
