"""Compares a result with the same test's result in an earlier run, its baseline."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..result import SIDES, Check, RankResult, Result, StepPeak
from ..settings import Settings
from ..support import text
from ..support.keywords import named, setting
from . import peak_findings, peaks
from .gate import gated
from .merge import finding_lines

# Between runs, a whole process's peak varies by this much, or by this many steps' peaks.
_NOISY_PEAK_MB = 100.0
_NOISY_PEAK_STEPS = 2
# Steps that differ among themselves must be worse by this many times their difference as well.
_SPREADS = 2
_NAMED_SHARE = 0.25  # of a peak's rise, for which one of its parts is named
_TINY = 1e-9  # An infinite tolerance of nothing is still infinite.
_MOST_LISTED = 8  # regressions in one message

_SIDE_NAMES = {"host": "Host", "cuda": "CUDA"}
_NO_DIAGNOSIS = "No line was found. A `max_mb_per_1k` under the new rate gives a leak's diagnosis."
_NO_LINE_ROSE = (
    "No line of the traced step was found to need more. Look at what the test builds or loads "
    "before its steps, and at what it does seldom."
)
_HOW_TO_ACCEPT = (
    "  To accept this change, use {} until the baseline has it, or raise {}. The budgets still "
    "hold."
)

# Settings that change what is measured, or for how long.
_SETTINGS = (
    *("steps", "warmup", "min_steps", "max_steps", "period", "isolate", "ranks", "device"),
    *("backend", "simulate", "max_mb_per_1k", "max_host_mb_per_1k", "max_cuda_mb_per_1k"),
)
# Whether these are loaded depends on which other tests were collected.
_SOMETIMES_LOADED = ("transformers", "lightning", "accelerate")


class Tolerances(NamedTuple):
    """By how much a figure must rise to be worse. The fields are keywords of the marker."""

    rate_tolerance: float
    peak_tolerance: float
    rate_floor_mb_per_1k: float
    peak_floor_mb: float

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Tolerances":
        """Reads a result's settings. One of an older release has none of these."""
        values = (settings.get(name) for name in cls._fields)
        numbers = (float(str(v)) if v == "inf" or type(v) in (int, float) else None for v in values)
        pairs = zip(cls._fields, numbers, strict=True)
        return cls(*(getattr(Settings, name) if n is None else n for name, n in pairs))

    def of_a_rate(self, mb_per_1k: float) -> float:
        return max(self.rate_floor_mb_per_1k, self.rate_tolerance * max(mb_per_1k, _TINY))

    def of_a_peak(self, mb: float) -> float:
        return max(self.peak_floor_mb, self.peak_tolerance * max(mb, _TINY))


class Regression(NamedTuple):
    """One figure of one rank that is worse than before."""

    figure: str  # "rate" or "peak"
    rank: int
    claim: str  # such as "Host memory on rank 0 peaks higher"
    before: float
    now: float
    peak_of: str | None = None  # which of the peaks it is

    def sentence(self, compared: str = " than in the baseline") -> str:
        unit = "MB per 1,000 steps" if self.figure == "rate" else "MB"
        before, now = text.number(self.before), text.number(self.now)
        return f"{self.claim}{compared}: {before} {unit} before, {now} now."


def review(before: Result | None, now: Result, ignore: Collection[str] = ()) -> Result:
    """Returns `now`, failed if it is within its budget but worse than `before`, or unhealthy."""
    now = peaks.completed(now)
    if before and before.ranks and now.ranks and is_compared(now):
        now = _with_differences(before, now, ignore)
        comparable = now.verdict in ("pass", "unhealthy") and before.verdict != "error"
        comparable &= is_comparable(before, now.simulated)
        worse = list(regressions(before, now)) if comparable else []
        regressed = [one.peak_of for one in worse if one.peak_of]
        regressed += [now.peak_of] if now.verdict == "regression" and now.peak_of else []
        comparable_peak = before if is_comparable(before, now.simulated) else None
        now = peaks.chosen(now, comparable_peak, next(iter(regressed), None))
        if worse:
            now = _as_regression(before, now, worse)
    return gated(now)


