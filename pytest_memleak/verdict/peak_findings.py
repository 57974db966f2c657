"""Say which lines and modules make a step's peak, and which of them have changed."""

import collections
from collections.abc import Callable, Hashable, Sequence

from ..result import Finding, PeakPart, RankResult
from ..settings import MB
from ..support import text

_LEAST_SHARE = 0.1
_SHOWN = 3
_FIX = "Work on smaller pieces here, or let go of a result before the next one is made."
_NOT_THE_CAUSE = "This line is not the cause of the rise."


def of(now: RankResult, before: RankResult | None = None) -> tuple[Finding, ...]:
    """The lines that have risen most come first, and if none has, there are none.

    A line is known by its text, as lines move.
    """
    if not (peak := now.step_peak):
        return ()
    old = before.step_peak if before and before.step_peak else None
    old = old if old and old.side == peak.side else None
    lines, old_lines = (_sums(p.parts if p else (), _line) for p in (peak, old))
    old_modules = _sums(old.parts if old else (), _module)
    risen = {k for k, mb in lines.items() if mb > old_lines[k] and not _same(mb, old_lines[k])}
    findings = []
    for key in sorted(lines if risen or not old else (), key=lambda k: old_lines[k] - lines[k]):
        parts = [part for part in peak.parts if _line(part) == key]
        if lines[key] < _LEAST_SHARE * peak.high_mb and lines[key] - old_lines[key] < 5:
            continue
        holds = f"At the step's peak this line has added {_size(lines[key])}"
        if old:
            holds += _was(lines[key], old_lines[key])
        modules = [
            f"`{part.module}` {_size(part.mb)}"
            + (_was(part.mb, old_modules[_module(part)]) if old and parts[1:] else "")
            for part in sorted(parts, key=lambda part: old_modules[_module(part)] - part.mb)
            if part.module
        ]
        holds += f". In modules: {'; '.join(modules[:_SHOWN])}" * bool(modules)
        first, fix = parts[0], _FIX if key in risen or not old else _NOT_THE_CAUSE
        findings.append(
            Finding("peak", first.file, first.line, first.source, None, holds, fix, rank=now.rank)
        )
    return tuple(findings[:_SHOWN])


def _line(part: PeakPart) -> Hashable:
    return part.file, part.source


def _module(part: PeakPart) -> Hashable:
    return part.file, part.source, part.module


def _sums(parts: Sequence[PeakPart], key: Callable[[PeakPart], Hashable]) -> dict[Hashable, float]:
    sums: dict[Hashable, float] = collections.defaultdict(float)
    for part in parts:
        sums[key(part)] += part.mb
    return sums


def _was(now: float, before: float) -> str:
    if not before:
        return " (not in the baseline's peak)"
    return " (as in the baseline)" if _same(now, before) else f" ({_size(before)} in the baseline)"


def _same(now: float, before: float) -> bool:
    return abs(now - before) < max(1, before / 10)


def _size(mb: float) -> str:
    return text.size(mb * MB)
