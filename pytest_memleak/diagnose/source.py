"""Find the line that feeds a holder by reading the source, where no step can be traced."""

from __future__ import annotations

import linecache
import re
import sys
import types
from typing import Any

from .case import Place
from .tracing import is_user_module, user_frames

_GROWERS = "append|appendleft|extend|insert|add|update|setdefault|put|put_nowait|write"


def line_that_feeds(holder: str, owner: Any) -> Place | None:
    """The one line of the user's that adds to this name. Of several, none is chosen."""
    names = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[[^]]*\]", "", holder))
    if not names:
        return None
    name = rf"\b{names[-1]}\b"
    feeds = re.compile(
        rf"^[^#]*{name}(?:(?:\[.*\])?(?:\.(?:{_GROWERS})\(| *\+=)|\[.*\] *=[^=]| = .*{name})"
    )
    home = owner if type(owner) is types.FunctionType else type(owner)
    return line_that_matches(feeds, home.__module__)


def line_that_matches(pattern: re.Pattern[str], module: str | None = None) -> Place | None:
    """The only match in `module`, or else in the running files, or else in all the user's."""
    near = {frame.f_code.co_filename for frame in user_frames(sys._getframe())}
    modules = [module for module in list(sys.modules.values()) if is_user_module(module)]
    home = {str(m.__file__) for m in modules if m.__name__ == module}
    for files in (home, near, {str(module.__file__) for module in modules}):
        found = [
            (file, number)
            for file in files
            for number, line in enumerate(linecache.getlines(file), 1)
            if pattern.search(line)
        ]
        if found:
            return found[0] if len(found) == 1 else None
    return None
