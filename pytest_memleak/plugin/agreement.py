"""Give every rank the same outcome for each phase of a test, with the root cause first."""

from __future__ import annotations

import math
from typing import Any

import pytest

from .. import text
from ..ranks.peers import Peers
from . import records

_BROKEN_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


def agree(
    config: pytest.Config, peers: Peers, report: pytest.TestReport, derived: bool
) -> tuple[pytest.TestReport, bool]:
    """The shared report, and whether a collective was cut.

    `derived` says that this rank fails only because it was told of another rank's error.
    """
    line = "" if report.passed else records.summary_line(report)
    if not report.passed:
        peers.fault()
    follows = derived or bool(peers.stranded) or any(part in line for part in _BROKEN_CONNECTION)
    mine = {
        "report": records.pack(config, report),
        "ticket": peers.ticket,
        "follows": follows and not report.passed,
        "line": line.partition("\n")[0][:200],
        "stranded": peers.stranded,
    }
    shared = peers.exchange(report.when or "", mine, _reduce)
    agreed = records.unpack(config, shared["report"])
    if peers.alone and agreed.passed and report.when != "teardown":
        agreed.outcome, agreed.longrepr = "failed", peers.alone
    if shared["remark"] and agreed.failed:
        if hasattr(agreed.longrepr, "addsection"):
            agreed.longrepr.addsection("ranks", shared["remark"])  # type: ignore[union-attr]
        else:
            agreed.longrepr = f"{agreed.longrepr}\n\n{shared['remark']}"
    return agreed, shared["cut"]


def _precedence(entry: dict[str, Any]) -> tuple[int, float]:
    outcome = entry["report"]["outcome"]
    if outcome == "passed":
        return 3, 0
    return 2 if entry["follows"] else 0 if outcome == "failed" else 1, entry["ticket"] or math.inf


def _reduce(given: list[Any]) -> dict[str, Any]:
    entries = {rank: entry for rank, entry in enumerate(given) if entry}
    first = min(entries, key=lambda rank: _precedence(entries[rank]))
    chosen = entries[first]
    report = dict(chosen["report"])
    remarks = []
    if len(given) > 1:
        report["sections"] = [
            (f"{title} (rank {rank})", content)
            for rank, entry in entries.items()
            for title, content in entry["report"]["sections"]
        ]
        differing = {rank: e for rank, e in entries.items() if e["line"] != chosen["line"]}
        if differing or len(entries) < len(given):
            remarks.append(f"This failure is from rank {first}.")
        if chosen["stranded"]:
            remarks.append(chosen["stranded"])
        if cut_short := [rank for rank, e in differing.items() if e["follows"]]:
            remarks.append(f"It cut short {text.rank_list(cut_short)}.")
        others = [(r, e["line"]) for r, e in differing.items() if e["line"] and not e["follows"]]
        remarks += (f"Rank {rank} also: {line}" for rank, line in others[:8])
    cut = any(entry["stranded"] for entry in entries.values())
    return {"report": report, "remark": "\n".join(remarks), "cut": cut}
