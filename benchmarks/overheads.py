"""What Treadle costs around its kernels, beside Warp if that is installed: imports, starts, launches and calls."""

import importlib
import importlib.util
import json
import sys
import tempfile
import time

from benchmarks.measure import best_time
from benchmarks.peers import run

STEPS = 1000


def launches(wp):
    """Microseconds for each of a chain of launches on 100 threads."""

    @wp.kernel
    def drift(x: wp.array[float], v: wp.array[float], dt: float, moved: wp.array[float]):
        i = wp.tid()
        moved[i] = x[i] + v[i] * dt

    @wp.kernel
    def swing(x: wp.array[float], v: wp.array[float], dt: float, moved: wp.array[float]):
        i = wp.tid()
        moved[i] = x[i] + v[i] * x[i] * dt  # Its adjoint needs `x`.

    v, *x = (wp.ones(100, dtype=float, requires_grad=True, device="cpu") for _ in range(STEPS + 2))

    def simulate():
        for t in range(STEPS):
            wp.launch(drift, 100, [x[t], v, 0.1], [x[t + 1]], device="cpu")

    def record():
        with wp.Tape() as tape:
            simulate()
        return tape

    def differentiate(states):
        with wp.Tape() as tape:
            for t in range(STEPS):
                wp.launch(swing, 100, [states[t], v, 0.001], [states[t + 1]], device="cpu")
        tape.backward()

    simulate()
    with wp.ScopedCapture(device="cpu") as capture:
        simulate()
    calls = {"launch": simulate, "launch on a tape": record, "launch and its adjoint": lambda: record().backward()}
    calls["launch in a graph"] = lambda: wp.capture_launch(capture.graph)
    q, p = wp.quat(0.0, 0.6, 0.0, 0.8), wp.vec3(1.0, 2.0, 3.0)
    calls["quat_rotate from Python"] = lambda: [wp.quat_rotate(q, p) for _ in range(STEPS)]
    times = {name: best_time(call) for name, call in calls.items()}
    # These two take turns, so that their ratio does not follow the load of the machine.
    steps = [lambda: differentiate(x), lambda: differentiate(x[:2] * STEPS)]
    rounds = [[best_time(step, 0) for step in steps] for _ in range(10)]
    times["step that overwrites nothing"], times["step on two buffers"] = map(min, zip(*rounds))
    return {f"{name}, us": seconds * 1e6 / STEPS for name, seconds in times.items()}


def measure(engine):
    start = time.perf_counter()
    wp = importlib.import_module(engine)
    return {"import after NumPy, ms": 1e3 * (time.perf_counter() - start), **launches(wp)}


def starts(engine):
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (run("measure", engine, "softbody", cache=cache)["first"] for _ in range(2))
    return {"first gradient, empty cache, s": cold, "first gradient, warm cache, s": warm}


def main():
    engines = [engine for engine in ("treadle", "warp") if importlib.util.find_spec(engine)]
    columns = [run("overheads", engine) | starts(engine) for engine in engines]
    print(f"{'':34}{''.join(f'{engine:>10}' for engine in engines)}")
    for name in columns[0]:
        print(f"{name:34}{''.join(f'{column[name]:10.2f}' for column in columns)}")
    ratios = (column["step on two buffers, us"] / column["step that overwrites nothing, us"] for column in columns)
    print(f"{'two buffers over no overwrites':34}{''.join(f'{ratio:10.2f}' for ratio in ratios)}")
    print(f"\n{'Two threads over one':24}{'forward':>9}{'gradient':>10}")
    for name in ("arm", "splats", "volume"):
        one, two = (run("measure", "treadle", name, 4, TREADLE_NUM_THREADS=count) for count in "12")
        print(f"{name:24}{one['forward'] / two['forward']:9.2f}{one['gradient'] / two['gradient']:10.2f}")


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
