"""Running programs that import Warp, each in an interpreter of its own."""

import os
import subprocess
import sys

PROGRAM = """
import sys

import warp as wp
import warp.examples
import warp.render
from warp.optim import Adam
from warp.types import vector

import neighbour

@wp.kernel
def scale(a: wp.array(dtype=float), k: float):
    a[wp.tid()] *= k

a = wp.ones(2)
wp.launch(scale, 2, [a, neighbour.FACTOR])
print(__name__, wp.__name__, Adam is wp.optim.Adam, vector(3, float) is wp.vec3, warp.examples.ASSET, a, sys.argv[1:])
sys.exit(3)
"""


def python(folder, *arguments):
    """Run Python where a Warp is installed that has examples, and that must not be imported."""
    examples = folder / "site" / "warp" / "examples"
    examples.mkdir(parents=True, exist_ok=True)
    (examples / "__init__.py").write_text("ASSET = 'bunny'")
    (examples.parent / "__init__.py").write_text("IS_REAL = True")
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").write_text("FACTOR = 2.5")
    done = python(tmp_path, "-m", "treadle", "run", tmp_path / "program.py", "--help", "x")
    assert (done.stdout, done.returncode) == ("__main__ treadle True True bunny [2.5 2.5] ['--help', 'x']\n", 3)


def test_a_module_runs_as_python_would_run_it(tmp_path):
    (package := tmp_path / "site" / "package").mkdir(parents=True)
    (package / "__init__.py").write_text("from warp._src.types import Vector")
    program = "import sys, warp as wp; print(__name__, wp.__name__, type(wp.array[int]).__name__, sys.argv[1:])"
    (package / "__main__.py").write_text(program)
    done = python(tmp_path, "-m", "treadle", "run", "-m", "package", "--help", "-m")
    assert done.stdout == "__main__ treadle _ArrayAnnotation ['--help', '-m']\n"
    assert "No module named absent" in python(tmp_path, "-m", "treadle", "run", "-m", "absent").stderr


PRIVATE = """
from typing import Any
import warp as wp
from warp.fem.linalg import symmetric_eigenvalues_qr

@wp.struct
class Pair:
    first: int
    vars: wp.vec2

@wp.func
def first(pair: Pair, scale: float):
    return pair.first

@wp.kernel
def fill(out: wp.array2d[Any], pair: Pair):
    out[0, 0] = out.dtype(first(pair, 1.0))

generic = [arg for arg in fill.adj.args if wp.types.is_array(arg.type) and arg.type.dtype is Any]
instance = wp.overload(fill, {arg.label: wp.array(dtype=float, ndim=arg.type.ndim) for arg in generic})
wp.launch(instance, 1, [out := wp.zeros((1, 1)), first.input_types["pair"](3)])
print(out.list(), [*Pair.vars], list(Pair().vars))
"""


def test_private_attributes_tell_of_parameters_and_fields(tmp_path):
    (tmp_path / "program.py").write_text(PRIVATE)
    done = python(tmp_path, "-m", "treadle", "run", tmp_path / "program.py")
    assert done.stdout == "[3.0] ['first', 'vars'] [0.0, 0.0]\n", done.stderr


def test_a_missing_script_is_reported(tmp_path):
    done = python(tmp_path, "-m", "treadle", "run", tmp_path / "absent.py")
    assert done.returncode == 2 and "there is no file" in done.stderr


def test_alias_must_come_before_the_import(tmp_path):
    done = python(tmp_path, "-c", "import treadle; treadle.alias(); treadle.alias(); import warp; print(warp.__name__)")
    assert done.stdout == "treadle\n"
    assert "imported already" in python(tmp_path, "-c", "import warp, treadle; treadle.alias()").stderr


def test_a_spawned_process_has_the_aliases_too(tmp_path):
    (script := tmp_path / "program.py").write_text("""
import multiprocessing
import warp as wp
import warp.examples

def report():
    import taichi

    print(wp.__name__, taichi.__name__, warp.examples.ASSET)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=report).start()
""")
    done = python(tmp_path, "-m", "treadle", "run", script)
    assert done.stdout == "treadle treadle.taichi bunny\n", done.stderr
