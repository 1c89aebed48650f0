"""Run IR on the interpreter, or through the CPU back end for a chosen target, without the runtime's planner."""

import ctypes
import struct
from functools import lru_cache

import numpy as np
import pytest

from treadle.backends.cpu.frames import LOG_HEADER_SIZE, FrameLayout
from treadle.backends.cpu.kernel import emit_kernel
from treadle.backends.cpu.pool import ARGUMENTS
from treadle.backends.cpu.target import compile_text, host, link, named_target
from treadle.ir import ops
from treadle.ir.interpreter import interpret
from treadle.runtime.kernels.cache import thread_pool

_compile = lru_cache(4)(compile_text)


def target_for(level):
    if level == "host":
        return host()
    if not host().is_x86 or (level == "avx2" and not host().has("avx2")):
        pytest.skip(f"this machine cannot run {level} code")
    return named_target(level)


def interpret_all(program, arguments, threads, logs=None):
    for thread in threads:
        interpret(program, arguments, (thread,), None if logs is None else logs.setdefault(thread, {}))


def module_text(program, variant, target, slots=()):
    offsets = {param: ARGUMENTS + 8 * k for k, param in enumerate(program.block.params)}
    return emit_kernel(program, variant, target, offsets, slots).text


def new_log(slots, width, threads):
    return np.zeros(LOG_HEADER_SIZE + threads * FrameLayout(slots, width).sizes[ops.LOG_ROOT], np.uint8)


def run_native(program, arguments, threads, variant, target, slots=(), log=None):
    pool = thread_pool()
    library = link(_compile(module_text(program, variant, target, slots), target), ["kernel"], pool.support)
    units = -(-threads // variant.width)
    plan = pool.plan(library["kernel"], units, units, workers=1, extents=[threads])
    packed = [bytes(param.type(given)).ljust(8, b"\0") for param, given in zip(program.block.params, arguments)]
    header = struct.pack("2Q", ctypes.addressof(plan), 0 if log is None else log.ctypes.data)
    assert pool.run(header + b"".join(packed)) is None, "a check failed"
