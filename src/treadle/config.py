"""Settings that a program may change at any time."""

import enum
import sys
import types
from collections.abc import Callable
from typing import Any

mode: str = "release"
"""``"debug"`` adds checks and changes no result."""

verify_fp: bool = False
"""Raise `FloatingPointError` after a launch, forward or backward, in which a NaN or an infinity arose."""

verify_cuda: bool = False
"""Wait for each launch on a GPU, so that its error is raised by `launch` and not by whatever waits next."""

share_jax_stream: bool = False
"""Queue an operation of JAX's in XLA's stream. Otherwise it waits for that stream, and then for its own work."""

serial: bool = False
"""Run the threads of every launch one at a time and in order."""

max_threads: int | None = None
"""The most cores that a launch on the CPU may use. It cannot raise the number that ``TREADLE_NUM_THREADS`` sets."""

interpret: bool = False
"""Let `breakpoint()` in a kernel stop in Python's debugger. Launches on the CPU then run as with `serial`."""

tensor_cores: bool = False
"""Multiply tiles of 16-bit floats on a GPU's tensor cores. This has only been emulated and assembled."""

conditional_nodes: bool = False
"""Let a GPU decide the branches and loops of graphs and `jit` functions. This has only been emulated and assembled."""

enable_backward: bool = True
"""Whether the kernels of modules that are made from now on pass gradients on, unless they say otherwise."""

kernel_cache_dir: str | None = None
"""Where compiled code is kept between runs. The variable ``TREADLE_CACHE_PATH`` does the same."""

cache_kernels: bool = True
"""If it is false, each kernel goes through the whole compiler, and only LLVM's work is taken from the disk cache."""

legacy_scalar_return_types: bool = False
"""Whether components and the results of builtins come back to Python as plain numbers, whatever their type."""

version: str = "1.19.0"
"""The version of Warp whose interface Treadle has. Its own is ``treadle.__version__``."""

LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR = 10, 20, 30, 40


class DeterministicMode(enum.IntEnum):
    NOT_GUARANTEED, RUN_TO_RUN, GPU_TO_GPU = range(3)


deterministic: DeterministicMode = DeterministicMode.NOT_GUARANTEED
"""Any other mode gives the same bits in every run: a launch then uses one core, or one thread of a GPU."""


class LaunchArrayAccessMode(enum.IntEnum):
    RELAXED, CHECKED, STRICT = range(3)


# Programs written for Warp read and set the rest. They tune a log, a C++ compiler or a GPU, and have no effect here.
log_level: int = LOG_INFO
quiet: bool = False
verbose: bool = False
verbose_warnings: bool = False
print_launches: bool = False
verify_autograd_array_access: bool = False
launch_array_access_mode: LaunchArrayAccessMode = LaunchArrayAccessMode.RELAXED
optimization_level: int | None = None
max_unroll: int = 16
enable_vector_component_overwrites: bool = False
enable_cpu_blocks: bool = False
default_grid_stride: bool = True
deterministic_max_records: int = 0
deterministic_debug: bool = False
cuda_output: str | None = None
cuda_arch_suffix: str | None = None
ptx_target_arch: int | None = None
llvm_cuda: bool = False
lineinfo: bool = False
line_directives: bool = True
compile_time_trace: bool = False
cpu_compiler_flags: str | None = None
legacy_cpu_linker: bool = False
use_precompiled_headers: bool = True
load_module_max_workers: int | None = 0
enable_mathdx_gemm: bool = True
enable_mathdx_solver: bool = True
enable_mathdx_fft: bool = True
enable_tiles_in_stack_memory: bool | None = True
enable_graph_capture_module_load_by_default: bool = True
enable_mempools_at_init: bool = True
track_memory: bool = False

_COMPILED_IN = (
    "mode",
    "verify_fp",
    "serial",
    "max_threads",
    "interpret",
    "deterministic",
    "enable_backward",
    "tensor_cores",
)
_listeners: list[Callable[[], None]] = []


class _Settings(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and value not in ("release", "debug"):
            raise ValueError(f'the mode is "release" or "debug", not {value!r}')
        if name == "max_threads" and value is not None and not (isinstance(value, int) and value > 0):
            raise ValueError(f"the number of threads is a positive integer or None, not {value!r}")
        changes_code = name in _COMPILED_IN and value != getattr(self, name)
        super().__setattr__(name, value)
        if changes_code:
            for listener in _listeners:
                listener()


sys.modules[__name__].__class__ = _Settings
