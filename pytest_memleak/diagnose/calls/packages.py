"""Finds the installed distribution that a file belongs to."""

import csv
import importlib.metadata
from pathlib import Path

from ...support.debug import suppressed
from ...tracing import ownership


def distribution_of(file: str) -> tuple[str, str] | None:
    """Returns its name and version. Several may share a package, as they do `google`."""
    if not (installed := ownership.installed_package(file)):
        return None
    folder, _ = installed
    relative = Path(file.removeprefix(folder)).as_posix()
    for distribution in importlib.metadata.distributions(path=[folder]):
        with suppressed(OSError, ValueError, KeyError):
            record = distribution.read_text("RECORD") or ""
            if relative in record and [relative] in (
                r[:1] for r in csv.reader(record.splitlines())
            ):
                return distribution.metadata["Name"], distribution.version
    return None
