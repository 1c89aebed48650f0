"""What is different about writing LLVM's text for a GPU: address spaces, alignment, and the hardware's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from treadle.backends.cpu.masks import MaskWriter
from treadle.backends.llvm.text import Reg, i64, shaped

GENERIC, GLOBAL, SHARED = "ptr", "ptr addrspace(1)", "ptr addrspace(3)"
ORDER = 'syncscope("device") monotonic'


def size_of(element: str) -> int:
    return {"float": 4, "double": 8}.get(element) or int(element[1:]) // 8


def i32(number: int) -> Reg:
    return Reg("i32", 0, str(number))


@cache
def _text_of(file: str) -> str:
    return Path(__file__).with_name(file).read_text()


class GpuWriter(MaskWriter):
    """Every access states its alignment. One that is not aligned would be done a byte at a time."""

    def __init__(self) -> None:
        super().__init__(has_mask_registers=True)

    def limit_block(self) -> None:
        """The trick that ends a block needs the stack, and LLVM has little to do for a GPU anyway."""

    def variable(self, initial: Reg) -> Reg:
        """A register that can be assigned to. It has its initial value when the function starts."""
        stack_slot = self.alloca(initial.type)
        self.entry.append(f"store {initial}, {stack_slot}")
        return stack_slot

    def pointer(self, address: Reg, at: int = 0, space: str = GLOBAL) -> Reg:
        """An address in shared memory counts from its start."""
        address = self.binary("add", address, at) if at else address
        if space == SHARED:
            return self.let(SHARED, 0, f"getelementptr i8, {SHARED} @shared, {address}")
        return self.convert("inttoptr", address, space)

    def element_at(self, start: Reg, stride: Reg | int, index: Reg) -> Reg:
        """The address of an element. The index is not negative."""
        return self.binary("add", start, self.binary("mul", self.convert("zext", index, "i64"), stride))

    def in_shared(self, start: int, stride: int, index: Reg) -> Reg:
        return self.pointer(self.element_at(i64(start), stride, index), 0, SHARED)

    def read(self, element: str, pointer: Reg, volatile: bool = False, constant: bool = False) -> Reg:
        return self.read_all(element, 1, pointer, volatile, constant)[0]

    def read_all(
        self, element: str, count: int, pointer: Reg, volatile: bool = False, constant: bool = False
    ) -> list[Reg]:
        """One, two or four scalars. What is `constant` while the kernel runs can go through the read-only cache."""
        self.globals["!1"] = "!1 = !{}"
        opcode = "load volatile" if volatile else "load"
        hint = ", !invariant.load !1" if constant else ""
        lanes = count if count > 1 else 0
        text = f"{opcode} {shaped(element, lanes)}, {pointer}, align {count * size_of(element)}{hint}"
        loaded = self.let(element, lanes, text)
        return [self.let(element, 0, f"extractelement {loaded}, i32 {k}") for k in range(lanes)] or [loaded]

    def write(self, value: Reg, pointer: Reg, volatile: bool = False) -> None:
        self.write_all([value], pointer, volatile)

    def write_all(self, values: Sequence[Reg], pointer: Reg, volatile: bool = False) -> None:
        stored = values[0]
        if len(values) > 1:
            stored = Reg(stored.element, len(values), "poison")
            for k, value in enumerate(values):
                stored = self.let(stored.element, stored.lanes, f"insertelement {stored}, {value}, i32 {k}")
        opcode = "store volatile" if volatile else "store"
        self.do(f"{opcode} {stored}, {pointer}, align {len(values) * size_of(stored.element)}")

    def bits(self, value: Reg) -> Reg:
        return self.convert("bitcast", value, f"i{8 * size_of(value.element)}")

    def include(self, *files: str) -> None:
        """Add the functions that some files of this folder define."""
        for file in files:
            text = _text_of(file)
            self.globals[text.partition("@")[2].partition("(")[0]] = text

    def atomic(self, verb: str, pointer: Reg, value: Reg) -> Reg:
        return self.let(
            value.element, 0, f"atomicrmw {verb} {pointer}, {value} {ORDER}, align {size_of(value.element)}"
        )

    def compare_exchange(self, pointer: Reg, expected: Reg, desired: Reg) -> Reg:
        word = expected.element
        text = f"cmpxchg {pointer}, {expected}, {desired} {ORDER} monotonic, align {size_of(word)}"
        return self.let(word, 0, f"extractvalue {self.let(f'{{{word}, i1}}', 0, text)}, 0")

    def add_floats(self, pointer: Reg, values: Sequence[Reg]) -> None:
        """Atomically add one, two or four to global memory. LLVM has no such instruction, which waits for nothing."""
        terms = ", ".join(f"${k + 1}" for k in range(len(values)))
        shape, terms = (f".v{len(values)}", f"{{{terms}}}") if values[1:] else ("", terms)
        size = size_of(values[0].element)
        instruction = f"red.relaxed.gpu.global.add{shape}.f{8 * size} [$0], {terms};"
        registers = "l" + (",f" if size == 4 else ",d") * len(values) + ",~{memory}"
        self.do(f'call void asm sideeffect "{instruction}", "{registers}"({", ".join(map(str, [pointer, *values]))})')

    def fence(self) -> None:
        self.call("void", 0, "llvm.nvvm.membar.gl")

    def barrier(self) -> None:
        self.call("void", 0, "llvm.nvvm.barrier.sync", i32(0))

    def declare_shared(self) -> None:
        """The launch says how much shared memory there is."""
        self.globals["shared"] = "@shared = external addrspace(3) global [0 x i8], align 16"

    def special(self, name: str, element: str = "i64") -> Reg:
        """One of the registers that tell a thread where it is, such as `tid.x`."""
        return self.convert("zext", self.call("i32", 0, f"llvm.nvvm.read.ptx.sreg.{name}"), element)

    def argument(self, element: str, block: str, at: int) -> Reg:
        alignment = min(size_of(element), at & -at or 8)
        return self.let(element, 0, f"load {element}, {self.offset(Reg('ptr', 0, block), at)}, align {alignment}")

    def words(self, count: int) -> list[Reg]:
        """The first arguments of a `kernel`."""
        return [self.argument("i64", "%args", 8 * k) for k in range(count)]

    def kernel(self, entry: str, words: int, attributes: str = "") -> str:
        """End a kernel whose arguments are so many words of 64 bits, and return its module."""
        self.do("ret void")
        return self.finish(f"define ptx_kernel void @{entry}(ptr byval([{8 * words} x i8]) align 8 %args) {attributes}")

    def count(self, first: Reg, end: Reg, step: Reg | int, body: Callable[[Reg], object]) -> None:
        """Emit `for index in range(first, end, step): body(index)`."""

        def once(index: Reg) -> Sequence[Reg]:
            body(index)
            following = self.binary("add", index, step)
            return [self.binary("icmp ult", following, end), following]

        self.either(self.binary("icmp ult", first, end), lambda: self.repeat([first], once)[:0])

    def unravel(self, index: Reg, extents: Sequence[Reg]) -> list[Reg]:
        """The position of an element in a grid whose last axis is the fastest."""
        digits = []
        for extent in reversed(extents[1:]):
            rest = self.binary("udiv", index, extent)
            digits.append(self.binary("sub", index, self.binary("mul", rest, extent)))
            index = rest
        return [index, *reversed(digits)]

    def unravel_by_multiplying(self, index: Reg, extents: Sequence[Sequence[Reg]]) -> list[Reg]:
        """The same in 32 bits, given the `extent_words` of each axis. A GPU has no instruction that divides."""
        digits = []
        for words in reversed(extents[1:]):
            extent, multiplier, shift = (self.convert("trunc", word, "i32") for word in words)
            factors = (self.convert("zext", x, "i64") for x in (self.binary("shl", index, 1), multiplier))
            high = self.convert("trunc", self.binary("lshr", self.binary("mul", *factors), 32), "i32")
            rest = self.binary("lshr", high, shift)
            digits.append(self.binary("sub", index, self.binary("mul", rest, extent)))
            index = rest
        return [index, *reversed(digits)]
