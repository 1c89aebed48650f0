"""A descriptor in an array of structs leads to that array's own gradient, which a pass may have replaced by another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from treadle.runtime.commands.command import Command, Custom, Move
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Region, contents, host_region
from treadle.runtime.transforms.snapshots import Snapshot

Addresses = tuple[int, int]
"""Those of an array and of its gradient, with which a descriptor starts."""


def with_gradients_of(bound: Mapping[Buffer, Buffer], launch: Launch, adjoint: Command) -> Sequence[Command]:
    """The commands that run an adjoint while the descriptors of some stored buffers have the gradients of others."""
    changes = {_addresses(old): _addresses(new)[1] for old, new in bound.items() if _addresses(old) != _addresses(new)}
    holders = [
        memory.whole
        for memory in dict.fromkeys(buffer._memory for buffer in launch.reached)
        if any(_addresses(stored) in changes for stored in memory.references.values())
    ]
    before = Snapshot()
    saves = before.saves(holders)
    patches = [Custom("other gradients", partial(_patch, holder, changes), [holder], [holder]) for holder in holders]
    for patch in patches:
        patch.is_internal = True
    return [*saves, *patches, adjoint, *before.restores()]


def _addresses(buffer: Buffer) -> Addresses:
    return buffer._address, 0 if buffer._grad is None else buffer._grad._address


def _patch(holder: Region, changes: Mapping[Addresses, int]) -> None:
    content = contents(holder).copy()
    words = content[: content.size // 8 * 8].view(np.uint64)
    for k in np.flatnonzero(np.isin(words[:-1], np.array([data for data, _ in changes], np.uint64))):
        words[k + 1] = changes.get((int(words[k]), int(words[k + 1])), words[k + 1])
    Move(holder, host_region(content)).run()
