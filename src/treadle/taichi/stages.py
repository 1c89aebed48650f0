"""Split a kernel into launches: one for each parallel loop, and one of a single thread for the code between them.

Serial code that only computes values is not launched. Each stage that uses such a value computes it again, and Python
does so for the extents of a loop. Any other value that outlives its stage passes through a hidden array, which has a
gradient like any other.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from treadle.errors import Position
from treadle.frontend.buffers import check_local_memory
from treadle.frontend.memory import Element
from treadle.frontend.objects import Tree, leaves, scalar
from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.ir.interpreter import interpret
from treadle.ir.rewriter import Rewriter
from treadle.runtime.api.launching import launch
from treadle.runtime.commands.handlers import stack, submit
from treadle.runtime.commands.traces import Call
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import contents
from treadle.taichi.fields import DenseField
from treadle.taichi.nests import PARALLEL, memory_of
from treadle.taichi.ranges import Settler
from treadle.taichi.storage import KernelCompilation
from treadle.taichi.structs import record_type
from treadle.types.arrays import ArrayType
from treadle.types.scalars import is_scalar

Arguments = tuple[Any, ...]
"""What every stage of a call is given after its fields: the run-time arguments, the hidden arrays and the seed."""
Reader = Callable[[Arguments], Sequence[Any]]


@dataclass(eq=False)
class Stage:
    """One launch of a kernel. `launch` takes it in place of a `Kernel`."""

    only: Compiled
    parameters: dict[str, Tree]
    fields: tuple[Buffer, ...]
    measure: Callable[[Arguments], tuple[int, ...]]
    """Gives the extents."""
    extents: tuple[int, ...] | None
    """The same, if they are constant."""
    is_measured_in_memory: bool
    pools: tuple[Any, ...] = ()
    """If it uses sparse fields: for each field, the pool of which it is given only the rows in use, or None."""

    @property
    def key(self) -> str:
        """The name of the kernel."""
        return self.only.name

    __name__ = key

    def submit(self, args: Arguments, **options: Any) -> None:
        """Launch it. A graph leaves extents that are in memory to each replay."""
        if self.is_measured_in_memory and stack.top.is_deferred:
            buffers = [arg for arg in self.fields + args if isinstance(arg, Buffer)]
            written = [buffers[k] for k in self.only.effects.positions(self.only.effects.written)]
            if options.get("adjoint") or self.names_gradients:
                written += [buffer.grad for buffer in buffers if buffer.grad is not None]
            submit(Call(f"kernel `{self.key}`", lambda: self.submit(args, **options), buffers, written))
        else:
            fields = tuple(pool.in_use(x) if pool else x for pool, x in zip(self.pools, self.fields)) or self.fields
            launch(self, self.extents or self.measure(args), fields + args, **options)  # type: ignore[arg-type]

    @property
    def names_gradients(self) -> bool:
        """Whether the stage's own code reads or writes a gradient."""
        return any(parameter.grad in self.only.effects.roots for parameter in self.only.signature.arrays)


@dataclass(eq=False)
class _SerialRegion:
    """The serial code before a parallel loop, or after the last."""

    fixed: list[Inst] = field(default_factory=list)
    """What has to run here."""
    exports: dict[Value, None] = field(default_factory=dict)
    loop: Inst | None = None
    element: Element | None = None


