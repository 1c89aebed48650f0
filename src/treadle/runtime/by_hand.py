"""An adjoint that is launched by hand. With no tape there is no log, so it reads memory as it stands."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from treadle.errors import GradientWarning
from treadle.ir import ops
from treadle.ir.core import Inst
from treadle.passes.flow import executed
from treadle.runtime.arguments import ArgumentError
from treadle.runtime.arrays import array
from treadle.runtime.compiled import Activity, Compiled, Derivative, compiling
from treadle.runtime.indexed import indexedarray
from treadle.runtime.recorded import run_adjoint
from treadle.types.structs import array_fields, arrays_in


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
    key, given, packed = signature.pack(extents, *signature.convert(args))
    if 0 in extents:
        return
    padded = [*adjoints, *[None] * (len(args) - len(adjoints))]
    grads = [grad for adjoint, dtype in zip(padded, signature.types) for grad in _gradients_in(adjoint, dtype)]
    arrays = [each._with_grad(each.grad if grad is None or not grad.size else grad) for each, grad in zip(given, grads)]
    forward = compiled.recorded.plans.get(key) or compiled.recorded.find(
        key, extents, given, packed, key[1] < len(given)
    )
    derivative = compiled.derivative(forward.unstable)
    if derivative.log.values:
        _check_overwrites(derivative, Activity(tuple(each._grad is not None for each in arrays), ()))
    run_adjoint(compiled, forward, arrays, packed, {}, None)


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
    program, advice = (
        list(executed(derivative.compiled.primal.block)),
        "Record the launch on a `Tape`, which keeps what it needs.",
    )
    for inst in needed:
        if inst.op in ops.ATOMICS or any(_overwrites(later, inst) for later in program[program.index(inst) :]):
            fact = "is the result of an atomic" if inst.op in ops.ATOMICS else "the kernel has overwritten"
            raise RuntimeError(f"the adjoint of kernel `{name}` needs a value that {fact}\n{inst.where}\n{advice}")
    derivative.checked_by_hand.add(activity)
    if needed:
        fact = f"the adjoint of kernel `{name}` reads an array that the kernel writes, and is wrong if a value was overwritten after use"
        warnings.warn(f"{fact}\n{needed[0].where}\n{advice}", GradientWarning, stacklevel=4)


def _overwrites(write: Inst, load: Inst) -> bool:
    if write.op not in ops.MEMORY or write.op is ops.LOAD or set(write.attr).isdisjoint(load.attr):
        return False
    return list(write.operands[:3]) == list(load.operands[:3])
