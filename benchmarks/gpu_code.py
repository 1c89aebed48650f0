"""The registers and instructions of the workloads' kernels on a GPU, beside Warp's: `python -m benchmarks gpu_code`.

It needs no GPU, but `ptxas`, from the package `nvidia-cuda-nvcc`. Both engines' PTX is assembled for one architecture.
Treadle's is the code that each launch would run, with its bounds checks. Warp's has none. An instruction counts once,
however often it runs, and so do those that only report a failure.
"""

import argparse
import importlib
import importlib.util
import math
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from llvmlite import binding

import treadle as wp
from benchmarks.workloads import NAMES
from treadle.backends.cuda.target import SHARED_MEMORY, gpu
from treadle.runtime.devices.cuda.code import GpuCode
from treadle.runtime.devices.cuda.driver import ptx_for
from treadle.runtime.devices.cuda.variants import choose_variant
from treadle.runtime.kernels.compiled import Activity
from treadle.runtime.kernels.effects import Invocation, Specialisation

INSTRUCTION_SIZE = 16


@cache
def find_ptxas():
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    return next((path for folder in folders for path in Path(folder).glob("*/bin/ptxas")), None)


def assemble(ptx, arch):
    """The registers, the instructions and the bytes of stack of each kernel."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_bytes(ptx)
        command = [find_ptxas(), "-v", f"-arch=sm_{arch}", "-o", cubin, source]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        sizes = {part.name(): part.size() for part in binding.ObjectFileRef.from_data(cubin.read_bytes()).sections()}
    found = re.findall(r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", log, re.DOTALL)
    return {
        name: (int(registers), sizes[f".text.{name}".encode()] // INSTRUCTION_SIZE, int(stack))
        for name, stack, registers in found
    }


def treadle_ptx(simulate, arch):
    """That of each kernel's last launch, by the kernel's name and whether it is the adjoint."""

    def code_of(planner, launch):
        call = Invocation(launch.dim, launch.buffers, launch.packed, {})
        levels = [Specialisation.SHAPES, Specialisation.INTEGERS]
        variant, _ = choose_variant(gpu(arch), SHARED_MEMORY[arch] << 10, planner, levels, call)
        return planner.code(variant, GpuCode)

    with wp.ScopedCapture() as capture:
        simulate()
    launches = {each.compiled.name: each for each in capture.graph.trace.commands if hasattr(each, "compiled")}
    found = {}
    for name, launch in launches.items():
        forward = code_of(launch.compiled.recorded, launch)
        activity = Activity(tuple(buffer.grad is not None for buffer in launch.buffers))
        adjoint = code_of(launch.compiled.derivative(forward.variant.read_write).planner(activity), launch)
        found |= {(name, False): ptx_for(forward.text, gpu(arch)), (name, True): ptx_for(adjoint.text, gpu(arch))}
    return found


def warp_figures(warp, module, arch):
    with tempfile.TemporaryDirectory() as folder:
        [path] = warp.compile_aot_module(module, arch=arch, module_dir=folder, use_ptx=True)
        figures = assemble(path.read_bytes().rstrip(b"\0"), arch)
    names = {entry: re.fullmatch(r"(?:\w+__locals__)?(\w+)_[0-9a-f]{8}_cuda_kernel_(\w+)", entry) for entry in figures}
    return {(found[1], found[2] == "backward"): figures[entry] for entry, found in names.items()}


def show(workload, ours, theirs):
    """Print a row for each kernel, and return its two ratios."""
    ratios = []
    for (kernel, is_adjoint), own in ours.items():
        other = theirs[kernel, is_adjoint]
        ratios.append((own[0] / other[0], own[1] / other[1]))
        cells = [f"{a:6}{b:6}{a / b:6.2f}" for a, b in zip(own[:2], other)]
        print(
            f"{workload + ' ' + kernel + ' (adjoint)' * is_adjoint:<42}{'   '.join(cells)}{own[2]:9}{other[2]:6}",
            flush=True,
        )
    return ratios


def summarise(ratios):
    for name, column in zip(("Registers", "Instructions"), zip(*ratios)):
        mean = math.prod(column) ** (1 / len(column))
        above = sum(ratio > 1.2 for ratio in column)
        print(f"{name} over Warp's: mean {mean:.2f}, most {max(column):.2f}, above 1.2 in {above} of {len(column)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(NAMES))
    parser.add_argument("--arch", type=int, default=90, choices=list(SHARED_MEMORY))
    options = parser.parse_args()
    if not (find_ptxas() and importlib.util.find_spec("warp")):
        print("This needs the packages nvidia-cuda-nvcc and warp-lang.")
        return
    warp = importlib.import_module("warp")
    warp.config.quiet = True
    print(f"{'Treadle, Warp, ratio':<42}{'registers':>18}{'instructions':>21}{'stack, bytes':>15}")
    ratios = []
    for name in options.only.split(","):
        workload = importlib.import_module(f"benchmarks.workloads.{name}")
        data = workload.inputs(1)
        ptx = treadle_ptx(workload.on_warp(wp, data).simulate, options.arch)
        ours = {key: assemble(text, options.arch).popitem()[1] for key, text in ptx.items()}
        kept = workload.on_warp(warp, data)  # Its kernels last only as long as it does.
        ratios += show(name, ours, warp_figures(warp, workload.__name__, options.arch))
        del kept
    summarise(ratios)


if __name__ == "__main__":
    sys.exit(main())
