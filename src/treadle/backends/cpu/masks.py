"""Masks on processors that have no registers for them.

Between basic blocks LLVM keeps a vector of `i1` in lanes of 16 bits or fewer, and packs and unpacks it at each end,
which takes longer than most branches do. So a mask crosses as a vector of `i32`. LLVM repeats the comparison that
gives it back in each block that uses it, where that costs nothing: blends and tests look only at the sign.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.backends.llvm.text import Arm, Reg, Writer


class MaskWriter(Writer):
    def __init__(self, has_mask_registers: bool) -> None:
        super().__init__()
        self.has_mask_registers = has_mask_registers

    def across_blocks(self, value: Reg) -> Reg:
        """The same value, for use in later blocks."""
        return self._narrowed(self._widened(value), value) if value.name[0] == "%" else value

    def either(self, condition: Reg, then: Arm, otherwise: Arm = tuple, rare: bool = False) -> list[Reg]:
        models: list[Reg] = []

        def run(arm: Arm) -> list[Reg]:
            models[:] = arm() or ()
            return list(map(self._widened, models))

        joined = super().either(condition, lambda: run(then), lambda: run(otherwise), rare)
        return list(map(self._narrowed, joined, models))

    def repeat(self, initial: Sequence[Reg], body: Callable[..., Sequence[Reg]]) -> list[Reg]:
        def step(*state: Reg) -> list[Reg]:
            return list(map(self._widened, body(*map(self._narrowed, state, initial))))

        return list(map(self._narrowed, super().repeat(list(map(self._widened, initial)), step), initial))

    def _widened(self, value: Reg) -> Reg:
        is_mask = value.element == "i1" and value.lanes > 1 and not self.has_mask_registers
        return self.convert("sext", value, "i32") if is_mask else value

    def _narrowed(self, wide: Reg, model: Reg) -> Reg:
        return wide if wide.element == model.element else self.binary("icmp slt", wide, 0)
