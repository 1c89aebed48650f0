"""The operations between ranks, each with its derivatives. All take an mpi4py communicator, by default the world.

The gradient that the ranks' backward passes find together is that of the sum of their losses.
"""

from __future__ import annotations

import numbers
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from treadle.distributed.collectives import Collective, communicate
from treadle.distributed.job import OPERATORS, Host, Ranks
from treadle.errors import GradientWarning
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import full_like, zeros
from treadle.runtime.api.tape import Tape
from treadle.runtime.commands.handlers import stack
from treadle.runtime.memory.layout import holds_floats
from treadle.types.composites import scalar_of
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.structs import array_fields
from treadle.types.values import describe, numpy_dtype


def rank(comm: Any = None) -> int:
    """Return the number of this process, from 0."""
    return Ranks(comm).rank


def size(comm: Any = None) -> int:
    """Return the number of processes."""
    return Ranks(comm).size


def split(extent: int, comm: Any = None) -> slice:
    """Return this rank's part of `range(extent)`. The parts are in the ranks' order, and differ by one at most."""
    ranks = Ranks(comm)
    _check_integer("extent", extent, 0)
    return slice(extent * ranks.rank // ranks.size, extent * (ranks.rank + 1) // ranks.size)


def allreduce(a: array[Any], op: str = "sum", comm: Any = None) -> None:
    """Replace each number in `a` with its "sum", "min" or "max" over the ranks. Ranks that tie share one gradient."""
    if op not in OPERATORS:
        raise ValueError(f"`op` must be one of {', '.join(map(repr, OPERATORS))}, but is {op!r}")
    ranks = Ranks(comm)
    what = f"the allreduce ({op}) of {_described('a', a)}"
    _check_summable("`allreduce`", a)
    is_chosen: Host | None = None

    def values(phase: str, local: Host) -> Host:
        nonlocal is_chosen
        result = ranks.reduce(what + phase, local, op)
        is_chosen = None if op == "sum" else (local == result).astype(local.dtype)
        return result

    def weighted(phase: str, derivative: Host) -> Host:
        if is_chosen is None:
            return derivative
        return np.divide(
            derivative, ranks.reduce(what + phase, is_chosen), np.zeros_like(derivative), where=is_chosen != 0
        )

    def tangents(phase: str, local: Host) -> Host:
        return ranks.reduce(what + phase, weighted(phase, local))

    def gradients(phase: str, local: Host) -> Host:
        total = ranks.reduce(what + phase, local)
        if local.size == 1 and local.item() == 1 and total.item() == ranks.size > 1:
            fact = (
                f"each of the {ranks.size} ranks takes one result of `allreduce` as its loss, so it counts that often"
            )
            warnings.warn(f"{fact}: to count it once, call `treadle.distributed.backward`", GradientWarning, 1)
        return weighted(phase, total)

    communicate(a, a, Collective(values, tangents, gradients), is_constant=not holds_floats(a.dtype))


def broadcast(a: array[Any], root: int = 0, comm: Any = None) -> None:
    """Replace `a` with what it holds on the rank `root`, where the gradients of all ranks then add up."""
    ranks = Ranks(comm)
    _check_integer("root", root, 0, ranks.size - 1)
    what = f"the broadcast from rank {root} of {_described('a', a)}"
    if stack.top.records and holds_floats(a.dtype):
        _check_summable("on a tape, `broadcast`", a)

    def values(phase: str, local: Host) -> Host:
        return ranks.broadcast(what + phase, local, root)

    def gradients(phase: str, local: Host) -> Host:
        total = ranks.reduce(what + phase, local)
        return total if ranks.rank == root else np.zeros_like(local)

    communicate(a, a, Collective(values, values, gradients), is_constant=not holds_floats(a.dtype))


def sendrecv(
    send: array[Any] | None, dest: int | None, recv: array[Any] | None, source: int | None, comm: Any = None
) -> None:
    """Send an array to the rank `dest`, and fill one from the rank `source`. A rank of None leaves that half out."""
    ranks = Ranks(comm)
    outgoing = _half("send", send, "dest", dest, ranks)
    incoming = _half("recv", recv, "source", source, ranks)

    def move(start: _Half, end: _Half, phase: str, sent: Host) -> Host:
        blank = np.zeros(end.elements.shape, numpy_dtype(end.elements.dtype))
        return ranks.shift((start.what + phase, end.what + phase), sent, start.peer, blank, end.peer)

    forward = partial(move, outgoing, incoming)
    transpose = partial(move, incoming, outgoing)
    communicate(outgoing.elements, incoming.elements, Collective(forward, forward, transpose))


class _Half(NamedTuple):
    elements: array[Any]
    peer: int | None
    what: str


def _half(name: str, elements: Any, role: str, peer: int | None, ranks: Ranks) -> _Half:
    if peer is None:
        return _Half(zeros(0, int), None, "")
    _check_integer(role, peer, 0, ranks.size - 1)
    return _Half(elements, peer, f"the sendrecv of {_described(name, elements)}")


def exchange_halo(a: array[Any], width: int = 1, axis: int = 0, periodic: bool = False, comm: Any = None) -> None:
    """Fill the first and the last `width` layers of `a` along an axis, its halo, from the neighbours' own layers.

    The first rank has no neighbour before it and the last none after it, unless the axis is `periodic`. That part of
    their halos stays as it is.
    """
    ranks = Ranks(comm)
    _described("a", a)
    _check_integer("axis", axis, -a.ndim, a.ndim - 1)
    _check_integer("width", width, 1)
    if (extent := a.shape[axis]) < 3 * width:
        raise ValueError(
            f"axis {axis} of {a!r} is too short for a halo of {width} at each end and as many layers of its own"
        )

    def layers(start: int) -> Any:
        return a[(slice(None),) * (axis % a.ndim) + (slice(start, start + width),)]

    before, after = (
        other % ranks.size if periodic or 0 <= other < ranks.size else None
        for other in (ranks.rank - 1, ranks.rank + 1)
    )
    sendrecv(layers(extent - 2 * width), after, layers(0), before, comm)
    sendrecv(layers(width), before, layers(extent - width), after, comm)


def backward(tape: Tape, loss: array[Any], comm: Any = None) -> None:
    """Do as `tape.backward(loss)` does for a loss that every rank holds, as after `allreduce`, and count it once."""
    ranks = Ranks(comm)
    if not isinstance(loss, array) or loss.size != 1 or not is_scalar(loss.dtype) or not loss.requires_grad:
        raise RuntimeError(f"the loss must be an array of a single scalar with `requires_grad`, not {describe(loss)}")
    local = float(loss._values().item())
    highest, lowest = ranks.reduce("the start of a backward pass", np.array([local, -local]), "max") * [1, -1]
    if highest - lowest > 1e-5 * max(abs(highest), abs(lowest)):
        raise ValueError(
            f"the ranks must hold one loss, but theirs go from {lowest:g} to {highest:g}: `allreduce` it first, or "
            "call `tape.backward` for the gradient of their sum"
        )
    tape.backward(grads={loss: full_like(loss, float(ranks.rank == 0), requires_grad=False)})


def _described(name: str, value: object) -> str:
    """Words for an array that can travel."""
    if not isinstance(value, array):
        raise TypeError(f"`{name}` must be an array, not {describe(value)}")
    if any(array_fields(value.dtype)):
        raise TypeError(f"`{name}` holds other arrays, whose addresses would mean nothing on another rank")
    return f"an array of {type_name(value.dtype)} with shape {value.shape}"


def _check_summable(operation: str, values: array[Any]) -> None:
    scalar = scalar_of(values.dtype)
    if not is_scalar(scalar) or not (scalar.kind in "iu" or (scalar.kind == "f" and scalar.bits >= 32)):
        raise TypeError(
            f"{operation} takes integers, float32 and float64, or vectors and matrices of them, "
            f"but not {type_name(values.dtype)}"
        )


def _check_integer(name: str, value: object, low: int, high: int | None = None) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < low or (high is not None and int(value) > high):
        limits = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {limits}, but is {value!r}")
