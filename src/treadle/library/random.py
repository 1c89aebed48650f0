"""Random numbers. A generator's whole state is one uint32, which each draw replaces by its hash."""

import math
from typing import Any

from treadle.library.definitions import helper
from treadle.library.intrinsics import static, where
from treadle.library.scalar_math import cos, exp, floor, log, sqrt
from treadle.types.functions import builtin
from treadle.types.generics import ref
from treadle.types.scalars import float32, float64, int32, uint32

State = ref[uint32]


@helper
def pcg_hash(value: uint32) -> uint32:
    """One step of the 32-bit PCG generator, with its RXS-M-XS output function (O'Neill, 2014)."""
    stepped = value * 747796405 + 2891336453
    word = ((stepped >> ((stepped >> 28) + 4)) ^ stepped) * 277803737
    return (word >> 22) ^ word


@builtin
def rand_init(seed: int32) -> uint32:
    """Return the state of a random generator. Give each thread its own ``offset``, such as `tid()`.

    In a kernel each draw advances the variable that holds the state. A function that is passed the state advances its
    own copy, and a call from Python advances nothing.
    """
    return pcg_hash(uint32(seed))


@builtin
def rand_init(seed: int32, offset: int32) -> uint32:
    return pcg_hash(uint32(seed) + pcg_hash(uint32(offset)))


@builtin
def randu(state: State) -> uint32:
    """Draw any unsigned integer, or one from ``low`` up to but not including ``high``."""
    state = pcg_hash(state)
    return state


@builtin
def randu(state: State, low: uint32, high: uint32) -> uint32:
    return low + randu(state) % (high - low)


@builtin
def randi(state: State) -> int32:
    """Draw any integer, or one from ``low`` up to but not including ``high``."""
    return int32(randu(state))


@builtin
def randi(state: State, low: int32, high: int32) -> int32:
    return int32(randu(state, uint32(low), uint32(high)))


@builtin
def randf(state: State) -> float32:
    """Draw a float uniformly from [0, 1), or from ``low`` to ``high``. The bounds receive gradients."""
    return float32(int32(randu(state) >> 8)) / 16777216.0


@builtin
def randf(state: State, low: float32, high: float32) -> float32:
    return (high - low) * randf(state) + low


@builtin
def randn(state: State) -> float32:
    """Draw a float from the normal distribution with mean 0 and variance 1."""
    # One step is added so that the logarithm is never that of zero.
    radius = sqrt(-2.0 * log(randf(state) + static(2.0**-24)))
    return radius * cos(math.tau * randf(state))


@builtin
def poisson(state: State, lam: float32) -> uint32:
    """Draw a count from the Poisson distribution with the mean ``lam``, which gives 0 if it is not positive."""
    if lam >= 10.0:
        return poisson_by_rejection(state, lam)
    count = uint32(0)
    if lam > 0.0:
        product = randf(state)
        limit = exp(-lam)
        while product > limit:
            product *= randf(state)
            count += 1
    return count


@helper
def poisson_by_rejection(state: State, lam: float32) -> Any:
    """Transformed rejection with a squeeze (Hörmann, 1993)."""
    b = 0.931 + 2.53 * sqrt(lam)
    a = -0.059 + 0.02483 * b
    while True:
        u, v = randf(state) - 0.5, randf(state)
        margin = 0.5 - abs(u)
        count = floor((2.0 * a / margin + b) * u + lam + 0.43)
        if not count < 4294967296.0 and not lam < 4.0e9:
            return uint32(0xFFFFFFFF)
        if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2.0):
            return uint32(count)
        if count >= 0.0 and (margin >= 0.013 or v <= margin):
            envelope = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
            if log(float64(envelope)) <= log_poisson(float64(count), float64(lam)):
                return uint32(count)


@helper
def log_poisson(count: float64, lam: float64) -> float64:
    """Return the logarithm of a count's probability. Its terms nearly cancel, which is why it needs float64."""
    n = count + 1.0
    stirling = (n - 0.5) * log(n) - n + static(0.5 * math.log(math.tau)) + (1.0 - 1.0 / (30.0 * n * n)) / (12.0 * n)
    return count * log(lam) - lam - where(count < 2.0, 0.0, stirling)
