"""How a check that fails on a GPU, while Python has gone on, becomes an error."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping

import numpy as np

from treadle.backends.cuda.interface import REPORT_SIZE, Outcome, Report
from treadle.runtime.devices.cuda.driver import LEGACY_STREAM, Context

FLAGS_SIZE = 16
REPORTS_SIZE = len(Outcome) * REPORT_SIZE
_MOST_EXPECTED = 4096

Reporters = Mapping[int, Callable[[Report], None]]
"""By the number of a launch, what raises its failure."""


def read_reports(memory: bytes) -> dict[Outcome, Report]:
    reports = map(Report._make, struct.iter_unpack(f"{len(Report._fields)}q", memory))
    return {outcome: report for outcome, report in zip(Outcome, reports) if report.launch}


class Status:
    """The first failure since the last was raised. It lies in host memory, so asking for it makes no call."""

    def __init__(self, driver: Context) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._reports = driver.pinned_zeros(REPORTS_SIZE)
        self.flags = int(driver.call("cuMemAlloc", FLAGS_SIZE))
        self.reports = int(driver.call("cuMemHostGetDevicePointer", self._reports.ctypes.data, 0))
        self._launches = self._reports.view(np.int64)[len(Report._fields) - 1 :: len(Report._fields)]
        self._reporters: dict[int, Callable[[Report], None]] = {}
        self._reset()

    def expect(self, reporters: Reporters) -> None:
        """Note the launches that come next, having raised the failure of any earlier one."""
        if len(self._reporters) > _MOST_EXPECTED:
            self._driver.synchronize()
            self.check()
            self._reporters = {}
        self.check()
        self._reporters.update(reporters)

    def check(self, launch: int = 0) -> Report | None:
        """Raise any failure but that of `launch`, which is returned."""
        if not any(self._launches.tolist()):
            return None
        with self._lock:
            self._driver.synchronize()
            reports = read_reports(self._reports.tobytes())
            self._reset()
        report = next(iter(reports.values()), None)
        if report and report.launch != launch:
            self._reporters[report.launch](report)
            return None
        return report

    def _reset(self) -> None:
        self._reports[...] = 0
        self._driver.call("cuMemsetD8Async", self.flags, 0, FLAGS_SIZE, LEGACY_STREAM)
        self._driver.synchronize()
