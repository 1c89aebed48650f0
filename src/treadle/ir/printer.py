"""IR as text."""

from collections.abc import Iterable, Iterator
from typing import Any

from treadle.ir import ops
from treadle.ir.calls import called
from treadle.ir.core import Block, Inst, Program, Value


def show(program: Program) -> str:
    """Return the text of a program. Only the parameters that it uses are listed."""
    printer = _Printer()
    used = set(Block((), program.block.body, program.block.yields).free_values())
    heading = f"program {program.name}({printer.declare(p for p in program.block.params if p in used)}):"
    lines = [heading, *printer.block(program.block, "  ")]
    for function in called(program.block):
        lines += [f"{printer.name(function)}({printer.declare(function.params)}):", *printer.block(function, "  ")]
    return "\n".join(lines)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.numbered = 0

    def name(self, thing: Any, prefix: str = "%") -> str:
        if thing not in self.names:
            given = getattr(thing, "name", "")
            self.names[thing] = given or f"{prefix}{self.numbered}"
            self.numbered += not given
        return self.names[thing]

    def use(self, values: Iterable[Value]) -> str:
        return ", ".join(self.name(value) if value.constant is None else _number(value) for value in values)

    def declare(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type.__name__}" for value in values)

    def attribute(self, inst: Inst) -> str:
        attr = inst.attr
        if inst.op is ops.LOOP:
            return " descending" * bool(attr)
        if inst.op is ops.FOREACH:
            return str(list(attr.shape)) + " descending" * bool(attr.descending)
        if inst.op is ops.SHARED:
            return f"[{attr.length} x {attr.pitch}]"
        if isinstance(attr, ops.Slot | ops.Table):
            roots = {ops.LOG_ROOT: "log", ops.SCRATCH_ROOT: "scratch"}
            return f"[{roots.get(attr) or self.name(attr, type(attr).__name__.lower())}]"  # type: ignore[arg-type]
        if inst.op is ops.CALL:
            return f"[{self.name(attr, 'function')}]"
        if inst.op in ops.MEMORY:
            return str(list(attr))
        return f"[{attr!r}]" if inst.op in (ops.TID, ops.PRINT, ops.LIBM) else ""

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for inst in block.body:
            results = f"{self.declare(inst.results)} = " if inst.results else ""
            yield f"{indent}{results}{inst.op.name}{self.attribute(inst)} {self.use(inst.operands)}".rstrip()
            labels = {ops.IF: ("then", "else"), ops.CUSTOM: ("body", "replay", "gradient")}.get(inst.op, ("body",))
            for label, inner in zip(labels, inst.blocks):
                if inner.body or inner.yields:
                    yield f"{indent}  {label}{f'({self.declare(inner.params)})' if inner.params else ''}:"
                    yield from self.block(inner, indent + "    ")
        if block.yields:
            yield f"{indent}yield {self.use(block.yields)}"


def _number(value: Value) -> str:
    if value.type.kind == "p":
        return "null"
    return str(value.type.storage.type(value.constant) if value.type.bits >= 32 else value.constant)
