"""IR as text. `parser` reads it back, and describes the syntax."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from treadle.ir import ops
from treadle.ir.calls import called
from treadle.ir.core import NULL, Block, Inst, Op, Program, Value
from treadle.types import scalars
from treadle.types.scalars import ScalarType

NAME = r"[^\W\d]\w*(?:\.\w+|\[\d+\])*"
"""What a parameter can be called, such as `x.shape[0]`."""
LITERALS = {"True", "False", "null", "inf", "nan"}
BLOCK_LABELS = {
    ops.IF: ("then", "else"),
    ops.CUSTOM: ("body", "replay", "gradient"),
    ops.LOOP: ("body",),
    ops.FOREACH: ("body",),
    ops.GRADIENT: ("body",),
    ops.INLINE: ("body",),
}
DEFAULT_FAULTS = {
    ops.INDEX: ops.Fault(IndexError, "index {value} is out of bounds for size {size}"),
    ops.CHECK: ops.Fault(AssertionError, "a check failed"),
    ops.REPORT: ops.Fault(AssertionError, "a check failed for {value} and {size}"),
    ops.SAME: ops.Fault(RuntimeError, "the threads of the block have different values"),
}
"""What an instruction reports if its text names no fault."""

Definition = ops.Fault | ops.Buffer | ops.Table | ops.Slot | Block
"""The attributes that instructions refer to by name, and that are defined after the program."""
PREDEFINED: dict[str, Definition] = {"log": ops.LOG_ROOT, "scratch": ops.SCRATCH_ROOT, "proved": ops.PROVED}


def show(program: Program) -> str:
    """Return the text of a program. Only the parameters that it uses are listed."""
    printer = _Printer()
    used = set(Block((), program.block.body, program.block.yields).free_values())
    name = program.name if program.name.isidentifier() else repr(program.name)
    lines = [f"program {name}({printer.declare([param for param in program.block.params if param in used])}):"]
    lines += printer.block(program.block, "  ")
    for function in called(program.block):
        lines.append(f"{printer.refer(function)}({printer.declare(function.params)}):")
        lines += printer.block(function, "  ")
    return "\n".join([*lines, *printer.definitions])


def implied_type(op: Op | None, variables: Sequence[Value], is_float: bool) -> ScalarType:
    """The type of a bare number, among whose fellow operands are `variables`. `op` is None for a `yield`."""
    if op is not None and op.kinds and variables:
        return variables[0].type
    return scalars.float32 if is_float else scalars.int64


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken = set(LITERALS)
        self.references = {definition: name for name, definition in PREDEFINED.items()}
        self.definitions: list[str] = []
        self.counts: Counter[str] = Counter()

    def numbered(self, prefix: str) -> str:
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix] - 1}"

    def name(self, value: Value) -> str:
        if value not in self.names:
            name = value.name if re.fullmatch(NAME, value.name) else self.numbered("%")
            while name in self.taken:
                name = self.numbered(f"{value.name}.")
            self.names[value] = name
            self.taken.add(name)
        return self.names[value]

    def declare(self, values: Sequence[Value]) -> str:
        for value in values:
            self.names.pop(value, None)  # Several `inline`s may share one block, which is printed as so many copies.
        return ", ".join(f"{self.name(value)}: {value.type.__name__}" for value in values)

    def use(self, values: Sequence[Value], op: Op | None = None) -> str:
        variables = [value for value in values if value.constant is None]
        return ", ".join(
            self.name(value) if value.constant is None else _constant(value, op, variables) for value in values
        )

    def refer(self, definition: Definition) -> str:
        if definition not in self.references:
            if isinstance(definition, Block):
                self.references[definition] = self.numbered("function")
            else:
                description = self.describe(definition)
                kind = ops.Fault if isinstance(definition, ops.Fault) else type(definition)
                self.references[definition] = self.numbered(kind.__name__.lower())
                self.definitions.append(f"{self.references[definition]} = {description}")
        return self.references[definition]

    def describe(self, definition: ops.Fault | ops.Buffer | ops.Table | ops.Slot) -> str:
        match definition:
            case ops.Fault(error, message, stops):
                return f"{'stop' if stops else 'report'} {error.__name__} {message!r}"
            case ops.Buffer(size):
                return f"buffer {size}"
            case ops.Slot(table, dtype):
                return f"slot {dtype.__name__} in {self.refer(table)}"
            case ops.Table(parent):
                assert parent is not None
                return f"table in {self.refer(parent)}"

    def attribute(self, inst: Inst) -> list[object]:
        """The items between the brackets that follow the op's name."""
        if inst.op is ops.LOOP:
            return _flags(descending=inst.descending)
        match inst.attr:
            case ops.Fault() if inst.fault == DEFAULT_FAULTS.get(inst.op):
                return []
            case ops.Fault() | ops.Buffer() | ops.Table() | ops.Slot() | Block() as definition:
                return [self.refer(definition)]
            case ops.IterationSpace(shape, descending, serial, threads):
                return [*shape, *_flags(descending=descending, serial=serial, threads=threads)]
            case ops.Rules(replay, gradient, is_exact):
                return [*_flags(replay=replay, gradient=gradient, exact=is_exact)]
            case ops.Decomposition(size, is_symmetric, is_split):
                return [size, *_flags(symmetric=is_symmetric, split=is_split)]
            case ops.Storage(length, pitch, fields):
                return [f"{length} x {pitch}", *(f"{dtype.__name__} at {offset}" for offset, dtype in fields)]
            case ops.Callback() as callback:
                return [callback.address]
            case ops.Hint() as hint:
                return [hint.value]
            case tuple() as numbers:
                return list(numbers)
            case int() | str() | Op() as single:
                return [repr(single)]
        return []

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for inst in block.body:
            results = f"{self.declare(inst.results)} = " if inst.results else ""
            items = self.attribute(inst)
            attribute = f"[{', '.join(map(str, items))}]" if items else ""
            yield f"{indent}{results}{inst.op.name}{attribute} {self.use(inst.operands, inst.op)}".rstrip()
            for label, inner in zip(BLOCK_LABELS.get(inst.op, ()), inst.blocks):
                if inner.params or inner.body or inner.yields:
                    params = f"({self.declare(inner.params)})" if inner.params else ""
                    yield f"{indent}  {label}{params}:"
                    yield from self.block(inner, indent + "    ")
        if block.yields:
            yield f"{indent}yield {self.use(block.yields)}"


def _flags(**flags: bool) -> list[object]:
    return [name for name, is_set in flags.items() if is_set]


def _constant(value: Value, op: Op | None, variables: Sequence[Value]) -> str:
    dtype = value.type
    if value is NULL:
        return "null"
    text = str(value.constant)
    if dtype is scalars.float32:
        shortest = str(dtype.storage.type(value.constant))
        if dtype.convert(float(shortest)) == value.constant:  # Reading it rounds twice, to 64 bits and then to 32.
            text = shortest
    if dtype is scalars.bool or dtype is implied_type(op, variables, dtype.kind == "f"):
        return text
    return f"{dtype.__name__}({text})"
