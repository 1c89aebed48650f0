"""The builtins, which `public` lists. Most are written in the kernel language: start with `operators`.

Those of `intrinsics`, `constructors`, `atomics`, `local_arrays` and `printing` emit IR themselves.
"""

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
