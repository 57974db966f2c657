"""Says what a user can do about memory that is kept inside a library's call.

We cannot know whether a release has a fix, or whether the library means to keep the memory, so no
sentence here claims either.
"""

import platform

from ...support import text
from ..causes import Call, Cause


def whose(call: Call) -> str:
    """Returns a sentence without its full stop that names the call and its package."""
    package = f"{call.package} {call.version}"
    if not call.name:
        return f"The line calls {package} several times, and it could not be told which call it is"
    compiled = f", the compiled function {call.function}()" if _is_news(call) else ""
    return f"The call is `{call.name}`{f' of {package}' if call.package else ''}{compiled}"


def for_a_library(cause: Cause) -> str | None:
    """Returns None where the cause's own advice is the better one."""
    call = cause.call
    if not (call and cause.kept_by_a_library()):
        return None
    if call.long_lived and call.long_lived.frees:
        owner = call.long_lived
        return (
            f"The memory belongs to `{owner.variable}`: in a copy of the process, deleting it "
            f"freed {text.size(owner.frees or 0)}. Make a new {owner.type_name} for each step, or "
            "now and then."
        )
    if not call.package:
        return None
    first = cause.first_remedy()
    begins = f"{first} If that does not help, try" if first else "Try"
    return (
        f"{begins} a newer release of {call.package}, or pin an older one that passes. "
        "If none does, report it to that project with these lines:"
    )


def bug_report(cause: Cause) -> tuple[str, ...]:
    """Returns lines to paste into a library's tracker. They have nothing of the user's code."""
    call, kept = cause.call, cause.kept_by_a_library()
    if not (call and call.package and kept) or (call.long_lived and call.long_lived.frees):
        return ()
    python = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    lines = [f"Version: {call.package} {call.version}, {python}"]
    if call.name:
        lines.append(f"Call: {call.name}{f', in {call.function}()' if _is_news(call) else ''}")
    lines.append(f"Kept: {kept}")
    if cause.rate and call.times:
        lines.append(f"Growth: about {text.size(cause.rate / call.times)} a call")
    return tuple(lines)


def _is_news(call: Call) -> bool:
    return bool(call.function) and call.function != (call.name or "").rpartition(".")[2]
