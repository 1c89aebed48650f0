"""Choosing the overload that a call means, and giving its literals their types."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, TypeVar, get_args, get_origin

from treadle.errors import CompileError
from treadle.frontend.objects import Folded, Tree, captured, default_type, describe, fits, is_literal, known, typed
from treadle.types.composites import scalar_of
from treadle.types.functions import Definition, Function
from treadle.types.generics import Bindings, Static, admits, as_type, is_concrete, ref, type_name
from treadle.types.scalars import ScalarType, float32, is_scalar

Arguments = dict[str, Any]


class NoOverload(CompileError):
    pass


def choose(function: Function, args: Sequence[Any], named: Arguments) -> tuple[Definition, Arguments]:
    """Return the overload, and its arguments by the names of its parameters."""
    candidates = function.overloads
    if not function.is_builtin:
        candidates = sorted(candidates, key=_generality)
    bindings = [(definition, bind(definition, args, named)) for definition in candidates]
    # A literal changes type only if no overload of the user's takes it as it is.
    attempts = (True,) if function.is_builtin else (False, True)
    for adapt in attempts:
        for definition, bound in bindings:
            if bound is not None and (arguments := _match(definition, bound, adapt)) is not None:
                return definition, arguments
    passed = ", ".join([*map(describe, args), *(f"{name}={describe(value)}" for name, value in named.items())])
    offered = "\n".join(f"  {_heading(definition)}" for definition in candidates)
    raise NoOverload(f"no overload of `{function.key}` takes the arguments ({passed})", f"There is:\n{offered}")


def _generality(definition: Definition) -> tuple[int, int]:
    patterns = list(map(_pattern, definition.parameter_annotations))
    return sum(not is_concrete(pattern) for pattern in patterns), sum(pattern is Any for pattern in patterns)


def _pattern(annotation: Any) -> Any:
    return as_type(annotation.target if isinstance(annotation, ref) else annotation)


def bind(definition: Definition, args: Sequence[Any], named: Arguments) -> Arguments | None:
    parameters = definition.signature.parameters
    if not named and len(args) == len(parameters) == definition.source.code.co_argcount:
        return dict(zip(parameters, args))
    try:
        bound = definition.signature.bind(*args, **named).arguments
    except TypeError:
        return None
    return {name: bound[name] if name in bound else _default(parameter) for name, parameter in parameters.items()}


def _default(parameter: inspect.Parameter) -> Any:
    return () if parameter.kind is parameter.VAR_POSITIONAL else captured(parameter.default)


def _match(definition: Definition, bound: Arguments, adapt: bool) -> Arguments | None:
    common = common_scalar(list(bound.values())) if definition.is_builtin else None
    variables: Bindings = {}
    arguments = {}
    for name, value in bound.items():
        pattern = _pattern(definition.annotations.get(name, Any))
        if pattern is Static:
            arguments[name] = known(value, f"the argument `{name}` of `{definition.name}`")
            continue
        if is_literal(value):
            options: list[Any] = (
                [pattern, variables.get(pattern), common, default_type(value), float32] if adapt else []
            )
            options = [dtype for dtype in options if fits(value, dtype) and admits(pattern, dtype, dict(variables))]
            value = typed(value, options[0] if options else None)
        elif isinstance(value, Folded) and adapt:
            options = [pattern, variables.get(pattern), common]
            options = [dtype for dtype in options if is_scalar(dtype) and admits(pattern, dtype, dict(variables))]
            value = typed(value, options[0] if options else None)
        if isinstance(value, Tree):
            if not admits(pattern, value.type, variables):
                return None
        elif _is_kernel_type(pattern) and not (value is None and definition.signature.parameters[name].default is None):
            return None
        elif isinstance(value, tuple):
            declared = declared_structure(pattern, value)
            value = typed(value, declared if isinstance(declared, tuple) else (common,) * len(value))
            if isinstance(declared, tuple) and not conforms(value, declared):
                return None
        elif pattern is Function and not isinstance(value, Function | type) and value is not None:
            return None
        arguments[name] = value
    return arguments


def declared_structure(annotation: Any, value: Any) -> Any:
    """The type that an annotation names, or the tuple of types. `tuple[int, ...]` is as long as `value`."""
    if get_origin(annotation) is not tuple or not (parts := get_args(annotation)):
        return as_type(annotation)
    items = value if isinstance(value, tuple) else ()
    if parts[-1] is Ellipsis:
        parts = parts[:1] * len(items)
    return tuple(declared_structure(part, item) for part, item in zip(parts, chain(items, repeat(None))))


def conforms(value: Any, declared: Any) -> bool:
    """Whether a value has the declared structure, as far as that is concrete."""
    if isinstance(declared, tuple):
        return isinstance(value, tuple) and len(value) == len(declared) and all(map(conforms, value, declared))
    return not is_concrete(declared) or (isinstance(value, Tree) and value.type is declared)


def _is_kernel_type(pattern: Any) -> bool:
    return isinstance(pattern, TypeVar) or hasattr(pattern, "stem") or is_concrete(pattern)


def common_scalar(values: list[Any]) -> ScalarType | None:
    """The scalar type that the literals among a builtin's arguments take: that of the others, a float's first."""
    values = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    trees = sorted((value for value in values if isinstance(value, Tree)), key=lambda tree: isinstance(tree, Folded))
    types = [scalar_of(tree.type) for tree in trees]
    scalars = [dtype for dtype in types if is_scalar(dtype)] or [float32 for value in values if type(value) is float]
    return min(scalars, key=lambda dtype: "fiubp".index(dtype.kind), default=None)


def _heading(definition: Definition) -> str:
    pairs = zip(definition.signature.parameters, definition.parameter_annotations)
    return f"{definition.name}({', '.join(f'{name}: {type_name(annotation)}' for name, annotation in pairs)})"
