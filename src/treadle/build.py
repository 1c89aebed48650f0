"""Clearing the caches of compiled code."""

from treadle.runtime.kernels.cache import clear_kernel_cache

__all__ = ["clear_kernel_cache", "clear_lto_cache"]


def clear_lto_cache() -> None:
    """Do nothing: Warp keeps CUDA libraries in this cache, and Treadle links none."""
