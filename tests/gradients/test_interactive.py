"""Kernels whose source is in no file."""

import subprocess
import sys

import pytest

DEFINITIONS = """\
import treadle as wp

@wp.func
def cube(x: float):
    return x * x * x

@wp.kernel
def kernel(x: wp.array[float], out: wp.array[float]):
    out[0] = cube(x[0])

"""
USE = """\
x, out = wp.array([2.0], dtype=float, requires_grad=True), wp.zeros(1, requires_grad=True)
with wp.Tape() as tape:
    wp.launch(kernel, 1, [x, out])

tape.backward(out)
print("gradient", x.grad.numpy()[0])
"""
REDEFINITION = """\
@wp.func
def cube(x: float):
    return 5.0 * x

"""


def gradients_printed_by(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("gradient")]


def test_python_dash_c():
    assert gradients_printed_by(DEFINITIONS + USE) == [12]


def test_ipython_cells_and_a_function_that_is_defined_again(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in {[DEFINITIONS, USE, REDEFINITION, USE]!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""
    assert gradients_printed_by(script) == [12, 5]
