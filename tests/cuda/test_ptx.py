"""NVIDIA's assembler accepts the PTX, and reports the stack that it needs. No test here needs a driver."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from assembler import stack_size

import treadle as wp
from treadle.backends.cpu.target import compile_text
from treadle.backends.cuda import clearing, radix, scans
from treadle.backends.cuda.target import named_gpu

ARCHITECTURES = ("sm_75", "sm_90", "sm_120")
TESTS = Path(__file__).parents[1]


def stack_sizes(kernel, adjoint, **options):
    return [stack_size(wp.explain(kernel, "ptx", adjoint, arch, **options), arch) for arch in ARCHITECTURES]


@wp.kernel
def saxpy(a: float, x: wp.array[wp.vec3], y: wp.array[wp.vec3]):
    i = wp.tid()
    y[i] = a * x[i] + y[i]


@wp.kernel
def iterate(x: wp.array2d[float], steps: int, loss: wp.array[float]):
    i, j = wp.tid()
    v = x[i, j]
    for _ in range(steps):
        v = wp.sin(v) * wp.exp(-v)
    loss[0] += v


@wp.kernel
def sort_large(x: wp.array2d[float], out: wp.array[float]):
    own = wp.zeros(shape=100, dtype=float)
    for k in range(100):
        own[k] = x[wp.tid(), k]
    out[wp.tid()] = own[int(own[0])] * own[1]


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("kernel", [saxpy, iterate, sort_large])
def test_loops_and_local_arrays_need_no_stack(kernel, adjoint):
    assert stack_sizes(kernel, adjoint) == [0, 0, 0]


@wp.struct
class Particle:
    position: wp.vec3
    stress: wp.mat33
    mass: float


@wp.func
def heavier(particle: Particle):
    result = Particle()
    result.position = particle.position * particle.mass
    result.stress = particle.stress * particle.stress
    result.mass = wp.length(particle.position)
    return result


@wp.kernel(module="unique", module_options={"mode": "debug"})
def struct_tiles(particles: wp.array[Particle], out: wp.array[Particle]):
    tile = wp.tile_load(particles, shape=64, offset=wp.tid() * 64, storage="shared")
    wp.tile_store(out, wp.tile_map(heavier, wp.tile_map(heavier, tile)), offset=wp.tid() * 64)


def test_the_adjoint_of_struct_tiles_in_debug_mode_needs_no_stack():
    assert stack_sizes(struct_tiles, adjoint=True, block_dim=64) == [0, 0, 0]


def test_floats_are_rounded_as_written():
    """The assembler may fuse only a `mul` and an `add` that state no rounding."""
    ptx = wp.explain(iterate, "ptx", adjoint=True)
    operations = set(re.findall(r"\b(?:add|sub|mul|div|fma|sqrt|rcp)\.[\w.]*f(?:32|64)", ptx)) - {"add.f32"}
    assert "fma.rn.f32" in operations and all(re.fullmatch(r"\w+\.rn\.f\d+", each) for each in operations)
    assert not re.search(r"\tadd\.f32", ptx)


@wp.kernel
def scatter(x: wp.array[wp.vec3], places: wp.array[int], out: wp.array[wp.vec3], counts: wp.array[int]):
    out[places[wp.tid()]] += x[wp.tid()]
    counts[places[wp.tid()]] += 1


@pytest.mark.parametrize(("arch", "count"), [("sm_75", 3), ("sm_90", 2)])
def test_adds_wait_for_no_result(arch, count):
    """The assembler makes a `red` of an `atom` too, but only in a kernel without a fence."""
    ptx = wp.explain(scatter, "ptx", arch=arch)
    assert len(re.findall(r"\bred\.", ptx)) == count and not re.search("membar|fence", ptx)
    assert stack_size(ptx, arch) == 0


@pytest.mark.parametrize(
    "make_text",
    [
        clearing.clear_text,
        radix.count_text,
        radix.move_text,
        lambda: scans.add_up_text("double"),
        lambda: scans.scan_text("float", inclusive=False),
    ],
)
def test_the_back_ends_own_kernels_assemble(make_text):
    assert stack_size(compile_text(make_text(), named_gpu("sm_75"), assembly=True), "sm_90") <= 64


def test_no_kernel_changes_the_code_of_another():
    script = "import treadle as wp, test_ptx; print(wp.explain(test_ptx.iterate, 'ptx', True, 'sm_90'))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    alone = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    wp.explain(saxpy, "ptx", True, "sm_90"), wp.explain(iterate, "ptx", False, "sm_90")
    texts = wp.explain(iterate, "ptx", True, "sm_90"), alone.stdout
    assert len({re.sub("//.*", "", text).strip() for text in texts}) == 1


def test_explain_names_the_architectures():
    assert ".target sm_75" in wp.explain(saxpy, "ptx") and ".target sm_120" in wp.explain(saxpy, "asm", arch="sm_120")
    with pytest.raises(ValueError, match="no GPU architecture 'avx2': choose from sm_70"):
        wp.explain(saxpy, "ptx", arch="avx2")


def kernels_in(path):
    """Each with the first size of block that the file names."""
    spec = importlib.util.spec_from_file_location(f"for_ptx_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        try:
            spec.loader.exec_module(module)
        except ModuleNotFoundError as error:
            pytest.skip(f"{path.name} needs {error.name}")
    named = re.search(r"block_dim=(\w+)", path.read_text())
    block_dim = 256 if not named else int(named[1]) if named[1].isdigit() else getattr(module, named[1], 256)
    return [(k, block_dim) for k in vars(module).values() if isinstance(k, wp.Kernel) and not k.is_generic]


def assemble_everywhere(kernel, block_dim):
    """The driver compiles the PTX for the oldest of these for any later GPU, as the assembler does here."""
    for adjoint in (False, True)[: 1 + bool(kernel.option("enable_backward"))]:
        ptx = wp.explain(kernel, "ptx", adjoint, ARCHITECTURES[0], block_dim=block_dim)
        for arch in ARCHITECTURES:
            stack_size(ptx, arch)


def sources(*patterns):
    paths = sorted(path for pattern in patterns for path in TESTS.parent.glob(pattern))
    return pytest.mark.parametrize("path", [p for p in paths if "\n@wp.kernel" in p.read_text()], ids=lambda p: p.stem)


@sources("examples/*.py", "src/treadle/demo/*.py")
def test_every_example_assembles(path):
    for kernel in kernels_in(path):
        assemble_everywhere(*kernel)


@sources(*(f"tests/{folder}/test_*.py" for folder in ("autodiff", "geometry", "gradients", "library", "tiles")))
def test_a_sample_of_the_test_kernels_assembles(path, request):
    kernels = kernels_in(path)
    for kernel in kernels if request.config.getoption("all_kernels") else kernels[-1::-8]:
        try:
            assemble_everywhere(*kernel)
        except wp.CompileError:
            continue  # Some are there to be refused, on any device.
