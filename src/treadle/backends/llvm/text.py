"""Writing one LLVM function as text, which is ten times as fast as building it from objects."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from treadle.types.scalars import ScalarType, float32, float64

MAX_BLOCK = 600

Lines = list[str | list[str]]
"""Instructions, and gaps among them that are filled later."""
Arm = Callable[[], "Sequence[Reg] | None"]
"""It emits one side of a branch, and returns the registers that leave that side."""


class Reg(NamedTuple):
    """A register or a constant. `lanes` is 0 for a scalar."""

    element: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return shaped(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{shaped(self.element, self.lanes)} {self.name}"

    def like(self, constant: float) -> Reg:
        """An integer constant, or any zero, of this type."""
        return literal(self.element, self.lanes, constant)


def shaped(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def element_type(dtype: ScalarType) -> str:
    """Half floats and pointers are held as integers."""
    return "float" if dtype is float32 else "double" if dtype is float64 else f"i{dtype.bits}"


def stored_element(dtype: ScalarType) -> str:
    """In memory a truth value is a byte."""
    return "i8" if dtype.kind == "b" else element_type(dtype)


def literal(element: str, lanes: int, number: float) -> Reg:
    text = f"0x{struct.pack('>d', number).hex()}" if element[0] != "i" else str(int(number))
    return Reg(element, lanes, f"splat ({element} {text})" if lanes else text)


def constant(dtype: ScalarType, lanes: int, number: float) -> Reg:
    return literal(element_type(dtype), lanes, dtype.to_storage(number))


def integers(element: str, numbers: Sequence[int]) -> Reg:
    return Reg(element, len(numbers), f"<{', '.join(f'{element} {number}' for number in numbers)}>")


def i64(number: int) -> Reg:
    return Reg("i64", 0, str(number))


def suffix(reg: Reg) -> str:
    """How the name of an intrinsic spells a type."""
    return (f"v{reg.lanes}" if reg.lanes else "") + {"float": "f32", "double": "f64"}.get(reg.element, reg.element)


@cache
def _shuffle_mask(order: tuple[int, ...]) -> str:
    return str(integers("i32", order))


class Writer:
    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: Lines = []
        self.globals: dict[str, str] = {}
        self.block = "start"
        self._count = self._block_start = 0

    def definition(self, heading: str) -> str:
        body = ["entry:", *self.entry, "br label %start", "start:", *self._flattened()]
        return "\n".join([f"{heading} {{", *body, "}", ""])

    def finish(self, heading: str) -> str:
        """Return the function, with everything that it refers to."""
        return "\n".join([self.definition(heading), *self.globals.values(), ""])

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, text: str) -> None:
        self.lines.append(text)

    def let(self, element: str, lanes: int, text: str) -> Reg:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {text}")
        return Reg(element, lanes, name)

    def gap(self) -> list[str]:
        """Leave a gap here for instructions that `at` adds later."""
        self.lines.append(gap := list[str]())
        return gap

    @contextmanager
    def at(self, gap: list[str]) -> Iterator[None]:
        outer = self.lines
        self.lines = []
        yield
        gap += self._flattened()
        self.lines = outer

    def _flattened(self) -> list[str]:
        flat: list[str] = []
        for line in self.lines:
            if isinstance(line, list):
                flat += line
            else:
                flat.append(line)
        return flat

    # Values

    def binary(self, opcode: str, a: Reg, b: Reg | int) -> Reg:
        b = a.like(b) if isinstance(b, int) else b
        return self.let("i1" if "cmp" in opcode else a.element, a.lanes, f"{opcode} {a}, {b.name}")

    def convert(self, opcode: str, value: Reg, element: str) -> Reg:
        if element == value.element:
            return value
        return self.let(element, value.lanes, f"{opcode} {value} to {shaped(element, value.lanes)}")

    def select(self, condition: Reg, a: Reg, b: Reg) -> Reg:
        return self.let(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def shuffle(self, a: Reg, b: Reg, order: Iterable[int]) -> Reg:
        order = tuple(order)
        return self.let(a.element, len(order), f"shufflevector {a}, {b}, {_shuffle_mask(order)}")

    def splat(self, value: Reg, lanes: int) -> Reg:
        first = self.let(value.element, 1, f"insertelement <1 x {value.element}> poison, {value}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def call(self, element: str, lanes: int, name: str, *args: Reg) -> Reg:
        result = shaped(element, lanes)
        self.globals.setdefault(name, f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        if element != "void":
            return self.let(element, lanes, text)
        self.do(text)
        return Reg(element, 0, "")

    def intrinsic(self, name: str, *args: Reg) -> Reg:
        return self.call(args[0].element, args[0].lanes, f"llvm.{name}.{suffix(args[0])}", *args)

    def string(self, text: str) -> Reg:
        data = text.encode(errors="replace") + b"\0"
        name = f"@{self.fresh()}"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self.globals[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
        return Reg("ptr", 0, name)

    # Memory

    def alloca(self, dtype: str) -> Reg:
        name = f"%{self.fresh()}"
        self.entry.append(f"{name} = alloca {dtype}, align 64")
        return Reg("ptr", 0, name)

    def offset(self, pointer: Reg, count: Reg | int, unit: str = "i8") -> Reg:
        count = i64(count) if isinstance(count, int) else count
        if count.name == "0":
            return pointer
        return self.let("ptr", pointer.lanes or count.lanes, f"getelementptr {unit}, {pointer}, {count}")

    def load(self, element: str, lanes: int, pointer: Reg, volatile: bool = False) -> Reg:
        opcode = "load volatile" if volatile else "load"
        return self.let(element, lanes, f"{opcode} {shaped(element, lanes)}, {pointer}, align 1")

    def store(self, value: Reg, pointer: Reg) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    # Control

    def start(self, label: str) -> None:
        self.do(f"{label}:")
        self.block = label
        self._block_start = self._count

    def limit_block(self) -> None:
        """End a very long basic block, with a branch that is never taken. LLVM's time grows with a block's square."""
        if self._count - self._block_start > MAX_BLOCK:
            flag = self.alloca("i8")
            self.store(literal("i8", 0, 0), flag)
            never = self.binary("icmp ne", self.load("i8", 0, flag, volatile=True), 0)
            self.either(never, lambda: self.do(f"store volatile i8 0, {flag}"), rare=True)

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Reg, then: str, otherwise: str, rare: bool = False) -> None:
        weights = ""
        if rare:
            self.globals["!0"] = '!0 = !{!"branch_weights", i32 1, i32 100000}'
            weights = ", !prof !0"
        self.do(f"br {condition}, label %{then}, label %{otherwise}{weights}")

    def phi(self, *incoming: tuple[Reg, str]) -> Reg:
        first = incoming[0][0]
        sources = ", ".join(f"[{value.name}, %{block}]" for value, block in incoming)
        return self.let(first.element, first.lanes, f"phi {first.type} {sources}")

    def either(self, condition: Reg, then: Arm, otherwise: Arm = tuple, rare: bool = False) -> list[Reg]:
        """Run one of two pieces of code, and return the registers that it returns."""
        labels = (self.fresh(), self.fresh())
        join = self.fresh()
        ends = []
        self.branch(condition, *labels, rare)
        for label, arm in zip(labels, (then, otherwise)):
            self.start(label)
            values = arm() or ()
            ends.append([(value, self.block) for value in values])
            self.jump(join)
        self.start(join)
        return [self.phi(a, b) for a, b in zip(*ends)]

    def repeat(self, initial: Sequence[Reg], body: Callable[..., Sequence[Reg]]) -> list[Reg]:
        """Run `body(*state)`, which returns `(again, *state)`, at least once. Return the last state."""
        before = self.block
        top = self.fresh()
        end = self.fresh()
        self.jump(top)
        self.start(top)
        phis = self.gap()
        state = [value._replace(name=f"%{self.fresh()}") for value in initial]
        again, *following = body(*state)
        for reg, first, later in zip(state, initial, following):
            phis.append(f"{reg.name} = phi {reg.type} [{first.name}, %{before}], [{later.name}, %{self.block}]")
        self.branch(again, top, end)
        self.start(end)
        return following
