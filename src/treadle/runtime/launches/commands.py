"""Launches that are set up once and run later."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from treadle import runtime
from treadle.runtime.arrays.array import array
from treadle.runtime.devices import DeviceLike, get_device
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.arguments import ArgumentError, check_count, convert_argument
from treadle.runtime.memory.layout import as_extents
from treadle.runtime.recording import current, warn_if_unrecorded
from treadle.types.composites import is_composite
from treadle.types.generics import is_concrete
from treadle.types.scalars import is_scalar
from treadle.types.structs import is_struct


class Launch:
    """A kernel with its size and its arguments, as ``launch(..., record_cmd=True)`` returns it.

    Arguments that have not been set are zero, or None for arrays. A struct is read at each run, so changes to its
    fields count. Tapes do not record it.
    """

    def __init__(
        self,
        kernel: Kernel,
        device: DeviceLike = None,
        *,
        max_blocks: int = 0,
        block_dim: int | None = None,
        adjoint: bool = False,
    ) -> None:
        self.kernel, self.device, self.adjoint = kernel, get_device(device), adjoint
        self._named_device = device
        self.max_blocks, self.block_dim = max_blocks, block_dim
        self.dim: tuple[int, ...] = (0,)
        self.args: list[Any] = list(map(_zero, kernel.types))
        self.adjoints: list[Any] = [None] * len(self.args)

    def set_dim(self, dim: int | Sequence[int]) -> None:
        """Set the size of the grid of threads."""
        self.dim = as_extents(dim, "dim")

    def set_param_at_index(self, index: int, value: Any, adjoint: bool = False) -> None:
        """Set an argument, or else its adjoint."""
        if not 0 <= index < len(self.args):
            raise IndexError(f"kernel `{self.kernel.key}` has no argument {index}: it takes {len(self.args)}")
        dtype = self.kernel.types[index]
        if not adjoint and is_concrete(dtype):
            value = convert_argument(self.kernel.key, self.kernel.names[index], value, dtype)
        (self.adjoints if adjoint else self.args)[index] = copy.copy(value) if is_composite(type(value)) else value

    def set_param_by_name(self, name: str, value: Any, adjoint: bool = False) -> None:
        """Set an argument, or else its adjoint."""
        if name not in self.kernel.names:
            raise ArgumentError(f"kernel `{self.kernel.key}` has no argument `{name}`")
        self.set_param_at_index(self.kernel.names.index(name), value, adjoint)

    def set_params(self, values: Sequence[Any], adjoint: bool = False) -> None:
        """Set the first arguments, or else their adjoints."""
        if len(values) > len(self.args):
            check_count(self.kernel.key, self.kernel.names, values)
        for index, value in enumerate(values):
            self.set_param_at_index(index, value, adjoint)

    def launch(self, stream: Any = None) -> None:
        """Run the kernel."""
        if current.tape is not None and not self.adjoint:
            warn_if_unrecorded("`Launch.launch`", [given for given in self.args if isinstance(given, array)])
        runtime.launching.launch(
            self.kernel,
            self.dim,
            self.args,
            adj_inputs=self.adjoints,
            device=self._named_device,
            stream=stream,
            adjoint=self.adjoint,
            record_tape=False,
            block_dim=self.block_dim,
        )


def _zero(dtype: Any) -> Any:
    if not is_concrete(dtype):
        return None
    return dtype(0) if is_scalar(dtype) or is_composite(dtype) else dtype() if is_struct(dtype) else None
