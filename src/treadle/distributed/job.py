"""This process as a rank of an MPI job: its messages, its share of the machine, and its end.

A rank announces each operation to a neighbour before the data moves, and its own end to everyone. So ranks that
disagree, or that wait for one which has gone, get an error where MPI alone would hang or mix up their bytes.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.pool import worker_count

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise ImportError(
        "`treadle.distributed` needs mpi4py, which is Treadle's `mpi` extra, and an MPI library: the system's, or "
        "the one from `pip install mpich`"
    ) from error

Host = NDArray[Any]
OPERATORS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX}

_ANNOUNCEMENT, _DATA = 1, 2
_END = "the end of its program"
_SPIN_SECONDS = 0.01
"""Seconds after which a rank that waits for another sleeps between polls."""
_channel = MPI.COMM_WORLD.Dup()
"""For all messages from one rank to another, so that they cannot be matched with the user's own."""
_WORLD_RANKS = MPI.Comm.Create_keyval()
_yield = getattr(os, "sched_yield", lambda: time.sleep(0))


class Ranks:
    """The ranks of a communicator. Each method takes `what`, a description on which they must agree."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(self.comm, MPI.Intracomm) or not self.comm:
            raise TypeError(f"`comm` must be an intracommunicator of mpi4py that has this rank, not {comm!r}")
        self.rank: int = self.comm.Get_rank()
        self.size: int = self.comm.Get_size()

    def reduce(self, what: str, host: Host, op: str = "sum") -> Host:
        """Return the elementwise reduction of all ranks' arrays."""
        self._agree(what)
        result = np.empty_like(host)
        _wait([self.comm.Iallreduce(host, result, OPERATORS[op])])
        return result

    def broadcast(self, what: str, host: Host, root: int) -> Host:
        """Return a copy of the array that the rank `root` holds."""
        self._agree(what)
        result = host.copy()
        _wait([self.comm.Ibcast(_bytes(result), root)])
        return result

    def shift(self, what: tuple[str, str], sent: Host, dest: int | None, received: Host, source: int | None) -> Host:
        """Send one array and fill another. `what` describes them both."""
        requests = []
        if dest is not None:
            peer = self._in_world(dest)
            requests += [_channel.isend(what[0], peer, _ANNOUNCEMENT), _channel.Isend(_bytes(sent), peer, _DATA)]
        if source is not None:
            peer = self._in_world(source)
            _expect(what[1], peer)
            requests.append(_channel.Irecv(_bytes(received), peer, _DATA))
        _wait(requests)
        return received

    def _agree(self, what: str) -> None:
        """All agree if each agrees with the one before it."""
        request = _channel.isend(what, self._in_world((self.rank + 1) % self.size), _ANNOUNCEMENT)
        _expect(what, self._in_world((self.rank - 1) % self.size))
        _wait([request])

    def _in_world(self, rank: int) -> int:
        ranks: Any = self.comm.Get_attr(_WORLD_RANKS)
        if ranks is None:
            ranks = self.comm.Get_group().Translate_ranks(range(self.size), _channel.Get_group())
            self.comm.Set_attr(_WORLD_RANKS, ranks)
        return int(ranks[rank])


def _bytes(host: Host) -> Host:
    return host.reshape(-1).view(np.uint8)


def _wait(requests: Sequence[Any]) -> None:
    # MPI's own wait would spin, even on a core that the awaited rank needs, and would not let Ctrl-C through.
    while not MPI.Request.Testall(requests):
        _yield()


def _expect(what: str, source: int) -> None:
    status = MPI.Status()
    start = time.monotonic()
    while not (message := _channel.improbe(source, _ANNOUNCEMENT, status)):
        if time.monotonic() - start > _SPIN_SECONDS:
            time.sleep(_SPIN_SECONDS / 20)
        else:
            _yield()
    if (theirs := message.recv()) != what:
        # Messages are left in flight, so no handler could put the job right.
        _abort(f"it is at {what}, but rank {status.Get_source()} is at {theirs}", shows_stack=what != _END)


def _abort(reason: str, shows_stack: bool = False) -> None:
    if shows_stack:
        traceback.print_stack(sys._getframe(2))
    sys.stdout.flush()
    print(f"Rank {_channel.Get_rank()} of {_channel.Get_size()} ends the job: {reason}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # The launcher may drop output that it has not forwarded by the time of the abort.
    MPI.COMM_WORLD.Abort(1)


def _leave() -> None:
    if not MPI.Is_finalized():
        others = [rank for rank in range(_channel.Get_size()) if rank != _channel.Get_rank()]
        requests = [_channel.isend(_END, rank, _ANNOUNCEMENT) for rank in others]
        for _ in others:
            _expect(_END, MPI.ANY_SOURCE)
        _wait(requests)


def _aborting(report: Callable[..., Any]) -> Callable[..., None]:
    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            report(kind, error, trace)
        finally:
            if not MPI.Is_finalized():
                _abort(f"{kind.__name__} was not caught")

    return hook


def _share_cores() -> None:
    """Divide the cores among the ranks that may run on them, unless the user has chosen a number."""
    machine = _channel.Split_type(MPI.COMM_TYPE_SHARED)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    rivals = [rank for rank, theirs in enumerate(machine.allgather(cores)) if theirs & cores]
    share = len(range(rivals.index(machine.Get_rank()), worker_count(), len(rivals)))
    machine.Free()
    if not os.environ.get("TREADLE_NUM_THREADS"):
        os.environ["TREADLE_NUM_THREADS"] = str(max(share, 1))
        worker_count.cache_clear()


if _channel.Get_size() > 1:
    sys.excepthook = _aborting(sys.excepthook)
    atexit.register(_leave)
    _share_cores()
