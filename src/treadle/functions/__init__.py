"""Transforms of whole Python functions that launch kernels.

Start with `differentiation` for `value_and_grad`, or with `staging` for `jit`.
"""

from treadle.functions.custom import custom_gradient, no_grad
from treadle.functions.differentiation import value_and_grad
from treadle.functions.staging import jit

__all__ = ["custom_gradient", "jit", "no_grad", "value_and_grad"]
