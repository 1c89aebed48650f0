"""Sharing memory and gradients with PyTorch, JAX and whatever speaks DLPack. Neither is imported until it is needed."""

from treadle.interop.dlpack import from_dlpack, to_dlpack
from treadle.interop.jax import device_from_jax, device_to_jax, dtype_from_jax, dtype_to_jax, from_jax, to_jax
from treadle.interop.torch import (
    device_from_torch,
    device_to_torch,
    dtype_from_torch,
    dtype_to_torch,
    from_torch,
    is_tensor,
    to_torch,
)

__all__ = [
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
    "to_dlpack",
    "to_jax",
    "to_torch",
]
