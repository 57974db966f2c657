"""Merging the reports of a job's ranks into one result."""

from dataclasses import replace

from pytest_memleak.result import Finding, RankResult, Result, Signal
from pytest_memleak.verdict.merge import RANKS_WITH_SAMPLES, merge
from pytest_memleak.verdict.rank_report import RankReport


def test_a_large_job_keeps_every_rate_and_the_worst_samples():
    signal = Signal("live", steps=(0, 1), values=(0, 1))
    clean = RankResult(0, "pass", host_mb_per_1k=0.1, host_signal="live", signals=(signal,))
    reports = [RankReport(replace(clean, rank=rank)) for rank in range(1024)]
    leak = replace(clean, rank=700, verdict="leak", host_mb_per_1k=9.0, message="on rank 700")
    reports[700] = RankReport(leak)
    merged = merge(Result("test", "error"), reports, ())
    assert (merged.verdict, merged.host_mb_per_1k, len(merged.ranks)) == ("leak", 9.0, 1024)
    sampled = [rank.rank for rank in merged.ranks if rank.signals[0].steps]
    assert 700 in sampled
    assert len(sampled) == RANKS_WITH_SAMPLES
    assert merge(Result("test", "error"), [reports[0], None], ()).verdict == "error"


def test_the_lines_of_one_ranks_peak_are_not_blamed_for_anothers_leak():
    line = Finding("peak", "a.py", 1, "model(x)", None, "It has added 20 MB", "Work on less.")
    over = RankReport(RankResult(0, "over_peak", message="It peaks."), (line,))
    leak = RankReport(RankResult(1, "leak", message="It grows."))
    assert merge(Result("test", "error"), [over], ()).findings == (line,)
    merged = merge(Result("test", "error"), [over, leak], ())
    assert (merged.findings, merged.message) == ((), "It grows.")


def test_ranks_that_say_the_same_in_other_figures_say_it_once():
    def rank(number, rate, days):
        grows = f"Host memory grows {rate} MB per 1,000 steps. That is in about {days} days."
        notes = (grows, f"Rank {number} is train.py.")
        return RankResult(number, "pass", host_mb_per_1k=rate, notes=notes)

    said = str(Result("test", "pass", ranks=(rank(0, 0.2, 25), rank(1, 0.4, 12))))
    assert said.count("Host memory grows") == 1
    assert all(part in said for part in ("0.4 MB", "12 days", "Rank 0 is", "Rank 1 is"))
