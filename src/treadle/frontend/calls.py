"""Calls. A function is lowered once for each signature, and each call copies that IR in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import CompileError
from treadle.frontend import places
from treadle.frontend.constructors import construct
from treadle.frontend.objects import Tree, captured, describe, known, leaves, rebuild
from treadle.frontend.overloads import Arguments, NoOverload, choose
from treadle.frontend.scope import Lowered, Scope
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import Block, Value
from treadle.ir.rewriter import Rewriter
from treadle.types import composites
from treadle.types.functions import BUILTINS, Definition, Function
from treadle.types.generics import as_type, is_concrete, ref

COMPILE_TIME: set[Callable[..., Any]] = set()
"""Python functions that a kernel may call, on arguments that are known at compile time."""


@dataclass(frozen=True)
class GradientOf:
    """What `grad(function)` returns."""

    function: Function

    def __call__(self, *args: Any) -> Any:
        raise RuntimeError("the gradient of a function can only be called in a kernel")


def call(
    scope: Scope,
    callee: Any,
    args: Sequence[Any],
    named: Arguments | None = None,
    origins: Mapping[int, places.Place] | None = None,
) -> Any:
    """`origins` gives the place that each argument was read from, by its `id`, for parameters that are references."""
    named = named or {}
    if isinstance(callee, Function):
        return _call_function(scope, callee, args, named, origins or {})
    if isinstance(callee, GradientOf):
        return _call_gradient(scope, callee.function, args, named)
    if isinstance(callee, type) and is_concrete(as_type(callee)):
        return construct(scope.builder, as_type(callee), list(args), named)
    name = getattr(callee, "__name__", None)
    # In a user's code, `types.vector(...)` and its like make a value, as the builtins of the same names do.
    makes_value = getattr(callee, "__module__", None) == composites.__name__ and not scope.definition.is_builtin
    if callable(callee) and callee in COMPILE_TIME and not makes_value:
        return captured(callee(*known(tuple(args)), **{key: known(value) for key, value in named.items()}))
    if name in BUILTINS and (not inspect.isfunction(callee) or callee.__module__.startswith("treadle")):
        return _call_function(scope, BUILTINS[name], args, named, origins or {})
    advice = "A kernel can call builtins, types, and functions that are decorated with `func`."
    raise CompileError(f"cannot call {describe(callee)} in a kernel", advice)


def takes_references(callee: Any) -> bool:
    overloads = callee.overloads if isinstance(callee, Function) else ()
    return any(
        isinstance(annotation, ref) for definition in overloads for annotation in definition.annotations.values()
    )


def _call_function(
    scope: Scope, function: Function, args: Sequence[Any], named: Arguments, origins: Mapping[int, places.Place]
) -> Any:
    first = function.overloads[0]
    if first.is_intrinsic:
        try:
            first.signature.bind(scope, *args, **named)
        except TypeError as error:
            raise CompileError(f"wrong arguments for `{function.key}`: {error}") from None
        return first.python(scope, *args, **named)
    if not function.is_builtin:
        scope.compilation.used.add(function)
    try:
        definition, arguments = choose(function, args, named)
    except NoOverload as error:
        if function.is_builtin or function.key not in BUILTINS:
            raise
        try:
            return _call_function(scope, BUILTINS[function.key], args, named, origins)
        except NoOverload:
            raise error from None

    lowered = scope.lower(definition, arguments, scope.in_rule)
    given = leaves(tuple(arguments.values()))
    if (definition.gradient or definition.replay) and not scope.in_rule:
        values = _with_rules(scope, definition, arguments, lowered)
    else:
        values = Rewriter(scope.builder).inline(lowered.block, given)
    result, outputs = rebuild(lowered.returns, iter(values))
    references = [name for name in arguments if isinstance(definition.annotations.get(name), ref)]
    for name, value in zip(references, outputs):
        place = origins.get(id(arguments[name]))
        if isinstance(place, places.Place) and not isinstance(place.root, Tree):
            places.write(scope, place, value)
        elif not definition.is_builtin:
            raise CompileError(
                f"the parameter `{name}` of `{function.key}` is a reference, and needs a variable or an element"
            )
    return result


def _with_rules(scope: Scope, definition: Definition, arguments: Arguments, lowered: Lowered) -> Values:
    builder, given = scope.builder, leaves(tuple(arguments.values()))
    results = [Value(value.type) for value in lowered.block.yields]

    def copied(function: Lowered, params: Values = (), extra: Values = ()) -> Block:
        builder.forget_memory()
        with builder.nested(params) as block:
            block.yields = Rewriter(builder).inline(function.block, [*given, *extra])
        return block

    def renamed(rule: Definition, values: Sequence[Any]) -> Arguments:
        if len(rule.signature.parameters) != len(values):
            count = f"{len(values)} parameters, not {len(rule.signature.parameters)}"
            raise CompileError(f"`{rule.name}`, a rule for `{definition.name}`, must have {count}")
        return dict(zip(rule.signature.parameters, values))

    replay, gradient, receivers = Block(), Block(), list[Value]()
    body = copied(lowered)
    if definition.replay:
        stand_in = scope.lower(definition.replay, renamed(definition.replay, list(arguments.values())), True)
        if stand_in.returns != lowered.returns:
            raise CompileError(f"`{definition.replay.name}` must return what `{definition.name}` does")
        replay = copied(stand_in)
    if definition.gradient:
        seeds = [Value(value.type) for value in results]
        result, outputs = rebuild(lowered.returns, iter(seeds))
        if outputs:
            raise CompileError(
                f"`{definition.name}` has a parameter that is a reference, and so cannot have a custom gradient"
            )
        adjoints = result if isinstance(result, tuple) else () if result is None else (result,)
        rule = scope.lower(
            definition.gradient, renamed(definition.gradient, [*arguments.values(), *adjoints]), True, len(arguments)
        )
        floats = [seed for seed in seeds if seed.type.kind == "f"]
        gradient = copied(rule, floats, [seed if seed in floats else zero(seed.type) for seed in seeds])
        kept = [k for k, value in enumerate(given) if value.type.kind == "f"]
        yields = gradient.yields[len(gradient.yields) - len(given) :]
        receivers, gradient.yields = [given[k] for k in kept], [yields[k] for k in kept]
    rules = ops.Rules(definition.replay is not None, definition.gradient is not None)
    return builder.append(ops.CUSTOM, receivers, results, rules, (body, replay, gradient))


def _call_gradient(scope: Scope, function: Function, args: Sequence[Any], named: Arguments) -> Any:
    builder = scope.builder
    _, arguments = choose(function, args, named)
    inputs = {name: value for name, value in arguments.items() if _has_gradient(value)}
    given = leaves(tuple(inputs.values()))
    in_rule, scope.in_rule = scope.in_rule, scope.in_rule and function.overloads[0] in _functions_under_way(scope)
    with builder.nested([Value(value.type) for value in given]) as block:
        params = iter(block.params)
        standing_in = arguments | {name: rebuild(value.type, params) for name, value in inputs.items()}
        result = _call_function(scope, function, list(standing_in.values()), {}, {})
    scope.in_rule = in_rule
    if not isinstance(result, Tree) or len(result.leaves) != 1 or result.leaves[0].type.kind != "f":
        raise CompileError(
            f"`grad` needs a function that returns one float, but `{function.key}` returns {describe(result)}"
        )
    block.yields = result.leaves
    partials = iter(builder.append(ops.GRADIENT, given, [Value(value.type) for value in given], None, (block,)))
    found = tuple(rebuild(value.type, partials) for value in inputs.values())
    return found[0] if len(found) == 1 else found


def _functions_under_way(scope: Scope) -> list[Definition]:
    """The functions whose own gradient rule is being lowered. To use that rule again would never end."""
    active = [definition for definition, _ in scope.compilation.stack]
    return [d for f in scope.compilation.used for d in f.overloads if d.gradient in active]


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tree) and isinstance(value.type, type)
