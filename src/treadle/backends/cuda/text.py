"""What is different about writing LLVM's text for a GPU: address spaces, alignment, and the hardware's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.cpu.masks import MaskWriter
from treadle.backends.llvm.text import Reg

GENERIC, GLOBAL, SHARED = "ptr", "ptr addrspace(1)", "ptr addrspace(3)"
ORDER = 'syncscope("device") monotonic'


def size_of(element: str) -> int:
    return {"float": 4, "double": 8}.get(element) or int(element[1:]) // 8


def i32(number: int) -> Reg:
    return Reg("i32", 0, str(number))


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

    def read(self, element: str, pointer: Reg, volatile: bool = False, constant: bool = False) -> Reg:
        """What is `constant` while the kernel runs can go through the read-only cache."""
        self.globals["!1"] = "!1 = !{}"
        opcode = "load volatile" if volatile else "load"
        hint = ", !invariant.load !1" if constant else ""
        return self.let(element, 0, f"{opcode} {element}, {pointer}, align {size_of(element)}{hint}")

    def write(self, value: Reg, pointer: Reg, volatile: bool = False) -> None:
        opcode = "store volatile" if volatile else "store"
        self.do(f"{opcode} {value}, {pointer}, align {size_of(value.element)}")

    def atomic(self, verb: str, pointer: Reg, value: Reg) -> Reg:
        return self.let(
            value.element, 0, f"atomicrmw {verb} {pointer}, {value} {ORDER}, align {size_of(value.element)}"
        )

    def compare_exchange(self, pointer: Reg, expected: Reg, desired: Reg) -> Reg:
        word = expected.element
        text = f"cmpxchg {pointer}, {expected}, {desired} {ORDER} monotonic, align {size_of(word)}"
        return self.let(word, 0, f"extractvalue {self.let(f'{{{word}, i1}}', 0, text)}, 0")

    def fence(self, scope: str = "gl") -> None:
        self.call("void", 0, f"llvm.nvvm.membar.{scope}")

    def special(self, name: str) -> Reg:
        """One of the registers that tell a thread where it is, such as `tid.x`."""
        return self.convert("zext", self.call("i32", 0, f"llvm.nvvm.read.ptx.sreg.{name}"), "i64")

    def argument(self, element: str, block: str, at: int) -> Reg:
        alignment = min(size_of(element), at & -at or 8)
        return self.let(element, 0, f"load {element}, {self.offset(Reg('ptr', 0, block), at)}, align {alignment}")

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
