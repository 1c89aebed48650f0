"""Forward mode at run time: a block of code in which launches, copies and fills carry tangents beside the values.

Each allocation that meets a tangent gets a shadow, a second block of memory with the same layout. Every view of the
allocation therefore has a tangent. A launch that meets one is replaced by a launch of the kernel's `Dual`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from treadle.errors import GradientWarning
from treadle.ir import ops
from treadle.passes.accesses import INDIRECT
from treadle.runtime.arrays import transfers
from treadle.runtime.arrays.array import array
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.arguments import Arrays, reachable_arrays
from treadle.runtime.launches.handles import Named
from treadle.runtime.launches.launching import launch
from treadle.runtime.launches.planner import Plan
from treadle.runtime.memory.shadows import Shadows, holds_floats
from treadle.runtime.memory.visits import Visits
from treadle.runtime.recording import current
from treadle.runtime.tapes.duals import dual_of, taking_stored_arrays
from treadle.types.structs import array_fields
from treadle.types.values import describe

MAX_STORED_ARRAYS = 16
"""Each access to a stored array compares its address with that of each of these."""


class Tangents:
    """Differentiates in forward mode the launches, copies and fills of this Python thread within a `with` block.

    `given` maps arrays to arrays of the same dtype and shape. These hold the tangents of the inputs when the block
    begins, and receive those of the outputs when it ends. All other arrays begin with tangents of zero. As on a tape,
    constants that are written to elements which no launch has been given set an input, which keeps its tangent.
    """

    name = "forward mode"

    def __init__(self, given: Mapping[array[Any], array[Any]]) -> None:
        for primal, tangent in given.items():
            _check_pair(primal, tangent)
        self._given = dict(given)
        self._shadows, self._met = Shadows(), Visits()
        self._is_stopped = False

    def __enter__(self) -> Tangents:
        if current.observer is not None or current.tape is not None or current.graph is not None:
            raise RuntimeError("forward mode cannot begin inside a tape, a capture or another forward pass")
        for primal, tangent in self._given.items():
            transfers.copy(self._shadows.of(primal), tangent)
        current.tangents = current.observer = self
        return self

    def __exit__(self, error: object, *details: object) -> None:
        current.tangents = current.observer = None
        for primal, tangent in self._given.items() if error is None else ():
            transfers.copy(tangent, self._shadows.of(primal))

    def __getitem__(self, primal: array[Any]) -> array[Any]:
        """Return the tangent of any array, as a view that follows later launches."""
        return self._shadows.of(primal)

    def keep_in(self, primal: array[Any], tangent: array[Any]) -> None:
        """Keep the tangent of a whole array in another, all through the block. Call this before it begins."""
        self._shadows.adopt(primal, tangent)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Within this block, what launches and copies write is constant."""
        was_stopped, self._is_stopped = self._is_stopped, True
        try:
            yield
        finally:
            self._is_stopped = was_stopped

    def will_write(self, target: array[Any], element: bytes = b"") -> None:
        if self._varies(target) and self._met.meets(target):
            self._make_constant(target)

    def takes(
        self, kernel: Any, compiled: Compiled, plan: Plan, arrays: Arrays, packed: bytes, is_recorded: bool
    ) -> bool:
        values, read, written = packed[compiled.signature.values_start :], plan.read, plan.written
        if plan.moves_arrays:
            stored = self._stored_arrays(compiled, plan, arrays, packed)
            compiled = taking_stored_arrays(compiled, tuple(given._kernel_type_ for given in stored))
            arrays, effects = (*arrays, *stored), compiled.effects
            read, written = effects.positions(effects.read), effects.positions(effects.written)
        has_inputs = any(self._varies(arrays[position]) for position in read)
        outputs = [arrays[position] for position in written if holds_floats(arrays[position].dtype)]
        if has_inputs and outputs and not compiled.has_backward and not self._is_stopped:
            fact = f"no tangent passes through kernel `{compiled.name}`, because `enable_backward` is false"
            warnings.warn(f"{fact}\n{compiled.where}", GradientWarning, stacklevel=3)
        propagates = has_inputs and compiled.has_backward and not self._is_stopped
        for output in outputs * propagates:
            self._shadows.of(output)
        is_fill = _is_transfer(kernel) and not has_inputs and not any(arrays[k].requires_grad for k in read)
        may_set_inputs = is_fill or not compiled.has_backward
        active = tuple(self._varies(given) and (not may_set_inputs or self._met.meets(given)) for given in arrays)
        for given in arrays if not is_fill else ():
            if self._varies(given):
                self._met.add(given)
        if not any(active[position] for position in written):
            return False
        with _unobserved():
            self._launch(dual_of(compiled, active, propagates), plan, values, arrays, active)
        return True

    def _launch(self, dual: Any, plan: Plan, values: bytes, arrays: Arrays, active: tuple[bool, ...]) -> None:
        tangents = [self._shadows.of(given) for given, varies in zip(arrays, active) if varies]
        launch(dual, plan.grid.extents, [values, *arrays, *tangents], device=plan.device)

    def _make_constant(self, target: array[Any]) -> None:
        with _unobserved():
            transfers.clear([self._shadows.of(target)])

    def _varies(self, given: array[Any]) -> bool:
        return given in self._shadows and holds_floats(given.dtype)

    def _stored_arrays(self, compiled: Compiled, plan: Plan, arrays: Arrays, packed: bytes) -> Arrays:
        """Those of the arrays that a launch finds in memory, or by an id, which have a tangent or may get one."""
        effects = plan.effects
        if not self._is_stopped and any(self._varies(arrays[position]) for position in effects.stored):
            fact = f"forward mode cannot follow kernel `{compiled.name}`, which stores an array in another array"
            raise RuntimeError(f"{fact}\n{compiled.where}")
        uses = {
            access.inst.op
            for access in effects.accesses
            if access.root is INDIRECT and any(value.type.kind == "f" for value in access.scalars)
        }
        found = [*reachable_arrays(arrays), *Named(effects.possible_ids(arrays, packed)).arrays] if uses else []
        found += [arrays[position] for position in effects.stored if uses]
        found = [given for given in found if given.size and holds_floats(given.dtype)]
        may_vary = bool(uses - {ops.LOAD}) and any(map(self._varies, [*arrays, *found]))
        chosen = {
            (given._address, given._layout): given
            for given in found
            if self._varies(given) or (may_vary and given._layout.is_writable)
        }
        if len(chosen) > MAX_STORED_ARRAYS:
            raise RuntimeError(
                f"forward mode cannot follow kernel `{compiled.name}` into {len(chosen)} arrays that are stored in "
                f"other arrays or in meshes: the limit is {MAX_STORED_ARRAYS}\n{compiled.where}"
            )
        return list(chosen.values())


@contextmanager
def _unobserved() -> Iterator[None]:
    observer, current.observer = current.observer, None
    try:
        yield
    finally:
        current.observer = observer


def _is_transfer(kernel: Any) -> bool:
    return isinstance(kernel, Kernel) and kernel.module.name == transfers.__name__


def _check_pair(primal: Any, tangent: Any) -> None:
    if not isinstance(primal, array) or not isinstance(tangent, array):
        raise TypeError(f"forward mode maps arrays to arrays, not {describe(primal)} to {describe(tangent)}")
    if tangent.dtype is not primal.dtype or tangent.shape != primal.shape:
        raise ValueError(f"a tangent must have the dtype and the shape of its array, {primal!r}, but is {tangent!r}")
    if not tangent._layout.is_writable or any(array_fields(primal.dtype)):
        raise ValueError(f"the tangent of {primal!r} must be writable, and cannot hold arrays")
