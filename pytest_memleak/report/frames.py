"""Loads reports as pandas frames."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import result
from ..support.errors import MemleakError
from ..verdict import peaks
from . import files, history

if TYPE_CHECKING:
    import pandas

PathLike = str | os.PathLike[str]

_TEST_COLUMNS = (
    *("nodeid", "verdict", "outcome", "confirmed", "steps", "seconds"),
    *("host_mb_per_1k", "cuda_mb_per_1k", "peak_host_mb", "peak_cuda_mb", "message"),
    *("step_is", "simulated", "peak_mb", "peak_of", "peak_change_mb"),
)


def load_report(path: str | os.PathLike[str], *, samples: bool = False) -> pandas.DataFrame:
    """Returns a JSON report, or a report folder, as a frame with a row per test or per sample."""
    file = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
    tests = files.read(file).tests
    if samples:
        return result.samples_frame(tests)
    return _frame(tests)


def load_history(paths: PathLike | Iterable[PathLike]) -> pandas.DataFrame:
    """Returns many reports as one frame, oldest first, with `commit` and `created` added."""
    import pandas

    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    entries, problems = history.read(given, messages=True)
    if problems:
        raise MemleakError("\n".join(problems))
    rows = [(entry, test) for entry in entries for test in entry.tests]
    return _frame([test for _, test in rows]).assign(
        commit=pandas.Series([entry.commit for entry, _ in rows], dtype=object),
        created=pandas.to_datetime(pandas.Series([entry.created for entry, _ in rows]), utc=True),
    )


def _frame(tests: Iterable[result.Result]) -> pandas.DataFrame:
    import pandas

    rows = [[getattr(test, name) for name in _TEST_COLUMNS] for test in map(peaks.completed, tests)]
    frame = pandas.DataFrame(rows, columns=list(_TEST_COLUMNS))
    return frame.astype({name: float for name in _TEST_COLUMNS if "_mb" in name})
