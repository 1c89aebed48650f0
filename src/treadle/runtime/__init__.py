"""Arrays, kernels, launches and tapes. Start with `launching`."""

from treadle.runtime import elements, host_calls, indexed, launching, mapping, streams, transfers

__all__ = ["elements", "host_calls", "indexed", "launching", "mapping", "streams", "transfers"]
