"""One kernel from several. An element that only its own thread touches stays in registers from one to the next.

The programs are copied after autodiff, and no multiply-add is formed across them.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from treadle.autodiff.log import Log
from treadle.backends.cpu.pool import ARGUMENTS
from treadle.frontend.functions import parameter_tree
from treadle.frontend.objects import Tree
from treadle.functions.steps import Step
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import NULL, Block, Inst, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.passes.accesses import Access
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.dependences import Pass
from treadle.runtime.commands.command import Copy, Fill
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.compiling import compiling
from treadle.runtime.kernels.effects import MemoryEffects
from treadle.runtime.kernels.signatures import Signature
from treadle.runtime.kernels.utility_kernels import copy_elements, fill_elements
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import Layout, holds_arrays, layout_of
from treadle.runtime.memory.regions import Allocation, MemorySpace, Region, overlap
from treadle.types.arrays import ArrayType
from treadle.types.scalars import ScalarType, pointer

_NOT_FUSED = (ops.BUFFER, ops.FRAME, ops.SHARED, ops.FOREACH, *ops.OUTPUT, ops.CUSTOM)
_MAX_INSTRUCTIONS = 400
"""A longer kernel spends its time computing, and would be compiled again for nothing."""


class Pattern(enum.Enum):
    """How the threads of a launch use an array."""

    OWN = enum.auto()
    """Each touches only the element at its own index."""
    ADDS = enum.auto()
    ANY = enum.auto()


class _Source:
    """A program that can be fused."""

    def __init__(self, effects: MemoryEffects) -> None:
        self.effects = effects
        insts = list(effects.program.block.walk())
        self.size = len(insts)
        used = {value for inst in insts for value in (inst.operands[2:] if inst.op in ops.MEMORY else inst.operands)}
        used.update(value for inst in insts for block in inst.blocks for value in block.yields)
        offsets = effects.signature.offsets
        self.parameters = sorted(used & offsets.keys(), key=offsets.__getitem__)
        """Those that are used other than as the address of an access."""
        self.is_fusable = (
            self.size <= _MAX_INSTRUCTIONS
            and not any(inst.op in _NOT_FUSED for inst in insts)
            and not any(value.type is pointer for value in self.parameters)
        )
        self.patterns = {root: _pattern([a for a in effects.accesses if a.root is root]) for root in effects.roots}
        sizes = {value for root in effects.roots for value in _sizes(effects, root)}
        self.scalars = [value for value in self.parameters if value not in sizes]


def _sizes(effects: MemoryEffects, root: Value) -> list[Value]:
    parameter = effects.parameters[root][1]
    return [*parameter.shape, *parameter.strides]


def _pattern(accesses: Sequence[Access]) -> Pattern:
    def is_own(access: Access) -> bool:
        threads = [index.made_by(ops.TID) for index in access.indices or ()]
        return bool(threads) and all(thread and thread.axis == axis for axis, thread in enumerate(threads))

    if all(map(is_own, accesses)):
        return Pattern.OWN
    return Pattern.ADDS if all(access.inst.op is ops.ACCUMULATE for access in accesses) else Pattern.ANY


@lru_cache(maxsize=4096)
def _source_of(owner: Compiled | MemoryEffects) -> _Source:
    with compiling():
        return _Source(MemoryEffects(owner.forward(Log()), owner.signature) if isinstance(owner, Compiled) else owner)


class Part:
    """A step as a part of a fused launch."""

    def __init__(self, name: str, source: _Source, extents: tuple[int, ...], views: dict[Value, Buffer], packed: bytes):
        self.name = name
        self.source = source
        self.size = source.size
        self.extents = extents
        self.views = {root: views[root] for root in source.effects.roots}
        self.packed = packed
        self.is_zero = False
        """Whether all its numbers are zero, and will be in other traces too."""
        self.device: MemorySpace = next(iter(views.values()))._memory.device
        self.accesses: list[tuple[Region, bool, Pattern]] = []
        for root, view in self.views.items():
            pattern = source.patterns[root]
            if pattern is Pattern.OWN and (view.shape != extents or view._layout.overlaps_itself):
                pattern = Pattern.ANY
            self.accesses.append((view, root in source.effects.written, pattern))

    def has_independent_threads(self) -> bool:
        for target, is_written, pattern in self.accesses:
            if is_written:
                others = [(view, own) for view, _, own in self.accesses if overlap(view, target)]
                same = target._address, target._layout, pattern
                if pattern is Pattern.ANY or any((view._address, view._layout, own) != same for view, own in others):
                    return False
        return True


def part_for(step: Step) -> Part | None:
    if step.is_opaque or not step.writes or not all(region._layout.size for region in (*step.reads, *step.writes)):
        return None
    part = _transfer(step) if step.launch is None else _kernel(step, step.launch)
    return part if part and part.source.is_fusable and part.has_independent_threads() else None


def _kernel(step: Step, launch: Launch) -> Part | None:
    compiled = launch.compiled
    if launch.log is not None or compiled.checks_finite or compiled.recorded.is_serial or step.effects is None:
        return None
    is_adjoint = isinstance(step.command, Adjoint)
    source = _source_of(step.effects if is_adjoint else compiled)
    if not (source.effects.roots and step.views.keys() >= set(source.effects.roots)):
        return None
    views = {}
    for root, view in step.views.items():  # A gradient is indexed by the strides of its array.
        own = launch.buffers[source.effects.parameters[root][0]]
        views[root] = _plain(view, layout_of(own.dtype, own.shape, own.strides))
    return Part(source.effects.program.name, source, launch.dim, views, launch.packed)


def _transfer(step: Step) -> Part | None:
    command = step.command
    buffers = [_plain(region, region._layout) for region in (*step.reads, *step.writes)]
    target = buffers[-1]
    if holds_arrays(target.dtype) or any(b._kernel_type_ is not target._kernel_type_ for b in buffers):
        return None
    if isinstance(command, Fill):
        element = command.element or bytes(target._layout.item_size)
        compiled = fill_elements.compiled([target.dtype, target._kernel_type_])
    elif isinstance(command, Copy) and command.source._memory.device is target._memory.device:
        element = b""
        compiled = copy_elements.compiled_for(buffers)
    else:
        return None
    views = {parameter.data: buffer for parameter, buffer in zip(compiled.signature.arrays, buffers)}
    packed = b"".join([*(buffer._packed for buffer in buffers), element])
    part = Part(type(command).__name__.lower(), _source_of(compiled), target.shape, views, packed)
    part.is_zero = isinstance(command, Fill) and not command.element
    return part


def _plain(region: Region, layout: Layout) -> Buffer:
    """Views that differ only in being writable are the same to a kernel."""
    return Buffer._on(layout_of(layout.type.dtype, layout.shape, layout.strides), region._memory, region._address)


class _Array(NamedTuple):
    """A parameter of a fused kernel."""

    type: ArrayType
    sizes: int
    """Arrays with the same number here have the same shape and strides."""
    is_in_registers: bool
    is_stored: bool


def fused_launch(parts: Sequence[Part], is_live: Callable[[Allocation], bool]) -> Launch:
    """`is_live` tells which memory is read after the launch."""
    buffers = {(v._memory, v._address, v._layout): v for part in parts for v in part.views.values()}
    position = {key: k for k, key in enumerate(buffers)}
    shared = {(v._memory, v._address, v._layout) for part in parts for v, _, p in part.accesses if p is not Pattern.OWN}
    sizes = list(dict.fromkeys((buffer.shape, buffer.strides) for buffer in buffers.values()))
    arrays = tuple(
        _Array(b._kernel_type_, sizes.index((b.shape, b.strides)), key not in shared, is_live(b._memory))
        for key, b in buffers.items()
    )
    wiring = tuple(
        (part.source, part.is_zero, tuple(position[v._memory, v._address, v._layout] for v in part.views.values()))
        for part in parts
    )
    scalars = []
    for part in parts:
        for value in () if part.is_zero else part.source.scalars:
            start = part.source.effects.signature.offsets[value] - ARGUMENTS
            scalars.append(part.packed[start : start + value.type._size_])
    first = parts[0]
    compiled = _fused(arrays, wiring)
    return Launch.planned(compiled, first.extents, list(buffers.values()), b"".join(scalars), first.device, False, True)


Wiring = tuple[tuple[_Source, bool, tuple[int, ...]], ...]
"""For each part, its program, whether its numbers are zero, and the array of the fused kernel for each of its roots."""


@lru_cache(maxsize=256)
def _fused(arrays: tuple[_Array, ...], wiring: Wiring) -> Compiled:
    with compiling():
        return _Fused(arrays, wiring)


class _Fused(Compiled):
    def __init__(self, arrays: Sequence[_Array], wiring: Wiring) -> None:
        trees = _array_parameters(arrays)
        builder = Builder()
        registers = _Registers(builder, {tree.leaves[0] for tree, own in zip(trees, arrays) if own.is_in_registers})
        for source, is_zero, positions in wiring:
            copies = {}
            for root, position in zip(source.effects.roots, positions):
                tree = trees[position]
                copies[root] = tree.leaves[0]
                copies |= zip(
                    _sizes(source.effects, root), [*tree.field("shape").leaves, *tree.field("strides").leaves]
                )
            for value in source.scalars:
                copies[value] = zero(value.type) if is_zero else Value(value.type, value.name, value.non_negative)
                trees += [] if is_zero else [Tree(value.type, [copies[value]])]
            _Splicer(builder, copies, registers).inline(source.effects.program.block)
        registers.spill([tree.leaves[0] for tree, own in zip(trees, arrays) if own.is_stored])
        builder.block.params = list(dict.fromkeys(leaf for tree in trees for leaf in tree.leaves))
        names = dict.fromkeys(source.effects.program.name for source, _, _ in wiring)
        self.name = "+".join(name for name in names if name not in (copy_elements.key, fill_elements.key)) or "copies"
        self.has_backward = self.checks_finite = False
        self.rules = []
        program = remove_dead_code(Program(self.name, builder.finish()))
        self.set_program(program, Signature(self.name, [f"argument{k}" for k in range(len(trees))], trees), Pass.PLAIN)


def _array_parameters(arrays: Sequence[_Array]) -> list[Tree]:
    """An adjoint finds an element and its gradient by one index, so arrays of one layout share their sizes."""
    trees: list[Tree] = []
    sizes: dict[int, Values] = {}
    for k, array in enumerate(arrays):
        tree = parameter_tree(f"array{k}", array.type)
        trees.append(Tree(tree.type, [*tree.leaves[:3], *sizes.setdefault(array.sizes, tree.leaves[3:])]))
    return trees


class _Registers:
    """The scalars of each thread's own element of some arrays, as far as they have been loaded or stored."""

    def __init__(self, builder: Builder, arrays: set[Value]) -> None:
        self.arrays = arrays
        self._builder = builder
        self._offsets: dict[Value, Value] = {}
        self._values: dict[Value, dict[int, Value]] = {array: {} for array in arrays}
        self._changed: dict[Value, set[int]] = {array: set() for array in arrays}

    def load(self, array: Value, offset: Value, fields: Sequence[int], types: Sequence[ScalarType]) -> Values:
        values = self._values[array]
        if missing := {field: dtype for field, dtype in zip(fields, types) if field not in values}:
            loaded = self._builder.effect(ops.LOAD, (array, NULL, offset), tuple(missing), list(missing.values()))
            values.update(zip(missing, loaded))
        return [values[field] for field in fields]

    def store(self, array: Value, offset: Value, fields: Sequence[int], values: Values) -> None:
        self._offsets[array] = offset
        self._values[array].update(zip(fields, values))
        self._changed[array].update(fields)

    def holds_other_types(self, array: Value, fields: Sequence[int], types: Sequence[ScalarType]) -> bool:
        values = self._values[array]
        return any(field in values and values[field].type is not dtype for field, dtype in zip(fields, types))

    def spill(self, arrays: Sequence[Value]) -> None:
        for array in arrays:
            if array in self.arrays:
                if fields := tuple(sorted(self._changed[array])):
                    values = [self._values[array][field] for field in fields]
                    self._builder.effect(ops.STORE, (array, NULL, self._offsets[array], *values), fields)
                self._values[array] = {}
                self._changed[array] = set()


