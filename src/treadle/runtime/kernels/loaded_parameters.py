"""A kernel that takes arrays of one element in the place of some values, and loads those before all else."""

from __future__ import annotations

from treadle.frontend.functions import as_passed, parameter_tree
from treadle.frontend.memory import Element
from treadle.frontend.objects import Tree, leaves, rebuild
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import Program
from treadle.ir.rewriter import Rewriter
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.compiling import remembered
from treadle.types.arrays import ArrayType, array_type
from treadle.types.scalars import int32


def loading_parameters(base: Compiled, positions: frozenset[int]) -> Compiled:
    def make() -> Compiled:
        params = iter(base.lowered.block.params)
        signature = base.signature
        parameters = {name: rebuild(dtype, params) for name, dtype in zip(signature.names, signature.types)}
        rewriter = Rewriter()
        rewriter.builder.where = base.where
        for position in sorted(positions):
            name = signature.names[position]
            value = parameters[name]
            parameters[name] = parameter_tree(name, array_type(value.type, 1))
            rewriter.copies.update(zip(value.leaves, load_parameter(rewriter.builder, parameters[name], name)))
        rewriter.inline(base.lowered.block)
        block = rewriter.builder.finish()
        block.params = leaves(tuple(parameters.values()))
        made = Compiled(Program(base.name, block), parameters, base.where, base.has_backward, base.checks_finite)
        made.blocks = base.blocks
        return made

    return remembered(base.derived, positions, make)


def load_parameter(builder: Builder, array: Tree[ArrayType], name: str) -> Values:
    element = Element(as_passed(array), [zero(int32)], name)
    return element.access(builder, ops.LOAD, range(len(element.type._leaves_)))
