"""Launching kernels."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, cast

from treadle.errors import warn_of_gradient
from treadle.runtime.api.arguments import convert_argument, convert_arguments
from treadle.runtime.api.launchers import submit_packed
from treadle.runtime.api.manual_adjoints import launch_adjoint
from treadle.runtime.api.streams import ScopedStream
from treadle.runtime.commands import launches
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import active, stack, submit
from treadle.runtime.devices.device import Device, DeviceLike, Stream, get_device
from treadle.runtime.kernels.blocks import Cooperative
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.kernels.packers import REFUSALS
from treadle.runtime.kernels.signatures import ArgumentError, check_count
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import as_extents
from treadle.runtime.memory.references import reachable_buffers
from treadle.runtime.transforms.recorder import unrecorded
from treadle.runtime.transforms.tangents import Tangents
from treadle.types.composites import is_composite
from treadle.types.generics import is_concrete
from treadle.types.scalars import is_scalar
from treadle.types.structs import arrays_in, is_struct
from treadle.types.values import describe, type_of


def launch(
    kernel: Kernel,
    dim: int | Sequence[int],
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    adj_inputs: Sequence[Any] = (),
    adj_outputs: Sequence[Any] = (),
    device: DeviceLike = None,
    stream: Stream | None = None,
    adjoint: bool = False,
    record_tape: bool = True,
    record_cmd: bool = False,
    max_blocks: int = 0,
    block_dim: int | None = None,
) -> Any:
    """Run a kernel once for each index in a grid of `dim` threads.

    It runs on `device`, or else where its arrays are. On the CPU it has ended when this returns; on a GPU it is queued.

    The kernel's arguments are `inputs` followed by `outputs`. A tape that is open records the launch, unless
    `record_tape` is false. With `adjoint`, the kernel's backward pass runs in its place: `adj_inputs` and `adj_outputs`
    then give the gradient of each argument, where that is not its `.grad`. With `record_cmd` nothing runs, and a
    `Launch` is returned. `block_dim` threads share each tile. `max_blocks` has no effect.
    """
    args: Sequence[Any] = (*inputs, *outputs)
    try:
        if (compiled := kernel.only) is None:
            # Libraries launch a kernel on no threads for each feature that is not in use. It need not be optimised.
            is_usual = not (kernel.is_generic or record_cmd or adjoint or stream)
            if is_usual and 0 in as_extents(dim, "dim") and kernel.takes(args):
                get_device(device)
                return None
            compiled = kernel.compiled_for(args)
    except AttributeError:
        if isinstance(kernel, Kernel):
            raise
        fact = f"`launch` takes a kernel, not {describe(kernel)}"
        raise TypeError(f"{fact}: decorate the function with `kernel`") from None
    if record_cmd:
        prepared = Launch(kernel, device, max_blocks=max_blocks, block_dim=block_dim, adjoint=adjoint)
        check_count(kernel.key, kernel.names, args)
        prepared.set_dim(dim)
        prepared.set_params(args)
        prepared.set_params((*adj_inputs, *adj_outputs), adjoint=True)
        return prepared
    if stream is not None:
        with ScopedStream(stream, sync_enter=False):
            rest = stream.device, None, adjoint, record_tape
            return launch(kernel, dim, inputs, outputs, adj_inputs, adj_outputs, *rest, block_dim=block_dim)
    if not record_tape and (stack.top.records or stack.top.is_deferred):
        with unrecorded():
            return launch(
                kernel, dim, inputs, outputs, adj_inputs, adj_outputs, device, None, adjoint, block_dim=block_dim
            )
    if device is not None:
        device = get_device(device)
    if compiled.cooperates:
        compiled, dim, args = cast(Cooperative, compiled).for_launch(dim, block_dim, args)
    if adjoint:
        return launch_adjoint(compiled, as_extents(dim, "dim"), args, (*adj_inputs, *adj_outputs))
    top = stack.top
    launchers = (compiled.recorded if top.records else compiled.plain).launchers
    try:
        launcher = launchers.get(dim)
    except TypeError:
        launcher = launchers.get(dim := as_extents(dim, "dim"))
    if launcher is None or not launcher(args, kernel, len(inputs), device, top, top.journal):
        _convert_and_submit(compiled, dim, (kernel, args, len(inputs)), device)
    return None


def _convert_and_submit(compiled: Compiled, dim: Any, arguments: launches.Arguments, device: Device | None) -> None:
    try:
        buffers, packed = compiled.signature.pack(arguments[1])
    except REFUSALS:
        compiled, converted = convert_arguments(compiled, arguments[1])
        buffers, packed = compiled.signature.pack(converted)
    submit_packed(compiled, dim, buffers, packed, arguments, device)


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
        self.kernel = kernel
        self.device = get_device(device)
        self.adjoint = adjoint
        self._named_device = device
        self.max_blocks = max_blocks
        self.block_dim = block_dim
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
            converted = convert_argument(self.kernel.key, self.kernel.names[index], value, dtype)
            # A tensor is borrowed at each launch, because its memory may move in between.
            value = value if isinstance(converted, Buffer) and value is not None else converted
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

    def launch(self, stream: Stream | None = None) -> None:
        """Run the kernel."""
        if stack.top.records and not self.adjoint:
            self._report_to_tapes()
        launch(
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

    def _report_to_tapes(self) -> None:
        found = [b for arg in self.args for b in arrays_in(arg, type_of(arg)) if isinstance(b, Buffer)]
        found += reachable_buffers(found)
        if any(buffer.grad is not None for buffer in found):
            fact = "the open tape does not record the launches of `Launch.launch`"
            warn_of_gradient(f"{fact}, so no gradient passes through them")
        elif not active(Tangents):  # The arrays may get gradients later.
            submit(Custom("`Launch.launch`", None, found, [buffer for buffer in found if buffer._layout.is_writable]))


def _zero(dtype: Any) -> Any:
    if not is_concrete(dtype):
        return None
    return dtype(0) if is_scalar(dtype) or is_composite(dtype) else dtype() if is_struct(dtype) else None
