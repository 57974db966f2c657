"""The standard library as it was before any test could patch it.

Tests mock `open`, `time`, `json` and `subprocess`, and pyfakefs and freezegun replace such names in
every module that they find. Code that runs while a test's fixtures are alive takes its modules
from here. They are plain copies of the namespaces, which neither a patch nor those searches reach.
"""

from __future__ import annotations

import io
import json
import os
import subprocess
import tempfile
import time
from types import SimpleNamespace
from typing import TYPE_CHECKING

__all__ = ["io", "json", "os", "read_bytes", "subprocess", "temporary_folder", "time"]

if not TYPE_CHECKING:
    io, json, os, subprocess, time = (
        SimpleNamespace(**vars(module)) for module in (io, json, os, subprocess, time)
    )


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Reads a file in half the system calls of a file object. They are most of a sample."""
    descriptor, data = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), b""
    try:
        while part := os.read(descriptor, max(len(data), 4096)):
            data += part
        return data
    finally:
        os.close(descriptor)


def temporary_folder() -> str:
    """Returns the temporary folder, and lets `tempfile` still see a TMPDIR that is set later."""
    remembered = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    finally:
        tempfile.tempdir = remembered
