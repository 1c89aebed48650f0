"""Fields under `pointer`, `bitmasked` and `dynamic` nodes. Start with `levels`, which finds the cell of an index.

Activation is kept in arrays of integers and changed by launches, so tapes and graphs need no rule for it.
Two invariants make the gradients right:

- An inactive cell holds zero, because deactivation stores that. Like any store, this consumes the gradient.
- A block keeps its row of a pool for as long as a tape may use it, so an element of `.grad` means one index before,
  during and after a backward pass. Only `sweeping` frees rows.
"""

from treadle.taichi.sparse_fields import fields, levels, loops, operations, restoring, sweeping

__all__ = ["fields", "levels", "loops", "operations", "restoring", "sweeping"]
