"""A double of the driver calls that Treadle makes, below the real `cuda-bindings`. Each refuses what NVIDIA's would.

A method's annotations are its C types. Numbers that stand for attributes and flags are those of `cuda.h`.
"""

import ctypes
import itertools
import re
import threading
import time
from collections import Counter
from ctypes import c_char_p as Text
from ctypes import c_int as Int
from ctypes import c_uint as Unsigned
from ctypes import c_uint64 as Word
from types import SimpleNamespace

from emulation.conditionals import ConditionalNodes
from emulation.hardware import (
    CAPTURE_INVALIDATED,
    CAPTURE_ISOLATION,
    CAPTURE_UNSUPPORTED,
    CAPTURED_EVENT,
    ILLEGAL_ADDRESS,
    INVALID_CONTEXT,
    INVALID_HANDLE,
    NOT_READY,
    NOT_SUPPORTED,
    OUT_OF_MEMORY,
    Gpu,
    Graph,
    Memory,
    Refusal,
    Stream,
    UserObject,
    require,
)
from emulation.retarget import retarget
from treadle.backends.cuda.target import OLDEST_DRIVER

PROCESSORS, THREADS_PER_PROCESSOR, MAJOR, MINOR, SHARED_OPT_IN, HAS_POOLS = 16, 39, 75, 76, 97, 115
_NOT_INITIALIZED, _NO_DEVICE, _INVALID_DEVICE, _INVALID_PTX, _NOT_FOUND, _OUT_OF_RESOURCES = 3, 100, 101, 218, 500, 701
_PEER_ENABLED = 704
GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def put(address, value, kind=Word):
    kind.from_address(address).value = value


