"""What a kernel on a GPU and the code that launches it agree on."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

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
    contested: frozenset[Value] = frozenset()
    """The roots in whose memory threads may conflict."""
    watched: frozenset[Value] = frozenset()
    """The roots for which the kernel detects races on floats, by a conflict table."""
    shared_memory: int = 0
    """The bytes that a block may have."""
    keeps_order: bool = False
    """Whether the threads of a block keep to their order where they may race on a float."""
    aliased: frozenset[Value] = frozenset()
    """The roots that overlap another."""


def variant_for(
    target: Gpu,
    ndim: int,
    kind: Pass,
    dependences: Dependences,
    is_serial: bool = False,
    *,
    constants: frozenset[tuple[Value, Value]] = frozenset(),
    shared_memory: int = 0,
    aliased: frozenset[Value] = frozenset(),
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
        contested=frozenset(access.root for cluster in dependences.contested for access in cluster),
        watched=frozenset(access.root for cluster in watched for access in cluster),
        keeps_order=is_serial or kind is not Pass.PLAIN,
        constants=constants,
        shared_memory=shared_memory,
        aliased=aliased,
    )


Word: TypeAlias = Any
"""An int as the host writes it, and a `Reg` as the kernel reads it."""


class Setup(NamedTuple):
    """The words after a launch's arguments. Then come the extents, and the capacity and start of each table."""

    threads: Word
    launch: Word
    """A number that a report repeats."""
    flags: Word
    """A word for each `Outcome`, which the first thread to have that outcome sets."""
    reports: Word
    """The `Report` of that thread for each outcome. The host can read it at any time."""
    log: Word
    log_lanes: Word
    """How many copies of each slot lie side by side in the log."""
    scratch: Word
    scratch_lanes: Word
    buffers: Word
    conflict_table: Word
    conflict_groups: Word


class Outcome(enum.IntEnum):
    STOPPED = 0
    WARNED = 1
    RACED = 2
    """Two threads have raced on a watched element."""
    CONTESTED = 3
    """They have conflicted only in ways that priority writes resolve: see `conflicts`."""


class Report(NamedTuple):
    """`launch` is written last, and is zero until then."""

    site: int
    thread: int
    value: int
    size: int
    launch: int


REPORT_SIZE = 8 * len(Report._fields)
CONFLICT_GROUP_SIZE = 32 * 24

TABLE_FULL = ops.Fault(
    MemoryError, "a loop reached iteration {size}, which is beyond the capacity of its table of saved values"
)
"""Its value is the number of the table."""
RACE = ops.Fault(RuntimeError, "several threads use one element, and the result depends on their order", stops=False)
