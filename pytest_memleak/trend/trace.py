"""The samples of one run, in memory that does not grow with it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .fit import Array

CAPACITY = 2048
HOST_SIGNALS = (
    *("heap", "tensors", "objects", "shared", "pinned", "children", "ram_files"),
    *("resident", "children_resident", "address", "mapped", "free_heap"),
    *("descriptors", "threads", "processes"),
)
# These add up to the live bytes of the host.
LIVE_PARTS = HOST_SIGNALS[:7]
HANDLES = HOST_SIGNALS[-3:]


def _column() -> Array:
    return np.full(CAPACITY, np.nan)  # written to, so that its pages are resident from the start


class Trace:
    def __init__(self) -> None:
        self._steps = _column()
        self._columns = {name: _column() for name in HOST_SIGNALS}
        self._length = 0

    def add(self, step: int, sample: Mapping[str, float]) -> None:
        if self._length == CAPACITY:
            self._halve()
        self._steps[self._length] = step
        for name, value in sample.items():
            if name not in self._columns:
                self._columns[name] = _column()
            self._columns[name][self._length] = value
        self._length += 1

    def series(self, since: int = 0) -> tuple[Array, dict[str, Array]]:
        """Steps from `since` on, and each signal that was read, the derived ones included."""
        rows = slice(int(np.searchsorted(self._steps[: self._length], since)), self._length)
        series = {}
        for name, column in self._columns.items():
            values = column[rows]
            missing = np.isnan(values)
            lost = name.startswith("cuda") and missing[-1:].any()  # NVML failed midway
            if not missing.all() and not lost:
                series[name] = np.nan_to_num(values) if missing.any() else values
        if series:
            series["live"] = np.sum([series[p] for p in LIVE_PARTS if p in series], axis=0)
        for device in cuda_devices(series):
            _derive_cuda(series, device)
        return self._steps[rows], series

    def _halve(self) -> None:
        for column in (self._steps, *self._columns.values()):
            column[: CAPACITY // 2] = column[::2].copy()
            column[CAPACITY // 2 :] = np.nan
        self._length = CAPACITY // 2


def cuda_devices(names: Mapping[str, object]) -> list[str]:
    return sorted({name.split()[0] for name in names if name.startswith("cuda")})


def _derive_cuda(series: dict[str, Array], device: str) -> None:
    allocated, driver = series.get(f"{device} allocated"), series.get(f"{device} driver")
    if allocated is not None and driver is not None:
        outside = series[f"{device} outside"] = driver - series[f"{device} reserved"]
        series[f"{device} live"] = allocated + outside
    elif (only := driver if allocated is None else allocated) is not None:
        series[f"{device} live"] = only
