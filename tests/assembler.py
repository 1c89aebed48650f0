"""NVIDIA's assembler for PTX, which needs no driver."""

import os
import re
import subprocess

import pytest

from benchmarks.gpu_code import find_ptxas


def stack_size(ptx, arch):
    """Assemble PTX, and return the bytes of stack that the kernel needs with all that it calls."""
    if not find_ptxas():
        pytest.skip("ptxas is not installed: it comes with the package nvidia-cuda-nvcc")
    command = [find_ptxas(), "-v", f"-arch={arch}", "-o", os.devnull, "--input-as-string", ptx]
    if len(ptx) > 100_000:
        command[-2:] = ["-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0 and "cannot be statically determined" not in done.stderr, done.stderr
    return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|cumulative stack size)", done.stderr)))
