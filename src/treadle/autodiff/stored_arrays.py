"""Make arrays whose descriptors lie in memory look like arguments, which can then have tangents.

A descriptor has no room for the address of a tangent. So each address that the program loads is compared with those of
some parameters, and replaced by the one that it equals.
"""

from collections import defaultdict
from collections.abc import Mapping

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import NULL, Inst, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.passes.accesses import INDIRECT, find_accesses


def match_stored_arrays(program: Program, own: Mapping[Value, Value], added: Mapping[Value, Value]) -> Program:
    """Both mappings lead from an array's `data` to its `grad`. A stored array that is not `added` has no gradient."""
    roots: dict[Inst, list[Value]] = defaultdict(list)
    for access in find_accesses(program, {}):
        roots[access.inst].append(access.root)
    matched = _Matcher(roots, own, added).run(program)
    matched.block.params = [*program.block.params, *added, *added.values()]
    return matched


class _Matcher(Rewriter):
    def __init__(self, roots: Mapping[Inst, Values], own: Mapping[Value, Value], added: Mapping[Value, Value]) -> None:
        super().__init__()
        self.roots = roots
        self.own = own
        self.added = added

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        roots = self.roots.get(inst, ())
        if INDIRECT not in roots or all(value.type.kind != "f" for value in inst.results or inst.operands[3:]):
            return super().rewrite(inst, operands)
        apply = self.builder.apply
        address, original_grad, *rest = operands
        data = address
        grad = NULL if all(root is INDIRECT or root in self.own for root in roots) else original_grad
        candidates = {root: self.own[root] for root in roots if root in self.own} | {**self.added}
        for candidate, its_grad in candidates.items():
            is_match = apply(ops.EQ, address, candidate)
            data, grad = apply(ops.SELECT, is_match, candidate, data), apply(ops.SELECT, is_match, its_grad, grad)
        return super().rewrite(inst, [data, NULL if original_grad is NULL else grad, *rest])
