"""Forms: all that a launch's arrays must be like for a plan to serve it, in terms that `forms.ll` checks."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

from treadle.backends.cpu.pool import ARGUMENTS
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.effects import MemoryEffects
from treadle.runtime.kernels.plans import Plan
from treadle.runtime.kernels.signatures import Buffers

MAX_FORMS = 16
"""So many are tried for a launch."""


class Form(bytes):
    """A `%Form`, its checks and its distances."""

    alive: object


def _form_of(plan: Plan, compiled: Compiled, buffers: Buffers) -> Form:
    """The form of a launch that reaches only its own arrays, and whose plan depends only on their shapes."""
    effects = plan.effects
    checks: list[tuple[int, bool, object, bool]] = []
    for k, (parameter, buffer) in enumerate(zip(effects.signature.arrays, buffers)):
        checks.append((k, False, buffer._layout, parameter.data in effects.written))
        if plan.is_adjoint or parameter.grad in effects.roots:
            grad = buffer._grad
            checks.append((k, True, None if grad is None else grad._layout, grad is not None))
    distances = list(_distances(effects, buffers))
    new_log = plan.new_log
    objects = plan, plan.device, compiled, compiled.signature.packer
    words = *map(id, objects), id(new_log) * plan.has_log, *plan.native_addresses, len(checks), len(distances)
    packed_checks = [struct.pack("4Q", k, is_grad, id(layout), writes) for k, is_grad, layout, writes in checks]
    form = Form(b"".join([struct.pack("9Q", *words), *packed_checks, *distances]))
    form.alive = objects, new_log, checks
    return form


def _distances(effects: MemoryEffects, buffers: Buffers) -> Iterator[bytes]:
    """Arrays overlap as these do, if those whose spans are apart stay so, and the others keep their distance."""
    offsets = effects.signature.offsets
    views = [(root, view) for root in effects.roots for view in effects.views(root, buffers) if view.size]
    for (root, a), (other, b) in itertools.combinations(views, 2):
        if root in effects.written or other in effects.written:
            meeting = range(b._layout.low - a._layout.high + 1, b._layout.high - a._layout.low)
            distance = a._address - b._address
            rule = (distance, 1, True) if distance in meeting else (meeting.start, len(meeting), False)
            yield struct.pack("5q", offsets[root] - ARGUMENTS, offsets[other] - ARGUMENTS, *rule)


def with_form_of(plan: Plan, compiled: Compiled, buffers: Buffers, forms: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """Some forms, and before them that of a launch. Only its arrays can say on which device it runs."""
    is_first = forms and forms[0] is plan.form
    if is_first or not any(buffer.size for buffer in buffers):
        return forms
    form = plan.form = plan.form or _form_of(plan, compiled, buffers)
    return form, *[other for other in forms[: MAX_FORMS - 1] if other is not form]
