"""The registers that hold a program's values across the lanes of a vector, and the mask of the lanes that run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from treadle.backends.cpu.masks import MaskWriter
from treadle.backends.cpu.target import Target
from treadle.backends.cpu.variance import Variance
from treadle.backends.llvm.arithmetic import Arithmetic
from treadle.backends.llvm.text import Arm, Reg, constant, integers, literal, stored_element
from treadle.ir.core import Value

_Result = TypeVar("_Result")


class Lanes:
    """A uniform value has a scalar, a varying one a vector, and a linear one both: its scalar is that of lane 0.

    Code runs only while some lane does, so uniform work needs no mask. With one lane everything is uniform.
    """

    def __init__(self, target: Target, width: int, variance: Variance) -> None:
        self.target = target
        self.width = width
        self.variance = variance
        self.out = MaskWriter(target.has("avx512f"))
        self.arithmetic = Arithmetic(self.out, target.converts_halves, target.has("avx512f"))
        self.all_lanes = self.mask = literal("i1", width, 1)
        self._scalars: dict[Value, Reg] = {}
        self._vectors: dict[Value, Reg] = {}
        self._gaps: dict[Value, list[str]] = {}
        self.loaders: dict[Value, Callable[[], Reg]] = {}
        """For the varying values that stay in memory, and are loaded at each use."""

    def define(self, values: Sequence[Value], regs: Sequence[Reg]) -> None:
        gap = self.out.gap() if any(not reg.lanes for reg in regs) else []
        for value, reg in zip(values, regs):
            (self._vectors if reg.lanes else self._scalars)[value] = self.out.across_blocks(reg)
            self._gaps[value] = gap

    @contextmanager
    def temporary_definitions(self) -> Iterator[None]:
        """Forget afterwards what is defined here, so that the same instructions can be emitted again."""
        scalars = dict(self._scalars)
        vectors = dict(self._vectors)
        yield
        self._scalars = scalars
        self._vectors = vectors

    @contextmanager
    def widened(self, width: int) -> Iterator[None]:
        """Emit code for `width` lanes within code for one."""
        before = self.width, self.all_lanes, self.mask, self._vectors
        self.width = width
        self._vectors = {}
        self.all_lanes = self.mask = literal("i1", width, 1)
        yield
        self.width, self.all_lanes, self.mask, self._vectors = before

    def scalar(self, value: Value) -> Reg:
        return self._scalars[value] if value.constant is None else constant(value.type, 0, value.constant)

    def vector(self, value: Value) -> Reg:
        if value.constant is not None:
            return constant(value.type, self.width, value.constant)
        if value in self.loaders:
            return self.loaders[value]()
        if value not in self._vectors:
            with self.out.at(self._gaps[value]):  # Beside the scalar, where every later use can see it
                vector = self.out.splat(self._scalars[value], self.width)
                if step := self.variance[value]:
                    vector = self.out.binary("add", vector, integers(vector.element, range(0, step * self.width, step)))
            self._vectors[value] = vector
        return self._vectors[value]

    def get(self, value: Value, as_vector: bool) -> Reg:
        return self.vector(value) if as_vector else self.scalar(value)

    def like(self, values: Sequence[Value], models: Sequence[Value]) -> list[Reg]:
        """Each value in the form that its model has."""
        return [self.get(value, not self.variance.uniform(model)) for value, model in zip(values, models)]

    # Masks

    def among(self, condition: Reg) -> Reg:
        return condition if self.mask is self.all_lanes else self.out.binary("and", self.mask, condition)

    def if_some_are_idle(self, mask: Reg, then: Arm, otherwise: Arm = tuple) -> Sequence[Reg]:
        if mask is self.all_lanes:
            return otherwise() or ()
        return self.out.either(self.out.binary("icmp ne", self.bits(mask), -1), then, otherwise, rare=True)

    def bits(self, mask: Reg) -> Reg:
        return self.out.let(f"i{self.width}", 0, f"bitcast {mask} to i{self.width}")

    def any(self, mask: Reg) -> Reg:
        return self.out.binary("icmp ne", self.bits(mask), 0)

    def masked(self, mask: Reg, emit: Callable[[], _Result]) -> _Result:
        outer = self.mask
        self.mask = mask
        result = emit()
        self.mask = outer
        return result

    # One lane at a time

    def spill(self, reg: Reg) -> Reg:
        stack_slot = self.out.alloca(reg.type)
        self.out.store(reg, stack_slot)
        return stack_slot

    def for_each_lane(self, body: Callable[[Reg], object], backward: bool = False) -> None:
        """Emit a loop over the running lanes, of which there must be one at least."""
        out = self.out

        def step(left: Reg) -> list[Reg]:
            if backward:
                lane = out.binary("xor", out.intrinsic("ctlz", left, literal("i1", 0, 1)), 63)
                body(lane)
                without_lane = out.binary("xor", out.binary("shl", left.like(1), lane), -1)
            else:
                body(out.intrinsic("cttz", left, literal("i1", 0, 1)))
                without_lane = out.binary("add", left, -1)
            left = out.binary("and", left, without_lane)
            return [out.binary("icmp ne", left, 0), left]

        out.repeat([out.convert("zext", self.bits(self.mask), "i64")], step)

    def map_lanes(self, args: Sequence[Reg], elements: Sequence[str], body: Callable[..., Sequence[Reg]]) -> list[Reg]:
        """Run `body` on the scalars of each running lane, and collect results of the types `elements`."""
        out = self.out
        stack_slots = [self.spill(self.stored(arg)) for arg in args]
        results = [self.spill(literal(element, self.width, 0)) for element in elements]

        def one(lane: Reg) -> None:
            units = ["i8" if arg.element == "i1" else arg.element for arg in args]
            scalars = [
                out.load(unit, 0, out.offset(stack_slot, lane, unit)) for unit, stack_slot in zip(units, stack_slots)
            ]
            for value, stack_slot in zip(body(*scalars), results):
                out.store(value, out.offset(stack_slot, lane, value.element))

        self.for_each_lane(one)
        return [out.load(element, self.width, stack_slot) for element, stack_slot in zip(elements, results)]

    # Calls

    def pass_values(self, stack_slot: Reg, regs: Sequence[Reg]) -> None:
        for position, reg in enumerate(regs):
            self.out.store(self.stored(reg), self.out.offset(stack_slot, 8 * self.width * position))

    def passed_values(self, stack_slot: Reg, values: Sequence[Value]) -> list[Reg]:
        return [
            self.fetch(self.out.offset(stack_slot, 8 * self.width * position), value)
            for position, value in enumerate(values)
        ]

    # In memory a truth value is a byte

    def stored(self, reg: Reg) -> Reg:
        return self.out.convert("zext", reg, "i8") if reg.element == "i1" else reg

    def loaded(self, reg: Reg, value: Value) -> Reg:
        return self.out.binary("icmp ne", reg, 0) if value.type.kind == "b" else reg

    def fetch(self, pointer: Reg, value: Value) -> Reg:
        """Load what was stored of `value`: a scalar if it is uniform, and a vector otherwise."""
        element = stored_element(value.type)
        return self.loaded(self.out.load(element, 0 if self.variance.uniform(value) else self.width, pointer), value)
