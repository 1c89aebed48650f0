"""Calling a type in a kernel: conversions of scalars, and the making of composites and structs."""

from typing import Any

from treadle.errors import CompileError
from treadle.frontend import places
from treadle.frontend.objects import Rounded, Tree, describe, is_composite_value, is_literal, known, scalar, zeros
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import Value, const
from treadle.ir.expr import Expr
from treadle.types.composites import CompositeType, Matrix, is_composite
from treadle.types.datatypes import DataType, ElementType
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import UNSIGNED, ScalarType, is_scalar, uint64
from treadle.types.structs import StructType, is_struct


def construct(builder: Builder, dtype: ElementType, args: list[Any], named: dict[str, Any]) -> Tree:
    if is_scalar(dtype):
        if len(args) > 1 or named:
            raise CompileError(f"{type_name(dtype)}() converts one number, but is given {len(args) + len(named)}")
        return scalar(_converted(builder, args[0] if args else 0, dtype))
    if is_composite(dtype):
        return _composite(builder, dtype, args, named)
    assert is_struct(dtype)
    return _struct(dtype, args, named)


def _converted(builder: Builder, thing: Any, dtype: ScalarType) -> Value:
    if isinstance(thing, Rounded) and dtype is not thing.type and (dtype.kind == "f" or type(thing.literal) is int):
        thing = thing.literal
    if is_literal(thing):
        try:
            return const(dtype, thing)
        except (OverflowError, ValueError):
            raise CompileError(f"cannot convert {thing} to {type_name(dtype)}") from None
    if isinstance(thing, Tree) and is_scalar(thing.type):
        return builder.cast(thing.leaves[0], dtype)
    raise CompileError(f"cannot convert {describe(thing)} to {type_name(dtype)}")


def _composite(builder: Builder, dtype: CompositeType, args: list[Any], named: dict[str, Any]) -> Tree:
    length = dtype._length_
    parts = _without_restatements(dtype, named)
    # A transform that is given only some of its parts has the identity's for the rest.
    defaults = [const(dtype._wp_scalar_type_, number) for number in dtype.default()]
    values = _components(builder, dtype, tuple(args))
    if not args:
        values = defaults if parts else list(zeros(dtype).leaves)
    elif len(values) == 1:
        values *= length
    elif len(args) == 1 and (first := dtype.part("p")) and len(values) == len(first[1]):
        values += defaults[len(values) :]
    if len(values) != length:
        raise CompileError(f"{type_name(dtype)} holds {length} numbers, but {describe((*args,))} holds {len(values)}")
    for name, value in parts.items():
        if not (part := dtype.part(name)) or len(components := _components(builder, dtype, value)) != len(part[1]):
            raise CompileError(f"{type_name(dtype)} has no part `{name}` that holds {describe(value)}")
        for position, leaf in zip(part[1], components):
            values[position] = leaf
    return Tree(dtype, values)


def _without_restatements(dtype: CompositeType, named: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that are parts. The others may only repeat what the type says."""
    facts = {"dtype": dtype._wp_scalar_type_, "length": dtype._length_, "shape": dtype._shape_}
    for name in facts.keys() & named:
        if as_type(known(named[name], f"`{name}`")) != facts[name]:
            raise CompileError(f"the argument `{name}` is not that of {type_name(dtype)}")
    return {name: value for name, value in named.items() if name not in facts}


def _components(builder: Builder, dtype: CompositeType, thing: Any) -> list[Value]:
    """The scalars in an argument, converted to those of the composite `dtype`."""
    if isinstance(thing, tuple):
        return [leaf for part in thing for leaf in _components(builder, dtype, part)]
    if not is_composite_value(thing):
        return [_converted(builder, thing, dtype._wp_scalar_type_)]
    if issubclass(dtype, Matrix) and thing.type._shape_ != dtype._shape_:
        advice = "Use `matrix_from_rows` or `matrix_from_cols`."
        raise CompileError(f"cannot make {type_name(dtype)} from {describe(thing)}", advice)
    return [builder.cast(leaf, dtype._wp_scalar_type_) for leaf in thing.leaves]


def _struct(dtype: StructType, args: list[Any], named: dict[str, Any]) -> Tree:
    fields = dtype._fields_
    values = list(zeros(dtype).leaves)
    if len(args) > len(fields):
        raise CompileError(f"struct {dtype.__name__} has {len(fields)} fields, but is given {len(args)} values")
    for name, value in (dict(zip(fields, args)) | named).items():
        if name not in fields:
            raise CompileError(f"struct {dtype.__name__} has no field `{name}`")
        span = fields[name].leaves
        values[span.start : span.stop] = places.conformed(value, fields[name].type).leaves
    return Tree(dtype, values)


def reinterpreted(builder: Builder, value: Tree, dtype: DataType) -> Tree:
    """The value of `dtype` that has the bytes of `value`, in which padding counts as zeros."""
    sources = {at: leaf for (at, _), leaf in zip(value.type._leaves_, value.leaves)}
    return Tree(dtype, [_scalar_at(builder, sources, at, leaf) for at, leaf in dtype._leaves_])


def _scalar_at(builder: Builder, sources: dict[int, Value], start: int, dtype: ScalarType) -> Value:
    if start in sources and sources[start].type.bits == dtype.bits:
        return builder.apply(ops.BITCAST, sources[start], attr=dtype)
    word = Expr(builder, const(uint64, 0))
    for at, leaf in sources.items():
        if start - leaf.type._size_ < at < start + dtype._size_:
            source = Expr(builder, leaf)
            bits = (source if leaf.type.kind == "b" else source.bitcast(UNSIGNED[leaf.type.bits])).cast(uint64)
            word = word | (bits << 8 * (at - start) if at >= start else bits >> 8 * (start - at))
    word = word.cast(UNSIGNED[8 * dtype._size_])
    return (word.cast(dtype) if dtype.kind == "b" else word.bitcast(dtype)).value
