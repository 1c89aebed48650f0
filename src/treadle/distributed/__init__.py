"""Differentiable communication between MPI ranks. Every rank must import this, which starts MPI.

`operations` has what users call, `collectives` makes commands of it, and `job` talks to MPI.
"""

from treadle.distributed.operations import allreduce, backward, broadcast, exchange_halo, rank, sendrecv, size, split

__all__ = ["allreduce", "backward", "broadcast", "exchange_halo", "rank", "sendrecv", "size", "split"]
