"""Which growth `allow` accepts."""

import fnmatch
from collections.abc import Iterable

# What these keep while they repeat a test is not the user's growth.
_TEST_TOOLS = ("hypothesis", "_pytest", "pluggy", "coverage", "xdist")


def pattern_for(name: str, patterns: Iterable[str]) -> str | None:
    """A holder as it is printed matches too, though its brackets mean more to fnmatch."""
    return next((p for p in patterns if p == name or fnmatch.fnmatchcase(name, p)), None)


def is_a_test_tools(name: str) -> bool:
    return name.partition(".")[0] in _TEST_TOOLS and "." in name
