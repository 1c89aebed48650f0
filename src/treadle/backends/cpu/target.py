"""The machine to compile for, and LLVM's part in compiling and loading code for it."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from treadle.backends.cpu.background import Pending, wait_for_all

# The IR has been simplified already, and LLVM's full pipeline would double the compile time for no gain.
PASSES = ("sroa", "aggressive_dce", "simplify_cfg")

_C_FUNCTIONS = "malloc calloc free fflush __acrt_iob_func __stdio_common_vfprintf"
_C_MATHS = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp log log2 log10 pow fmod cbrt erf erfc"

_lock = threading.Lock()
_contexts: dict[int, Any] = {}
"""Those in use. After an error, the garbage collector might otherwise free one before its module."""
_library_numbers = itertools.count()


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def function_attributes(self) -> str:
        """Off Linux, the linker may put a jump table farther from its code than even the large code model reaches."""
        return '"no-jump-tables"="true" ' if "apple" in self.triple or "windows" in self.triple else ""

    @property
    def width(self) -> int:
        """How many threads run as one vector."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or self.has("fma")

    @property
    def converts_halves(self) -> bool:
        return self.has("f16c") or self.is_arm


_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt"
_ARCHITECTURES = {
    "x86-64": ("x86_64", "x86-64", ""),
    "avx2": ("x86_64", "haswell", _AVX2),
    "avx512": ("x86_64", "skylake-avx512", f"{_AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"),
    "neon": ("aarch64", "generic", "+neon"),
}


@cache
def llvm() -> Any:
    """LLVM takes as long to import as the rest of Treadle, so that waits for the first launch."""
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


@cache
def host() -> Target:
    """This machine. On x86, `TREADLE_CPU` can name a lower level of the instruction set."""
    own = Target(llvm().get_process_triple(), llvm().get_host_cpu_name(), llvm().get_host_cpu_features().flatten())
    if not (name := os.environ.get("TREADLE_CPU")):
        return own
    chosen = named_target(name)
    if chosen.triple != own.triple or not all(
        own.has(feature[1:]) for feature in chosen.features.split(",") if feature
    ):
        raise ValueError(f"TREADLE_CPU is {name!r}, which this machine cannot run")
    return chosen


def named_target(name: str | None) -> Target:
    """An architecture with this machine's operating system, or else this machine."""
    if name is None:
        return host()
    if name not in _ARCHITECTURES:
        raise ValueError(
            f"there is no architecture {name!r}: choose from {', '.join(_ARCHITECTURES)} (for TREADLE_CPU too)"
        )
    processor, cpu, features = _ARCHITECTURES[name]
    return Target(f"{processor}-{llvm().get_process_triple().partition('-')[2]}", cpu, features)


def _machine(target: Target) -> Any:
    # With any linker but JITLink, the small code model aborts once code and constants lie 2 GB apart.
    model = "small" if "linux" in target.triple else "jitdefault"
    return (
        llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel=model)
    )


def compile_text(text: str, target: Target, assembly: bool = False) -> Any:
    """Return the object code of an LLVM module, or its assembly."""
    code = start_compiling(text, target, assembly).result()
    return code.decode() if assembly else code


def start_compiling(text: str, target: Target, assembly: bool, keep: Callable[[bytes], object] = len) -> Pending:
    """Parse a module here, and emit its code on another thread, which hands that to `keep`.

    Parsing takes many short calls, after each of which another thread would wait for the GIL. Emitting is one call,
    and most of the time.
    """
    if target.function_attributes:
        text = re.sub(r"(?m)^define .*\)[^{]*", rf"\g<0>{target.function_attributes}", text)
    with _lock:
        machine = _machine(target)
        context = llvm().create_context()
        _contexts[id(context)] = context
        module = llvm().parse_assembly(text, context)
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        with llvm().create_new_module_pass_manager() as passes:
            for name in PASSES:
                getattr(passes, f"add_{name}_pass")()
            with llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options(speed_level=2)) as builder:
                passes.run(module, builder)

        def emit() -> bytes:
            with _contexts.pop(id(context)), machine, module:
                code = _emit(machine, module, assembly)
            keep(code)
            return code

        return Pending(emit)


def _emit(machine: Any, module: Any, assembly: bool) -> bytes:
    """llvmlite holds one lock around every call. LLVM needs none where threads share no context and no machine."""
    ffi = llvm().ffi
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(machine, module, int(not assembly), error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def text_size(code: bytes) -> int:
    """The bytes of instructions in some object code."""
    return sum(section.size() for section in llvm().ObjectFileRef.from_data(code).sections() if section.is_text())


@cache
def _linker() -> Any:
    return llvm().create_lljit_compiler(use_jit_link=sys.platform == "linux")


@cache
def _c_library() -> dict[str, int]:
    """A process on Windows has several C libraries, and a search by name need not find Python's."""
    if sys.platform == "win32":
        library = ctypes.CDLL("ucrtbase")
        names = [*_C_FUNCTIONS.split(), *(name + suffix for name in _C_MATHS.split() for suffix in ("", "f"))]
        return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}
    return {}


def link(code: bytes, exports: list[str], imports: Mapping[str, int]) -> Any:
    """Load object code. The result maps each export to its address, which is valid while the result lives."""
    with _lock:
        library = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in {**_c_library(), **imports}.items():
            library.import_symbol(name, address)
        for name in exports:
            library.export_symbol(name)
        return library.link(_linker(), f"treadle{next(_library_numbers)}")


def _before_fork() -> None:
    _lock.acquire()
    wait_for_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
