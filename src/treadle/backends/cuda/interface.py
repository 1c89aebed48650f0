"""What a kernel on a GPU and the code that launches it agree on."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.backends.cuda.target import Gpu
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.passes.dependences import Dependences, Pass


@dataclass(frozen=True)
class GpuVariant:
    """What the code of a kernel may assume about its launches."""

    target: Gpu
    ndim: int
    is_adjoint: bool = False
    constants: frozenset[tuple[Value, Value]] = frozenset()
    read_write: frozenset[Value] = frozenset()
    shared: frozenset[Value] = frozenset()
    """The roots in whose memory threads may meet."""
    watched: frozenset[Value] = frozenset()
    """The roots for which the kernel finds out whether they do meet at a float, in a way that makes order matter."""
    shared_memory: int = 0
    """The bytes that a block may have."""
    keeps_order: bool = False
    """Whether the threads of a block keep to their order where they may meet at a float."""
    aliased: frozenset[Value] = frozenset()
    """The roots that overlap another."""


def variant_for(
    target: Gpu, ndim: int, kind: Pass, dependences: Dependences, is_serial: bool = False, **rest: Any
) -> GpuVariant:
    """The order of integer accesses does not matter to a gradient, because a recorded launch logs what they gave."""
    watched = [
        cluster
        for cluster in dependences.contested
        if kind is not Pass.PLAIN
        and any(access.inst.op is not ops.ACCUMULATE for access in cluster)
        and any(value.type.kind == "f" for access in cluster for value in access.scalars)
    ]
    return GpuVariant(
        target,
        ndim,
        is_adjoint=kind is Pass.ADJOINT,
        read_write=frozenset(dependences.read_write),
        shared=frozenset(access.root for cluster in dependences.contested for access in cluster),
        watched=frozenset(access.root for cluster in watched for access in cluster),
        keeps_order=is_serial or kind is not Pass.PLAIN,
        **rest,
    )


class Setup(NamedTuple):
    """The words that follow a launch's arguments. After them come the extents, and the places of the tables."""

    threads: Any
    launch: Any
    """A number that a report repeats."""
    flags: Any
    """A word for each `Outcome`, which the first thread to have that outcome sets."""
    reports: Any
    """Room for what that thread has to say. The host can read it at any time."""
    log: Any
    log_lanes: Any
    """How many copies of each slot lie side by side in the log."""
    scratch: Any
    scratch_lanes: Any
    buffers: Any
    conflict_table: Any
    conflict_groups: Any


class Outcome(enum.IntEnum):
    STOPPED = 0
    WARNED = 1
    RACED = 2
    """Two threads have met at a watched element."""
    CONTESTED = 3
    """They have met only in ways that bids settle: see `conflicts`."""


class Report(NamedTuple):
    """`launch` is written last, and is zero until then."""

    site: Any
    thread: Any
    value: Any
    size: Any
    launch: Any


REPORT_SIZE = 8 * len(Report._fields)
CONFLICT_GROUP_SIZE = 32 * 24

TABLE_FULL = ops.Fault(MemoryError, "a loop reached iteration {size}, for which no room had been set aside")
"""Its value is the number of the table."""
MEETING = ops.Fault(RuntimeError, "several threads use one element, and the result depends on their order", stops=False)
