"""The compiler explains itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from treadle.autodiff.log import Log
from treadle.backends.cpu.kernel import Emitted, Variant, emit_kernel, lower
from treadle.backends.cpu.target import compile_text, named_target
from treadle.errors import Position
from treadle.ir import ops
from treadle.ir.core import Program, const
from treadle.ir.printer import show
from treadle.passes.pipeline import PASSES
from treadle.passes.sharing import Pass, Sharing, Split
from treadle.runtime.compiled import Activity, Compiled, compiling
from treadle.runtime.kernels import Kernel
from treadle.runtime.usage import Knowledge, Usage
from treadle.types.scalars import int64

_EARLY_STAGES = ["frontend", *dict.fromkeys(run.__name__ for run in PASSES)]
STAGES = [*_EARLY_STAGES, "ir", "lowered", "llvm", "asm", "report"]


def explain(kernel: Kernel, stage: str = "report", adjoint: bool = False, arch: str | None = None) -> str:
    """Return, as text, what a kernel or its adjoint is at some stage of its compilation.

    The main stages are "ir", "llvm", "asm" and "report". The report says what the adjoint saves and how each access to
    memory is done. There are also "frontend", the name of any pass, and "lowered", the IR that the back end emits.
    `arch` is "avx512", "avx2", "x86-64" or "neon", and by default this machine.

    The text is for contiguous arrays that do not overlap, all with gradients. A launch can do better with what it
    knows of sizes and integer arguments.
    """
    if stage not in STAGES:
        raise ValueError(f"there is no stage {stage!r}: choose from {', '.join(STAGES)}")
    if not isinstance(kernel, Kernel) or kernel.is_generic:
        raise TypeError(
            f"`explain` takes a kernel with definite types, not {kernel!r}: `overload` gives one for a generic kernel"
        )
    if adjoint and stage in _EARLY_STAGES:
        raise ValueError(f"the stage {stage!r} comes before there is an adjoint")
    compiled, target = kernel.compiled(kernel.types), named_target(arch)
    with compiling():
        if stage in _EARLY_STAGES:
            return show(_after(compiled.lowered, stage))
        ndim = 1 + max((inst.attr for inst in compiled.primal.block.walk() if inst.op is ops.TID), default=0)
        sharing = _sharing(compiled.usage, Pass.RECORDED if adjoint else Pass.PLAIN, ndim)
        usage, program, log = compiled.usage, compiled.forward(Log()), Log()
        width = 1 if sharing.one_at_a_time else target.width
        if adjoint:
            derivative = compiled.derivative(frozenset(sharing.unstable))
            log = derivative.log
            program = derivative.program(Activity((True,) * len(compiled.signature.arrays), ()), log)
            usage = Usage(program, compiled.signature)
            sharing = _sharing(usage, Pass.ADJOINT, ndim)
        if stage == "ir":
            return show(program)
        dense = frozenset((p.strides[-1], const(int64, p.type.dtype._size_)) for p in compiled.signature.arrays)
        variant = Variant(
            width, ndim, ndim - 1, adjoint, dense, frozenset(sharing.unstable), frozenset(sharing.deferrable)
        )
        if stage == "lowered":
            return show(lower(program, variant, target))
        emitted = emit_kernel(program, variant, target, compiled.signature.offsets, list(log.slots.values()))
        if stage == "report":
            saved = _saved(compiled, usage, log) if adjoint else ()
            return "\n".join([f"{program.name}: {_schedule(sharing, width)}", *_accesses(emitted, sharing), *saved])
        return emitted.text if stage == "llvm" else str(compile_text(emitted.text, target, assembly=True))


def _after(program: Program, stage: str) -> Program:
    for run in PASSES if stage != "frontend" else ():
        program = run(program)
        if run.__name__ == stage:
            break
    return program


def _sharing(usage: Usage, kind: Pass, ndim: int) -> Sharing:
    return usage.sharing(Knowledge.NOTHING, kind, 0, [1] * ndim, (), b"")[0]


def _schedule(sharing: Sharing, width: int) -> str:
    lanes = f"{width} threads to a vector" if width > 1 else "one thread at a time, as one may load what another writes"
    workers = {
        Split.ANYWHERE: "on all cores",
        Split.BETWEEN_ROWS: f"on all cores, in bands of rows{' that take turns' if sharing.halo else ''}",
        Split.NOWHERE: "on one core, as the order of the threads may matter",
    }
    return f"{lanes}, {workers[sharing.split]}"


def _line(where: Position | None, fact: str) -> str:
    return f"  line {where.line}: {fact}\n      {where.text.strip()}" if where else f"  {fact}"


def _accesses(emitted: Emitted, sharing: Sharing) -> Iterator[str]:
    yield "Memory:"
    lines = {}
    for inst, manner in emitted.manners.items():
        root = inst.operands[0]
        private = ", into a private buffer for each core" * (inst.op is ops.ACCUMULATE and root in sharing.private)
        lines[
            _line(inst.where, f"{inst.op.name} {root.name or 'an array chosen at run time'}: {manner.value}{private}")
        ] = None
    yield from lines


def _saved(compiled: Compiled, adjoint: Usage, log: Log) -> Iterator[str]:
    yield "Saved:"
    facts: dict[tuple[Any, str], int] = {}
    places = [(value.inst and value.inst.where, "logged by the forward launch") for value in log.slots]
    places += [(inst.where, "kept for each iteration") for inst in adjoint.program.block.walk() if inst.op is ops.SAVE]
    for place in places:
        facts[place] = facts.get(place, 0) + 1
    for (where, how), count in facts.items():
        yield _line(where, f"{count} value{'s' * (count > 1)} {how}")
    read = [parameter.name for parameter in compiled.signature.arrays if parameter.data in adjoint.read]
    if read:
        yield f"  {', '.join(read)}: read again, and so saved if something overwrites them later"
    elif not facts:
        yield "  nothing"
