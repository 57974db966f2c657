"""Which growth `allow` accepts."""

import fnmatch
import re
from collections.abc import Iterable

# A subscript as a holder's name has it. To fnmatch it would be a choice of characters.
_SUBSCRIPT = re.compile(r"""\[(?=(?:\.\.\.|#|\d|'[^']*'|"[^"]*")\])""")


def pattern_for(name: str, patterns: Iterable[str]) -> str | None:
    """Returns the first pattern that is the name itself, or that matches it as fnmatch's do."""
    return next(
        (p for p in patterns if p == name or fnmatch.fnmatchcase(name, _SUBSCRIPT.sub("[[]", p))),
        None,
    )
