"""What a GPU's code may assume about a launch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle import config
from treadle.backends.cuda.addresses import WIDEST
from treadle.backends.cuda.interface import MOST_NARROW_THREADS, GpuVariant, variant_for
from treadle.backends.cuda.target import Gpu
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.passes.accesses import INDIRECT
from treadle.passes.dependences import Pass
from treadle.runtime.devices.cuda.snapshots import can_roll_back
from treadle.runtime.kernels.assumptions import Assumptions
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.plans import Planner
from treadle.runtime.kernels.signatures import Buffers


def choose_variant(
    target: Gpu, shared_memory: int, planner: Planner, specialisations: Sequence[Specialisation], call: Invocation
) -> tuple[GpuVariant, Specialisation]:
    effects = planner.effects
    variant, specialisation = _with_fewest_conflicts(target, planner, specialisations, call)
    if Assumptions not in planner.analyses:
        planner.analyses[Assumptions] = Assumptions(effects)
    assumptions: Assumptions = planner.analyses[Assumptions]
    in_bounds, equal = assumptions.about_sizes(call)
    constants = dict(equal) | dict(effects.constants(call.buffers))
    variant = replace(
        variant,
        constants=frozenset(constants.items()),
        shared_memory=shared_memory,
        aliased=frozenset(effects.roots[k] for pair in effects.overlaps(call.buffers) for k in pair[:2]),
        in_bounds=in_bounds,
        offsets_32_bit=assumptions.roots_with_32_bit_offsets(call.buffers),
        alignments=frozenset(_alignments(effects, call.buffers, constants)),
        has_many_threads=math.prod(call.extents) > MOST_NARROW_THREADS,
    )
    if variant.watched and (variant.has_many_threads or not can_roll_back(effects)):
        variant = replace(variant, watched=frozenset(), is_serial=True)
    return replace(variant, grains=tuple(_grains(effects, call.buffers, variant))), specialisation


def _with_fewest_conflicts(
    target: Gpu, planner: Planner, specialisations: Sequence[Specialisation], call: Invocation
) -> tuple[GpuVariant, Specialisation]:
    """Specialise until the threads are seen to do no worse than add to one element, or nothing more can be learnt.

    The specialisation returned is the least that gave the same variant, so that its plan serves more launches.
    """
    is_serial = config.serial or bool(config.deterministic)
    least: dict[GpuVariant, Specialisation] = {}
    for specialisation in specialisations:
        dependences, _ = planner.effects.dependences(specialisation, planner.kind, call)
        variant = variant_for(target, len(call.extents), planner.kind, dependences, is_serial)
        least.setdefault(variant, specialisation)
        only_adds = all(access.inst.op is ops.ACCUMULATE for cluster in dependences.contested for access in cluster)
        if only_adds and not (dependences.read_write and planner.kind is Pass.RECORDED):
            break
    return variant, least[variant]


def _alignments(effects: MemoryEffects, buffers: Buffers, constants: dict[Value, Value]) -> Iterator[tuple[Value, int]]:
    """Those that the strides allow, where a thread may move several scalars at once. A launch checks the addresses."""
    for root in effects.roots:
        if root is not INDIRECT:
            position, parameter = effects.parameters[root]
            buffer = buffers[position]
            axes = list(zip(parameter.strides, buffer.strides, buffer.shape))
            short_axes = [
                step * extent for (_, step, extent), size in zip(axes, parameter.shape) if _is_fixed(size, constants)
            ]
            others = [step for stride, step, extent in axes if stride not in constants and extent > 1]
            run = max([buffer.dtype._size_, *short_axes])
            alignment = math.gcd(WIDEST, run, *others)
            if any(alignment > value.type._size_ for a in effects.accesses if a.root is root for value in a.scalars):
                yield root, alignment


def _is_fixed(size: Value, constants: dict[Value, Value]) -> bool:
    return size in constants and constants[size].constant is not None


def _grains(effects: MemoryEffects, buffers: Buffers, variant: GpuVariant) -> Iterator[tuple[Value, int]]:
    """An entry of the conflict table stands for a whole element, if all ops touch the same scalars of one."""
    for root in effects.roots:
        own = [access for access in effects.accesses if access.root is root]
        is_direct = all(access.inst.operands[0] is root for access in own)
        if root in variant.watched and root not in variant.aliased and is_direct:
            buffer = buffers[effects.parameters[root][0]]
            size = buffer.dtype._size_
            fields = {(access.inst.field_offsets, *(value.type for value in access.scalars)) for access in own}
            is_whole = len(fields) == 1 and all(access.indices for access in own)
            if is_whole and all(stride % size == 0 for stride in buffer.strides):
                yield root, size
            else:
                yield root, min(x.type._size_ for access in own for x in access.scalars if x.type.kind == "f")
