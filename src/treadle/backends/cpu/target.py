"""The machine to compile for, and LLVM's part in compiling and loading code for it."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

# The IR has been simplified already, and LLVM's full pipeline would double the compile time for no gain.
PASSES = ("sroa", "aggressive_dce", "simplify_cfg")

_lock = threading.Lock()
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
    def width(self) -> int:
        """How many threads run as one vector."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or self.has("fma")

    @property
    def converts_halves(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))


X86_LEVELS = {"x86-64": "", "avx2": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt"}


@cache
def llvm() -> Any:
    """LLVM takes as long to import as the rest of Treadle, so that waits for the first launch."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


@cache
def host() -> Target:
    """This machine. On x86, `TREADLE_CPU` can name a lower level of the instruction set."""
    triple = llvm().get_process_triple()
    if level := os.environ.get("TREADLE_CPU"):
        if level not in X86_LEVELS or not triple.startswith("x86_64"):
            raise ValueError(f"TREADLE_CPU is {level!r}, but can only be one of {list(X86_LEVELS)}, on x86")
        return Target(triple, "x86-64" if level == "x86-64" else "haswell", X86_LEVELS[level])
    return Target(triple, llvm().get_host_cpu_name(), llvm().get_host_cpu_features().flatten())


@cache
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
    with _lock:
        machine, module = _machine(target), llvm().parse_assembly(text)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        passes = llvm().create_new_module_pass_manager()
        for name in PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options(speed_level=2)))
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


@cache
def _linker() -> Any:
    return llvm().create_lljit_compiler(use_jit_link=sys.platform == "linux")


def link(code: bytes, exports: list[str], imports: Mapping[str, int]) -> Any:
    """Load object code. The result maps each export to its address, which is valid while the result lives."""
    with _lock:
        library = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            library.import_symbol(name, address)
        for name in exports:
            library.export_symbol(name)
        return library.link(_linker(), f"treadle{next(_library_numbers)}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
