"""Jacobians, and checks of gradients against finite differences, for kernels and for functions that launch them."""

from treadle.autograd.checks import gradcheck, gradcheck_tape
from treadle.autograd.jacobians import jacobian, jacobian_fd
from treadle.autograd.plots import jacobian_plot

__all__ = ["gradcheck", "gradcheck_tape", "jacobian", "jacobian_fd", "jacobian_plot"]