class Splitter:
    """Divides a lowered kernel into serial regions and parallel loops, and finds the values that pass between them."""

    def __init__(self, compilation: KernelCompilation, where: Position, results: Sequence[Value]) -> None:
        self.compilation = compilation
        self.where = where
        body = compilation.top.body
        self.order = {inst: position for position, inst in enumerate(body)}
        self.last_writes = {
            memory_of(inner, compilation.parameters): position
            for position, inst in enumerate(body)
            for inner in Block(body=[inst]).walk()
            if inner.op in ops.MEMORY and inner.op is not ops.LOAD
        }
        self.regions = [_SerialRegion()]
        self.homes: dict[Inst, _SerialRegion] = {}
        for inst in body:
            if inst.op is PARALLEL:
                self.regions[-1].loop = inst
                self.regions.append(_SerialRegion())
            elif not self._is_movable(inst):
                self.regions[-1].fixed.append(inst)
                self.homes[inst] = self.regions[-1]
        self.results = results
        self._find_exports()
        self.shared = dict(compilation.parameters)
        self.shared |= {f"locals {k}": tree for k, tree in enumerate(compilation.hidden)}
        if compilation.draws:
            self.shared["random seed"] = scalar(compilation.seed)

    def _is_movable(self, inst: Inst) -> bool:
        for inner in Block(body=[inst]).walk():
            is_assertion = inner.op is ops.REPORT and inner.fault.error is AssertionError
            if inner.op.effect is Effect.WRITES or inner.op is ops.LOOP or is_assertion:
                return False
            if inner.op is ops.LOAD:
                if self.last_writes.get(memory_of(inner, self.compilation.parameters), -1) > self.order[inst]:
                    return False
        return True

    def _sources(self, values: Iterable[Value], home: _SerialRegion | None = None) -> tuple[list[Inst], list[Value]]:
        """The instructions that give these values, in order, and the values that they need from other regions."""
        insts = set(home.fixed if home else ())
        imports = dict[Value, None]()
        pending = list(values)
        if home:
            pending += Block(body=home.fixed).free_values()
        while pending:
            value = pending.pop()
            if (inst := value.inst) is None or inst in insts:
                continue
            if inst in self.homes:
                imports[value] = None
            else:
                insts.add(inst)
                pending += Block(body=[inst]).free_values()
        return sorted(insts, key=self.order.__getitem__), list(imports)

    def _needs_memory(self, values: Sequence[Value]) -> bool:
        insts, imports = self._sources(values)
        return bool(imports) or any(inst.op is ops.LOAD for inst in Block(body=insts).walk())

    def _find_exports(self) -> None:
        self.regions[-1].exports = dict.fromkeys(value for value in self.results if value.constant is None)
        for region in reversed(self.regions):
            imports = []
            if loop := region.loop:
                if self._needs_memory(loop.operands):
                    region.exports |= dict.fromkeys(value for value in loop.operands if value.constant is None)
                imports += self._sources(loop.blocks[0].free_values())[1]
            for value in imports + self._sources(region.exports, region)[1]:
                assert value.inst is not None
                self.homes[value.inst].exports[value] = None
            if region.exports:
                members: Any = tuple((f"value{k}", value.type) for k, value in enumerate(region.exports))
                region.element = self.compilation.hide(record_type(members), "locals")

    def stages(self) -> list[Stage]:
        """Return the launches, in order."""
        found = []
        for region in self.regions:
            if region.fixed or region.exports:
                rewriter = self._begin_program(region.exports, region)
                if region.element is not None:
                    values = rewriter.current(list(region.exports))
                    region.element.access(rewriter.builder, ops.STORE, range(len(values)), values)
                found.append(self._stage(rewriter.builder.finish(), [], region))
            if loop := region.loop:
                rewriter = self._begin_program(loop.blocks[0].free_values(), loop=loop)
                found.append(self._stage(rewriter.builder.finish(), loop.operands, region))
        return found

    def result_reader(self) -> Reader:
        """Return a function that reads the kernel's results, once its stages have run."""
        return self._exported(self.results, self.regions[-1])

    def _begin_program(
        self, values: Iterable[Value], home: _SerialRegion | None = None, loop: Inst | None = None
    ) -> Rewriter:
        """Begin a program with the code that gives it these values, and then the body of a parallel loop."""
        insts, imports = self._sources(values, home)
        if loop:
            insts += loop.blocks[0].body
        rewriter = Settler(self.compilation, insts, loop.operands if loop else ())
        for value in imports:
            assert value.inst is not None
            source = self.homes[value.inst]
            assert source.element is not None
            position = list(source.exports).index(value)
            [rewriter.copies[value]] = source.element.access(rewriter.builder, ops.LOAD, [position])
        rewriter.inline(Block(body=insts))
        return rewriter

    def _stage(self, block: Block, counts: Sequence[Value], before: _SerialRegion) -> Stage:
        used = set(block.free_values())
        parameters = dict[str, Tree]()
        fields = []
        for used_field, (tree, storage) in self.compilation.fields.items():
            if not used.isdisjoint(tree.leaves):
                name = storage.name
                while name in parameters or name in self.shared:
                    name += "'"
                parameters[name] = tree
                fields.append(used_field)
        parameters |= self.shared
        block.params = leaves(tuple(parameters.values()))
        check_local_memory(block)
        program = Program(self.where.function, block)
        compiled = Compiled(program, parameters, self.where, has_backward=self.compilation.has_backward, is_debug=False)
        in_memory = self._needs_memory(counts)
        read = self._exported(counts, before) if in_memory else self._computed(counts)

        def measure(args: Arguments) -> tuple[int, ...]:
            return tuple([count if count > 0 else 0 for count in read(args)]) or (1,)

        is_constant = all(count.constant is not None for count in counts)
        extents = measure(()) if is_constant else None
        arrays = tuple(used_field.array for used_field in fields)
        pools = self._pools(fields, compiled)
        return Stage(compiled, parameters, arrays, measure, extents, in_memory or bool(pools), pools)

    def _pools(self, fields: Sequence[DenseField], compiled: Compiled) -> tuple[Any, ...]:
        """A launch that takes rows of a pool needs all of them."""
        if not any(used.pool for used in fields):
            return ()
        written = {used for used in fields if self.compilation.fields[used][0].leaves[0] in compiled.effects.written}
        pools = (used.pool for used in fields)
        return tuple(pool if pool and written.isdisjoint((pool.counts, pool.used)) else None for pool in pools)

    def _exported(self, values: Sequence[Value], region: _SerialRegion) -> Reader:
        if (element := region.element) is None:
            return lambda args: [value.constant for value in values]
        position = [tree.leaves[0] for tree in self.shared.values()].index(element.array.leaves[0])
        offsets = {value: at for value, (at, _) in zip(region.exports, element.type._leaves_)}

        def read(value: Value, args: Arguments) -> Any:
            if value.constant is not None:
                return value.constant
            [stored] = struct.unpack_from(value.type.code, contents(args[position]).tobytes(), offsets[value])
            return value.type.from_storage(stored)

        return lambda args: [read(value, args) for value in values]

    def _computed(self, values: Sequence[Value]) -> Reader:
        block = Block(body=self._sources(values)[0], yields=values)
        block.params = block.free_values()
        readers = [self._parameter_reader(param) for param in block.params]

        @lru_cache(maxsize=4096)
        def evaluate(*numbers: Any) -> list[Any]:
            converted = [param.type.convert(number) for param, number in zip(block.params, numbers)]
            return interpret(Program(self.where.function, block), converted)

        return lambda args: evaluate(*[read(args) for read in readers])

    def _parameter_reader(self, param: Value) -> Callable[[Arguments], Any]:
        position, tree = next((k, tree) for k, tree in enumerate(self.shared.values()) if param in tree.leaves)
        if is_scalar(tree.type):
            return lambda args: args[position]
        if isinstance(tree.type, ArrayType):
            axis = list(tree.field("shape").leaves).index(param)
            return lambda args: args[position].shape[axis]
        at = tree.type._leaves_[list(tree.leaves).index(param)][0]
        return lambda args: param.type.from_storage(struct.unpack_from(param.type.code, bytes(args[position]), at)[0])
