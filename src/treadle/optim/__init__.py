"""Optimisers, which update arrays in place from their gradients."""

from treadle.optim import linear
from treadle.optim.adam import Adam
from treadle.optim.sgd import SGD

__all__ = ["SGD", "Adam"]
