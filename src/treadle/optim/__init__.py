"""Optimisers, which update arrays in place from their gradients, and the minimum of an energy."""

from treadle.optim import linear
from treadle.optim.adam import Adam
from treadle.optim.minima import Minimum, minimize
from treadle.optim.sgd import SGD

__all__ = ["SGD", "Adam", "Minimum", "minimize"]
