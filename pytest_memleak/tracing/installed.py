"""Tell whether a file belongs to an installed package."""

import functools
import re
import sys

from ..support.debug import suppressed
from ..support.unpatched import os, read_bytes

_IN_SITE_PACKAGES = re.compile(r"(.*(?:site|dist)-packages.)([^./\\]*)")
_FIRST_NAME = re.compile(rb"^\w+(?=[./])", re.MULTILINE)


def package_of(path: str) -> tuple[str, str] | None:
    """Returns the folder that a file was installed into, with its separator, and its package.

    Any folder on `sys.path` may have packages, as after `pip install --target`.
    """
    if found := _IN_SITE_PACKAGES.match(path):
        return found[1], found[2]
    for entry in sys.path:
        folder = os.path.join(os.path.abspath(entry), "") if isinstance(entry, str) else None
        if folder and path.startswith(folder):
            package = re.split(r"[./\\]", path.removeprefix(folder))[0]
            if package in _installed_into(folder):
                return folder, package
    return None


@functools.cache
def _installed_into(folder: str) -> set[str]:
    """An installer lists the files of each distribution in its RECORD."""
    packages: set[str] = set()
    with suppressed(OSError):
        for name in (name for name in os.listdir(folder) if name.endswith(".dist-info")):
            with suppressed(OSError):
                record = read_bytes(f"{folder}{name}/RECORD")
                packages.update(map(os.fsdecode, _FIRST_NAME.findall(record)))
    return packages
