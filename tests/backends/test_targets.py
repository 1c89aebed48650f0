"""Code for other machines is compiled here, which shows that LLVM accepts it and that it would link. It is not run."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path

import pytest
from random_ir import RandomProgram
from running import module_text

from treadle.autodiff.log import Log
from treadle.autodiff.reverse import adjoint_program
from treadle.backends.cpu.kernel import Variant, emit_kernel
from treadle.backends.cpu.pool import SUPPORT, pool_text
from treadle.backends.cpu.target import Target, compile_text, llvm, named_target
from treadle.runtime.devices.cpu import code
from treadle.runtime.kernels.packers import extension_text

ELF, MACH_O, COFF = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x64\x86"
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
WITH_KERNELS = [script for script in EXAMPLES if "@wp.kernel" in script.read_text("utf-8")]
C_LIBRARY = (
    r"mem(set|cpy|move)|bzero|printf|fflush|(a?(sin|cos|tan)h?|atan2|pow|fmod|cbrt|erfc?|floor|ceil|trunc|rint)f?"
)
SYSTEM = r"_*chkstk(_darwin)?|_fltused|memset_pattern16"


def on(triple, architecture):
    return dataclasses.replace(named_target(architecture), triple=triple)


PLATFORMS = {
    on("aarch64-unknown-linux-gnu", "neon"): ELF,
    Target("arm64-apple-darwin", "apple-m1", "+neon"): MACH_O,
    on("x86_64-pc-windows-msvc", "avx2"): COFF,
}
TARGETS = PLATFORMS | {on("x86_64-apple-darwin", "avx2"): MACH_O, on("aarch64-pc-windows-msvc", "neon"): b"\x64\xaa"}
LEVELS = [on("x86_64-unknown-linux-gnu", level) for level in ("x86-64", "avx2", "avx512")]


def undefined_symbols(text, target):
    """What the code calls, as the assembly has it."""
    assembly = compile_text(text, target, assembly=True)
    called = set(re.findall(r"^\s*(?:callq?|bl)\s+\*?([A-Za-z_]\w*)", assembly, re.MULTILINE))
    called |= set(re.findall(r"^\s*movabsq\s+\$([A-Za-z_]\w*),", assembly, re.MULTILINE))
    called |= set(re.findall(r"(\w+)@GOT", assembly))
    called -= set(re.findall(r"^([\w.]+):", assembly, re.MULTILINE))
    return {name.removeprefix("_") if "apple" in target.triple else name for name in called}


@pytest.fixture(params=TARGETS, ids=lambda target: target.triple)
def target(request):
    try:
        llvm().Target.from_triple(request.param.triple)
    except RuntimeError:
        pytest.skip("this build of LLVM lacks the target")
    return request.param


def test_the_pool_compiles(target):
    assert compile_text(pool_text(target), target).startswith(TARGETS[target])


def test_the_launchers_compile(target):
    assert compile_text(extension_text(), target).startswith(TARGETS[target])


def test_the_pool_calls_nothing_of_another_system(target):
    called = undefined_symbols(pool_text(target), target)
    posix = {name for name in called if re.match("pthread_|clock_|sched_|getpid", name)}
    windows = {name for name in called if re.match("(?!Py)[A-Z]|__acrt|__stdio", name)}
    own, foreign = (windows, posix) if "windows" in target.triple else (posix, windows)
    assert own and not foreign


def test_only_code_for_linux_has_jump_tables(target):
    """Other linkers may place a table out of reach of the code, and then abort."""
    arms = "".join(f"arm{k}:\n  call void @f{k}()\n  ret void\n" for k in range(20))
    cases = " ".join(f"i32 {k}, label %arm{k}" for k in range(1, 20))
    text = f"define void @choose(i32 %k) nounwind {{\n  switch i32 %k, label %arm0 [{cases}]\n{arms}}}\n"
    text += "".join(f"declare void @f{k}()\n" for k in range(20))
    assert ("JTI" in compile_text(text, target, assembly=True)) == ("linux" in target.triple)


def test_code_for_apple_arm_reaches_all_data_through_the_offset_table():
    target = Target("arm64-apple-darwin", "apple-m1", "+neon")
    kernel = module_text(RandomProgram(3).program, Variant(target.width, 1, 0), target)
    for text in (pool_text(target), extension_text(), kernel):
        assembly = compile_text(text, target, assembly=True)
        assert "@GOTPAGE" in assembly and "@PAGE" not in assembly


def test_an_adjoint_compiles(target):
    adjoint = adjoint_program(RandomProgram(3, smooth=True).program, Log())
    text = module_text(adjoint, Variant(target.width, 1, 0, is_adjoint=True), target)
    assert compile_text(text, target).startswith(TARGETS[target])


@pytest.mark.parametrize("seed", [8, 9], ids=["float16", "bfloat16"])
def test_a_kernel_is_vector_code_that_needs_no_compiler_support_library(target, seed):
    text = module_text(RandomProgram(seed).program, Variant(target.width, 1, 0), target)
    assembly = compile_text(text, target, assembly=True)
    assert re.search(r"ymm\d|\.4s", assembly)
    assert not re.search(r"__(extend|trunc|gnu_|u?div|fix|float)\w+", assembly)


@pytest.mark.cpu_only("it is about the code for CPUs")
@pytest.mark.parametrize("script", WITH_KERNELS, ids=lambda script: script.stem)
def test_every_kernel_of_an_example_would_link_everywhere(script, tmp_path, monkeypatch, request):
    """Without `--all-kernels`, the examples share out the targets."""
    if "import torch" in script.read_text("utf-8"):
        pytest.importorskip("torch")
    emitted, sources = {}, script.read_text("utf-8")

    def note(program, variant, target, *rest):
        if f"def {program.name.removesuffix('_adj')}(" in sources:
            emitted.setdefault(program.name, (program, variant, rest))
        return emit_kernel(program, variant, target, *rest)

    monkeypatch.setattr(code, "emit_kernel", note)
    monkeypatch.setattr("treadle.config.cache_kernels", False)
    monkeypatch.setattr(sys, "argv", [str(script), "--iterations", "1", "--output", str(tmp_path / "picture.png")])
    runpy.run_path(str(script), run_name="__main__")
    assert any(variant.is_adjoint for _, variant, _ in emitted.values())
    targets = [*LEVELS, *PLATFORMS]
    for target in targets if request.config.getoption("all_kernels") else targets[WITH_KERNELS.index(script) % 3 :: 3]:
        needed = set()
        for program, variant, rest in emitted.values():
            resized = dataclasses.replace(variant, width=target.width if variant.width > 1 else 1, skew=0)
            needed |= undefined_symbols(emit_kernel(program, resized, target, *rest).text, target)
        assert "treadle_poll" in needed
        assert not [name for name in needed - set(SUPPORT) if not re.fullmatch(f"{C_LIBRARY}|{SYSTEM}", name)], target
