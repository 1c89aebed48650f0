"""Forward mode at run time: a block of code in which launches, copies and fills carry tangents beside the values.

Each allocation that meets a tangent gets a shadow, a second block of memory with the same layout. Every view of the
allocation therefore has a tangent, which a launch receives where an adjoint would receive the gradient.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from treadle.autodiff.forward import tangent_program
from treadle.backends.cpu.kernel import Variant
from treadle.errors import GradientWarning
from treadle.ir import ops
from treadle.passes.accesses import INDIRECT
from treadle.passes.finite_checks import add_finite_checks
from treadle.passes.sharing import Pass
from treadle.runtime.arguments import Arrays, reachable_arrays
from treadle.runtime.arrays import array
from treadle.runtime.code import Code
from treadle.runtime.compiled import Compiled, remembered
from treadle.runtime.handles import Named
from treadle.runtime.journal import preserve, raw_elements
from treadle.runtime.planner import Plan, Planner
from treadle.runtime.recorded import raise_failure
from treadle.runtime.recording import current
from treadle.runtime.shadows import Shadows, holds_floats
from treadle.runtime.usage import Usage
from treadle.types.structs import array_fields
from treadle.types.values import describe

_planners: WeakKeyDictionary[Compiled, dict[Any, Planner]] = WeakKeyDictionary()


class Tangents:
    """Differentiates in forward mode the launches, copies and fills of this Python thread within a `with` block.

    `given` maps arrays to arrays of the same dtype and shape. These hold the tangents of the inputs when the block
    begins, and receive those of the outputs when it ends. All other arrays begin with tangents of zero.
    """

    name = "forward mode"

    def __init__(self, given: Mapping[array[Any], array[Any]]) -> None:
        for primal, tangent in given.items():
            _check_pair(primal, tangent)
        self._given = dict(given)
        self._shadows = Shadows()
        self._is_stopped = False

    def __enter__(self) -> Tangents:
        if current.tangents is not None or current.tape is not None:
            raise RuntimeError("forward mode cannot begin inside a tape, or inside another forward pass")
        self._shadows = Shadows()
        for primal, tangent in self._given.items():
            raw_elements(self[primal])[...] = raw_elements(tangent)
        current.tangents = current.observer = self
        return self

    def __exit__(self, error: object, *details: object) -> None:
        current.tangents = current.observer = None
        for primal, tangent in self._given.items() if error is None else ():
            preserve(tangent)
            raw_elements(tangent)[...] = raw_elements(self[primal])

    def __getitem__(self, primal: array[Any]) -> array[Any]:
        """Return the tangent of any array, as a view that follows later launches."""
        return self._shadows.of(primal)

    def clear(self, primal: array[Any]) -> None:
        """Note that an array has been overwritten with constants."""
        if primal in self._shadows:
            elements = raw_elements(self[primal])
            elements[...] = np.zeros((), elements.dtype)

    def will_write(self, target: array[Any], element: bytes = b"") -> None:
        self.clear(target)

    def takes(
        self, kernel: Any, compiled: Compiled, plan: Plan, arrays: Arrays, packed: bytes, is_recorded: bool
    ) -> bool:
        dual, block = self.extend(compiled, plan, arrays, packed)
        if dual is plan:
            return False
        for position in plan.written:
            preserve(arrays[position])
        if report := dual.run(dual.prefix + block):
            raise_failure(dual, arrays, report)
        return True

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Within this block, what launches and copies write is constant."""
        was_stopped, self._is_stopped = self._is_stopped, True
        try:
            yield
        finally:
            self._is_stopped = was_stopped

    def extend(self, compiled: Compiled, plain: Plan, arrays: Arrays, packed: bytes) -> tuple[Plan, bytes]:
        """Return the plan and the arguments that do what a plain launch would, and carry the tangents as well."""
        has_inputs = any(self._varies(arrays[position]) for position in plain.read)
        if plain.moves_arrays and not self._is_stopped:
            self._check_stored_arrays(compiled, arrays, packed, has_inputs)
        outputs = [arrays[position] for position in plain.written if holds_floats(arrays[position].dtype)]
        if has_inputs and outputs and not compiled.has_backward and not self._is_stopped:
            fact = f"no tangent passes through kernel `{compiled.name}`, because `enable_backward` is false"
            warnings.warn(f"{fact}\n{compiled.where}", GradientWarning, stacklevel=3)
        passes_on = has_inputs and compiled.has_backward and not self._is_stopped
        for output in outputs * passes_on:
            self._shadows.of(output)
        if not any(map(self._varies, outputs)):
            return plain, packed

        active = tuple(map(self._varies, arrays))
        paired = [given._with_grad(self[given] if varies else None) for given, varies in zip(arrays, active)]
        packed = b"".join([*(given._packed for given in paired), packed[compiled.signature.values_start :]])
        planner = remembered(
            _planners.setdefault(compiled, {}), (active, passes_on), lambda: _planner(compiled, active, passes_on)
        )
        extents, distinct = plain.grid.extents, len({given._memory for given in arrays})
        key = (extents, distinct, *(given._layout for given in arrays))
        return planner.plans.get(key) or planner.find(key, extents, paired, packed, distinct < len(arrays)), packed

    def _varies(self, given: array[Any]) -> bool:
        return given in self._shadows and holds_floats(given.dtype)

    def _check_stored_arrays(self, compiled: Compiled, arrays: Arrays, packed: bytes, has_inputs: bool) -> None:
        """An array whose descriptor lies in memory has nowhere to keep the address of its tangent."""
        usage = compiled.usage
        stored = [*reachable_arrays(arrays), *(arrays[position] for position in usage.stored)]
        stored += Named(usage.possible_ids(arrays, packed)).arrays
        writes_floats = any(
            access.root is INDIRECT and access.inst.op is not ops.LOAD and value.type.kind == "f"
            for access in usage.accesses
            for value in access.scalars
        )
        if (has_inputs and writes_floats) or ((usage.is_indirect or usage.stored) and any(map(self._varies, stored))):
            raise RuntimeError(
                f"forward mode cannot follow kernel `{compiled.name}` into an array that is stored in another array "
                f"or in a mesh\n{compiled.where}\nPass that array as an argument, or as a field of one."
            )


def _planner(compiled: Compiled, active: Sequence[bool], passes_on: bool) -> Planner:
    signature, codes = compiled.signature, dict[Variant, Code]()
    seeds = {parameter.data: parameter.grad for parameter, varies in zip(signature.arrays, active) if varies}
    program = tangent_program(compiled.primal, seeds, passes_on=passes_on)
    if compiled.checks_finite:
        program = add_finite_checks(program)

    def code_for(variant: Variant) -> Code:
        return remembered(codes, variant, lambda: Code(program, variant, signature.offsets))

    # Threads that meet at an element keep to one order, as on a tape, so that a tangent stays with its value.
    return Planner(Usage(program, signature), Pass.RECORDED, code_for)


def _check_pair(primal: Any, tangent: Any) -> None:
    if not isinstance(primal, array) or not isinstance(tangent, array):
        raise TypeError(f"forward mode maps arrays to arrays, not {describe(primal)} to {describe(tangent)}")
    if tangent.dtype is not primal.dtype or tangent.shape != primal.shape:
        raise ValueError(f"a tangent must have the dtype and the shape of its array, {primal!r}, but is {tangent!r}")
    if not tangent._layout.is_writable or any(array_fields(primal.dtype)):
        raise ValueError(f"the tangent of {primal!r} must be writable, and cannot hold arrays")
