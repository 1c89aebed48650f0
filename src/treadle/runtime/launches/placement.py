"""Where a launch runs: on the device that it names, or else where its arrays are, or else on the current device."""

from __future__ import annotations

from treadle.runtime.devices import Device, get_device
from treadle.runtime.launches import handles
from treadle.runtime.launches.arguments import ArgumentError, Arrays, reachable_arrays
from treadle.runtime.launches.effects import MemoryEffects


def device_for(effects: MemoryEffects, arrays: Arrays, packed: bytes, named: Device | None) -> Device:
    """To follow an address of another device would end the process, so all that a kernel can reach is checked."""
    placed = [(f"its argument `{p.name}`", given) for p, given in zip(effects.signature.arrays, arrays) if given.size]
    if effects.is_indirect:
        for name, holder in list(placed):
            placed += [(f"an array within {name}", each) for each in reachable_arrays([holder]) if each.size]
        found = filter(None, map(handles.live.get, effects.possible_ids((), packed)))
        placed += [(f"the object with the id {handle.id}", handle.header) for handle in found]
    device = named or (placed[0][1].device if placed else get_device())
    for name, given in placed:
        if given.device is not device:
            reason = "as it was told to" if named else f"where {placed[0][0]} is"
            raise ArgumentError(
                f"kernel `{effects.signature.name}` runs on {device!r}, {reason}, but {name} is on {given.device!r}: "
                f"copy arrays with `.to({device!r})`"
            )
    return device
