"""The instructions of one GPU thread. Arithmetic, indices and control flow are those of the CPU at one lane."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from treadle.backends.cpu.emitter import Emitter
from treadle.backends.cpu.frames import FrameLayout
from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.variance import Variance
from treadle.backends.cuda.libm import reduce_angle_text
from treadle.backends.cuda.target import Gpu
from treadle.backends.cuda.text import GpuWriter, size_of
from treadle.backends.llvm.arithmetic import Arithmetic
from treadle.backends.llvm.text import Reg, constant, element_type
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.core import Block, Inst
from treadle.ir.matmul import factors, transposed
from treadle.passes.fma import FUSABLE
from treadle.types.scalars import float64

MAX_PRINTED = 32


class Thread(Emitter):
    """It emits the instructions that touch no memory, which are all that a called function has."""

    out: GpuWriter

    def __init__(self, target: Gpu, functions: Mapping[Block, str]) -> None:
        lanes = Lanes(target, 1, Variance())
        lanes.out = GpuWriter()
        lanes.arithmetic = Arithmetic(lanes.out, target.converts_halves)
        super().__init__(lanes, FrameLayout((), 1), False)
        self.functions = functions

    def emit_call(self, inst: Inst) -> list[Reg]:
        out = self.out
        elements = [element_type(result.type) for result in inst.results]
        arguments = ", ".join(map(str, map(self.lanes.scalar, inst.operands)))
        record = _record(elements)
        results = out.let(record, 0, f"call {record} @{self.functions[inst.function]}({arguments})")
        return [out.let(element, 0, f"extractvalue {results}, {k}") for k, element in enumerate(elements)]

    def emit_product(self, inst: Inst) -> list[Reg]:
        """The CPU's loops would put the matrices on the stack."""
        a, b, addend = factors(inst.product, list(map(self.lanes.scalar, inst.operands)))
        apply = self.lanes.arithmetic.apply
        dtype = inst.results[0].type
        results = list[Reg]()
        for row, column in itertools.product(a, transposed(b)):
            total = addend[len(results)] if addend else constant(dtype, 0, 0)
            for x, y in zip(row, column):
                if dtype in FUSABLE:
                    total = apply(ops.FMA, dtype, [x, y, total])
                else:
                    total = apply(ops.ADD, dtype, [apply(ops.MUL, dtype, [x, y]), total])
            results.append(total)
        return results

    def emit_libm(self, inst: Inst) -> list[Reg]:
        self.out.globals["reduce_angle"] = reduce_angle_text()
        return [self.out.call("double", 0, "reduce_angle", *map(self.lanes.scalar, inst.operands))]

    def emit_print(self, inst: Inst) -> None:
        out = self.out
        lanes = self.lanes
        values = []
        for value in inst.operands:
            promoted = float64 if value.type.kind == "f" else value.type
            values.append(lanes.arithmetic.cast(lanes.scalar(value), value.type, promoted))
        conversions = [found.start() for found in re.finditer("%.", inst.format, re.DOTALL) if found[0] != "%%"]
        starts = [0, *conversions[MAX_PRINTED::MAX_PRINTED]]
        for part, (start, end) in enumerate(zip(starts, [*starts[1:], None])):
            stack_slot = self.print_arguments()
            at = 0
            for reg in values[part * MAX_PRINTED :][:MAX_PRINTED]:
                at += -at % size_of(reg.element)
                out.write(reg, out.offset(stack_slot, at))
                at += size_of(reg.element)
            out.call("i32", 0, "vprintf", out.string(inst.format[start:end]), stack_slot)

    def emit_breakpoint(self, inst: Inst) -> None:
        where = [inst.where] if inst.where else []
        raise CompileError("`breakpoint` cannot stop a GPU", 'Launch this kernel on the device "cpu".', where)

    def print_arguments(self) -> Reg:
        if MAX_PRINTED not in self.call_stack_slots:
            self.call_stack_slots[MAX_PRINTED] = self.out.alloca(f"[{MAX_PRINTED} x i64]")
        return self.call_stack_slots[MAX_PRINTED]

    def function_text(self, function: Block) -> str:
        out = self.out
        params = [Reg(element_type(param.type), 0, f"%p{k}") for k, param in enumerate(function.params)]
        self.lanes.define(function.params, params)
        results = self.block(function, function.yields)
        record = Reg(_record([result.element for result in results]), 0, "poison")
        for k, result in enumerate(results):
            record = out.let(record.element, 0, f"insertvalue {record}, {result}, {k}")
        out.do(f"ret {record}")
        name = f"{self.functions[function]}({', '.join(map(str, params))})"
        return out.definition(f"define internal {record.element} @{name} nounwind")

    def spend_fuel(self, work: Reg | int) -> None:
        """Nothing can interrupt a GPU."""


def _record(elements: Sequence[str]) -> str:
    return f"{{{', '.join(elements)}}}"
