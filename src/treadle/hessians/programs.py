"""The kernels that are made from a kernel: they count, list addresses, and find second or first derivatives.

Each takes the kernel's own arguments and some tables, and runs a range of its threads, numbered along one axis.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from treadle.autodiff.forward import tangent_program
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.reverse import adjoint_program
from treadle.autodiff.spectral.rules import without_markers
from treadle.autodiff.spectral.splitting import decomposes, split_close_values
from treadle.frontend.functions import as_passed, parameter_tree
from treadle.frontend.memory import Element
from treadle.hessians.elements import Numbering, Structure
from treadle.hessians.isolation import Roles, isolate
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import TRUE, Block, Effect, Inst, Program, Value
from treadle.ir.expr import Expr, Operand
from treadle.ir.rewriter import Rewriter
from treadle.passes.accesses import LOCAL, find_accesses
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.dependences import Pass
from treadle.passes.flow import executed
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.compiling import compiling
from treadle.runtime.kernels.signatures import Signature
from treadle.types.arrays import array_type
from treadle.types.scalars import HALVES, ScalarType, float32, float64, int32, int64, pointer

_UNKNOWNS, _UNKNOWNS_GRAD, _OUTPUTS, _OUTPUTS_GRAD, _DIRECTION, _PRODUCT = _MARKERS = [Value(pointer) for _ in range(6)]
"""To autodiff these are arrays, the last two of them the tangents of the first two. Their offsets are numbers."""

_ELEMENT_SHIFT = 32
"""The offset of an unknown is its element, shifted by this, plus its number there."""


class Sizes(NamedTuple):
    """Of each thread."""

    elements: int
    widest: int
    outputs: int


class ElementKernels:
    """The kernels for one kernel in some roles. `scalar` is that of the blocks, and `ndim` that of the launch."""

    def __init__(self, base: Compiled, roles: Roles, ndim: int, scalar: ScalarType) -> None:
        self.base = base
        self.ndim = ndim
        self.scalar = scalar
        self.structure = Structure(isolate(base, roles))
        counting = Numbering(self.structure)
        counting.run(self.structure.program)
        constants = [count.constant for count in counting.counts[:3]]
        self.sizes = None if None in constants else Sizes(*constants)
        """Those of all threads, if they are known without counting."""
        self.recent: dict[int, Any] = {}
        """The latest assemblies of an energy's first launch of this kind, of its second, and so on."""
        self.sets_every_entry = False
        """Whether `hessian` does, so that its blocks need not be zero before."""

    @cached_property
    def counting(self) -> Compiled:
        """Its table gets a row for each of the `Sizes`, with a column for each thread."""
        with compiling():
            thread = _Thread(self, sizes=(int32, 2))
            numbering = _Counting(self.structure, thread)
            numbering.inline(self.structure.program.block)
            for row, count in enumerate(numbering.counts[:3]):
                thread.store("sizes", [row, thread.number], count)
            return thread.finish("counts")

    @cached_property
    def addressing(self) -> Compiled:
        """`unknowns` gets a column for each element. `outputs` gets twice each address, plus one for a store."""
        with compiling():
            thread = _Thread(self, unknowns=(int64, 2), outputs=(int64, 1))
            _Addressing(self.structure, thread).inline(self.structure.program.block)
            return thread.finish("addresses")

    @cached_property
    def hessian(self) -> Compiled | None:
        """`blocks[a, b, element]` gets second derivatives of the weighted outputs. Linear kernels have none."""
        with compiling():
            seeds = {_UNKNOWNS: _DIRECTION, _UNKNOWNS_GRAD: _PRODUCT}
            program = tangent_program(self._adjoint(order=2), seeds)
            sums = [inst for inst in program.block.walk() if _is_access(inst, _PRODUCT)]
            self.sets_every_entry = self.sizes is not None and self.sizes.widest == len({*sums} & {*program.block.body})
            return self._for_each_direction(program, _PRODUCT, "hessian") if sums else None

    @cached_property
    def jacobian(self) -> Compiled:
        """`blocks[output, b, element]` gets the derivative of an output of the element's thread."""
        with compiling():
            return self._for_each_direction(self._adjoint(order=1), _UNKNOWNS_GRAD, "jacobian")

    def _adjoint(self, order: int) -> Program:
        """With no launch to leave a log, it runs the forward pass itself for what that loads from local arrays."""
        marked = _Marking(self.structure).run(self.structure.program)
        marked.block.params = [*marked.block.params, *_MARKERS[:4]]
        if decomposes(marked.block):
            marked = split_close_values(marked, order)
        local = [access.inst for access in find_accesses(marked, {}) if access.root is LOCAL]
        kept = [inst for inst in executed(marked.block) if inst.op is ops.KEEP]
        log = Log((result for inst in (*local, *kept) for result in inst.results), ops.SCRATCH_ROOT)
        adjoint = adjoint_program(marked, log, keeps_rules=order > 1)
        log.keep_only_those_read_by(adjoint)
        if not log.values:
            return adjoint
        forward = forward_program(marked, log, keeps_rules=order > 1)
        return Rewriter().run(
            Program(adjoint.name, Block(adjoint.block.params, forward.block.body + adjoint.block.body))
        )

    def _for_each_direction(self, program: Program, result: Value, name: str) -> Compiled:
        thread = _Thread(self, weights=(float64, 1), blocks=(self.scalar, 3))
        direction = Value(int64, non_negative=True)
        _Unmarking(thread, Expr(thread.builder, direction).cast(int32), result).inline(program.block)
        block = remove_dead_code(without_markers(Program(name, thread.builder.finish()), False), False).block
        once, repeated = _by_dependence(block, direction)
        builder = thread.builder = Builder()
        builder.block.body = once
        builder.close_loop(builder.cast(thread.extent("blocks"), int64), [], Block([direction], repeated, [TRUE]))
        return thread.finish(name)


