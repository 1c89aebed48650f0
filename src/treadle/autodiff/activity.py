"""Which values need an adjoint: those that depend on an active input and reach an active output."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from treadle.ir import ops
from treadle.ir.core import Block, Value
from treadle.passes.flow import executed, links, reachable
from treadle.types.scalars import float32


def find_active(block: Block, has_gradient: Callable[[Value], bool], inputs: Iterable[Value] = ()) -> set[Value]:
    """`has_gradient` tells whether a `grad` pointer may be non-null. The block's yields count as outputs."""
    sources: list[Any] = list(inputs)
    sinks: list[Any] = list(block.yields)
    forward: dict[Any, list[Any]] = defaultdict(list)
    backward: dict[Any, list[Any]] = defaultdict(list)
    for inst in executed(block):
        op = inst.op
        pairs: Iterable[tuple[Any, Any]] = ()
        if op in ops.MEMORY:
            if has_gradient(inst.operands[1]):
                sources += inst.results
                sinks += inst.operands[3:]
        elif op is ops.CUSTOM and inst.attr.gradient:
            sources += inst.results
            sinks += inst.operands
        elif inst.blocks:
            pairs = links(inst)
        elif op is ops.CALL or op is ops.PRODUCT:
            hub = Value(float32)  # Every result counts as depending on every operand.
            pairs = [*((operand, hub) for operand in inst.operands), *((hub, result) for result in inst.results)]
        elif op is ops.SAVE:
            pairs = [(inst.operands[1], inst.attr)]
        elif op is ops.RESTORE:
            pairs = [(inst.attr, inst.results[0])]
        else:
            pairs = [(operand, inst.results[0]) for operand, partial in zip(inst.operands, op.partials) if partial]
        for source, target in pairs:
            if source.type.kind == "f" == target.type.kind:
                forward[source].append(target)
                backward[target].append(source)
    return {value for value in reachable(sources, forward) & reachable(sinks, backward) if value.type.kind == "f"}
