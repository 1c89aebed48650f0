"""`init` and what it sets, and which function, if any, the current thread is lowering."""

from __future__ import annotations

import enum
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import numpy as np

from treadle import config, taichi
from treadle.runtime.api.devices import get_cuda_devices, synchronize_device
from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import Device
from treadle.types import scalars
from treadle.types.datatypes import ElementType
from treadle.types.scalars import ScalarType, is_scalar


class Arch(enum.Enum):
    x64 = enum.auto()
    arm64 = enum.auto()
    cuda = enum.auto()
    vulkan = enum.auto()
    metal = enum.auto()
    opengl = enum.auto()
    gles = enum.auto()
    dx11 = enum.auto()
    dx12 = enum.auto()
    amdgpu = enum.auto()


class Layout(enum.Enum):
    """Accepted, and of no effect: the components of a vector are adjacent, and the members of a struct are not."""

    AOS = enum.auto()
    SOA = enum.auto()


cpu = Arch.x64
gpu = [arch for arch in Arch if arch not in (Arch.x64, Arch.arm64)]
UNSIGNED_DEFAULT = object()
"""As a `dtype`, the unsigned type that is as wide as `default_ip`."""


class Config:
    """What the last `init` chose."""

    arch = cpu
    device: Device = CPU
    default_fp: ScalarType = scalars.float32
    default_ip: ScalarType = scalars.int32
    debug = False
    check_out_of_bound = True
    is_serial = False
    """Whether every loop runs in order, as on one thread."""
    limits_threads = False
    awaits_launches = False
    kernel_profiler = False
    front_end_seconds = 0.0
    seeds: Iterator[int] = itertools.count()
    """One for each call of a kernel that draws random numbers."""


class _Lowering(threading.local):
    scope: Any = None


cfg = Config()
lowering = _Lowering()
on_reset: list[Callable[[], None]] = []
kernels: WeakSet[Any] = WeakSet()


def init(
    arch: Any = None,
    default_fp: Any = None,
    default_ip: Any = None,
    *,
    debug: bool = False,
    check_out_of_bound: bool | None = None,
    random_seed: int = 0,
    enable_fallback: bool = True,
    cpu_max_num_threads: int | None = None,
    kernel_profiler: bool = False,
    **tuning: Any,
) -> None:
    """Start afresh: earlier fields are released, and kernels are compiled again. Most tuning options are ignored.

    An index out of bounds is an error. With `check_out_of_bound=False`, or `TI_CHECK_OUT_OF_BOUND=0` in the
    environment, it reads zero and writes nothing.
    """
    wanted = list(arch) if isinstance(arch, list | tuple) else [arch or cpu]
    if not all(isinstance(choice, Arch) for choice in wanted):
        raise TypeError(f"`arch` must be `ti.cpu`, `ti.gpu` or the like, not {arch!r}")
    floats, integers = scalar_type(default_fp or scalars.float32), scalar_type(default_ip or scalars.int32)
    if floats.kind != "f" or integers.kind not in "iu":
        raise ValueError("`default_fp` must be a float type, and `default_ip` an integer type")
    gpus = get_cuda_devices() if wanted[0] in gpu else []
    if not gpus and all(choice in gpu for choice in wanted):
        if not enable_fallback:
            raise RuntimeError("there is no CUDA device, and `enable_fallback` is false")
        print("[Treadle] There is no CUDA device: running on the CPU.", file=sys.stderr)
    reset()
    cfg.arch = Arch.cuda if gpus else cpu
    cfg.device = gpus[0] if gpus else CPU
    cfg.default_fp = floats
    cfg.default_ip = integers
    cfg.debug = debug
    if debug and gpus and not config.verify_cuda:  # A failed check then raises from the kernel's call.
        config.verify_cuda = cfg.awaits_launches = True
    if check_out_of_bound is None:
        check_out_of_bound = os.environ.get("TI_CHECK_OUT_OF_BOUND") != "0"
    cfg.check_out_of_bound = bool(check_out_of_bound)
    if cpu_max_num_threads is not None and not gpus:
        config.max_threads = operator.index(cpu_max_num_threads)
        cfg.limits_threads = True
        cfg.is_serial = cpu_max_num_threads == 1
    cfg.seeds = itertools.count(random_seed % 2**24 << 40)
    if kernel_profiler:
        taichi.profiler.start()


def reset() -> None:
    """Release all fields, and forget compiled kernels and the options of `init`."""
    if cfg.limits_threads:
        config.max_threads = None
    if cfg.awaits_launches:
        config.verify_cuda = False
    vars(cfg).clear()
    for forget in on_reset:
        forget()
    forget_code()


def forget_code() -> None:
    for kernel in list(kernels):
        kernel.forget_code()


def sync() -> None:
    """Wait for all kernels. On the CPU, each has ended by the time that its call returns."""
    synchronize_device(cfg.device)


def scalar_type(dtype: Any) -> ScalarType:
    """The scalar type that a `dtype` argument or an annotation names."""
    if is_scalar(dtype):
        return dtype
    if dtype is float or dtype is int or dtype is bool:
        return cfg.default_fp if dtype is float else cfg.default_ip if dtype is int else scalars.bool
    if dtype is UNSIGNED_DEFAULT:
        return scalars.UNSIGNED[cfg.default_ip.bits]
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return scalars.dtype_from_numpy(dtype)
    raise TypeError(f"expected a scalar type such as `ti.f32`, not {dtype!r}")


def kernel_type(dtype: Any) -> ElementType:
    """The compiler's type for a scalar, vector, matrix or struct type."""
    return dtype.kernel_type if hasattr(dtype, "kernel_type") else scalar_type(dtype)


def current_scope(what: str) -> Any:
    if lowering.scope is None:
        raise RuntimeError(f"{what} can only be used in a kernel")
    return lowering.scope
