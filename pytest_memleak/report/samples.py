"""Renders samples.csv, which has one row for each sample."""

import csv
import functools
import io
from collections.abc import Iterable

from .. import result
from ..result import Result


def render(tests: Iterable[Result]) -> str:
    out = io.StringIO()
    writer, inert = csv.writer(out), functools.cache(_inert)
    writer.writerow(result.SAMPLE_COLUMNS)
    for test, rank, name, unit, step, value in result.samples(tests):
        writer.writerow((inert(test), rank, inert(name), inert(unit), step, value))
    return out.getvalue()


def _inert(cell: str) -> str:
    """Quotes a cell that starts like a formula, which a spreadsheet would run."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if formula else cell
