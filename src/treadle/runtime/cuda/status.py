"""How a check that fails on a GPU, while Python has gone on, becomes an error."""

from __future__ import annotations

import struct
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.backends.cuda.interface import REPORT_SIZE, Outcome, Report
from treadle.runtime.cuda.memory import Block, pinned_zeros

if TYPE_CHECKING:
    from treadle.runtime.cuda.device import CudaDevice

FLAGS_SIZE, REPORTS_SIZE = 16, len(Outcome) * REPORT_SIZE
_MOST_EXPECTED = 4096


def read_reports(memory: bytes) -> dict[Outcome, Report]:
    reports = map(Report._make, struct.iter_unpack(f"{len(Report._fields)}q", memory))
    return {outcome: report for outcome, report in zip(Outcome, reports) if report.launch}


class Status:
    """The first failure since the last was raised. It lies in host memory, so asking for it makes no call."""

    def __init__(self, device: CudaDevice) -> None:
        self.device, self._lock = device, threading.RLock()
        self._flags, self._reports = Block(device, FLAGS_SIZE), pinned_zeros(device, REPORTS_SIZE)
        self.flags = self._flags.address
        self.reports = int(device.driver.call("cuMemHostGetDevicePointer", self._reports.ctypes.data, 0))
        self._launches = self._reports.view(np.int64)[len(Report._fields) - 1 :: len(Report._fields)]
        self._plans: dict[int, Any] = {}
        self._reset()

    def expect(self, plans: Sequence[Any]) -> None:
        """Note the plans of the launches that come next, having raised the failure of any earlier one."""
        if len(self._plans) > _MOST_EXPECTED:
            self.device.synchronize()
            self._plans = {}
        self.check()
        for plan in plans:
            self._plans[plan.number] = plan.general

    def check(self, launch: int = 0) -> Report | None:
        """Raise any failure but that of `launch`, which is returned."""
        if not any(self._launches.tolist()):
            return None
        with self._lock:
            self.device.driver.synchronize()
            reports = read_reports(self._reports.tobytes())
            self._reset()
        report = next(iter(reports.values()), None)
        if report and report.launch != launch:
            return self._plans[report.launch].fail_late(report)  # type: ignore[no-any-return]
        return report

    def _reset(self) -> None:
        self._reports[...] = 0
        self.device.driver.call("cuMemsetD8Async", self.flags, 0, FLAGS_SIZE, self.device.stream.cuda_stream)
        self.device.driver.synchronize()
