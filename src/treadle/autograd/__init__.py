"""Beyond a tape: checkpoints, forward mode, second derivatives, Jacobians and checks against finite differences."""

from treadle.autograd.checkpoints import checkpoint
from treadle.autograd.checks import gradcheck, gradcheck_tape
from treadle.autograd.hessians import hessian
from treadle.autograd.jacobians import jacobian, jacobian_fd
from treadle.autograd.jvp_hvp import hvp, jvp
from treadle.autograd.plots import jacobian_plot
from treadle.solvers.roots import root

__all__ = [
    "checkpoint",
    "gradcheck",
    "gradcheck_tape",
    "hessian",
    "hvp",
    "jacobian",
    "jacobian_fd",
    "jacobian_plot",
    "jvp",
    "root",
]
