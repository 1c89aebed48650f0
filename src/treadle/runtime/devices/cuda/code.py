"""One variant of a program for a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle.backends.cpu.emitter import Site
from treadle.backends.cuda.emission import emit_kernel
from treadle.backends.cuda.frames import Frames
from treadle.backends.cuda.interface import GpuVariant, Needs
from treadle.backends.cuda.target import MAX_ARGUMENTS
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.runtime.kernels import cache
from treadle.runtime.kernels.signatures import ArgumentError


class GpuCode:
    def __init__(
        self, program: Program, variant: GpuVariant, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
    ) -> None:
        self.variant = variant
        self.frames = Frames(program, log)
        self.text, self.entry, self.sites, self.needs = _emit(program, variant, offsets, log, self.frames)
        self.has_log = bool(log)
        if (size := self.needs.arguments + self.needs.setup) > MAX_ARGUMENTS:
            raise ArgumentError(
                f"kernel `{program.name}` has {size:,} bytes of arguments, but a GPU takes at most {MAX_ARGUMENTS:,}: "
                "pass the large ones in arrays"
            )


def _emit(
    program: Program, variant: GpuVariant, offsets: Mapping[Value, int], log: Sequence[ops.Slot], frames: Frames
) -> tuple[str, str, Sequence[Site], Needs]:
    entry = cache.Entry("emitter for CUDA", program, log, variant, offsets)
    if (kept := entry.load()) is None:
        emitted = emit_kernel(program, variant, offsets, frames)
        entry.store(kept := (emitted.text, emitted.entry, tuple(emitted.sites), emitted.needs))
    return kept  # type: ignore[no-any-return]
