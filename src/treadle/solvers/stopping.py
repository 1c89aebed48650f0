"""When a Krylov method goes on, and when it starts anew. The rules take NumPy's arrays, or numbers in a kernel."""

from math import inf
from typing import Any

GROWTH = 1000.0
"""A residual that has grown so much on its way is computed anew at the end."""


def is_unsolved(residual: Any, tolerance: Any) -> Any:
    """No iteration mends a residual that is not finite."""
    return (residual > tolerance) & (residual < inf)


def has_moved(residual: Any, earlier: Any) -> Any:
    """A method that has stalled starts anew, and gives up if it had just done so."""
    return (residual != earlier) & (residual < inf)


def has_drifted(residual: Any, tolerance: Any, peak: Any, scale: Any) -> Any:
    """The residual that is updated keeps the rounding errors of its greatest value."""
    return (residual <= tolerance) & (peak > GROWTH * scale)