def _is_access(inst: Inst, base: Value) -> bool:
    return inst.op in ops.MEMORY and inst.operands[0] is base


def _by_dependence(block: Block, direction: Value) -> tuple[list[Inst], list[Inst]]:
    """The code that is the same for each direction, and the rest. Back ends move no loops, such as those of `svd3`."""
    variant = {direction}
    once: list[Inst] = []
    repeated: list[Inst] = []
    for inst in block.body:
        code = Block((), [inst])
        has_state = inst.effect is Effect.WRITES or any(inner.op in (ops.FRAME, ops.BUFFER) for inner in code.walk())
        if has_state or not variant.isdisjoint(code.free_values()):
            variant.update(inst.results)
            repeated.append(inst)
        else:
            once.append(inst)
    return once, repeated


class _Thread:
    """A kernel in the making. It always has two tables.

    `settings` holds the first thread of the range, the address from which others count, and the launch's extents.
    `starts` has a column for each thread, with its first element and its first output.
    """

    def __init__(self, kernels: ElementKernels, **tables: tuple[ScalarType, int]) -> None:
        self.kernels = kernels
        self.builder = Builder()
        tables = {"settings": (int64, 1), "starts": (int32, 2), **tables}
        self.tables = {name: parameter_tree(name, array_type(*kind)) for name, kind in tables.items()}
        self.lane = Expr(self.builder, self.builder.apply(ops.TID, attr=0))
        first = self.load("settings", [0]).cast(int32)
        self.number = first + self.lane
        self.origin = self.load("settings", [1])
        self.indices = self._indices()
        self.has_elements = bool(kernels.structure.repeated)
        """Whether it may be more than one element."""
        if sizes := kernels.sizes:
            self.first_element, self.first_output, self.column = self.number, self.number * sizes.outputs, self.lane
        else:
            self.first_element, self.first_output = (self.load("starts", [row, self.number]) for row in range(2))
            self.column = self.first_element - self.load("starts", [0, first]) if self.has_elements else self.lane

    def _indices(self) -> list[Value]:
        indices, rest = [], self.number
        for axis in reversed(range(1, self.kernels.ndim)):
            extent = self.load("settings", [2 + axis]).cast(int32)
            indices.append(rest.apply(ops.REM, extent).value)
            rest = rest / extent
        return [rest.value, *reversed(indices)]

    def index(self, tid: Inst) -> Values:
        """What `tid` was in the original launch."""
        return [self.indices[tid.axis] if tid.axis < len(self.indices) else zero(int32)]

    def extent(self, table: str) -> Value:
        return self.tables[table].field("shape").leaves[0]

    def load(self, table: str, indices: Sequence[Operand]) -> Expr:
        return Expr(self.builder, self._element(table, indices).access(self.builder, ops.LOAD, [0])[0])

    def store(self, table: str, indices: Sequence[Operand], value: Value) -> None:
        self._element(table, indices).access(self.builder, ops.STORE, [0], [value])

    def _element(self, table: str, indices: Sequence[Operand]) -> Element:
        return Element(as_passed(self.tables[table]), [self.lane.like(index).value for index in indices], table)

    def finish(self, name: str) -> Compiled:
        base = self.kernels.base
        trees = list(self.tables.values())
        program = Program(f"{base.name}_{name}", self.builder.finish())
        program = remove_dead_code(without_markers(program, keep_checks=False), keep_checks=False)
        program.block.params = [*base.primal.block.params, *(leaf for tree in trees for leaf in tree.leaves)]
        made = copy.copy(base)
        vars(made).pop("fingerprint", None)
        made.rules = []
        made.checks_finite = False
        made.set_program(program, base.signature.extended(Signature(name, list(self.tables), trees).arrays), Pass.PLAIN)
        return made