class _Splicer(Rewriter):
    """Copies a program. Accesses within a branch or a loop go to memory."""

    def __init__(self, builder: Builder, copies: dict[Value, Value], registers: _Registers) -> None:
        super().__init__(builder, copies)
        self._registers = registers
        self._top = builder.block

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        is_at_top = self.builder.block is self._top
        if inst.blocks and is_at_top:
            inside = [inner.operands[0] for inner in Block(body=[inst]).walk() if inner.op in ops.MEMORY]
            self._registers.spill(self.current(inside))
        if inst.op not in ops.MEMORY:
            return super().rewrite(inst, operands)
        array, _, offset, *values = operands
        if is_at_top and array in self._registers.arrays:
            types = [value.type for value in inst.results or values]
            is_simple = inst.op in (ops.LOAD, ops.STORE, ops.EXCHANGE, ops.ACCUMULATE)
            if is_simple and not self._registers.holds_other_types(array, inst.field_offsets, types):
                return self._in_registers(inst, array, offset, values, types)
            self._registers.spill([array])
        return super().rewrite(inst, (array, NULL, offset, *values))

    def _in_registers(self, inst: Inst, array: Value, offset: Value, values: Values, types: list[ScalarType]) -> Values:
        fields = inst.field_offsets
        old = () if inst.op is ops.STORE else self._registers.load(array, offset, fields, types)
        if inst.op is ops.ACCUMULATE:
            values = [self.builder.apply(ops.ADD, a, b) for a, b in zip(old, values)]
        if inst.op is not ops.LOAD:
            self._registers.store(array, offset, fields, values)
        return old if inst.results else ()
