"""Cut a kernel down to a function from what memory held before its launch, to the floats that reach the energy.

Such a program can run again and again, since the writes that remain in it are only ever differentiated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import NULL, Block, Inst, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.passes.accesses import INDIRECT, LOCAL
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.flow import describes_blocks, executed
from treadle.runtime.kernels.compiled import Compiled

_Field = tuple[object, ...]
"""The first three operands of a memory op, and the offset and the type of one scalar in that element."""


class Roles(NamedTuple):
    """What the roots of a kernel are to one launch within an energy."""

    varied: frozenset[Value]
    """Those whose floats may depend on the unknowns."""
    useful: frozenset[Value]
    """Those on whose floats the energy may depend."""
    read_write: frozenset[Value]
    are_aliased: bool
    """Whether a written root shares memory with another."""
    threads_conflict: bool


class Isolated(NamedTuple):
    """Only local arrays, varied loads and useful writes have a `grad`."""

    program: Program
    local: set[Value]
    """The pointers to local arrays."""


def isolate(compiled: Compiled, roles: Roles) -> Isolated:
    if describes_blocks(compiled.primal.block):
        fact = f"cannot find the Hessian of kernel `{compiled.name}`, which uses tiles"
        raise CompileError(fact, "Have each thread add its own term to the total.", [compiled.where])
    isolator = _Isolator(compiled, roles)
    program = remove_dead_code(isolator.run(compiled.primal), keep_checks=False)
    for inst in executed(program.block):
        if not isolator.stale.isdisjoint(inst.results):
            fact = "reads what the same launch may have written"
            isolator.refuse(inst, fact, "Keep the value in a variable, add with `+=`, or split the kernel in two.")
    return Isolated(program, isolator.local)


class _Isolator(Rewriter):
    def __init__(self, compiled: Compiled, roles: Roles) -> None:
        super().__init__()
        self.compiled = compiled
        self.roles = roles
        self.roots: dict[Inst, set[Value]] = defaultdict(set)
        for access in (*compiled.effects.accesses, *compiled.effects.local_accesses):
            self.roots[access.inst].add(access.root)
        self.local: set[Value] = set()
        self.stale: set[Value] = set()
        """Loaded values that the launch itself did not find in memory as it was before."""
        self.written: set[Value] = set()
        self.stored: dict[_Field, tuple[Inst, Value]] = {}
        """What this thread is known to have left in memory."""

    def refuse(self, inst: Inst, fact: str, advice: str) -> NoReturn:
        fact = f"cannot find the Hessian of kernel `{self.compiled.name}`, which {fact}"
        raise CompileError(fact, advice, [inst.where or self.compiled.where])

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op in ops.OUTPUT:
            return ()
        if inst.op is ops.CUSTOM:
            if not inst.rules.gradient or inst.rules.is_exact:
                return self.inline(inst.blocks[0])
            self.check_rule(inst)
        if inst.op is ops.LOOP:
            self.note_writes(inst.blocks[0].walk())
        if inst.op not in ops.MEMORY:
            return super().rewrite(inst, operands)
        roots = self.roots[inst]
        if roots == {LOCAL} or operands[0].made_by(ops.BUFFER):
            self.local.add(operands[0])
            return super().rewrite(inst, operands)
        if LOCAL in roots:
            self.refuse(inst, "chooses between a local array and another", "Choose between their elements instead.")
        return self.load(inst, operands) if inst.op is ops.LOAD else self.write(inst, operands)

    def inline(self, block: Block, arguments: Values = ()) -> Values:
        before = dict(self.stored)
        results = super().inline(block, arguments)
        self.stored = {field: known for field, known in self.stored.items() if before.get(field) is known}
        return results

    def check_rule(self, custom: Inst) -> None:
        """Its arguments must be all that a hand-written gradient depends on."""
        parameters = self.compiled.effects.parameters
        for inst in Block((), [custom]).walk():
            if inst.op in ops.MEMORY and any(value.type.kind == "f" for value in (*inst.results, *inst.operands[3:])):
                base = inst.operands[0]
                roots = self.roots[inst] or {parameters[base][1].data if base in parameters else INDIRECT}
                is_varied = not roots.isdisjoint(self.roles.varied) and not base.made_by(ops.BUFFER)
                if is_varied or (inst.op is not ops.LOAD and not self.roots[inst].isdisjoint(self.roles.useful)):
                    fact = "gives arrays that depend on `x` to a function with a custom gradient"
                    self.refuse(inst, fact, "Pass it the elements instead, or remove its `func_grad`.")

    def aliases(self, inst: Inst) -> set[Value]:
        """The roots through which the launch may both read and write what an instruction touches."""
        own = self.roots[inst] & self.roles.read_write
        return set(self.roles.read_write) if own and self.roles.are_aliased else own

    def note_writes(self, insts: Iterable[Inst]) -> None:
        for inst in insts:
            if inst.op in ops.MEMORY and inst.op is not ops.LOAD:
                aliases = self.aliases(inst)
                self.written |= aliases
                self.stored = {f: known for f, known in self.stored.items() if aliases.isdisjoint(self.roots[known[0]])}

    def load(self, inst: Inst, operands: Values) -> Values:
        data, grad, offset = operands[:3]
        types = [result.type for result in inst.results]
        grad = NULL if self.roots[inst].isdisjoint(self.roles.varied) else grad
        values = self.builder.effect(ops.LOAD, (data, grad, offset), inst.field_offsets, types)
        aliases = self.aliases(inst)
        if inst.op is not ops.LOAD or (aliases and self.roles.threads_conflict):
            self.stale.update(values)
        elif not aliases.isdisjoint(self.written):
            self.stale.update(values)
            known = [self.stored.get((*operands[:3], *field)) for field in zip(inst.field_offsets, types)]
            return [value if found is None else found[1] for found, value in zip(known, values)]
        return values

    def write(self, inst: Inst, operands: Values) -> Values:
        data, grad, offset, *values = operands
        self.builder.forget_memory()
        results = self.load(inst, operands) if inst.results else ()
        self.builder.forget_memory()
        self.note_writes([inst])
        if inst.op is ops.STORE and self.aliases(inst):
            self.stored |= {(data, grad, offset, at, x.type): (inst, x) for at, x in zip(inst.field_offsets, values)}
        floats = {at: value for at, value in zip(inst.field_offsets, values) if value.type.kind == "f"}
        if floats and not self.roots[inst].isdisjoint(self.roles.useful):
            if inst.op not in (ops.STORE, ops.ACCUMULATE, ops.FETCH_ADD):
                self.refuse(inst, "combines floats by an atomic other than an add", "Use `min` or `max` in a loop.")
            op = ops.STORE if inst.op is ops.STORE else ops.ACCUMULATE
            self.builder.effect(op, (data, grad, offset, *floats.values()), tuple(floats))
        return results
