"""Writes numbers, traces and users' text for people to read."""

import signal
from bisect import bisect_right
from collections.abc import Sequence

BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-:=+*#"
_SPARKLINE_WIDTH = 8
# The decimals of a number from each size on. The sizes are those that round up to 100 and 10.
_DECIMALS = ((99.95, 0), (9.995, 1), (0.1, 2))
_MOST_DECIMALS = 3
_MOST_RANKS_LISTED = 8
_COMMIT_DIGITS = 12
# A shell reports a command that a signal killed with the signal's number plus this.
SHELL_SIGNAL_BASE = 128


def encodable(words: str, encoding: str | None) -> str:
    """Makes text fit for a stream. Sparklines that it cannot draw are drawn in ASCII."""
    encoding = encoding or "ascii"
    if len(BLOCKS.encode(encoding, "ignore").decode(encoding)) < len(BLOCKS):
        words = words.translate(str.maketrans(BLOCKS, _ASCII_BLOCKS))
    return words.encode(encoding, "backslashreplace").decode(encoding)


def number(value: float) -> str:
    """Writes about three significant digits, and never an exponent."""
    decimals = next((count for least, count in _DECIMALS if abs(value) >= least), _MOST_DECIMALS)
    if not decimals:
        return f"{value:,.0f}"
    text = f"{value:.{decimals}f}".rstrip("0").rstrip(".")
    return "0" if text == "-0" else text


def size(count: float) -> str:
    """Writes bytes in the largest unit of which they round to at least one."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if abs(count) >= scale * 0.9995:
            return f"{number(count / scale)} {unit}"
    return f"{count:.0f} bytes"


def rate(bytes_a_step: float) -> str:
    return f"{number(bytes_a_step / 1000)} MB per 1,000 steps"


def about(count: float) -> str:
    """Writes an estimate with two significant digits."""
    return f"{float(f'{count:.2g}'):,.0f}"


def duration(seconds: float) -> str:
    """Writes an estimated time in the largest unit of which it has at least two."""
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, scale = next((pair for pair in units if seconds >= 2 * pair[1]), ("second", 1))
    return plural(max(round(float(f"{seconds / scale:.2g}")), 1), unit)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capitalized(words: str) -> str:
    """Begins a sentence. Unlike `str.capitalize`, it leaves a file's name as it is."""
    return words[:1].upper() + words[1:]


def rank_list(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    listed, more = ranks[:_MOST_RANKS_LISTED], len(ranks) - _MOST_RANKS_LISTED
    if more > 0:
        return f"ranks {', '.join(map(str, listed))} and {more:,} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def sparkline(steps: Sequence[int], values: Sequence[float], least_range: float = 1.0) -> str:
    """Draws evenly spaced values. A range under `least_range` is not stretched to full height."""
    if not steps:
        return ""
    first, span = steps[0], steps[-1] - steps[0]
    at = (first + span * (column + 1) / _SPARKLINE_WIDTH for column in range(_SPARKLINE_WIDTH))
    points = [values[bisect_right(steps, step) - 1] for step in at]
    low = min(points)
    height = max(max(points) - low, least_range, 1.0)
    return "".join(BLOCKS[round((len(BLOCKS) - 1) * (point - low) / height)] for point in points)


def printable(words: str) -> str:
    """Puts users' text on one line, so that it can start neither a CI command nor a terminal's."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)


def short_commit(commit: str) -> str:
    return printable(commit[:_COMMIT_DIGITS])


def exception(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error!s:.300}")


def ending(code: int) -> str:
    """Says how a process ended. A negative code is a signal's."""
    names = {int(known): known.name for known in signal.Signals}
    if code < 0:
        return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"
    if name := names.get(code - SHELL_SIGNAL_BASE):
        return f"exited with code {code}, which a shell gives for {name}"
    return f"exited with code {code}"


def simulated(model: str | None) -> str:
    """Returns what follows a verdict or a headline that comes from a simulated GPU."""
    return f" (simulated {model})" if model else ""


def step_sentence(step_is: str) -> str:
    return f"A step is {step_is}."
