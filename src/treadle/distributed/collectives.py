"""Communication as a command, with its derivatives.

Only two arrays of the command's own take part in it. The copies to and from them are ordinary ones, and so account for
views, devices, and the values that the target loses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.distributed.job import Host
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty_like
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.command import Custom, DerivativeOf, Reset
from treadle.runtime.commands.handlers import active, stack, submit
from treadle.runtime.transforms.tangents import Tangents

Exchange = Callable[[str, Host], Host]


class Collective(NamedTuple):
    """Functions that every rank calls together. Each takes words that say which pass it is in."""

    values: Exchange
    tangents: Exchange
    gradients: Exchange
    """The transpose of `tangents`."""


def communicate(source: array[Any], target: array[Any], collective: Collective, is_constant: bool = False) -> None:
    """Fill `target` with what a collective makes of each rank's `source`."""
    if stack.top.is_deferred:
        raise RuntimeError("a graph cannot capture communication between ranks: capture the launches between it")
    # Whether this rank's arrays have gradients does not count: another's may, and will wait for this one's share.
    is_recorded = stack.top.records and not is_constant
    has_tangents = bool(active(Tangents)) and not is_constant
    sent = clone(source, requires_grad=is_recorded)
    received = empty_like(target, requires_grad=is_recorded)
    phase = ", on a tape" if is_recorded else ""
    if has_tangents:
        phase += ", in forward mode"
    _submit(sent, received, collective, phase, is_constant)
    copy(target, received)


def _submit(sent: array[Any], received: array[Any], collective: Collective, phase: str, is_constant: bool) -> None:
    forward = collective.tangents
    transpose = collective.gradients

    def run() -> None:
        received.assign(collective.values(phase, sent._values()))

    def jvp(tangent_of: DerivativeOf) -> None:
        source, target = (_derivative(tangent_of, side) for side in (sent, received))
        _submit(source, target, Collective(forward, forward, transpose), ", for its tangents", False)

    def vjp(gradient_of: DerivativeOf) -> None:
        seed, result = (_derivative(gradient_of, side) for side in (received, sent))
        _submit(seed, result, Collective(transpose, transpose, forward), ", in a backward pass", False)
        submit(Reset([seed]))

    rules = (None, None) if is_constant else (vjp, jvp)
    submit(Custom("communication between ranks", run, [sent], [received], *rules))


def _derivative(find: DerivativeOf, of: array[Any]) -> array[Any]:
    """A rank takes part even if it has no use for a gradient."""
    found = find(of)
    return found if isinstance(found, array) else empty_like(of, requires_grad=False)
