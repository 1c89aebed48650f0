"""Machines on which CUDA cannot be used, or has crashed. Each case needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_TRY = """
import treadle as wp
try:
    wp.zeros(1, device="cuda:0")
except RuntimeError as error:
    print(error)
print(wp.is_cuda_available(), wp.get_devices(), wp.ones(1).list())
"""


def run(script):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def output_of(script):
    done = run(script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_work_on_the_cpu_never_touches_cuda():
    script = """
import sys, treadle as wp
wp.init(), (wp.ones(3) * 2.0).numpy(), wp.synchronize(), wp.get_preferred_device()
print([name for name in sys.modules if "cuda" in name.split(".")])
"""
    assert output_of(script) == "[]\n"


def test_without_the_bindings():
    output = output_of(f"import sys; sys.modules['cuda'] = None{_TRY}")
    assert 'run `pip install "treadle[cuda]"`' in output and output.endswith("False ['cpu'] [1.0]\n")


def test_without_a_driver():
    pytest.importorskip("cuda.bindings")
    output = output_of(_TRY)
    if "True" in output or "did not start" in output:
        pytest.skip("this machine has a driver")
    assert "no NVIDIA driver was found: install one" in output and output.endswith("False ['cpu'] [1.0]\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("driver.version = 11_080", "supports CUDA 11.8, but Treadle needs 12.1. Update the NVIDIA driver."),
        ("driver.is_hidden = True", "CUDA_ERROR_NO_DEVICE (100). Check that the machine has an NVIDIA GPU"),
        ("driver.gpus[1].attributes.clear()", "CUDA cannot describe its devices: `cuDeviceGetAttribute` failed"),
        ("driver.gpus[0].attributes[75] = 5", "is sm_50, but Treadle needs sm_70 or later"),
    ],
)
def test_with_a_driver_that_will_not_do(driver, change, message):
    assert message in output_of(f"import emulation; driver = emulation.install(); {change}{_TRY}")


def test_after_a_crash_the_process_lives(driver):
    script = """
import emulation; emulation.install()
import numpy, treadle as wp
host = numpy.zeros(4)
wp.array(dtype=float, shape=4, ptr=host.ctypes.data, device="cuda:0")[::2].fill_(1.0)
"""
    output = output_of(f"{script}\ntry: wp.synchronize()\nexcept RuntimeError as error: print(error){_TRY}")
    assert output.count("CUDA_ERROR_ILLEGAL_ADDRESS (700). A kernel has crashed") == 2 and "[1.0]" in output


_ON_THE_DOUBLE = "import emulation; driver = emulation.install()\n"
_DEFAULTS = """
import os, pytest, treadle as wp
from treadle.runtime.devices import device

def default(variable="", alias=False):
    os.environ["TREADLE_DEVICE"] = variable
    device._Chosen.device, device._Preferred.takes_gpu = device._Preferred(), False
    alias and wp.alias()
    wp.array(dtype=float)
    return wp.zeros(1).device if driver.is_started else (driver.is_started, wp.zeros(1).device)

wp.alias()
with wp.ScopedDevice("cpu"):
    wp.zeros(1)
assert default() == default("cpu", alias=True) == (False, "cpu") and not driver.is_started
driver.is_hidden = True
assert default(alias=True) == (False, "cpu")
driver.is_hidden = False
assert default("cuda") == (False, "cuda:0") and default("cuda:1", alias=True) == "cuda:1"
for name in ("gpu", "cuda:2"):
    with pytest.raises(RuntimeError, match=f"`TREADLE_DEVICE` is '{name}', but there is no device"):
        default(name)
assert default() == "cpu" and default(alias=True) == wp.get_preferred_device() == "cuda:0"

import taichi as ti
ti.init(arch=ti.cpu)
x, total = ti.field(float, 3, needs_grad=True), ti.field(float, (), needs_grad=True)

@ti.kernel
def squares():
    for i in x:
        total[None] += x[i] ** 2

driver.calls.clear()
x.fill(2.0)
with ti.ad.Tape(total):
    squares()
assert x.grad.to_numpy().tolist() == [4] * 3 and not driver.calls["cuLaunchKernel"]
wp.set_device("cpu"), wp.alias()
print(wp.get_device())
"""


def test_the_default_device(driver):
    assert output_of(_ON_THE_DOUBLE + _DEFAULTS) == "cpu\n"


def test_an_alias_does_not_import_the_bindings_without_a_driver():
    script = "import sys, treadle as wp; wp.alias(); print(wp.zeros(1).device, 'cuda' in sys.modules)"
    output = output_of(f"{script}; print(wp.is_cuda_available())")
    assert output == "cpu False\nFalse\n" or output.endswith("True\n")


def test_the_output_and_the_error_of_the_last_kernels_are_not_lost(driver):
    script = """
import atexit, os, treadle as wp
atexit.register(print, "cleaned up")
wp.alias()

@wp.kernel
def greet():
    print(4321)

@wp.kernel
def overrun(x: wp.array[float]):
    x[wp.tid()] = 1.0

wp.copy(wp.zeros(2, device="cpu", pinned=True), wp.ones(2))
if not os.fork():
    driver.gpus[0].crash = 3  # So NVIDIA's driver answers a forked child.
    wp.synchronize()
    os._exit((wp.ones(2, device="cpu") * 2.0).list() != [2, 2])
assert os.wait()[1] == 0

wp.launch(greet, 1)
assert driver.calls["cuLaunchKernel"] == 1
wp.launch(overrun, 3, [wp.zeros(2)])
"""
    done = run(_ON_THE_DOUBLE + script)
    assert sorted(done.stdout.splitlines()) == ["4321", "cleaned up"] and done.returncode == 1
    assert "IndexError" in done.stderr and "overrun" in done.stderr
