"""The builtins that the kernel language cannot express. Each runs at compile time, and emits IR through `scope`."""

import ast
import builtins
from typing import Any

from treadle.errors import CompileError
from treadle.frontend import operators
from treadle.frontend.calls import COMPILE_TIME, GradientOf
from treadle.frontend.constructors import reinterpreted
from treadle.frontend.loops import trip_limit
from treadle.frontend.memory import ARRAY_TYPES, Array, array_attribute, index_value
from treadle.frontend.objects import (
    NeedsBlocks,
    Range,
    ThreadIndex,
    Tree,
    describe,
    leaves,
    rebuild,
    scalar,
    structure,
    typed,
)
from treadle.frontend.overloads import NoOverload
from treadle.frontend.scope import Scope
from treadle.ir import matmul, ops
from treadle.ir.core import Op, const
from treadle.ir.expr import Expr
from treadle.library.definitions import private_intrinsic
from treadle.types import composites
from treadle.types.composites import CompositeType, is_composite, scalar_of
from treadle.types.datatypes import NumericType
from treadle.types.functions import Function, intrinsic
from treadle.types.generics import as_type, is_concrete, type_name
from treadle.types.scalars import int32
from treadle.types.structs import array_fields

vector_type, matrix_type = composites.vector, composites.matrix
quaternion_type, transform_type = composites.quaternion, composites.transformation
COMPILE_TIME.update({vector_type, matrix_type, quaternion_type, transform_type})


@intrinsic
def tid(scope: Scope) -> Any:
    """Return the index of this thread. It unpacks into one index for each dimension: ``i, j = tid()``."""
    return ThreadIndex(int32, [scope.builder.apply(ops.TID, attr=0)])


@intrinsic
def thread_indices(scope: Scope, array: Array) -> Any:
    """Return this thread's index along as many axes as an array has, as a tuple."""
    return tuple(scalar(scope.builder.apply(ops.TID, attr=axis)) for axis in builtins.range(array.type.ndim))


@intrinsic
def wait_for_block(scope: Scope) -> None:
    """Wait until every thread of the block has got here."""
    if scope.compilation.block_dim is None:
        raise NeedsBlocks("a barrier needs a launch in blocks")
    scope.builder.forget_memory()
    scope.builder.append(ops.BARRIER, (), ())


@intrinsic
def static(scope: Scope, expression: Any) -> Any:
    """Evaluate a Python expression at compile time: where the kernel is defined, unless it needs a local variable."""
    return expression


static.in_python = lambda expression: expression


@intrinsic
def grad(scope: Scope, function: Function) -> Any:
    """Return a function that gives the gradient of a scalar `function` with respect to each argument."""
    if not isinstance(function, Function):
        raise CompileError(f"`grad` takes a function, not {describe(function)}")
    return GradientOf(function)


@intrinsic
def stop_gradient(scope: Scope, x: Any) -> Any:
    """Return ``x`` as a constant, through which no derivative passes. In Python, an array gives a constant copy."""
    x = typed(x)
    if not (isinstance(x, Tree | tuple) and all(leaf.type.kind != "p" for leaf in leaves(x))):
        advice = "Apply it to the elements that you read."
        raise CompileError(f"`stop_gradient` takes numbers, vectors, matrices and structs, not {describe(x)}", advice)
    return rebuild(structure(x), (Expr(scope.builder, leaf).detached().value for leaf in leaves(x)))


@intrinsic
def where(scope: Scope, cond: Any, value_if_true: Any, value_if_false: Any) -> Any:
    """Choose between two values. What is computed for one side alone affects no thread that takes the other."""
    a = typed(value_if_true, structure(typed(value_if_false)))
    b = typed(value_if_false, structure(a))
    if structure(a) != structure(b):
        raise CompileError(f"the two sides of `where` have different types: {describe(a)} and {describe(b)}")
    chosen = scope.builder.branch(scope.truth(cond), lambda: leaves(a), lambda: leaves(b), ops.Hint.WHERE)
    return rebuild(structure(a), iter(chosen))


@intrinsic
def primitive(scope: Scope, op: Op, *operands: Any) -> Any:
    """Apply an op of the IR to scalars, or to each component of composites. A scalar goes with every component."""
    numbers = operands[1:] if op is ops.SELECT else operands
    first: Tree[NumericType] = next(number for number in numbers if isinstance(number, Tree))
    element = scalar_of(first.type)
    trees = [typed(operand, element) for operand in operands]
    shape = builtins.max(trees, key=lambda tree: is_composite(tree.type)).type
    if op.kinds and element.kind not in op.kinds:
        raise NoOverload(f"`{op.name}` is not defined for {type_name(shape)}")
    columns = [
        tree.leaves if is_composite(tree.type) else list(tree.leaves) * builtins.len(shape._leaves_) for tree in trees
    ]
    results = [scope.builder.apply(op, *row) for row in builtins.zip(*columns)]
    element = results[0].type if results else element
    return Tree(composites.composite(shape.family, shape._shape_, element) if is_composite(shape) else element, results)


