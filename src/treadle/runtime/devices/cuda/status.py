"""How a check that fails on a GPU, while Python has gone on, becomes an error."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from weakref import WeakValueDictionary

import numpy as np

from treadle.backends.cuda.interface import KNOWN_FINGERPRINTS, REPORTS_SIZE, STATUS_SIZE, Outcome, Report
from treadle.runtime.devices.cuda.driver import Context
from treadle.runtime.devices.device import LEGACY_STREAM

_MOST_EXPECTED = 4096

Reporter = Callable[[Outcome, Report], None]
Reporters = Mapping[int, Reporter]
"""By the number of a launch, what raises its failure, or acts on any other outcome."""


def read_reports(memory: bytes) -> dict[Outcome, Report]:
    reports = map(Report._make, struct.iter_unpack(f"{len(Report._fields)}q", memory))
    return {outcome: report for outcome, report in zip(Outcome, reports) if report.launch}


def _report_unknown(outcome: Outcome, report: Report) -> None:
    if outcome is Outcome.STOPPED:
        raise RuntimeError("a kernel failed in a CUDA graph of another library's, which has since been destroyed")


class Status:
    """The first failure since the last was raised. It lies in host memory, so asking for it makes no call."""

    def __init__(self, driver: Context) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._reports = driver.pinned_zeros(REPORTS_SIZE)
        self.word = int(driver.call("cuMemAlloc", STATUS_SIZE))
        self.reports = int(driver.call("cuMemHostGetDevicePointer", self._reports.ctypes.data, 0))
        self._launches = self._reports.view(np.int64)[len(Report._fields) - 1 :: len(Report._fields)]
        self._reporters: dict[int, Reporter] = {}
        self._earlier: WeakValueDictionary[int, Reporter] = WeakValueDictionary()
        """Those of launches that have finished. Another library's graph may keep some alive, and replay them."""
        self.known_fingerprints = int(driver.call("cuMemAlloc", 8 * KNOWN_FINGERPRINTS))
        """Those of launches that were free of conflicts: see `races`."""
        driver.call("cuMemsetD8Async", self.known_fingerprints, 0, 8 * KNOWN_FINGERPRINTS, LEGACY_STREAM)
        self._reset()

    def expect(self, reporters: Reporters) -> None:
        """Note the launches that come next, having raised the failure of any earlier one."""
        if len(self._reporters) > _MOST_EXPECTED and not self._driver.captures.is_under_way():
            self._driver.synchronize()
            self.check()
            self._earlier.update(self._reporters)
            self._reporters = {}
        self.check()
        self._reporters.update(reporters)

    def check(self, latest: Reporters = MappingProxyType({})) -> None:
        """Raise any failure. The `latest` reporters stand in for those that were expected."""
        if not any(self._launches.tolist()):
            return
        with self._lock:
            if self._driver.captures.is_under_way():  # To clear the reports takes a wait, so they will come again.
                reports = read_reports(self._reports.tobytes())
            else:
                self._driver.synchronize()
                reports = read_reports(self._reports.tobytes())
                self._reset()
        reporters = {**self._earlier, **self._reporters, **latest}
        for outcome, report in reports.items():
            reporters.get(report.launch, _report_unknown)(outcome, report)

    def _reset(self) -> None:
        self._reports[...] = 0
        self._driver.call("cuMemsetD8Async", self.word, 0, STATUS_SIZE, LEGACY_STREAM)
        self._driver.synchronize()
