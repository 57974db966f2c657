"""How numbers and traces are written for people."""

import signal
from bisect import bisect_right
from collections.abc import Sequence

BLOCKS = "▁▂▃▄▅▆▇█"


def encodable(words: str, encoding: str | None) -> str:
    """Fit for a stream. Sparklines that it cannot draw are drawn in ASCII."""
    encoding = encoding or "ascii"
    if len(BLOCKS.encode(encoding, "ignore").decode(encoding)) < len(BLOCKS):
        words = words.translate(str.maketrans(BLOCKS, "_.-:=+*#"))
    return words.encode(encoding, "backslashreplace").decode(encoding)


def number(value: float) -> str:
    """About three significant digits, and never an exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    text = f"{value:.{1 if abs(value) >= 9.995 else 2 if abs(value) >= 0.1 else 3}f}"
    text = text.rstrip("0").rstrip(".")
    return "0" if text == "-0" else text


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if abs(count) >= scale * 0.9995:
            return f"{number(count / scale)} {unit}"
    return f"{count:.0f} bytes"


def rate(bytes_a_step: float) -> str:
    return f"{number(bytes_a_step / 1000)} MB per 1,000 steps"


def about(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def duration(seconds: float) -> str:
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, scale = next((pair for pair in units if seconds >= 2 * pair[1]), ("second", 1))
    return plural(max(round(float(f"{seconds / scale:.2g}")), 1), unit)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rank_list(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 8:
        return f"ranks {', '.join(map(str, ranks[:8]))} and {len(ranks) - 8:,} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def sparkline(steps: Sequence[int], values: Sequence[float], least_range: float = 1.0) -> str:
    """Eight evenly spaced values. A range under `least_range` is not stretched to full height."""
    if not steps:
        return ""
    first, span = steps[0], steps[-1] - steps[0]
    points = [values[bisect_right(steps, first + span * (i + 1) / 8) - 1] for i in range(8)]
    low = min(points)
    height = max(max(points) - low, least_range, 1.0)
    return "".join(BLOCKS[round(7 * (point - low) / height)] for point in points)


def printable(words: str) -> str:
    """Users' text on one line, so that it can start neither a CI command nor a terminal's."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)


def exception(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error!s:.300}")


def ending(code: int) -> str:
    """Of a process. A negative code is a signal's."""
    names = {int(known): known.name for known in signal.Signals}
    if code < 0:
        return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"
    by_a_shell = f", which a shell gives for {names[code - 128]}" if code - 128 in names else ""
    return f"exited with code {code}{by_a_shell}"


def step_sentence(step_is: str) -> str:
    return f"A step is {step_is}."
