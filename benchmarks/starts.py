"""Seconds from the import to the first result of a program with many kernels, with an empty cache and a warm one."""

import argparse
import importlib.util
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HEADING = """import sys, time
import numpy
start = time.perf_counter()
import {engine} as wp
wp.config.quiet = True

@wp.func
def spring(a: wp.vec3, b: wp.vec3, length: float):
    return wp.normalize(b - a) * (wp.length(b - a) - length)
"""
ENDING = """
arrays = [wp.array(numpy.random.rand(256, 3), wp.vec3, requires_grad=True) for _ in range(len(kernels) + 1)]

def step():
    for kernel, x, y in zip(kernels, arrays, arrays[1:]):
        wp.launch(kernel, 256, [x, y])

if sys.argv[1] == "launches":
    step()
elif sys.argv[1] == "graph":
    with wp.ScopedCapture() as capture:
        step()
    wp.capture_launch(capture.graph)
else:
    with wp.Tape() as tape:
        step()
    tape.backward(grads={arrays[-1]: wp.ones_like(arrays[-1])})
print(time.perf_counter() - start)
"""


def kernel(number):
    pick = random.Random(number).randrange
    lines = [f"@wp.kernel\ndef kernel{number}(x: wp.array[wp.vec3], y: wp.array[wp.vec3]):", "i = wp.tid()", "p = x[i]"]
    for _ in range(3):
        lines.append(f"q = x[(i + {pick(1, 256)}) % 256]")
        lines.append(f"if p[{pick(3)}] > 0.{pick(100)}:")
        lines.append(f"    p += 0.01 * wp.cross(q, spring(p, q, 0.{pick(100)}))")
    return "\n    ".join([*lines, "y[i] = p"]) + "\n"


def program(engine, count):
    listed = f"kernels = [{', '.join(f'kernel{number}' for number in range(count))}]"
    return "\n".join([HEADING.format(engine=engine), *map(kernel, range(count)), listed, ENDING])


def starts(engine, use, count):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text(program(engine, count))
        environment = os.environ | dict.fromkeys(["TREADLE_CACHE_PATH", "WARP_CACHE_PATH"], folder)
        command = [sys.executable, path, use]
        runs = [subprocess.run(command, env=environment, capture_output=True, check=True) for _ in range(3)]
    cold, *warm = (float(run.stdout.split()[-1]) for run in runs)
    return cold, min(warm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=40)
    parser.add_argument("--engines", default="treadle,warp")
    options = parser.parse_args()
    engines = [engine for engine in options.engines.split(",") if importlib.util.find_spec(engine)]
    print(f"{'':10}{''.join(f'{engine} {cache}'.rjust(14) for engine in engines for cache in ('cold', 'warm'))}")
    for use in ("launches", "graph", "gradient"):
        times = [seconds for engine in engines for seconds in starts(engine, use, options.kernels)]
        print(f"{use:10}{''.join(f'{seconds:14.2f}' for seconds in times)}", flush=True)


if __name__ == "__main__":
    main()
