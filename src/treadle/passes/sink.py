"""Move work that only one arm of an `if` uses into that arm.

This is what keeps a NaN on the side not taken out of a gradient: the adjoint of that work then runs only for the
threads that took its side.
"""

from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Program, Value


def sink(program: Program) -> Program:
    """Change `program` in place."""
    _sink_within(program.block)
    return program


def _sink_within(block: Block) -> None:
    if any(inst.op is ops.IF for inst in block.body):
        _sink_from(block)
    for inst in block.body:
        for inner in inst.blocks:
            _sink_within(inner)


def _sink_from(block: Block) -> None:
    destinations: dict[Value, Block] = dict.fromkeys(block.yields, block)
    limits: dict[Block, Effect] = {}
    """The strongest effect that may still sink into each arm from the current position."""
    arrivals: dict[Block, list[Inst]] = {block: []}

    def use(values: list[Value], destination: Block) -> None:
        for value in values:
            destinations[value] = destination if destinations.get(value, destination) is destination else block

    for inst in reversed(block.body):
        effect = inst.effect
        wanted = {destinations[result] for result in inst.results if result in destinations}
        destination = wanted.pop() if len(wanted) == 1 else block
        if destination is not block and effect > limits[destination]:
            destination = block
        arrivals[destination].append(inst)
        use(list(inst.operands), destination)
        if effect is Effect.WRITES:
            limits = dict.fromkeys(limits, Effect.NONE)
        for inner in inst.blocks:
            if inst.op is ops.IF and destination is block:
                limits[inner] = Effect.FAILS if inst.hint is ops.Hint.WHERE else Effect.READS
                arrivals[inner] = []
            use(inner.free_values(), inner if inner in arrivals else destination)

    block.body = []
    for destination, insts in arrivals.items():
        destination.body[:0] = reversed(insts)
