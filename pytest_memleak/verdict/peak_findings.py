"""Says which lines and modules make a step's peak, and which of them have changed."""

import collections
from collections.abc import Callable, Hashable, Sequence

from ..result import Finding, PeakPart, RankResult, StepPeak
from ..settings import MB
from ..support import text

# A line is shown if it has this share of the peak, or has risen by this much.
_SHOWN_SHARE = 0.1
_SHOWN_RISE_MB = 5
_MOST_SHOWN = 3  # lines, and modules of a line
# A size that differs by less than this much, or this share, has not changed.
_SAME_MB = 1
_SAME_SHARE = 0.1

_FIX = "Work on smaller pieces here, or let go of a result before the next one is made."
_NOT_THE_CAUSE = "This line is not the cause of the rise."


def of(now: RankResult, before: RankResult | None = None) -> tuple[Finding, ...]:
    """Returns a finding for each of the lines that add most to the peak.

    Against the baseline `before`, those that have risen most come first, and if none has risen
    there are no findings.
    """
    if not (peak := now.step_peak):
        return ()
    old = before.step_peak if before else None
    if old and old.side != peak.side:
        old = None
    lines, old_lines = _sums(peak.parts, _line), _sums(old.parts if old else (), _line)
    risen = {key for key, mb in lines.items() if _has_risen(mb, old_lines[key])}
    if old and not risen:
        return ()
    findings = []
    for key in sorted(lines, key=lambda key: old_lines[key] - lines[key]):
        mb, old_mb = lines[key], old_lines[key]
        if mb < _SHOWN_SHARE * peak.high_mb and mb - old_mb < _SHOWN_RISE_MB:
            continue
        parts = [part for part in peak.parts if _line(part) == key]
        holds = f"At the step's peak this line has added {_size(mb)}"
        if old:
            holds += _was(mb, old_mb)
        if modules := _modules(parts, old):
            holds += f". In modules: {'; '.join(modules[:_MOST_SHOWN])}"
        first, fix = parts[0], _NOT_THE_CAUSE if old and key not in risen else _FIX
        findings.append(
            Finding("peak", first.file, first.line, first.source, None, holds, fix, rank=now.rank)
        )
    return tuple(findings[:_MOST_SHOWN])


def _modules(parts: Sequence[PeakPart], old: StepPeak | None) -> list[str]:
    """Describes the modules among one line's parts, those that have risen most first."""
    old_mb = _sums(old.parts if old else (), _module)
    described = []
    for part in sorted(parts, key=lambda part: old_mb[_module(part)] - part.mb):
        if part.module:
            was = _was(part.mb, old_mb[_module(part)]) if old and len(parts) > 1 else ""
            described.append(f"`{part.module}` {_size(part.mb)}{was}")
    return described


def _line(part: PeakPart) -> Hashable:
    """Identifies a line by its text, since its number changes from one commit to the next."""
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
    return abs(now - before) < max(_SAME_MB, _SAME_SHARE * before)


def _has_risen(now: float, before: float) -> bool:
    return now > before and not _same(now, before)


def _size(mb: float) -> str:
    return text.size(mb * MB)
