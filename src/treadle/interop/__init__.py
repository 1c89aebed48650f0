"""Sharing memory and gradients with PyTorch, JAX and whatever speaks DLPack. Neither is imported until it is needed.

Start with `operation`. Its passes run as a `routine` from the `tracer`, which `traces` keeps, or else launch by launch.
"""

from treadle.interop.bridges import (
    JaxCallableGraphMode,
    JaxModulePreloadMode,
    clear_jax_callable_graph_cache,
    jax_callable,
    jax_kernel,
    torch_function,
)
from treadle.interop.dlpack import from_dlpack, to_dlpack
from treadle.interop.jax import device_from_jax, device_to_jax, dtype_from_jax, dtype_to_jax, from_jax, to_jax
from treadle.interop.torch import (
    device_from_torch,
    device_to_torch,
    dtype_from_torch,
    dtype_to_torch,
    from_torch,
    is_tensor,
    stream_from_torch,
    stream_to_torch,
    to_torch,
)

__all__ = [
    "JaxCallableGraphMode",
    "JaxModulePreloadMode",
    "clear_jax_callable_graph_cache",
    "device_from_jax",
    "device_from_torch",
    "device_to_jax",
    "device_to_torch",
    "dtype_from_jax",
    "dtype_from_torch",
    "dtype_to_jax",
    "dtype_to_torch",
    "from_dlpack",
    "from_jax",
    "from_torch",
    "is_tensor",
    "jax_callable",
    "jax_kernel",
    "stream_from_torch",
    "stream_to_torch",
    "to_dlpack",
    "to_jax",
    "to_torch",
    "torch_function",
]
