"""An adjoint that is launched by hand. With no tape there is no log, so it reads memory as it stands."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Sequence
from typing import Any

from treadle import runtime
from treadle.errors import GradientWarning
from treadle.ir import ops
from treadle.ir.core import Inst
from treadle.passes.flow import executed
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.indexed import indexedarray
from treadle.runtime.kernels.compiled import Activity, Compiled, Derivative, compiling
from treadle.runtime.launches.arguments import ArgumentError, Arrays
from treadle.runtime.launches.handles import Named
from treadle.runtime.launches.planner import Plan
from treadle.runtime.tapes.recorded import run_adjoint
from treadle.runtime.tapes.retention import retentions_for
from treadle.types.structs import Struct, array_fields, arrays_in


def launch_adjoint(compiled: Compiled, extents: tuple[int, ...], args: Sequence[Any], adjoints: Sequence[Any]) -> None:
    signature = compiled.signature
    if not compiled.has_backward:
        raise RuntimeError(
            f"kernel `{compiled.name}` has no adjoint, because `enable_backward` is false\n{compiled.where}"
        )
    if len(adjoints) > len(args):
        raise ArgumentError(
            f"kernel `{compiled.name}` takes {len(args)} arguments, but was given {len(adjoints)} adjoints"
        )
    try:
        key, given, packed = signature.pack(extents, args)
    except (AttributeError, TypeError, ValueError, OverflowError, struct.error):
        key, given, packed = signature.pack(extents, signature.convert(args))
    if 0 in extents:
        return
    forward = compiled.recorded.plans.get(key) or compiled.recorded.find(
        key, extents, given, packed, key[1] < len(given)
    )
    grads = [each.grad for each in given]
    if not adjoints:
        _run(compiled, forward, given, packed)
        return
    padded = [*adjoints, *[None] * (len(args) - len(adjoints))]
    named = [grad for adjoint, dtype in zip(padded, signature.types) for grad in _gradients_in(adjoint, dtype)]
    grads = [own if grad is None or not grad.size else grad for own, grad in zip(grads, named)]
    # A store takes its gradient. The caller's own seed for a pure output must survive: PyTorch may use it again.
    memories = [getattr(grad, "_memory", None) for grad in grads]
    outputs = {k for k in forward.written if k not in forward.read and grads[k] is not given[k].grad}
    seeds = {k for k in outputs if memories.count(memories[k]) == 1}
    arrays = [each._with_grad(_staged(each, grad, k in seeds)) for k, (each, grad) in enumerate(zip(given, grads))]
    _run(compiled, forward, arrays, packed)
    for k, (each, grad) in enumerate(zip(arrays, grads)):
        if each._grad is not grad and k not in seeds:
            runtime.transfers.copy(grad, each._grad)


def _run(compiled: Compiled, forward: Plan, arrays: Arrays, packed: bytes) -> None:
    derivative = compiled.derivative(forward.read_write)
    if derivative.log.values:
        _check_overwrites(derivative, Activity(tuple(each._grad is not None for each in arrays), ()))
    if forward.moves_arrays:
        Named(forward.effects.possible_ids(arrays, packed)).attach_gradients()
    retentions = retentions_for(arrays)
    try:
        run_adjoint(compiled, forward, arrays, packed, {at: each.begin() for at, each in retentions.items()}, None)
    finally:
        for retention in retentions.values():
            retention.finish()


def _staged(primal: array[Any], grad: Any, is_seed: bool) -> Any:
    """A copy of a seed, or of a gradient with other strides: a kernel finds a gradient at its array's offsets."""
    if not isinstance(grad, array) or grad.shape != primal.shape:
        return grad
    if not is_seed and (grad.strides == primal.strides or grad._layout.overlaps_itself):
        return grad
    staged: array[Any] = array(dtype=grad.dtype, shape=primal.shape, strides=primal.strides, device=primal.device)
    runtime.transfers.copy(staged, grad)
    return staged


def adjoint_of(value: Any) -> Any:
    """What an adjoint launch takes for an argument: an array's gradient, or a struct that holds those of its arrays."""
    if isinstance(value, array | indexedarray):
        return value.grad
    if not isinstance(value, Struct):
        return None
    parts = {name: adjoint_of(getattr(value, name)) for name in value._fields_}
    return type(value)(**{name: part for name, part in parts.items() if part is not None})


class Gradients(dict[Any, Any]):
    """From arrays to their gradients. A struct can be looked up too, and gives its `adjoint_of`."""

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, Struct):
            return adjoint_of(key)
        raise KeyError(f"{key!r} has no gradient on this tape")


def _gradients_in(adjoint: Any, dtype: Any) -> list[Any]:
    if isinstance(adjoint, array) and any(path == ("data",) for path, _, _ in array_fields(dtype)):
        adjoint = indexedarray(adjoint)
    found = arrays_in(adjoint, dtype)
    if isinstance(adjoint, indexedarray):
        found[1:] = [None] * len(found[1:])
    return found


def _check_overwrites(derivative: Derivative, activity: Activity) -> None:
    if activity in derivative.checked_by_hand:
        return
    name, log = derivative.compiled.name, derivative.log
    with compiling():
        read = {inst.attr for inst in derivative.program(activity, log).block.walk() if inst.op is ops.RESTORE}
    needed = [value.inst for value, slot in log.slots.items() if slot in read and value.inst]
    needed = [inst for inst in needed if inst.op in ops.MEMORY]  # Anything else can be computed again.
    program = list(executed(derivative.compiled.primal.block))
    local = {access.inst for access in derivative.compiled.effects.local_accesses}
    advice = "Record the launch on a `Tape`, which keeps what it needs."
    for inst in needed:
        if inst in local:
            fact = "was in a local array"
        elif inst.op in ops.ATOMICS:
            fact = "is the result of an atomic"
        elif any(_overwrites(later, inst) for later in program[program.index(inst) :]):
            fact = "the kernel has overwritten"
        else:
            continue
        raise RuntimeError(f"the adjoint of kernel `{name}` needs a value that {fact}\n{inst.where}\n{advice}")
    derivative.checked_by_hand.add(activity)
    if needed:
        fact = "reads an array that the kernel writes, and is wrong if a value was overwritten after its use"
        message = f"the adjoint of kernel `{name}` {fact}\n{needed[0].where}\n{advice}"
        warnings.warn(message, GradientWarning, stacklevel=5)


def _overwrites(write: Inst, load: Inst) -> bool:
    if write.op not in ops.MEMORY or write.op is ops.LOAD or set(write.attr).isdisjoint(load.attr):
        return False
    return list(write.operands[:3]) == list(load.operands[:3])
