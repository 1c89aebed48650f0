"""Expand `grad(f)(...)`, the gradient of a function inside a kernel, into ordinary IR."""

from treadle.autodiff.activity import find_active
from treadle.autodiff.log import Log
from treadle.autodiff.reverse import Adjoints, Reverse
from treadle.autodiff.spectral.splitting import decomposes, split_close_values
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.calls import check_size
from treadle.ir.core import Inst, Program, Value, const
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.flow import executed


def expand_gradients(program: Program) -> Program:
    if not any(inst.op is ops.GRADIENT for inst in program.block.walk()):
        return program
    return remove_dead_code(_Expander().run(program))


class _Expander(Rewriter):
    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is not ops.GRADIENT:
            return super().rewrite(inst, operands)
        block = self.copy(inst.blocks[0])
        if decomposes(block):  # The gradient may be differentiated in its turn.
            block = split_close_values(Program("function", block), order=2).block
        check_size(self.builder.count)  # Each level of nesting multiplies the code.
        for inner in executed(block):
            if inner.op in ops.MEMORY and inner.op is not ops.LOAD:
                fact = "`grad` cannot take a function that writes to an array"
                raise CompileError(fact, positions=[where for where in (inst.where, inner.where) if where])
        reverse = _WithConstantArrays(Log(), {}, checks_finite=False)
        reverse.builder = self.builder
        reverse.active = find_active(block, lambda grad: False, block.params)
        adjoints = reverse.differentiate(block, operands, [const(block.yields[0].type, 1)])
        return [adjoints.get(param, zero(param.type)) for param in block.params]


class _WithConstantArrays(Reverse):
    """The loads that it computes again keep their gradients, for whoever differentiates the result."""

    def sweep_memory(self, inst: Inst, seeds: list[Value | None], adjoints: Adjoints) -> None:
        pass
