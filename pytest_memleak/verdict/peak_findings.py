"""Says which lines and modules make a step's peak, and which of them have changed."""

import collections
from collections.abc import Callable, Hashable, Sequence

from ..result import Finding, PeakPart, RankResult, StepPeak
from ..settings import MB
from ..support import text

_SHOWN_SHARE = 0.1  # of the peak, for which a line is shown
_MOST_SHOWN = 3  # lines, and modules of a line
# A line has risen if it accounts for this share of the peak's rise, and for this much.
_RISEN_SHARE, _RISEN_MB = 0.1, 0.1

_FIX = "Make fewer or smaller tensors here, or checkpoint them if the backward pass keeps them."
_NOT_THE_CAUSE = "This line is not the cause of the rise."


def of(now: RankResult, before: RankResult | None = None, rise: float = 0) -> tuple[Finding, ...]:
    """Returns a finding for each of the lines that add most to the peak.

    If the peak is `rise` MB above that of the baseline `before`, those that have risen most come
    first, and if none has risen there are no findings.
    """
    if not (peak := now.step_peak):
        return ()
    old = before.step_peak if before else None
    if old and old.side != peak.side:
        old = None
    noise = max(_RISEN_SHARE * rise, _RISEN_MB)
    lines, old_lines = _sums(peak.parts, _line), _sums(old.parts if old else (), _line)
    risen = {key for key, mb in lines.items() if mb - old_lines[key] >= noise}
    if old and not risen:
        return ()
    findings = []
    for key in sorted(lines, key=lambda key: old_lines[key] - lines[key]):
        mb, old_mb = lines[key], old_lines[key]
        if mb < _SHOWN_SHARE * peak.high_mb and not (old and key in risen):
            continue
        parts = [part for part in peak.parts if _line(part) == key]
        holds = f"At the peak this line has added {_size(mb)}"
        if old:
            holds += _was(mb, old_mb, noise)
        fix = _NOT_THE_CAUSE if old and key not in risen else _FIX
        findings.append(_finding(parts[0], holds + _modules(parts, old, noise), fix, now.rank))
    return tuple(findings[:_MOST_SHOWN])


def at_a_failure(holders: Sequence[PeakPart]) -> tuple[Finding, ...]:
    """Returns a finding for each of the lines that held most when a request for memory failed."""
    lines, findings = _sums(holders, _line), []
    for key in sorted(lines, key=lambda key: -lines[key])[:_MOST_SHOWN]:
        parts = [part for part in holders if _line(part) == key]
        if lines[key] >= _SHOWN_SHARE * sum(lines.values()):
            holds = f"When the request failed, this line's tensors held {_size(lines[key])}"
            findings.append(_finding(parts[0], holds + _modules(parts, None, 0), "", 0))
    return tuple(findings)


def _finding(part: PeakPart, holds: str, fix: str, rank: int) -> Finding:
    return Finding("peak", part.file, part.line, part.source, None, holds, fix, rank=rank)


def _modules(parts: Sequence[PeakPart], old: StepPeak | None, noise: float) -> str:
    """Describes the modules among one line's parts, those that have risen most first."""
    old_mb = _sums(old.parts if old else (), _module)
    described = []
    for part in sorted(parts, key=lambda part: old_mb[_module(part)] - part.mb):
        if part.module:
            was = _was(part.mb, old_mb[_module(part)], noise) if old and len(parts) > 1 else ""
            name = part.module if " " in part.module else f"`{part.module}`"
            described.append(f"{name} {_size(part.mb)}{was}")
    return (
        f". By the module that was running: {'; '.join(described[:_MOST_SHOWN])}"
        if described
        else ""
    )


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


def _was(now: float, before: float, noise: float) -> str:
    if not before:
        return " (not in the baseline's peak)"
    is_the_same = abs(now - before) < noise
    return " (as in the baseline)" if is_the_same else f" ({_size(before)} in the baseline)"


def _size(mb: float) -> str:
    return text.size(mb * MB)
