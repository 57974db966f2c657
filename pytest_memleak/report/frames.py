"""Results as pandas frames."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .. import result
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
