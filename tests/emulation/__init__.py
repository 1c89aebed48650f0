"""Emulated GPUs for the tests. `install()` gives this process "cuda:0" and "cuda:1", before it asks for either.

Treadle's runtime and the real `cuda-bindings` run unchanged. A kernel's LLVM module runs on the host; its PTX does not.
"""

import ctypes
import gc
import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from emulation.conditionals import FIRST_VERSIONS
from emulation.driver import Driver
from emulation.hardware import Refusal

_UNKNOWN_ERROR = 999
_lock = threading.RLock()
_unplugged = []


def obstacle():
    """Why there can be no emulation here, if there cannot."""
    from treadle.backends.cpu.target import host

    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc" or not shutil.which("cc"):
        return "the emulated GPU needs Linux, glibc and a C compiler"
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return "the emulated GPU needs cuda-bindings"
    return None if host().has_fma and host().converts_halves else "the emulated GPU needs a CPU with FMA and F16C"


@cache
def install():
    """Return the `Driver`. Setting its `makes_ptx` has each kernel compiled to PTX too, which takes time."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("machine.c")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
        machine = ctypes.CDLL(str(library))
    driver = Driver(machine)
    driver.entries = {name.encode(): _entry(driver, name) for name in dir(Driver) if name.startswith("cu")}
    addresses = {name: ctypes.cast(entry, ctypes.c_void_p).value for name, entry in driver.entries.items()}

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
    def resolve(name, version):
        """A driver has no function of a later version than its own."""
        return addresses.get(name) if FIRST_VERSIONS.get(name, 0) <= version <= driver.version else None

    driver.resolve = resolve
    ctypes.c_void_p.in_dll(machine, "resolve").value = ctypes.cast(driver.resolve, ctypes.c_void_p).value
    _keep_sources(driver)
    return driver


@contextmanager
def plugged_in():
    """Afterwards the process seems to have no GPU, so that other tests do not depend on their order."""
    from treadle.runtime.devices.device import gpus

    driver, was_plugged_in = install(), bool(gpus)
    driver.is_hidden, gpus[:] = False, gpus or _unplugged
    try:
        yield
    finally:
        if not was_plugged_in:
            driver.is_hidden, _unplugged[:], gpus[:] = True, gpus, []


def _entry(driver, name):
    method = getattr(driver, name)

    def call(*args):
        with _lock:
            was_collecting = gc.isenabled()
            gc.disable()  # A finaliser would call the driver from within it.
            try:
                driver.calls[name] += 1
                method(*args)
                return 0
            except Refusal as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return _UNKNOWN_ERROR
            finally:
                if was_collecting:
                    gc.enable()

    return ctypes.CFUNCTYPE(ctypes.c_int, *method.__annotations__.values())(call)


def _keep_sources(driver):
    from treadle.runtime.devices.cuda import driver as calls

    compile_ptx, driver.makes_ptx = calls.ptx_for, False

    def ptx_for(text, target):
        stand_in = f".target {target.cpu} // {hashlib.sha256(text.encode()).hexdigest()}".encode()
        image = compile_ptx(text, target) if driver.makes_ptx else stand_in
        driver.sources[image] = text
        return image

    calls.ptx_for = ptx_for
