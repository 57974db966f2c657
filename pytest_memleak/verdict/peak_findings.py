"""Say which lines and modules make a step's peak, and which of them have changed."""

import collections
from collections.abc import Callable, Hashable, Sequence

from .. import text
from ..result import Finding, PeakPart, RankResult
from ..settings import MB

_LEAST_SHARE = 0.1
_SHOWN = 3
_FIX = "Work on smaller pieces here, or let go of a result before the next one is made."


def of(now: RankResult, before: RankResult | None = None) -> tuple[Finding, ...]:
    """The lines that have risen most come first. A line is known by its text, as lines move."""
    if not (peak := now.step_peak):
        return ()
    old = before.step_peak if before and before.step_peak else None
    old = old if old and old.side == peak.side else None
    lines, old_lines = (_sums(p.parts if p else (), _line) for p in (peak, old))
    old_modules = _sums(old.parts if old else (), _module)
    findings = []
    for key in sorted(lines, key=lambda key: old_lines[key] - lines[key]):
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
        first = parts[0]
        findings.append(
            Finding("peak", first.file, first.line, first.source, None, holds, _FIX, rank=now.rank)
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
    same = abs(now - before) < max(1, before / 10)
    return " (as in the baseline)" if same else f" ({_size(before)} in the baseline)"


def _size(mb: float) -> str:
    return text.size(mb * MB)