class Driver(ConditionalNodes):
    is_hidden = False

    def __init__(self, machine):
        self.machine, self.memory = machine, Memory(machine, 1 << 35)
        common = {PROCESSORS: 2, THREADS_PER_PROCESSOR: 1024}
        self.gpus = [
            Gpu(0, 1 << 31, common | {MAJOR: 9, MINOR: 0, SHARED_OPT_IN: 99 << 10, HAS_POOLS: 1}),
            Gpu(1, 1 << 28, common | {MAJOR: 7, MINOR: 5, SHARED_OPT_IN: 64 << 10, HAS_POOLS: 0}),
        ]
        self.version, self.is_started, self.calls, self.launches = OLDEST_DRIVER, False, Counter(), []
        self.waits, self.peers = 0, set()
        """The calls that may make the host wait for a GPU, and the pairs of GPUs with peer access."""
        self.sources = {}
        """The LLVM text from which each image was made."""
        self.objects, self.numbers, self.thread = {}, itertools.count(0x1000, 16), threading.local()
        self.pinned, self.unfreed, self.mapped = {}, set(), (Word * 2 * 64).in_dll(machine, "mapped")
        self.contexts = [self.new(gpu) for gpu in self.gpus]

    def new(self, thing):
        self.objects[handle := next(self.numbers)] = thing
        return handle

    def find(self, handle, *fields):
        require(handle in self.objects and all(hasattr(self.objects[handle], each) for each in fields), INVALID_HANDLE)
        return self.objects[handle]

    @property
    def stack(self):
        return vars(self.thread).setdefault("stack", [0])

    @property
    def gpu(self):
        """That of the thread's context. After a crash, every call on it fails."""
        require(self.stack[-1], INVALID_CONTEXT)
        gpu = self.objects[self.stack[-1]]
        require(not gpu.crash, gpu.crash)
        return gpu

    def device(self, ordinal):
        require(self.is_started, _NOT_INITIALIZED)
        require(0 <= ordinal < len(self.gpus), _INVALID_DEVICE)
        return self.gpus[ordinal]

    def stream(self, handle, may_capture=False):
        stream = self.gpu.legacy if handle in (0, 1) else self.find(handle, "pending")
        require(stream.gpu is self.gpu, INVALID_HANDLE)
        if stream.captured is not None:
            stream.captured.require(may_capture)
        return stream

    def captures(self):
        return [stream.captured for gpu in self.gpus for stream in gpu.streams if stream.captured is not None]

    def unsafe(self):
        """Unless the thread or the capture is relaxed, a call that a replay would not repeat spoils the capture."""
        mode = vars(self.thread).get("mode", GLOBAL)
        for graph in self.captures():
            is_own = graph.thread == threading.get_ident()
            graph.require(RELAXED in (mode, graph.mode) or not (is_own or mode == graph.mode == GLOBAL))

    def wait(self):
        self.unsafe()
        self.waits += 1

    def event(self, handle):
        """One that the host may ask about."""
        event = self.find(handle, "mark")
        if event.graph:
            event.graph.require(False, CAPTURED_EVENT)
        return event

    # Devices and contexts

    def cuDriverGetVersion(self, version: Word):
        put(version, self.version, Int)

    def cuInit(self, flags: Unsigned):
        require(flags == 0)
        require(not self.is_hidden, _NO_DEVICE)
        self.is_started = True

    def cuDeviceGetCount(self, count: Word):
        self.device(0)
        put(count, len(self.gpus), Int)

    def cuDeviceGet(self, device: Word, ordinal: Int):
        put(device, self.device(ordinal).ordinal, Int)

    def cuDeviceGetAttribute(self, value: Word, attribute: Int, device: Int):
        put(value, self.device(device).attributes[attribute], Int)

    def cuDeviceGetName(self, name: Word, length: Int, device: Int):
        ctypes.memmove(name, b"Emulated GPU\0", 13)

    def cuDeviceGetPCIBusId(self, name: Word, length: Int, device: Int):
        require(length >= 13)
        ctypes.memmove(name, b"0000:0%d:00.0\0" % device, 13)

    def cuDeviceGetUuid(self, uuid: Word, device: Int):
        ctypes.memmove(uuid, bytes(range(device, device + 16)), 16)

    def cuDeviceTotalMem(self, size: Word, device: Int):
        put(size, self.device(device).size)

    def cuDevicePrimaryCtxRetain(self, context: Word, device: Int):
        put(context, self.contexts[self.device(device).ordinal])

    def cuCtxGetCurrent(self, context: Word):
        put(context, self.stack[-1])

    def cuCtxSetCurrent(self, context: Word):
        require(context in (0, *self.contexts), INVALID_CONTEXT)
        self.stack[-1] = context

    def cuCtxPushCurrent(self, context: Word):
        require(context in self.contexts, INVALID_CONTEXT)
        self.stack.append(context)

    def cuCtxPopCurrent(self, context: Word):
        require(len(self.stack) > 1, INVALID_CONTEXT)
        put(context, self.stack.pop())

    def cuCtxSynchronize(self):
        for stream in self.gpu.streams:
            if stream.captured is not None:
                stream.captured.require(False)
        self.wait()
        self.gpu.finish()
        return self.gpu

    def cuDeviceCanAccessPeer(self, answer: Word, device: Int, peer: Int):
        put(answer, self.device(device) is not self.device(peer), Int)

    def cuCtxEnablePeerAccess(self, context: Word, flags: Unsigned):
        require(flags == 0 and context in self.contexts and self.objects[context] is not self.gpu)
        require((pair := (self.gpu.ordinal, self.objects[context].ordinal)) not in self.peers, _PEER_ENABLED)
        self.peers.add(pair)

    # Memory

    def cuMemGetInfo(self, free: Word, total: Word):
        put(free, self.gpu.size - self.gpu.used)
        put(total, self.gpu.size)

    def cuDeviceGetMemPool(self, pool: Word, device: Int):
        require(self.device(device).attributes[HAS_POOLS], NOT_SUPPORTED)
        put(pool, self.new(self.device(device)))

    def cuMemPoolGetAttribute(self, pool: Word, attribute: Int, value: Word):
        require(attribute == 4)
        put(value, self.find(pool, "release_threshold").release_threshold)

    def cuMemPoolSetAttribute(self, pool: Word, attribute: Int, value: Word):
        require(attribute == 4)
        self.find(pool, "release_threshold").release_threshold = Word.from_address(value).value

    def cuMemPoolSetAccess(self, pool: Word, access: Word, count: Word):
        kind, ordinal, flags = (Int * 3).from_address(access)
        require((count, kind, flags) == (1, 1, 3) and self.find(pool, "release_threshold") is not self.device(ordinal))

    def cuMemAlloc(self, pointer: Word, size: Word):
        self.unsafe()
        require(size)
        self.memory.open(address := self.memory.take(self.gpu, size))
        self.unfreed.add(address)
        put(pointer, address)

    def cuMemAllocAsync(self, pointer: Word, size: Word, handle: Word):
        require(self.gpu.attributes[HAS_POOLS], NOT_SUPPORTED)
        self.unsafe()
        stream, address = self.stream(handle), self.memory.take(self.gpu, size)
        stream.put(lambda: self.memory.open(address))
        self.unfreed.add(address)
        put(pointer, address)

    def cuMemFree(self, address: Word):
        require(self.gpu and address in self.unfreed)
        self.wait()
        self.unfreed.remove(address)
        self.memory.release(address)

    def cuMemFreeAsync(self, address: Word, handle: Word):
        require(self.gpu.attributes[HAS_POOLS], NOT_SUPPORTED)
        require(address in self.unfreed)
        self.unsafe()
        self.stream(handle).put(lambda: self.memory.release(address))
        self.unfreed.remove(address)

    def cuMemHostAlloc(self, pointer: Word, size: Word, flags: Unsigned):
        require(self.gpu and size and flags < 8)
        require(size < 1 << 30, OUT_OF_MEMORY)
        self.unsafe()
        memory = ctypes.create_string_buffer(b"\xff" * (size + 256))
        address = ctypes.addressof(memory) + -ctypes.addressof(memory) % 256
        self.pinned[address] = memory, size, flags
        put(pointer, address)

    def cuMemHostGetDevicePointer(self, pointer: Word, address: Word, flags: Unsigned):
        require(self.gpu and flags == 0 and address in self.pinned and self.pinned[address][2] & 2)
        next(entry for entry in self.mapped if not entry[0])[:] = address, self.pinned[address][1]
        put(pointer, address)

    def cuMemFreeHost(self, address: Word):
        self.wait()
        require(self.gpu and self.pinned.pop(address, None))

    def is_pinned(self, address, size, flags=0):
        blocks = ((start, length) for start, (_, length, own) in self.pinned.items() if own & flags == flags)
        return any(start <= address <= start + length - size for start, length in blocks)

    def cuPointerGetAttribute(self, value: Word, attribute: Int, address: Word):
        require(attribute == 9)
        blocks = self.memory.blocks.items()
        owners = [gpu.ordinal for start, (gpu, size, _) in blocks if start <= address < start + size]
        require(owners)
        put(value, owners[0], Int)

    def _copy(self, target, source, size, handle, on_device):
        gpu = self.gpu
        for address, wanted in zip((target, source), on_device):
            require((self.memory.start <= address < self.memory.end) == wanted)
        require(not all(on_device) or abs(target - source) >= size)
        host = None if all(on_device) else source if on_device[0] else target
        is_pageable = host is not None and not self.is_pinned(host, size)
        self.waits += is_pageable

        def copy():
            require(host is None or is_pageable or self.is_pinned(host, size), ILLEGAL_ADDRESS)
            ends = zip((target, source), on_device)
            ctypes.memmove(*(self.memory.on_host(gpu, at, size) if is_there else at for at, is_there in ends), size)

        stream = self.stream(handle, may_capture=not is_pageable)
        if host and stream.captured and stream.captured.parent:
            stream.captured.require(self.is_pinned(host, size, flags=2))  # A conditional's body needs it mapped.
        stream.put(copy)

    def cuMemcpyHtoDAsync(self, target: Word, source: Word, size: Word, stream: Word):
        self._copy(target, source, size, stream, (True, False))

    def cuMemcpyDtoHAsync(self, target: Word, source: Word, size: Word, stream: Word):
        self._copy(target, source, size, stream, (False, True))

    def cuMemcpyDtoDAsync(self, target: Word, source: Word, size: Word, stream: Word):
        self._copy(target, source, size, stream, (True, True))

    def cuMemcpyPeerAsync(self, target: Word, there: Word, source: Word, here: Word, size: Word, stream: Word):
        require({there, here} <= set(self.contexts), INVALID_CONTEXT)
        ends = (self.objects[there], target), (self.objects[here], source)
        self.stream(stream).put(lambda: ctypes.memmove(*(self.memory.on_host(*end, size) for end in ends), size))

    def _set(self, address, word, count, handle):
        gpu, size = self.gpu, count * len(word)
        require(address % len(word) == 0 and self.memory.start <= address < self.memory.end)
        stream = self.stream(handle, may_capture=True)
        stream.put(lambda: ctypes.memmove(self.memory.on_host(gpu, address, size), word * count, size))

    def cuMemsetD8Async(self, address: Word, value: ctypes.c_uint8, count: Word, stream: Word):
        self._set(address, value.to_bytes(1, "little"), count, stream)

    def cuMemsetD16Async(self, address: Word, value: ctypes.c_uint16, count: Word, stream: Word):
        self._set(address, value.to_bytes(2, "little"), count, stream)

    def cuMemsetD32Async(self, address: Word, value: Unsigned, count: Word, stream: Word):
        self._set(address, value.to_bytes(4, "little"), count, stream)

    # Streams and events

    def cuStreamCreateWithPriority(self, stream: Word, flags: Unsigned, priority: Int):
        require(flags in (0, 1))
        put(stream, self.new(Stream(self.gpu, is_blocking=flags == 0)))

    def cuStreamDestroy(self, handle: Word):
        stream = self.stream(handle)
        stream.put(lambda: stream.gpu.streams.remove(stream))
        del self.objects[handle]

    def cuStreamSynchronize(self, handle: Word):
        stream = self.stream(handle)
        self.wait()
        stream.put(tuple)
        stream.run_to(stream.queued)
        return self.gpu

    def cuStreamQuery(self, handle: Word):
        self._poll(self.stream(handle), self.stream(handle).queued)

    def _poll(self, stream, mark):
        self.unsafe()
        was_done = stream.done >= mark
        stream.run_to(mark)
        require(was_done, NOT_READY)

    def cuEventCreate(self, event: Word, flags: Unsigned):
        require(flags in (0, 2))
        put(event, self.new(SimpleNamespace(gpu=self.gpu, has_timing=flags == 0, mark=None, time=None, graph=None)))

    def cuEventDestroy(self, handle: Word):
        self.find(handle, "mark")
        del self.objects[handle]

    def cuEventRecord(self, handle: Word, stream: Word):
        event, stream = self.find(handle, "mark"), self.stream(stream, may_capture=True)
        require(event.gpu is stream.gpu, INVALID_HANDLE)
        event.graph = stream.captured
        stream.put(lambda: setattr(event, "time", time.perf_counter()))
        event.mark = stream, stream.queued

    def cuStreamWaitEvent(self, stream: Word, handle: Word, flags: Unsigned):
        """NVIDIA's would draw a stream into the capture of its event, which fails unless the two are joined again."""
        require(flags == 0)
        event, stream = self.find(handle, "mark"), self.stream(stream, may_capture=True)
        if graph := stream.captured or event.graph:
            graph.require(stream.captured is event.graph, CAPTURE_ISOLATION)
        stream.put(tuple, filter(None, [event.mark]))

    def cuEventSynchronize(self, handle: Word):
        self.wait()
        if mark := self.event(handle).mark:
            mark[0].run_to(mark[1])
        return self.gpu

    def cuEventQuery(self, handle: Word):
        if mark := self.event(handle).mark:
            self._poll(*mark)

    def cuEventElapsedTime(self, milliseconds: Word, first: Word, second: Word):
        start, end = events = self.find(first, "mark"), self.find(second, "mark")
        require(all(event.has_timing and event.mark for event in events), INVALID_HANDLE)
        require(all(event.mark[0].done >= event.mark[1] for event in events), NOT_READY)
        put(milliseconds, 1000 * (end.time - start.time), ctypes.c_float)

    # Kernels

    def cuModuleLoadDataEx(self, module: Word, image: Text, count: Unsigned, options: Word, values: Word):
        self.unsafe()
        for graph in self.captures():
            graph.require(self.version >= 12_030 or graph.mode == RELAXED)
        given = dict(zip((Int * count).from_address(options), (Word * count).from_address(values)))
        capability = 10 * self.gpu.attributes[MAJOR] + self.gpu.attributes[MINOR]
        wanted = re.search(rb"\.target sm_(\d+)", image)
        if image not in self.sources or not wanted or int(wanted[1]) > capability:
            ctypes.memmove(given[5], message := b"ptxas fatal: not PTX for this GPU\0", min(len(message), given[6]))
            raise Refusal(_INVALID_PTX)
        kernel = retarget(self.sources[image], self.machine)
        put(module, self.new(SimpleNamespace(gpu=self.gpu, kernel=kernel, shared_limit=48 << 10)))

    def cuModuleGetFunction(self, function: Word, module: Word, name: Text):
        require(self.find(module, "kernel").kernel.entry == name.decode(), _NOT_FOUND)
        put(function, self.new(self.objects[module]))

    def cuFuncGetAttribute(self, value: Word, attribute: Int, function: Word):
        """The largest block of a kernel that has all 255 registers."""
        require(self.find(function, "kernel") and attribute == 0)
        put(value, 256, Int)

    def cuFuncSetAttribute(self, function: Word, attribute: Int, value: Int):
        require(attribute == 8 and value <= self.gpu.attributes[SHARED_OPT_IN])
        self.find(function, "kernel").shared_limit = value

    def cuLaunchKernel(
        self,
        handle: Word,
        blocks: Unsigned,
        grid_y: Unsigned,
        grid_z: Unsigned,
        block_size: Unsigned,
        block_y: Unsigned,
        block_z: Unsigned,
        shared: Unsigned,
        stream: Word,
        parameters: Word,
        extra: Word,
    ):
        function, gpu = self.find(handle, "kernel"), self.gpu
        kernel = function.kernel
        require(function.gpu is gpu, INVALID_HANDLE)
        require((grid_y, grid_z, block_y, block_z, extra) == (1, 1, 1, 1, 0) and sum(kernel.argument_sizes) <= 32_764)
        require(0 < blocks < 2**31 and 0 < block_size <= 1024 and shared <= function.shared_limit)
        require(block_size <= 256, _OUT_OF_RESOURCES)
        pointers = (Word * len(kernel.argument_sizes)).from_address(parameters)
        copies = (Text * 2)(*map(ctypes.string_at, pointers, kernel.argument_sizes))

        def run():
            self.launches.append((kernel.entry, blocks, block_size, shared))
            del self.launches[:-1000]
            entry = ctypes.c_void_p(kernel.library[kernel.entry])
            fault = gpu.crash or self.machine.run_grid(entry, copies, blocks, block_size, shared, gpu.ordinal)
            require(not fault, fault)

        self.stream(stream, may_capture=True).put(run)

    # Graphs

    def cuStreamBeginCapture(self, handle: Word, mode: Int):
        require(handle > 1, CAPTURE_UNSUPPORTED)
        require(mode in (GLOBAL, THREAD_LOCAL, RELAXED))
        graph = self.stream(handle).captured = Graph(mode)
        graph.handle = self.new(graph)

    def cuThreadExchangeStreamCaptureMode(self, mode: Word):
        wanted = Int.from_address(mode).value
        put(mode, vars(self.thread).get("mode", GLOBAL), Int)
        self.thread.mode = wanted

    def cuStreamIsCapturing(self, handle: Word, status: Word):
        graph = self.stream(handle, may_capture=True).captured
        put(status, 0 if graph is None else 1 + graph.is_spoiled, Int)

    def cuStreamGetCaptureInfo(self, handle: Word, status: Word, number: Word, graph: Word, nodes: Word, count: Word):
        self.cuStreamIsCapturing(handle, status)
        if (captured := self.stream(handle, may_capture=True).captured) and not captured.is_spoiled:
            put(number, captured.handle)
            put(graph, captured.handle)
            self.give_dependencies(captured, nodes, count)

    def cuUserObjectCreate(self, made: Word, pointer: Word, destructor: Word, references: Unsigned, flags: Unsigned):
        require(destructor and references == flags == 1)
        put(made, self.new(UserObject(pointer, destructor)))

    def cuGraphRetainUserObject(self, graph: Word, handle: Word, count: Unsigned, flags: Unsigned):
        require(count == flags == 1 and isinstance(self.find(handle), UserObject))
        self.find(graph, "nodes").user_objects.append(self.objects.pop(handle))

    def cuStreamEndCapture(self, handle: Word, graph: Word):
        stream = self.stream(handle, may_capture=True)
        require(stream.captured is not None)
        captured, stream.captured = stream.captured, None
        if captured.is_spoiled:
            if captured.parent is None:
                self.cuGraphDestroy(captured.handle)
            raise Refusal(CAPTURE_INVALIDATED)
        put(graph, captured.handle)

    def cuGraphInstantiateWithFlags(self, executable: Word, graph: Word, flags: Word):
        require(flags == 0)
        self.unsafe()
        graph = self.find(graph, "nodes")
        actions = [*self.actions_of(graph), graph.user_objects.copy().copy]  # The last holds those until it has run.
        graph.executable = self.new(SimpleNamespace(actions=actions, gpu=self.gpu))
        put(executable, graph.executable)

    def cuGraphLaunch(self, executable: Word, handle: Word):
        graph, stream = self.find(executable, "actions"), self.stream(handle)
        require(graph.gpu is stream.gpu)
        for action in graph.actions:
            stream.put(action)

    def cuGraphDestroy(self, graph: Word):
        require(self.find(graph, "nodes").parent is None)
        self.objects[graph].user_objects = []
        self.forget(self.objects[graph])

    def cuGraphExecDestroy(self, executable: Word):
        self.find(executable, "actions")
        self.unsafe()
        del self.objects[executable]
