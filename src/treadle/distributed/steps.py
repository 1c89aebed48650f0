"""Communication as a step of a tape, or of forward mode.

Only two arrays of the step's own take part in it. The copies to and from them are ordinary recorded ones, and so
account for views, devices, and the values that the target loses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.distributed.job import Host
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.creation import empty_like
from treadle.runtime.arrays.transfers import clone, copy
from treadle.runtime.recording import current, paused


class Movement(NamedTuple):
    """Functions that every rank calls together. Each takes words that say which pass it is in."""

    values: Callable[[str, Host], Host]
    tangents: Callable[[str, Host], Host]
    gradients: Callable[[str, Host], Host]
    """The transpose of `tangents`."""


def communicate(source: array[Any], target: array[Any], movement: Movement, is_constant: bool = False) -> None:
    """Fill `target` with what a movement makes of each rank's `source`."""
    if current.graph is not None:
        raise RuntimeError("a graph cannot capture communication between ranks: capture the launches between it")
    # Whether this rank's arrays have gradients does not count: another's may, and will wait for this one's share.
    tape, tangents = (None, None) if is_constant else (current.tape, current.tangents)
    sent = clone(source, requires_grad=tape is not None)
    received = empty_like(target, requires_grad=tape is not None)
    stage = ("" if tape is None else ", on a tape") + ("" if tangents is None else ", in forward mode")
    with paused():
        received.assign(movement.values(stage, sent.numpy()))
        if tangents is not None:
            tangents[received].assign(movement.tangents(", for its tangents", tangents[sent].numpy()))

    def pull_back() -> None:
        sent.grad.assign(movement.gradients(", in a backward pass", received.grad.numpy()))
        received.grad.zero_()

    if tape is not None:
        tape.record_func(pull_back, [sent, received])
    copy(target, received)
