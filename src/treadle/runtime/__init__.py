"""Arrays, kernels, launches and tapes. Start with `launching`."""

from treadle.runtime import elements, exchange, host_calls, indexed, launching, mapping, streams, transfers

__all__ = ["elements", "exchange", "host_calls", "indexed", "launching", "mapping", "streams", "transfers"]
