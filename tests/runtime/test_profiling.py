import os
import subprocess
import sys
from pathlib import Path

import pytest

import treadle as wp

pytestmark = pytest.mark.cpu_only("launches on a GPU are not timed")


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]


def differentiate_twice():
    x, y, z = (wp.ones(10, requires_grad=True) for _ in range(3))
    with wp.Tape() as tape:
        wp.launch(square, 10, [x], [y])
        wp.launch(square, 10, [y], [z])
    tape.backward()


def test_each_launch_is_listed_in_order_and_timings_nest():
    wp.timing_begin(wp.TIMING_KERNEL)
    with wp.ScopedCapture() as capture:
        differentiate_twice()
    wp.timing_begin()
    assert wp.timing_end() == []
    wp.capture_launch(capture.graph)
    results = [result for result in wp.timing_end() if "square" in result.name]
    assert [result.name for result in results] == ["forward kernel square"] * 2 + ["backward kernel square"] * 2
    assert all(result.elapsed >= 0 and result.device.is_cpu for result in results)
    with pytest.raises(RuntimeError, match="without `timing_begin`"):
        wp.timing_end()


def test_a_timer_prints_a_table(capsys):
    with wp.ScopedTimer("both", cuda_filter=wp.TIMING_KERNEL) as timer:
        differentiate_twice()
    heading, row, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert heading[:3] == ["kernel", "launches", "forward"] and total[:2] == ["both", "took"]
    assert (row[0], row[1], row[3], row[5]) == ("square", "2", "2", "100%")
    assert len(timer.timing_results) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="perf is Linux's")
def test_perf_is_told_the_names_of_kernels():
    script = f"import runpy; runpy.run_path({__file__!r})['differentiate_twice']()"
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", script], env=os.environ | {"TREADLE_PERF": "1"}
    ) as run:
        assert run.wait() == 0
    names = Path(f"/tmp/perf-{run.pid}.map")
    entries = [line.split(" ", 2) for line in names.read_text().splitlines()]
    names.unlink()
    assert [name for _, _, name in entries] == ["forward kernel square", "backward kernel square"]
    assert all(int(address, 16) > 0 and 0 < int(size, 16) < 1 << 16 for address, size, _ in entries)