class _Counting(Numbering):
    def __init__(self, structure: Structure, thread: _Thread) -> None:
        super().__init__(structure, thread.builder)
        self.thread = thread

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.CUSTOM:
            return self.inline(inst.blocks[0])
        return self.thread.index(inst) if inst.op is ops.TID else super().rewrite(inst, operands)


class _Addressing(_Counting):
    def unknown(self, address: Expr, value: Value) -> Value:
        thread = self.thread
        column = thread.first_element + self.element
        thread.store("unknowns", [self.counts.unknowns, column], (address - thread.origin).value)
        return value

    def output(self, address: Expr, value: Value | None, is_store: bool) -> None:
        thread = self.thread
        position = thread.first_output + self.counts.outputs
        thread.store("outputs", [position], ((address - thread.origin) * 2 + int(is_store)).value)


class _Marking(Numbering):
    """Each unknown borrows the derivatives of a load from `_UNKNOWNS`, and each output is added to `_OUTPUTS`.

    That happens in float32 where memory holds 16 bits, which would be too few for the derivatives.
    """

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        is_widened = inst.op is ops.CAST and inst.operands[0].inst in self.structure.loads
        return super().rewrite(inst, [_unnarrowed(operands[0])] if is_widened else operands)

    def unknown(self, address: Expr, value: Value) -> Value:
        element, number = (address.like(count).cast(int64) for count in (self.element, self.counts.unknowns))
        offset = (element << _ELEMENT_SHIFT) + number
        wide = self.builder.cast(value, float32) if value.type in HALVES else value
        [lender] = self.builder.effect(ops.LOAD, (_UNKNOWNS, _UNKNOWNS_GRAD, offset.value), (0,), [wide.type])
        return self.builder.cast(self.builder.apply(ops.BORROW, lender, wide), value.type)

    def output(self, address: Expr, value: Value | None, is_store: bool) -> None:
        if value is not None:
            offset = self.builder.cast(self.counts.outputs, int64)
            self.builder.effect(ops.ACCUMULATE, (_OUTPUTS, _OUTPUTS_GRAD, offset, _unnarrowed(value)), (0,))


def _unnarrowed(value: Value) -> Value:
    cast = value.made_by(ops.CAST)
    return cast.operands[0] if cast and value.type in HALVES and cast.operands[0].type is float32 else value


class _Unmarking(Rewriter):
    """Gives the markers their meaning, for one direction. What is added to `result` goes into the blocks."""

    def __init__(self, thread: _Thread, direction: Expr, result: Value) -> None:
        super().__init__(thread.builder)
        self.thread = thread
        self.direction = direction
        self.result = result

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.TID:
            return self.thread.index(inst)
        if inst.op not in ops.MEMORY or operands[0] not in _MARKERS:
            return super().rewrite(inst, operands)
        thread, direction = self.thread, self.direction
        marker, _, offset, *values = operands
        number = direction.like(offset).cast(int32)
        if marker is self.result:
            element = (direction.like(offset) >> _ELEMENT_SHIFT).cast(int32) if thread.has_elements else 0
            entry = self.builder.cast(values[0], thread.kernels.scalar)
            thread.store("blocks", [direction, number, thread.column + element], entry)
        if inst.op is not ops.LOAD:
            return ()
        dtype = inst.results[0].type
        if marker is _OUTPUTS_GRAD and self.result is _PRODUCT:
            return [thread.load("weights", [thread.first_output + number]).cast(dtype).value]
        return [zero(dtype) if marker is _UNKNOWNS else direction.apply(ops.EQ, number).cast(dtype).value]
