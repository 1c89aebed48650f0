"""Branches and loops as conditional nodes of a CUDA graph. A kernel before each node sets the node's handle."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64
from functools import cache
from typing import Any, NamedTuple

from treadle.backends.cuda.conditions import setter_arguments, setter_text
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.work import GpuWork, capture
from treadle.runtime.memory.buffers import Buffer

_CONDITIONAL_NODE, _SET_DEPENDENCIES = 13, 1
_setter_text = cache(setter_text)


class Conditional(NamedTuple):
    """A loop has one body. A branch has a second, for a condition of zero."""

    condition: Buffer
    bodies: Sequence[Sequence[Any]]

    @property
    def is_loop(self) -> bool:
        return len(self.bodies) == 1


class _NodeParameters(ctypes.Structure):
    """`CUgraphNodeParams`, for a conditional node."""

    _fields_ = (
        ("type", c_uint32 * 4),
        ("handle", c_uint64),
        ("is_loop", c_uint32),
        ("body_count", c_uint32),
        ("bodies", ctypes.POINTER(c_uint64)),
        ("context", c_uint64),
        ("reserved", c_uint64 * 26),
    )


def as_nodes(device: CudaBase, conditional: Conditional) -> GpuWork:
    """Work that can only be captured. The bodies hold `GpuWork`. Each has its own node: an `else` needs CUDA 12.8."""
    (condition, bodies), is_loop = conditional, conditional.is_loop
    setter = device.function(_setter_text(condition.dtype, is_loop), "set_condition")

    def setting(handle: int, side: int) -> GpuWork:
        arguments = setter_arguments(handle, condition._address, side, device.status.word)
        return GpuWork(lambda stream, _: setter.launch(stream, 1, 1, arguments), None)

    def enqueue(stream: int, scratch: int) -> None:
        handles = {side: _new_handle(device, stream) for side, body in enumerate(bodies) if body or is_loop}
        for side, handle in handles.items():  # A body may change the condition, so both are set first.
            setting(handle, side).enqueue(stream, 0)
        for side, handle in handles.items():
            works = [*bodies[side], setting(handle, side)] if is_loop else bodies[side]
            capture(device, works, scratch, into=_add_node(device, stream, handle, is_loop))

    inner: list[GpuWork] = [work for body in bodies for work in body]
    reporters = {number: reporter for work in inner for number, reporter in work.reporters.items()}
    return GpuWork(enqueue, conditional, max((work.scratch for work in inner), default=0), reporters)


def _new_handle(device: CudaBase, stream: int) -> int:
    graph = device.driver.call("cuStreamGetCaptureInfo", stream)[2]
    device.driver.call("cuGraphConditionalHandleCreate", byref(handle := c_uint64()), graph, device.context, 0, 0)
    return handle.value


def _add_node(device: CudaBase, stream: int, handle: int, is_loop: bool) -> int:
    """Put a node between a stream's captured work and what comes next, and return the graph of its body."""
    call = device.driver.call
    node, earlier, count = c_uint64(), c_uint64(), c_uint64()
    graph = call("cuStreamGetCaptureInfo", stream, byref(earlier), byref(count))[2]
    parameters = _NodeParameters((_CONDITIONAL_NODE,), handle, is_loop, 1, None, device.context)
    call("cuGraphAddNode", byref(node), graph, earlier.value, None, count.value, byref(parameters))
    call("cuStreamUpdateCaptureDependencies", stream, byref(node), None, 1, _SET_DEPENDENCIES)
    return int(parameters.bodies[0])
