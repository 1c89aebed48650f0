"""The memory and the queues of the emulated GPUs. Work runs as late as it may, so that a missing wait shows."""

import ctypes
import threading
import weakref
from collections import defaultdict, deque

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 2, 201, 400, 600
NOT_SUPPORTED, CAPTURE_UNSUPPORTED, ILLEGAL_ADDRESS = 801, 900, 700
CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT = 901, 905, 906, 907
GRANULE, GAP, MOST_POISONED = 16, 256, 1 << 22


class Refusal(Exception):
    """A `CUresult` other than success."""


def require(condition, code=INVALID_VALUE):
    if not condition:
        raise Refusal(code)


class Memory:
    def __init__(self, machine, size):
        machine.reserve(ctypes.c_uint64(size))
        self.start, self.backing, self.owners = (
            ctypes.c_uint64.in_dll(machine, name).value for name in ("device", "backing", "owners")
        )
        self.end, self.next = self.start + size, self.start + GAP
        self.blocks, self.vacant = {}, defaultdict(list)

    def take(self, gpu, size):
        room = 1 << (size + GAP).bit_length()
        require(gpu.used + size <= gpu.size and (self.vacant[room] or self.next + room <= self.end), OUT_OF_MEMORY)
        if not self.vacant[room]:
            self.vacant[room].append(self.next)
            self.next += room
        address = self.vacant[room].pop()
        self.blocks[address], gpu.used = (gpu, size, room), gpu.used + size
        return address

    def open(self, address):
        gpu, size, _ = self.blocks[address]
        ctypes.memset(self._owner(address), gpu.ordinal + 1, -(-size // GRANULE))
        ctypes.memset(self.on_host(gpu, address, size), 0xFF, min(size, MOST_POISONED))

    def release(self, address):
        gpu, size, room = self.blocks.pop(address)
        ctypes.memset(self._owner(address), 0, -(-size // GRANULE))
        gpu.used -= size
        self.vacant[room].append(address)

    def ordinal_at(self, address):
        require(self.start <= address < self.end)
        return ctypes.string_at(self._owner(address), 1)[0] - 1

    def on_host(self, gpu, address, size):
        """Where the bytes of a range really are, if a GPU has all of them now."""
        require(self.start <= address and address + size <= self.end, ILLEGAL_ADDRESS)
        count = self._owner(address + size - 1) - self._owner(address) + 1
        require(ctypes.string_at(self._owner(address), count) == bytes([gpu.ordinal + 1]) * count, ILLEGAL_ADDRESS)
        return self.backing + address - self.start

    def _owner(self, address):
        return self.owners + (address - self.start) // GRANULE


class Gpu:
    def __init__(self, ordinal, size, attributes):
        self.ordinal, self.size, self.attributes = ordinal, size, attributes
        self.used = self.crash = self.release_threshold = 0
        self.streams = []
        self.legacy = Stream(self, is_blocking=True)

    def finish(self):
        for stream in list(self.streams):
            stream.run_to(stream.queued)


class Graph:
    """While it is being captured, a call that conflicts with that fails, and so does the end of the capture."""

    def __init__(self, mode):
        self.mode, self.thread, self.is_spoiled = mode, threading.get_ident(), False
        self.nodes, self.user_objects = [], []
        self.conditions, self.parent, self.executable = {}, None, None

    def require(self, condition, code=CAPTURE_UNSUPPORTED):
        self.is_spoiled |= not condition
        require(condition, code)


class UserObject:
    """Graphs, their executables and their queued launches all refer to it."""

    def __init__(self, pointer, destructor):
        weakref.finalize(self, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor), pointer).atexit = False


class Stream:
    def __init__(self, gpu, is_blocking):
        self.gpu, self.is_blocking, self.captured = gpu, is_blocking, None
        self.pending, self.queued, self.done = deque(), 0, 0
        gpu.streams.append(self)

    def put(self, action, after=()):
        """The default stream and the blocking ones wait for each other."""
        if self.captured is not None:
            require(not self.captured.is_spoiled, CAPTURE_INVALIDATED)
            self.captured.nodes.append(action)
            return
        others = self.gpu.streams if self is self.gpu.legacy else [self.gpu.legacy] * self.is_blocking
        for other in others:
            if other.captured is not None:
                other.captured.require(not other.is_blocking, CAPTURE_IMPLICIT)
        marks = [(other, other.queued) for other in others if other.is_blocking and other.pending and other is not self]
        self.pending.append((action, [*marks, *after]))
        self.queued += 1

    def run_to(self, mark):
        while self.done < mark:
            action, after = self.pending[0]
            for other, theirs in after:
                other.run_to(theirs)
            self.pending.popleft()
            self.done += 1
            try:
                action()
            except Refusal as refusal:
                self.gpu.crash = self.gpu.crash or refusal.args[0]
