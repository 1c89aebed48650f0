"""Time one workload on one engine in this process, and print the figures as a line of JSON. It also suits a profiler.

python -m benchmarks.measure ENGINE WORKLOAD [SCALE [DEVICE]]
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import build


def best_time(call, seconds=0.5):
    times = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes():
    status = Path("/proc/self/status")
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) / 1024 if status.exists() else float("nan")


def measure(engine, name, scale="1", device="cpu"):
    workload = importlib.import_module(f"benchmarks.workloads.{name}")
    data = workload.inputs(float(scale))
    start = time.perf_counter()
    forward, gradient = build(engine, workload, data, device)
    gradient()
    figures = {"first": time.perf_counter() - start, "forward": best_time(forward), "gradient": best_time(gradient)}
    figures["memory"], slope = peak_megabytes(), gradient()
    # Random projections keep distances, so engines can be compared by these few numbers.
    projections = [float(np.random.default_rng(k).standard_normal(slope.size) @ slope) for k in range(16)]
    return figures | {"loss": forward(), "projections": projections, **workload.cost(data)._asdict()}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
