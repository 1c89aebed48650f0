"""The compiler explains itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.autodiff.log import Log
from treadle.backends.cpu.kernel import Emitted, emit_kernel
from treadle.backends.cpu.lowering import Variant, lower
from treadle.backends.cpu.target import compile_text, named_target
from treadle.errors import fact_at
from treadle.ir import ops
from treadle.ir.core import Program, const
from treadle.ir.printer import show
from treadle.passes.dependences import Dependences, Pass, Split
from treadle.passes.flow import storage_of
from treadle.passes.pipeline import PASSES
from treadle.runtime.devices.cpu.grids import Layouts
from treadle.runtime.kernels.blocks import DEFAULT_BLOCK_DIM, Cooperative
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.compiling import compiling
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.kernel import Kernel
from treadle.types.scalars import int64

LARGE_EXTENT = 1024
_EARLY_STAGES = ["frontend", *dict.fromkeys(run.__name__ for run in PASSES)]
STAGES = [*_EARLY_STAGES, "ir", "lowered", "llvm", "asm", "ptx", "report"]


def explain(
    kernel: Kernel | Callable[..., Any],
    stage: str = "report",
    adjoint: bool = False,
    arch: str | None = None,
    dim: int | Sequence[int] | None = None,
    block_dim: int = DEFAULT_BLOCK_DIM,
) -> str:
    """Return, as text, what a kernel or its adjoint is at some stage of its compilation.

    The main stages are "ir", "llvm", "asm", "ptx" and "report". The report says what the adjoint saves and how each
    access to memory is done. There are also "frontend", the name of any pass, and "lowered", the IR that the back end
    emits. `arch` is "avx512", "avx2", "x86-64", "neon", or a GPU such as "sm_90". By default it is this machine, or
    "sm_75" for PTX. A kernel with tiles is compiled for `dim` and `block_dim` as `launch` takes them, and by default
    as for `launch_tiled`.

    The text is for a large launch on contiguous arrays that do not overlap, all with gradients. A launch can do better
    with what it knows of sizes and integer arguments.

    For a function under `jit`, the text is the trace of its last call, with what has been dropped and fused.
    """
    if hasattr(kernel, "_explain_"):
        return str(kernel._explain_())
    if stage not in STAGES:
        raise ValueError(f"there is no stage {stage!r}: choose from {', '.join(STAGES)}")
    if not isinstance(kernel, Kernel) or kernel.is_generic:
        raise TypeError(
            f"`explain` takes a kernel with definite types, not {kernel!r}: `overload` gives one for a generic kernel"
        )
    if adjoint and stage in _EARLY_STAGES:
        raise ValueError(f"the stage {stage!r} comes before there is an adjoint")
    arch = "sm_75" if arch is None and stage == "ptx" else arch
    is_gpu = stage == "ptx" or str(arch).startswith("sm_")
    compiled, target = kernel.compiled(kernel.types), named_target(None if is_gpu else arch)
    if isinstance(compiled, Cooperative):
        compiled = compiled.for_launch((1, 1, 1, block_dim) if dim is None else dim, block_dim, ())[0]
    with compiling():
        if stage in _EARLY_STAGES:
            return show(_after(compiled.lowered, stage))
        ndim = 1 + max((inst.axis for inst in compiled.primal.block.walk() if inst.op is ops.TID), default=0)
        dependences = _dependences(compiled.effects, Pass.RECORDED if adjoint else Pass.PLAIN, ndim)
        effects, program, log = compiled.effects, compiled.forward(Log()), Log()
        has_blocks = compiled.plain.has_blocks
        extents = (LARGE_EXTENT,) * ndim
        grid = Layouts(effects, target.width).best(extents, dependences, may_jam=False)
        is_ordered = dependences.one_at_a_time
        if adjoint:
            derivative = compiled.derivative(frozenset(dependences.read_write))
            log = derivative.log
            program = compiled.adjoint(compiled.full_activity, log)
            effects = MemoryEffects(program, compiled.signature)
            dependences = _dependences(effects, Pass.ADJOINT, ndim)
            if not (log.slots or dependences.ordered):
                grid = Layouts(effects, target.width).best(extents, dependences, may_jam=False)
        if stage == "ir":
            return show(program)
        dense = frozenset((p.strides[-1], const(int64, p.type.dtype._size_)) for p in compiled.signature.arrays)
        if is_gpu:
            from treadle.runtime.api.explain_gpu import explain_for_gpu

            lines = explain_for_gpu(effects, program, log, stage, str(arch), ndim, adjoint, dependences, dense)
            return "\n".join([*lines, *(_saved(compiled, effects, log) if adjoint and stage == "report" else ())])
        shared = frozenset(dependences.read_write), frozenset(dependences.deferrable)
        width, axis = (1, ndim - 1) if has_blocks else (grid.width, grid.lane_axis)
        ordered = tuple(dependences.ordered) if grid.is_inspected and not has_blocks else ()
        variant = Variant(width, ndim, axis, adjoint, dense, *shared, has_blocks=has_blocks, ordered=ordered)
        if stage == "lowered":
            return show(lower(program, variant, target).program)
        emitted = emit_kernel(program, variant, target, compiled.signature.offsets, list(log.slots.values()))
        if stage == "report":
            saved = _saved(compiled, effects, log) if adjoint else ()
            return "\n".join(
                [
                    f"{program.name}: {_schedule(dependences, variant, is_ordered)}",
                    *_accesses(emitted, dependences),
                    *saved,
                ]
            )
        return emitted.text if stage == "llvm" else str(compile_text(emitted.text, target, assembly=True))


def _after(program: Program, stage: str) -> Program:
    if stage == "frontend":
        return program
    for run in PASSES:
        program = run(program)
        if run.__name__ == stage:
            break
    return program


def _dependences(effects: MemoryEffects, kind: Pass, ndim: int) -> Dependences:
    return effects.dependences(Specialisation.NOTHING, kind, Invocation((1,) * ndim, (), b"", {}))[0]


def _schedule(dependences: Dependences, variant: Variant, is_ordered: bool) -> str:
    lanes = f"{variant.width} threads to a vector"
    if variant.has_blocks:
        lanes = "a block at a time, with its tiles in vectors"
    elif variant.width == 1:
        reason = "one may load what another writes" if is_ordered else "vectors would mostly gather and wait"
        lanes = f"one thread at a time, as {reason}"
    elif variant.ordered:
        lanes += ", or one at a time where they collide"
    elif variant.lane_axis < variant.ndim - 1:
        lanes += f" along axis {variant.lane_axis}"
    workers = {
        Split.ANYWHERE: "on all cores",
        Split.BETWEEN_ROWS: f"on all cores, in bands of rows{' that take turns' if dependences.halo else ''}",
        Split.NOWHERE: "on one core, as the order of the threads may matter",
    }
    return f"{lanes}, {workers[dependences.split]}"


def _accesses(emitted: Emitted, dependences: Dependences) -> Iterator[str]:
    yield "Memory:"
    lines: dict[str, None] = {}
    for inst, pattern in emitted.patterns.items():
        root = inst.operands[0]
        private = ", into a private buffer for each core" * (inst.op is ops.ACCUMULATE and root in dependences.private)
        name = "a tile" if storage_of(inst) else root.name or "an array chosen at run time"
        lines[fact_at(inst.where, f"{inst.op.name} {name}: {pattern.value}{private}")] = None
    yield from lines


def _saved(compiled: Compiled, adjoint: MemoryEffects, log: Log) -> Iterator[str]:
    yield "Saved:"
    facts: dict[tuple[Any, str], int] = {}
    places = [(value.inst and value.inst.where, "logged by the forward launch") for value in log.slots]
    places += [(inst.where, "kept for each iteration") for inst in adjoint.program.block.walk() if inst.op is ops.SAVE]
    for place in places:
        facts[place] = facts.get(place, 0) + 1
    for (where, how), count in facts.items():
        yield fact_at(where, f"{count} value{'s' * (count > 1)} {how}")
    read = [parameter.name for parameter in compiled.signature.arrays if parameter.data in adjoint.read]
    if read:
        yield f"  {', '.join(read)}: read again, and so saved if something overwrites them later"
    elif not facts:
        yield "  nothing"
