"""Results as pandas frames and as CSV."""

from __future__ import annotations

import csv
import functools
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import result
from ..result import Result
from . import files

if TYPE_CHECKING:
    import pandas

_TEST_COLUMNS = (
    *("nodeid", "verdict", "outcome", "confirmed", "steps", "seconds"),
    *("host_mb_per_1k", "cuda_mb_per_1k", "peak_host_mb", "peak_cuda_mb", "message"),
    "step_is",
)


def load_report(path: str | os.PathLike[str], *, samples: bool = False) -> pandas.DataFrame:
    """A JSON report, or a report folder, as a frame with a row per test, or per sample."""
    import pandas

    file = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
    tests = files.read(file).tests
    if samples:
        return result.samples_frame(tests)
    rows = [[getattr(test, name) for name in _TEST_COLUMNS] for test in tests]
    frame = pandas.DataFrame(rows, columns=list(_TEST_COLUMNS))
    return frame.astype({name: float for name in _TEST_COLUMNS if "_mb" in name})


def samples_csv(tests: Iterable[Result]) -> str:
    out = io.StringIO()
    writer, inert = csv.writer(out), functools.cache(_inert)
    writer.writerow(result.SAMPLE_COLUMNS)
    for test, rank, name, unit, step, value in result.samples(tests):
        writer.writerow((inert(test), rank, inert(name), inert(unit), step, value))
    return out.getvalue()


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if formula else cell