@intrinsic
def product_in_loops(scope: Scope, a: Tree[CompositeType], b: Tree[CompositeType]) -> Any:
    """Multiply two matrices by one instruction, for which a back end emits loops."""
    rows, inner = a.type._shape_
    columns = b.type._shape_[1]
    values = matmul.multiply(scope.builder, matmul.in_rows(a.leaves, inner), matmul.in_rows(b.leaves, columns))
    return Tree(matrix_type((rows, columns), a.type.dtype), values)


@intrinsic
def require(scope: Scope, condition: Any, value: Any, error: Any, message: str) -> Any:
    """Return the scalar `value` if `condition` holds, and otherwise end the launch with `error`."""
    fault = ops.Fault(error, message)
    return scalar(scope.builder.apply(ops.CHECK, scope.truth(condition), typed(value).leaves[0], attr=fault))


def reporting(fault: ops.Fault) -> Function:
    """A function of a condition and two integers, which returns the second, or reports a fault with both."""

    @private_intrinsic
    def report_unless(scope: Scope, condition: Tree, value: Tree, size: Tree) -> Tree:
        return scalar(scope.builder.apply(ops.REPORT, *condition.leaves, *value.leaves, *size.leaves, attr=fault))

    return report_unless


@intrinsic
def refuse(scope: Scope, message: str, *values: Any) -> None:
    """End the compilation, because a builtin cannot take arguments of these types."""
    raise CompileError(message.format(*map(describe, values)))


@intrinsic
def components(scope: Scope, value: Tree) -> Any:
    """Return the scalars of a value as a tuple, row by row."""
    return tuple(map(scalar, typed(value).leaves))


@intrinsic
def is_float(scope: Scope, value: Tree) -> bool:
    """Whether a value's scalars are floats, as a compile-time constant."""
    dtype: NumericType = typed(value).type
    return scalar_of(dtype).kind == "f"


@intrinsic
def cast(scope: Scope, a: Any, dtype: Any) -> Any:
    """Return the bytes of a value as a value of another type of the same size."""
    a = typed(a)
    dtype = as_type(dtype)
    is_plain = isinstance(a, Tree) and is_concrete(dtype) and not any([*array_fields(a.type), *array_fields(dtype)])
    if not is_plain or a.type._size_ != dtype._size_:
        raise CompileError(f"cannot reinterpret {describe(a)} as {type_name(dtype)}")
    return reinterpreted(scope.builder, a, dtype)


@intrinsic
def type(scope: Scope, value: Any) -> Any:
    """Return the type of a value."""
    return structure(typed(value)) if isinstance(typed(value), Tree) else builtins.type(value)


@intrinsic
def len(scope: Scope, a: Any) -> Any:
    """Return the number of components of a vector, of rows of a matrix or an array, or of items of a tuple."""
    dtype = structure(a)
    if isinstance(dtype, ARRAY_TYPES):
        return scalar(array_attribute(scope.builder, a, "shape").leaves[0])
    if is_composite(dtype):
        return dtype._shape_[0]
    if isinstance(a, tuple | list | str):
        return builtins.len(a)
    raise CompileError(f"{describe(a)} has no length")


@intrinsic
def range(scope: Scope, *bounds: Any) -> Range:
    """Return the integers from a start up to a stop, in steps, for a `for` loop."""
    if not 1 <= builtins.len(bounds) <= 3:
        raise CompileError(f"`range` takes 1 to 3 arguments, not {builtins.len(bounds)}")
    builder = scope.builder
    values = [index_value(int(bound) if isinstance(bound, bool) else bound) for bound in bounds]
    dtype = builtins.max((value.type for value in values), key=lambda dtype: (dtype.bits, dtype is int32))
    values = [builder.cast(value, dtype) for value in values]
    if builtins.len(values) == 1:
        values.insert(0, const(dtype, 0))
    start, stop, step = [*values, const(dtype, 1)][:3]
    if step.constant == 0:
        raise CompileError("the step of a range cannot be zero")
    fault = ops.Fault(ValueError, "the step of a range is zero")
    return Range(start, stop, builder.apply(ops.CHECK, builder.apply(ops.NE, step, const(dtype, 0)), step, attr=fault))


@intrinsic
def reversed(scope: Scope, sequence: Any) -> Any:
    """Return a range or a tuple in the opposite order."""
    if not isinstance(sequence, Range):
        return tuple(scope.items(sequence))[::-1]
    start, step = Expr(scope.builder, sequence.start), Expr(scope.builder, sequence.step)
    count = Expr(scope.builder, trip_limit(scope.builder, sequence)).apply(ops.MAX, 0).cast(start.type)
    return Range((start + (count - 1) * step).value, (start - step).value, (-step).value)


@intrinsic
def zip(scope: Scope, *sequences: Any) -> Any:
    """Pair up the items of sequences whose lengths are known at compile time."""
    return tuple(builtins.zip(*map(scope.items, sequences)))


@intrinsic
def enumerate(scope: Scope, sequence: Any) -> Any:
    """Pair each item of a sequence whose length is known at compile time with its position."""
    return tuple(builtins.enumerate(scope.items(sequence)))


@intrinsic
def sum(scope: Scope, sequence: Any) -> Any:
    """Add up the items of a tuple or the components of a vector."""
    first, *others = scope.items(sequence) or [0]
    for item in others:
        first = operators.binary(scope, ast.Add(), first, item)
    return first
