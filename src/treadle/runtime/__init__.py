"""Everything between a user's call and the back ends.

Read `memory`, `arrays`, `kernels`, `launches`, `tapes`, `graphs` and `cuda`, in that order. The modules that are named
here stand on others that need them in turn, and which therefore reach them late, as `runtime.transfers` and so on.
"""

from treadle.runtime import streams
from treadle.runtime.arrays import elements, exchange, indexed, mapping, transfers
from treadle.runtime.kernels import host_calls
from treadle.runtime.launches import launching

__all__ = ["elements", "exchange", "host_calls", "indexed", "launching", "mapping", "streams", "transfers"]
