"""Norms of vectors, among them those that are smooth at zero."""

from treadle.library.annotations import FloatVector
from treadle.library.linear_algebra import dot, length
from treadle.library.scalar_math import sqrt
from treadle.types.functions import builtin
from treadle.types.generics import Float


@builtin
def norm_l1(v: FloatVector) -> Float:
    """Return the sum of the magnitudes of the components."""
    return sum(abs(v))


@builtin
def norm_l2(v: FloatVector) -> Float:
    """Return the Euclidean length, as `length` does."""
    return length(v)


@builtin
def norm_huber(v: FloatVector, delta: Float = 1.0) -> Float:
    """Return half the squared length up to a length of ``delta``, and beyond it the line that continues smoothly."""
    squared = dot(v, v)
    return 0.5 * squared if squared <= delta * delta else delta * (sqrt(squared) - 0.5 * delta)


@builtin
def norm_pseudo_huber(v: FloatVector, delta: Float = 1.0) -> Float:
    """Return ``delta * sqrt(1 + length_sq(v) / delta ** 2)``, a length that is smooth at zero."""
    return delta * sqrt(1.0 + dot(v, v) / (delta * delta))


@builtin
def smooth_normalize(v: FloatVector, delta: Float = 1.0) -> FloatVector:
    """Divide by `norm_pseudo_huber`: a long vector comes close to unit length, and a short one stays short."""
    return v / norm_pseudo_huber(v, delta)
