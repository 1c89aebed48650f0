"""What a kernel on a GPU and the code that launches it agree on."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from treadle.backends.cuda.target import Gpu
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.passes.dependences import Dependences, Pass

MOST_NARROW_THREADS = 2**31 - 1
"""Up to here, threads are counted in 32 bits."""


@dataclass(frozen=True)
class GpuVariant:
    """What the code of a kernel may assume about its launches."""

    target: Gpu
    ndim: int
    is_adjoint: bool = False
    constants: frozenset[tuple[Value, Value]] = frozenset()
    read_write: frozenset[Value] = frozenset()
    deferrable: frozenset[Value] = frozenset()
    contested: frozenset[Value] = frozenset()
    """The roots in whose memory threads may conflict."""
    watched: frozenset[Value] = frozenset()
    """The roots for which the kernel detects races on floats, by a conflict table."""
    grains: tuple[tuple[Value, int], ...] = ()
    """For those that overlap nothing, the bytes for which an entry of that table can stand."""
    shared_memory: int = 0
    """The bytes that a block may have."""
    is_serial: bool = False
    keeps_order: bool = False
    """Whether the threads of a block keep to their order where they may race on a float."""
    aliased: frozenset[Value] = frozenset()
    """The roots that overlap another."""
    in_bounds: frozenset[Value] = frozenset()
    """The sizes of arrays that no index leaves."""
    offsets_32_bit: frozenset[Value] = frozenset()
    alignments: frozenset[tuple[Value, int]] = frozenset()
    """For some roots, a number that divides their address and those strides that are not among the constants."""
    has_many_threads: bool = False
    """Whether there are more than `MOST_NARROW_THREADS`."""
    only_inspects: bool = False
    """Whether the code, in place of the program, only finds which watched elements the threads will touch."""


def variant_for(
    target: Gpu, ndim: int, kind: Pass, dependences: Dependences, is_serial: bool = False, **assumptions: Any
) -> GpuVariant:
    """The order of integer accesses does not matter to a gradient, because a recorded launch logs what they gave."""
    watched = [
        cluster
        for cluster in dependences.contested
        if kind is not Pass.PLAIN
        and not is_serial
        and any(access.inst.op is not ops.ACCUMULATE for access in cluster)
        and any(value.type.kind == "f" for access in cluster for value in access.scalars)
    ]
    return GpuVariant(
        target,
        ndim,
        is_adjoint=kind is Pass.ADJOINT,
        read_write=frozenset(dependences.read_write),
        deferrable=frozenset(dependences.deferrable),
        contested=frozenset(access.root for cluster in dependences.contested for access in cluster),
        watched=frozenset(access.root for cluster in watched for access in cluster),
        is_serial=is_serial,
        keeps_order=is_serial or kind is not Pass.PLAIN,
        **assumptions,
    )


@dataclass
class Needs:
    """What a launch must give a kernel. Sizes are in bytes."""

    arguments: int = 0
    setup: int = 0
    buffers: int = 0
    """The scratch for one thread's buffers."""
    has_blocks: bool = False
    team: int = 1
    """How many of the GPU's threads run each index of the launch."""
    shared: int = 0
    tiles_in_scratch: int = 0
    """The scratch for one block's tiles, where shared memory is too small for them."""
    can_be_inspected: bool = False
    """Whether an inspector can find the races before the launch. Otherwise the launch is speculative."""
    grain: int = 1
    """The bytes that an entry of the conflict table stands for, where the variant does not say."""
    entry_size: int = 8


Word: TypeAlias = Any
"""An int as the host writes it, and a `Reg` as the kernel reads it."""


class Setup(NamedTuple):
    """The words after a launch's arguments. Then come those of `extent_words`, and a `Place` for each table."""

    threads: Word
    launch: Word
    """A number that a report repeats."""
    status: Word
    """A bit for each `Outcome`, which the first thread to have that outcome sets."""
    reports: Word
    """The `Report` of that thread for each outcome. It lies in the host's memory."""
    buffers: Word = 0
    findings: Word = 0
    """The `Findings` about races, which the conflict table follows."""
    conflict_pages: Word = 0
    is_first_run: Word = 0
    """An inspector's first run takes a fingerprint, and its second fills the table. A kernel's first is speculative."""
    known_fingerprints: Word = 0
    warns_of_races: Word = 0

    def packed(self, *following: int) -> bytes:
        return struct.pack(f"{len(self) + len(following)}Q", *self, *following)


def extent_words(extent: int) -> tuple[int, int, int]:
    """With the multiplier and the shift that divide a number below 2³¹ by it (Granlund and Montgomery, 1994)."""
    shift = (extent - 1).bit_length()
    return extent, (1 << 31 + shift) // extent + 1, shift


class Place(NamedTuple):
    """Where the frames of a table lie: see `frames`."""

    start: Word
    capacity: Word = 0
    """The frames that it has for each of its parent's, unless it is paged."""
    pages: Word = 0


class Outcome(enum.IntEnum):
    CROWDED = 0
    """A paged table is filling up. The value is its number, and the size that of its pages."""
    RACED = 1
    """Two threads have raced on a watched element."""
    WARNED = 2
    STOPPED = 3


class Report(NamedTuple):
    """`launch` is zero until there is one. The rest is sure to be there only once the kernel has ended."""

    site: int
    thread: int
    value: int
    size: int
    launch: int


REPORT_SIZE = 8 * len(Report._fields)
STATUS_SIZE = 16
REPORTS_SIZE = len(Outcome) * REPORT_SIZE


class Findings(enum.IntEnum):
    """Where the words lie through which the runs of one launch speak to each other."""

    FINGERPRINT = 0
    IS_UNKNOWN = 8
    """Whether no launch with that fingerprint is known to have been free of conflicts."""
    VERDICT = 12
    STATUS = 16
    """Those of the runs before the last, which may come to nothing."""
    REPORTS = STATUS + STATUS_SIZE
    END = 256


KNOWN_FINGERPRINTS = 1 << 14
ENTRIES_IN_A_PAGE = 64

TABLE_FULL = ops.Fault(
    MemoryError,
    "a loop had to save far more values than in any earlier launch, and the room for them ran out. Run the step "
    "again, and it will get more. With `wp.config.verify_cuda = True` a launch waits, and gets all that it needs",
)
"""Its value and its size are those of `Outcome.CROWDED`."""
RACE = ops.Fault(RuntimeError, "several threads use one element, and the result depends on their order", stops=False)