def is_compared(test: Result) -> bool:
    return test.settings.get("compare") is not False


def is_comparable(before: Result, simulated: str | None) -> bool:
    """A simulated figure is never compared with a measured one."""
    return bool(before.simulated) == bool(simulated)


def of_rank(before: Result | None, rank: int, settings: Settings) -> RankResult | None:
    """Returns what a rank is compared with, if it is."""
    if not (before and settings.compare and is_comparable(before, settings.simulate)):
        return None
    return next((one for one in before.ranks if one.rank == rank), None)


def differences(before: Result, now: Result) -> Iterator[str]:
    """Yields each way in which the two were measured differently."""
    then, here = before.environment, now.environment
    for name in sorted(then.keys() | here.keys()) if then else ():
        partly_known = name in _SOMETIMES_LOADED and not (name in then and name in here)
        if then.get(name) != here.get(name) and not partly_known:
            yield f"{name} was {then.get(name)}, is {here.get(name)}"
    if before.step_is and now.step_is and before.step_is != now.step_is:
        yield f"a step was {before.step_is}, is {now.step_is}"
    for name in _SETTINGS if before.settings else ():
        if before.settings.get(name) != now.settings.get(name):
            yield f"{name} was {before.settings.get(name)}, is {now.settings.get(name)}"


def regressions(before: Result, now: Result) -> Iterator[Regression]:
    earlier, tolerances = {rank.rank: rank for rank in before.ranks}, Tolerances.of(now.settings)
    for new in now.ranks:
        if not (old := earlier.get(new.rank)):
            continue
        for side, rates in worse_rates(old, new, tolerances).items():
            claim = f"{_SIDE_NAMES[side]} memory on rank {new.rank} grows more"
            yield Regression("rate", new.rank, claim, *rates)
        # The peak of a process that tests share includes what earlier ones left.
        if before.isolated and now.isolated:
            found = _worse_cuda_peak(old, new, tolerances), _worse_host_peak(old, new, tolerances)
            yield from filter(None, found)


def worse_rates(
    old: RankResult, new: RankResult, tolerances: Tolerances
) -> dict[str, tuple[float, float]]:
    """Returns the old and the new rate of each side that is worse, by more than both intervals."""
    worse = {}
    for side in SIDES:
        was, now = old.rate_on(side), new.rate_on(side)
        then, here = old.signal_on(side), new.signal_on(side)
        if was is None or now is None or here is None or here.low is None:
            continue
        high = then.high if then and then.high is not None else was
        if now - max(was, 0) > tolerances.of_a_rate(was) and here.low > high:
            worse[side] = was, now
    return worse


def highest_alike(peak: StepPeak, tolerances: Tolerances) -> float:
    """Returns the MB that a step may need without being worse than this one."""
    return peak.high_mb + tolerances.of_a_peak(peak.high_mb)


def _worse_host_peak(old: RankResult, new: RankResult, tolerances: Tolerances) -> Regression | None:
    """Compares the step's own peak if both have one, and then the noisier one of the whole run."""
    then, here = old.step_peak, new.step_peak
    was, now, margin = (
        old.peak_host_mb,
        new.peak_host_mb,
        tolerances.of_a_peak(old.peak_host_mb or 0),
    )
    if then and here and then.side == here.side == "host":
        if worse := _worse_step(then, here, new.rank, tolerances):
            return worse
        # The whole run's peak is left with what comes seldom. It includes freed blocks that malloc
        # fails to use again, of which one run may have none and the next ten.
        more_idle = max((here.idle_mb or 0) - (then.idle_mb or 0), 0)
        margin = max(margin, _NOISY_PEAK_MB, _NOISY_PEAK_STEPS * then.high_mb) + more_idle
    more_imported = max((new.start_host_mb or 0) - (old.start_host_mb or 0), 0)
    if was and now and now - more_imported - was > margin:
        claim = f"Host memory on rank {new.rank} peaks higher"
        return Regression("peak", new.rank, claim, was, now, peaks.PROCESS)
    return None


