"""Timing a block of Python."""

from __future__ import annotations

import builtins
import threading
import time
from collections.abc import MutableMapping
from typing import Any

from treadle.runtime.api import devices
from treadle.runtime.api.tape import open_tape
from treadle.runtime.devices.cpu.profiling import TimingResult, timing_begin, timing_end, timing_print


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


class ScopedTimer:
    """Measures a `with` block as `elapsed`, in milliseconds, and prints that followed by `extra_msg`.

    Each time is also appended to the list `dict[name]`. `detailed` prints a Python profile too. Unless `skip_tape`
    is set, the block is a scope of the open tape. `synchronize` waits for GPUs at both ends. A `cuda_filter` such as
    `TIMING_ALL` keeps each launch's time in `timing_results`, and prints them by `report_func` or as a table.
    """

    enabled = True
    """Set this to false to turn off every timer."""

    def __init__(
        self,
        name: str,
        active: bool = True,
        print: bool = True,
        detailed: bool = False,
        dict: MutableMapping[str, list[float]] | None = None,
        use_nvtx: bool = False,
        color: int | str = "rapids",
        synchronize: bool = False,
        cuda_filter: int = 0,
        report_func: Any = None,
        skip_tape: bool = False,
    ) -> None:
        self.name = name
        self.active = active and self.enabled
        self.print = print
        self.detailed = detailed
        self.dict = dict
        self.skip_tape = skip_tape
        self.synchronize = synchronize
        self.cuda_filter = cuda_filter
        self.report_func = report_func or timing_print
        self.elapsed = 0.0
        self.extra_msg = ""
        self.timing_results: list[TimingResult] = []
        if dict is not None:
            dict.setdefault(name, [])

    def __enter__(self) -> ScopedTimer:
        self._tape = None if self.skip_tape else open_tape()
        if self._tape is not None:
            self._tape.record_scope_begin(self.name)
        if self.active:
            if self.synchronize:
                devices.synchronize()
            _nesting.depth += self.print
            if self.detailed:
                import cProfile

                self._profile = cProfile.Profile()
                self._profile.enable()
            if self.cuda_filter:
                timing_begin(self.cuda_filter)
            self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._tape is not None and self._tape.scopes:
            self._tape.record_scope_end()
        if not self.active:
            return
        if self.synchronize:
            devices.synchronize()
        self.elapsed = 1000 * (time.perf_counter() - self._start)
        if self.cuda_filter:
            self.timing_results = timing_end()
        _nesting.depth -= self.print
        if self.detailed:
            self._profile.disable()
            self._profile.print_stats("tottime")
        if self.dict is not None:
            self.dict.setdefault(self.name, []).append(self.elapsed)
        if self.print:
            if self.timing_results:
                self.report_func(self.timing_results, indent="    " * _nesting.depth)
            builtins.print(f"{'    ' * _nesting.depth}{self.name} took {self.elapsed:.2f} ms {self.extra_msg}".rstrip())
