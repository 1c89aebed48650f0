"""Arrays, kernels, launches and tapes. Start with `launching`."""

from treadle.runtime import host_calls, indexed, transfers

__all__ = ["host_calls", "indexed", "transfers"]
