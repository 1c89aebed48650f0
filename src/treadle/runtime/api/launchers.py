"""Submitting a launch. The first of its kind finds a plan, and leaves a native *launcher* for those that follow."""

from __future__ import annotations

import struct
from contextlib import suppress
from functools import cache
from typing import Any

from treadle.backends.cpu.extensions import slot_offset
from treadle.backends.cpu.pool import worker_count
from treadle.runtime.api.placement import planned
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack
from treadle.runtime.commands.launches import Adjoint, Arguments, Launch
from treadle.runtime.devices.device import Device, chosen
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.forms import with_form_of
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.kernels.packers import extension
from treadle.runtime.kernels.signatures import Buffers, plan_key
from treadle.runtime.memory.layout import as_extents


def launch_checked(kernel: Kernel, shape: tuple[int, ...], args: tuple[Any, ...], input_count: int) -> None:
    """Launch a kernel of the runtime's own, whose arguments need no conversion."""
    if 0 not in shape:
        compiled = kernel.only or kernel.compiled_for(args)
        top = stack.top
        launcher = (compiled.recorded if top.records else compiled.plain).launchers.get(shape)
        if launcher is None or not launcher(args, kernel, input_count, None, top, top.journal):
            submit_packed(compiled, shape, *compiled.signature.pack(args), (kernel, args, input_count), None)


def submit_packed(
    compiled: Compiled, dim: Any, buffers: Buffers, packed: bytes, arguments: Arguments, device: Device | None
) -> None:
    top = stack.top
    planner = compiled.recorded if top.records else compiled.plain
    key = plan_key(dim, buffers)
    plan = planner.plans.get(key)
    if plan is None or ((device or not buffers) and (device or chosen.device) is not plan.device):
        extents = as_extents(dim, "dim")
        if 0 in extents:
            compiled.signature.check_arrays(buffers)
            return
        plan = planned(planner, key, extents, buffers, packed, device)
    launch = Launch(compiled, plan, buffers, packed, arguments)
    if not plan.is_ready and top.records and top.level is EXECUTOR and worker_count() > 1:
        _start_adjoint(launch)
    if plan.is_direct and not plan.depends_on_values and (plan.is_ready or not top.is_deferred):
        known = launcher.__self__[0] if (launcher := planner.launchers.get(dim)) else ()
        if (forms := with_form_of(plan, compiled, buffers, known)) is not known:
            planner.launchers[dim] = extension().function("launch", (forms, Launch, _slots(), EXECUTOR.before_launch))
    top.submit(launch)


def _start_adjoint(launch: Launch) -> None:
    """Python would only wait for LLVM now, so it begins on the adjoint for the gradients that the arrays have."""
    if launch.plan.is_direct and any(launch.buffers[k]._grad is not None for k in launch.plan.written):
        with suppress(Exception):  # A backward pass, if one comes, meets the error again.
            Adjoint(launch, launch.buffers, {}, {})


@cache
def _slots() -> bytes:
    return b"".join(struct.pack("q", slot_offset(Launch, name)) for name in Launch.__slots__)
