"""Results as pandas frames and as CSV."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..result import Result
from . import files

if TYPE_CHECKING:
    import pandas

_SAMPLE_COLUMNS = ("nodeid", "rank", "signal", "unit", "step", "value")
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
        return samples_frame(tests)
    rows = [[getattr(test, name) for name in _TEST_COLUMNS] for test in tests]
    frame = pandas.DataFrame(rows, columns=list(_TEST_COLUMNS))
    return frame.astype({name: float for name in _TEST_COLUMNS if "_mb" in name})


def samples_frame(tests: Iterable[Result]) -> pandas.DataFrame:
    import pandas

    rows = [(*labels, step, value) for labels, points in _series(tests) for step, value in points]
    return pandas.DataFrame(rows, columns=list(_SAMPLE_COLUMNS))


def samples_csv(tests: Iterable[Result]) -> str:
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(_SAMPLE_COLUMNS)
    for labels, points in _series(tests):
        cells = [_inert(label) if isinstance(label, str) else label for label in labels]
        writer.writerows((*cells, step, value) for step, value in points)
    return out.getvalue()


def _series(
    tests: Iterable[Result],
) -> Iterator[tuple[tuple[str, int, str, str], Iterable[tuple[int, int]]]]:
    for test in tests:
        for rank in test.ranks:
            for signal in rank.signals:
                labels = test.nodeid, rank.rank, signal.name, signal.unit
                yield labels, zip(signal.steps, signal.values, strict=True)


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if formula else cell
