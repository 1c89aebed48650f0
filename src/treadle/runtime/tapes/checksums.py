"""Debug mode's check for writes that pass the undo log by, such as those through a NumPy view."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.passes.footprints import Box
from treadle.runtime.arrays.array import array
from treadle.runtime.memory.spans import checksum_of, raw_box

if TYPE_CHECKING:
    from treadle.runtime.tapes.recorded import RecordedLaunch


class Checksums:
    """A step that follows a launch on the tape. It checks that the adjoint will read what the launch left."""

    def __init__(self, launch: RecordedLaunch) -> None:
        self.launch = launch
        boxes = [(given, launch.needs(given)) for given in dict.fromkeys(launch.reached)]
        self.sums = [(given, box, _checksum(given, box)) for given, box in boxes if box is not None]

    def backward(self) -> None:
        compiled = self.launch.compiled
        for given, box, recorded in self.sums:
            if _checksum(given, box) != recorded:
                names = [p.name for p, each in zip(compiled.signature.arrays, self.launch.arrays) if each is given]
                culprit = f"its argument `{names[0]}`" if names else f"{given!r}, which is stored in an argument,"
                raise RuntimeError(
                    f"the gradient of kernel `{compiled.name}` needs the values that {culprit} had when it was "
                    f"recorded, but they were changed in a way that a tape cannot see\n{compiled.where}\n"
                    "Write with `assign` or `fill_`, and not through a NumPy view or a tensor."
                )


def _checksum(given: array[Any], box: Box) -> int:
    return checksum_of(raw_box(given, box))
