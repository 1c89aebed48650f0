"""Launching kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, cast

from treadle.passes.accesses import INDIRECT
from treadle.passes.footprints import Box
from treadle.runtime.devices import DeviceLike, get_device
from treadle.runtime.kernels.blocks import Cooperative
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.arguments import Arrays, check_count, reachable_arrays
from treadle.runtime.launches.commands import Launch
from treadle.runtime.launches.effects import Specialisation
from treadle.runtime.launches.handles import arrays_behind_ids
from treadle.runtime.launches.planner import Plan
from treadle.runtime.memory.layout import as_extents
from treadle.runtime.recording import current, refuse_in_forward_mode
from treadle.runtime.streams import ScopedStream
from treadle.runtime.tapes.by_hand import launch_adjoint
from treadle.runtime.tapes.journal import preserve
from treadle.runtime.tapes.recorded import RecordedLaunch, raise_failure
from treadle.types.structs import array_fields
from treadle.types.values import describe


def launch(
    kernel: Kernel,
    dim: int | Sequence[int],
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    adj_inputs: Sequence[Any] = (),
    adj_outputs: Sequence[Any] = (),
    device: DeviceLike = None,
    stream: Any = None,
    adjoint: bool = False,
    record_tape: bool = True,
    record_cmd: bool = False,
    max_blocks: int = 0,
    block_dim: int | None = None,
) -> Any:
    """Run a kernel once for each index in a grid of `dim` threads.

    It runs on `device`, or else where its arrays are. On the CPU it has ended when this returns; on a GPU it is queued.

    The kernel's arguments are `inputs` followed by `outputs`. A tape that is open records the launch, unless
    `record_tape` is false. With `adjoint`, the kernel's backward pass runs in its place: `adj_inputs` and `adj_outputs`
    then give the gradient of each argument, where that is not its `.grad`. With `record_cmd` nothing runs, and a
    `Launch` is returned. `block_dim` threads share each tile. `max_blocks` has no effect.
    """
    args: Sequence[Any] = (*inputs, *outputs)
    try:
        compiled = kernel.only or kernel.compiled_for(args)
    except AttributeError:
        if isinstance(kernel, Kernel):
            raise
        raise TypeError(
            f"`launch` takes a kernel, not {describe(kernel)}: decorate the function with `kernel`"
        ) from None
    if stream is not None and not record_cmd:
        with ScopedStream(stream, sync_enter=False):
            rest = stream.device, None, adjoint, record_tape, False, max_blocks, block_dim
            return launch(kernel, dim, inputs, outputs, adj_inputs, adj_outputs, *rest)
    if device is not None:
        device = get_device(device)
    if record_cmd:
        command = Launch(kernel, device, max_blocks=max_blocks, block_dim=block_dim, adjoint=adjoint)
        check_count(kernel.key, kernel.names, args)
        command.set_dim(dim)
        command.set_params(args)
        command.set_params((*adj_inputs, *adj_outputs), adjoint=True)
        return command
    if compiled.cooperates:
        compiled, dim, args = cast(Cooperative, compiled).for_launch(dim, block_dim, args)
    if adjoint:
        refuse_in_forward_mode("an adjoint launch")
        return launch_adjoint(compiled, as_extents(dim, "dim"), args, (*adj_inputs, *adj_outputs))
    tape = current.tape if record_tape else None
    planner = compiled.plain if tape is None else compiled.recorded
    try:
        key, arrays, packed = compiled.signature.pack(dim, args)
        plan = planner.plans.get(key)
    except (AttributeError, TypeError, ValueError, OverflowError, struct.error):
        key, arrays, packed = compiled.signature.pack(as_extents(dim, "dim"), compiled.signature.convert(args))
        plan = planner.plans.get(key)
    if plan is None or ((device or not arrays) and (device or get_device()) is not plan.device):
        extents = as_extents(dim, "dim")
        if 0 in extents:
            return compiled.signature.check_arrays(arrays)
        plan = planner.find(key, extents, arrays, packed, may_overlap=key[1] < len(arrays), device=device)

    if current.observer and current.observer.takes(kernel, compiled, plan, arrays, packed, tape is not None):
        return None
    for position in plan.written:
        if arrays[position]._memory.watchers:
            _preserve(plan, arrays[position], arrays, packed)
    if plan.moves_arrays:
        _follow_stored_arrays(plan, arrays, packed)
    if (graph := current.graph) is not None:
        for target in _targets(plan, arrays):
            graph.will_write(target)
    if tape is not None:
        RecordedLaunch(kernel, compiled, plan, arrays, packed, args, len(inputs)).run(tape, graph)
    elif graph is not None:
        graph.add_launch(plan, plan.prefix + packed, arrays)
    elif report := plan.run(plan.prefix + packed):
        raise_failure(plan, arrays, report)
    return None


def _preserve(plan: Plan, target: Any, arrays: Arrays, packed: bytes) -> None:
    def footprint() -> Box | None:
        effects, grid = plan.effects, plan.grid
        box = plan.box(effects, target, arrays, packed, writes=True)
        # Reading an array of indices pays only if it can spare a copy of far more.
        if (
            box
            and effects.index_arrays
            and math.prod(high - low + 1 for low, high in box) > 8 * grid.units * grid.width
        ):
            return effects.box(
                effects.footprints(Specialisation.INDEX_ARRAYS, grid.extents, arrays, packed), target, arrays, True
            )
        return box

    preserve(target, footprint)


def _targets(plan: Plan, arrays: Arrays) -> list[Any]:
    indirect = [*plan.effects.views(INDIRECT, arrays), *arrays_behind_ids()] if INDIRECT in plan.effects.written else []
    return [arrays[position] for position in plan.written] + indirect


def _follow_stored_arrays(plan: Plan, arrays: Arrays, packed: bytes) -> None:
    """Account for the arrays whose descriptors a launch loads from memory or stores there."""
    effects = plan.effects
    targets = _targets(plan, arrays)
    for target in targets[len(plan.written) :]:
        if target._memory.watchers:
            _preserve(plan, target, arrays, packed)
    stored = [arrays[position] for position in effects.stored] + reachable_arrays(arrays) * effects.stores_loaded_arrays
    for target in targets:
        if stored and any(array_fields(target.dtype)):
            target._refer_to(stored)
