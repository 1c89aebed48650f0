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


def output_of(script):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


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
        ("driver.gpus[0].attributes[75] = 5", "is sm_56, but Treadle needs sm_70 or later"),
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
