"""Which values need an adjoint: those that depend on an active input and reach an active output."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from treadle.ir import ops
from treadle.ir.core import Block, Value
from treadle.passes.flow import Carrier, executed, links, reachable
from treadle.types.scalars import float32


def find_active(block: Block, has_gradient: Callable[[Value], bool], inputs: Iterable[Value] = ()) -> set[Value]:
    """`has_gradient` tells whether a `grad` pointer may be non-null. The block's yields count as outputs."""
    sources: list[Carrier] = list(inputs)
    sinks: list[Carrier] = list(block.yields)
    forward: dict[Carrier, list[Carrier]] = defaultdict(list)
    backward: dict[Carrier, list[Carrier]] = defaultdict(list)
    for inst in executed(block):
        op = inst.op
        pairs: Iterable[tuple[Carrier, Carrier]] = ()
        if op in ops.MEMORY:
            if has_gradient(inst.operands[1]):
                sources += inst.results
                sinks += inst.operands[3:]
        elif op is ops.CUSTOM and inst.rules.gradient:
            sources += inst.results
            sinks += inst.operands
        elif inst.blocks:
            pairs = links(inst)
        elif op in (ops.CALL, ops.PRODUCT, ops.FACTORS):
            hub = Value(float32)  # Every result counts as depending on every operand.
            pairs = [*((operand, hub) for operand in inst.operands), *((hub, result) for result in inst.results)]
        elif op is ops.SAVE:
            pairs = [(inst.operands[1], inst.slot)]
        elif op is ops.RESTORE:
            pairs = [(inst.slot, inst.results[0])]
        else:
            pairs = [(operand, inst.results[0]) for operand, partial in zip(inst.operands, op.partials) if partial]
        for source, target in pairs:
            if source.type.kind == "f" == target.type.kind:
                forward[source].append(target)
                backward[target].append(source)
    active = reachable(sources, forward) & reachable(sinks, backward)
    return {value for value in active if isinstance(value, Value) and value.type.kind == "f"}
