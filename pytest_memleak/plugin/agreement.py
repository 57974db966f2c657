"""Give every rank the same outcome for each phase of a test, with the root cause first."""

import math
from typing import Any

import pytest

from ..distributed.peers import Peers
from ..support import text
from . import records

_BROKEN_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
_SHARED_OUTPUT = 100_000  # characters: it goes through the store, to every rank


def agree(
    config: pytest.Config,
    peers: Peers,
    report: pytest.TestReport,
    derived: bool,
    share_output: bool,
) -> tuple[pytest.TestReport, bool]:
    """The shared report, and whether a collective was cut.

    `derived` says that this rank fails only because it was told of another rank's error.
    `share_output` is for ranks without a launcher, which would collect their output.
    """
    line = "" if report.passed else records.summary_line(report)
    if not report.passed:
        peers.fault()
    follows = derived or bool(peers.stranded) or any(part in line for part in _BROKEN_CONNECTION)
    mine = {
        "report": records.pack(config, report),
        "output": [(title, _tail(said)) for title, said in report.sections if share_output],
        "ticket": peers.ticket,
        "follows": follows and not report.passed,
        "line": text.printable(line.partition("\n")[0][:200]),
        "stranded": peers.stranded,
    }
    shared = peers.exchange(report.when or "", mine, _reduce)
    agreed = records.unpack(config, shared["report"])
    agreed.sections = report.sections
    if share_output and peers.world_size > 1:
        agreed.sections = [
            (f"{title} (rank {rank})", said)
            for rank, output in enumerate(shared["output"])
            for title, said in (report.sections if rank == peers.rank else output)
        ]
    if peers.alone and agreed.passed and report.when != "teardown":
        agreed.outcome, agreed.longrepr = "failed", peers.alone
    if shared["remark"] and agreed.failed:
        if hasattr(agreed.longrepr, "addsection"):
            agreed.longrepr.addsection("ranks", shared["remark"])  # type: ignore[union-attr]
        else:
            agreed.longrepr = f"{agreed.longrepr}\n\n{shared['remark']}"
    return agreed, shared["cut"]


def _tail(output: str) -> str:
    if len(output) <= _SHARED_OUTPUT:
        return output
    return (
        f"[the last {_SHARED_OUTPUT:,} of {len(output):,} characters]\n{output[-_SHARED_OUTPUT:]}"
    )


def _precedence(entry: dict[str, Any]) -> tuple[int, float]:
    outcome = entry["report"]["outcome"]
    if outcome == "passed":
        return 3, 0
    return 2 if entry["follows"] else 0 if outcome == "failed" else 1, entry["ticket"] or math.inf


def _reduce(given: list[Any]) -> dict[str, Any]:
    entries = {rank: entry for rank, entry in enumerate(given) if entry}
    first = min(entries, key=lambda rank: _precedence(entries[rank]))
    chosen = entries[first]
    remarks = []
    if len(given) > 1:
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
    output: list[Any] = [entry["output"] if entry else [] for entry in given]
    return {"report": chosen["report"], "output": output, "remark": "\n".join(remarks), "cut": cut}
