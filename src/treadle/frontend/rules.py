"""Calls of functions that have a custom gradient or replay. The IR keeps the rules beside the body."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import CompileError, UnsupportedError
from treadle.frontend.objects import OwnSyntax, describe, leaves, rebuild, structure
from treadle.frontend.overloads import Arguments
from treadle.frontend.scope import Lowered, Scope
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.calls import inline
from treadle.ir.core import Block, Value
from treadle.types.functions import Definition


def call_with_rules(scope: Scope, definition: Definition, arguments: Arguments, lowered: Lowered) -> Values:
    builder = scope.builder
    operands = leaves(tuple(arguments.values()))
    body = _copy(builder, lowered, operands)
    replay, gradient = Block(), Block()
    receivers: list[Value] = []
    if definition.replay:
        stand_in = scope.lower(definition.replay, _named(definition, definition.replay, [*arguments.values()]), True)
        if stand_in.returns != lowered.returns:
            raise CompileError(f"`{definition.replay.name}` must return what `{definition.name}` does")
        replay = _copy(builder, stand_in, operands)
    if definition.gradient:
        gradient = _gradient(scope, definition, definition.gradient, arguments, lowered)
        receivers = _floats(operands)
    refuse_unsupported(replay, gradient)
    results = [Value(value.type) for value in body.yields]
    rules = ops.Rules(definition.replay is not None, definition.gradient is not None)
    builder.append(ops.CUSTOM, receivers, results, rules, (body, replay, gradient))

    # What a reference still holds of its first value is not a result, and does not pass through the rules.
    first = leaves(tuple(arguments[name] for name in definition.references))
    start = len(results) - len(first)
    outputs = [old if new is old else result for old, new, result in zip(first, body.yields[start:], results[start:])]
    return [*results[:start], *outputs]


def refuse_unsupported(*blocks: Block) -> None:
    """Derivatives leave out checks, so in their code a call that Treadle cannot make must be refused at once."""
    for inst in (inst for block in blocks for inst in block.walk()):
        if inst.op is ops.CHECK and inst.fault.error is UnsupportedError:
            raise CompileError(inst.fault.format(), positions=[inst.where] if inst.where else [])


def _gradient(scope: Scope, definition: Definition, rule: Definition, arguments: Arguments, lowered: Lowered) -> Block:
    """The block that takes the adjoints of the float results, and yields those of the float arguments."""
    operands = leaves(tuple(arguments.values()))
    seeds = [Value(value.type) if value.type.kind == "f" else zero(value.type) for value in lowered.block.yields]
    result, _ = rebuild(lowered.returns, iter(seeds))
    adjoints = result if isinstance(result, tuple) else () if result is None else (result,)
    if own := [adjoint for adjoint in adjoints if isinstance(structure(adjoint), OwnSyntax)]:
        fact = f"`{definition.name}` has a custom gradient, and so cannot return a {describe(own[0])}"
        raise CompileError(fact, "Let it write to one that it is given.")
    function = scope.lower(rule, _named(definition, rule, [*arguments.values(), *adjoints]), True, len(arguments))
    block = _copy(scope.builder, function, [*operands, *seeds], _floats(seeds))
    block.yields = _floats(block.yields[len(block.yields) - len(operands) :])
    return block


def _named(definition: Definition, rule: Definition, values: Sequence[Any]) -> Arguments:
    if len(rule.signature.parameters) != len(values):
        count = f"{len(values)} parameters, not {len(rule.signature.parameters)}"
        raise CompileError(f"`{rule.name}`, a rule for `{definition.name}`, must have {count}")
    return dict(zip(rule.signature.parameters, values))


def _copy(builder: Builder, function: Lowered, values: Values, params: Values = ()) -> Block:
    builder.forget_memory()
    with builder.nested(params) as block:
        block.yields = inline(builder, function.block, values)
    return block


def _floats(values: Values) -> list[Value]:
    return [value for value in values if value.type.kind == "f"]
