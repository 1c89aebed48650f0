"""The builtins. `intrinsics` holds the few that emit IR themselves; the rest are written in the kernel language."""

from treadle.library import (
    atomics,
    constructors,
    intrinsics,
    linear_algebra,
    local_arrays,
    operators,
    printing,
    rotations,
    scalar_math,
    transforms,
)
