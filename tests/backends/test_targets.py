"""Code for other machines is compiled here, which shows that LLVM accepts it. It is not run."""

import re

import pytest
from random_ir import RandomProgram
from running import module_text

from treadle.autodiff.log import Log
from treadle.autodiff.reverse import adjoint_program
from treadle.backends.cpu.kernel import Variant
from treadle.backends.cpu.pool import pool_text
from treadle.backends.cpu.target import Target, compile_text, llvm, named_target

ELF, MACH_O, COFF = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x64\x86"
TARGETS = {
    Target("aarch64-unknown-linux-gnu", "generic", "+neon"): ELF,
    Target("arm64-apple-darwin", "apple-m1", "+neon"): MACH_O,
    Target("x86_64-apple-darwin", "haswell", named_target("avx2").features): MACH_O,
    Target("x86_64-pc-windows-msvc", "haswell", named_target("avx2").features): COFF,
}


@pytest.fixture(params=TARGETS, ids=lambda target: target.triple)
def target(request):
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    try:
        llvm().Target.from_triple(request.param.triple)
    except RuntimeError:
        pytest.skip("this build of LLVM lacks the target")
    return request.param


def test_the_pool_compiles(target):
    assert compile_text(pool_text(target), target).startswith(TARGETS[target])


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
