"""Treadle beside whichever of Warp, Taichi and JAX are installed, each in a process of its own with an empty cache.

`first` is the seconds from importing the engine to the first gradient. `forward` and `gradient` are the best of at
least five calls. `peak` is the forward pass's share of the machine's multiply-adds or memory bandwidth, whichever is
greater; work that stays in the caches can pass 100%. Use an idle machine.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.workloads import NAMES

PEERS = ("warp", "taichi", "jax")
TIMES = ("first", "forward", "gradient")


def run(module, *arguments, cache=None, **settings):
    """Return what a module prints last, or None if it fails."""
    with tempfile.TemporaryDirectory() as empty:
        settings |= dict.fromkeys(["TREADLE_CACHE_PATH", "WARP_CACHE_PATH"], cache or empty)
        settings["TI_SKIP_VERSION_CHECK"] = "ON"
        command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        print(f"{' '.join(command[2:])} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
        return None
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])


def agree(a, b):
    distance = np.linalg.norm(np.subtract(a["projections"], b["projections"])) / np.linalg.norm(b["projections"])
    return distance < 2e-3 and abs(a["loss"] / b["loss"] - 1) < 1e-4


def row(workload, engine, figures, peaks, reference):
    share, kind = max((figures[kind] / figures["forward"] / peaks[kind], kind) for kind in peaks)
    times = f"{figures['first']:9.2f}{1e3 * figures['forward']:12.2f}{1e3 * figures['gradient']:13.2f}"
    verdict = "" if agree(figures, reference) else "  DIFFERS"
    return f"{workload:10}{engine:16}{times}{figures['memory']:6.0f}{share:7.0%} {kind}{verdict}"


def speedups(results, engine, rivals):
    """For each kind of time and each workload, the fastest rival's over the engine's."""
    shared = {name: each for name, each in results.items() if engine in each and each.keys() & rivals}
    return {
        kind: {
            name: min(each[r][kind] for r in each.keys() & rivals) / each[engine][kind] for name, each in shared.items()
        }
        for kind in TIMES
    }


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    titles = "Time to the first gradient", "Forward pass", "Gradient"
    for axes, kind, title in zip(figure.subplots(1, 3, sharey=True), TIMES, titles):
        for place, peer in enumerate(PEERS):
            ratios = speedups(results, "treadle", {peer})[kind]
            rows = [list(results).index(name) + 0.27 * (place - 1) for name in ratios]
            axes.barh(
                rows, np.subtract([*ratios.values()], 1), 0.25, 1, label=peer.upper() if place == 2 else peer.title()
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", xlabel="their time / Treadle's", ylim=(len(results) - 0.4, -0.6))
        axes.set_yticks(range(len(results)), results)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installed = [engine for engine in ENGINES if importlib.util.find_spec(engine.partition(".")[0])]
    parser.add_argument("--engines", nargs="+", choices=installed, default=installed)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--scale", type=float, default=1.0, help="the work grows in proportion")
    parser.add_argument("--device", default="cpu", help="such as cuda:0")
    parser.add_argument("--chart", type=Path, help="a picture to write")
    options = parser.parse_args(arguments)
    if (peaks := run("machine", options.device)) is None:
        return 1
    print(f"Measured peaks: {peaks['flops'] / 1e9:.0f} GFLOP/s in float32, {peaks['bytes'] / 1e9:.0f} GB/s")
    print(f"{'workload':10}{'engine':16}{'first s':>9}{'forward ms':>12}{'gradient ms':>13}{'MB':>6}{'peak':>7}")
    results, is_sound = {name: {} for name in options.only}, True
    for name, measured in results.items():
        for engine in options.engines:
            if figures := run("measure", engine, name, options.scale, options.device):
                measured[engine] = figures
                print(row(name, engine, figures, peaks, reference := next(iter(measured.values()))), flush=True)
            is_sound &= agree(figures, reference) if figures else engine in PEERS
    print(f"\n{'Speed-up, geometric mean':40}{'first':>7}{'forward':>9}{'gradient':>10}")
    pairs = [("treadle", {peer}, peer) for peer in PEERS] + [("treadle", set(PEERS), "the fastest of them")]
    for engine, rivals, label in [*pairs, ("treadle.taichi", {"taichi"}, "taichi")]:
        if all((ratios := speedups(results, engine, rivals)).values()):
            first, forward, gradient = (geometric_mean(ratios[kind].values()) for kind in TIMES)
            print(f"{engine + ' over ' + label:40}{first:7.1f}{forward:9.1f}{gradient:10.1f}")
    if options.chart:
        draw(results, options.chart)
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