def _worse_step(
    then: StepPeak, here: StepPeak, rank: int, tolerances: Tolerances
) -> Regression | None:
    spread = max(peak.high_mb - peak.low_mb for peak in (then, here))
    if here.low_mb > highest_alike(then, tolerances) + _SPREADS * spread:
        claim = f"A step on rank {rank} needs more host memory"
        return Regression("peak", rank, claim, then.high_mb, here.high_mb, peaks.STEP)
    # What the server had imported before the fork moves kept or live bytes, but never both.
    was, now = then.kept_mb or 0, here.kept_mb or 0
    if min(now - was, (here.live_mb or 0) - (then.live_mb or 0)) > tolerances.of_a_peak(was):
        claim = f"Rank {rank} keeps more host memory between steps"
        return Regression("peak", rank, claim, was, now, peaks.KEPT)
    return None


def _worse_cuda_peak(old: RankResult, new: RankResult, tolerances: Tolerances) -> Regression | None:
    was, now = old.peak_cuda_mb, new.peak_cuda_mb
    if was and now and now - was > tolerances.of_a_peak(was):
        claim = f"CUDA memory on rank {new.rank} peaks higher"
        return Regression("peak", new.rank, claim, was, now, peaks.CUDA)
    return None


def _with_differences(before: Result, now: Result, ignore: Collection[str]) -> Result:
    """Sets the check `baseline-differs`, in place of one from an earlier comparison."""
    checks = [check for check in now.checks if check.name != "baseline-differs"]
    if (differing := list(differences(before, now))) and "baseline-differs" not in ignore:
        message = (
            f"The baseline was measured differently ({'; '.join(differing)}), so a change may "
            "not be the code's doing. Record a new baseline the way this run was made."
        )
        if not is_comparable(before, now.simulated):
            message = (
                "Only one of this run and the baseline used a simulated GPU, so they were not "
                "compared. Record a new baseline the way this run was made."
            )
        checks.append(Check("baseline-differs", message))
    return replace(now, checks=tuple(checks))


def _as_regression(before: Result, now: Result, worse: list[Regression]) -> Result:
    headline, *lines = (one.sentence() for one in worse[:_MOST_LISTED])
    headline += text.simulated(now.simulated)
    findings = now.findings
    if peak := next((one for one in worse if one.figure == "peak"), None):
        old, new = (next(r for r in test.ranks if r.rank == peak.rank) for test in (before, now))
        rise, side = peak.now - peak.before, "cuda" if peak.peak_of == peaks.CUDA else "host"
        is_traced = new.step_peak and new.step_peak.side == side
        risen_lines = peak_findings.of(new, old, rise) if is_traced else ()
        findings += risen_lines
        if old.step_peak and new.step_peak and not risen_lines:
            lines.append(_NO_LINE_ROSE)
        # These are parts of the GPU's peak or the process's, and would not add up to a step's.
        if peak.peak_of != peaks.STEP and (parts := _parts_that_rose(old, new, rise)):
            lines.append(f"Of that: {'; '.join(parts)}.")
    if before.commit:
        lines.append(f"The baseline is of commit {text.short_commit(before.commit)}.")
    if now.step_is:
        lines.append(text.step_sentence(now.step_is))
    if worse[0].figure == "rate" and not now.findings:
        lines.append(_NO_DIAGNOSIS)
    how_to_accept = _HOW_TO_ACCEPT.format(
        setting("compare", False), named(f"{worse[0].figure}_tolerance")
    )
    details = [*(f"  {line}" for line in lines), *finding_lines(findings), "", how_to_accept]
    message = "\n".join(map(text.printable, [headline, *details]))
    return replace(now.failed_as("regression", message), findings=findings)


def _parts_that_rose(old: RankResult, new: RankResult, rise: float) -> list[str]:
    return [
        f"{part} {text.number(old.breakdown_mb[part])} MB before, {text.number(mb)} now"
        for part, mb in new.breakdown_mb.items()
        if mb - old.breakdown_mb.get(part, mb) > _NAMED_SHARE * rise
    ]
