"""Lets a test run as one of several ranks, under our own launcher or under torchrun.

`ProcessGroups` gives a rank its process group and its link to the others. `RankAgreement` gives all
ranks the same outcome for each phase of the test. This module needs torch.
"""

import collections
import datetime
import enum
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

from ..compat import pytest_private
from ..distributed.devices import choose_backend
from ..distributed.peers import FOREVER_SECONDS, TIMEOUTS_UNDER_TORCHRUN, Peers
from ..distributed.position import Position
from ..result import RankResult, Result
from ..settings import Settings
from ..support import codec, text
from ..support.errors import MemleakError
from ..support.unpatched import os
from ..verdict.merge import merge
from ..verdict.rank_report import RankReport
from . import records

# Our launcher ends a hang with every rank's stack, so torch must wait longer than that does.
_TIMEOUTS_UNDER_OUR_LAUNCHER = 6
_EXTRA_SECONDS_FOR_TORCH = 60
_BROKEN_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
_MAX_SHARED_CHARACTERS = 100_000  # of output, which goes through the store to every rank
_MAX_OTHER_FAILURES = 8


class ProcessGroups:
    """Lives as long as the process, since under torchrun one group serves many tests in a row."""

    def __init__(self, store_file: Path | None) -> None:
        """The ranks of our own launcher meet in `store_file`, and those of torchrun at its port."""
        self.under_torchrun = store_file is None
        self._store_file = store_file
        self._root_store: Any = None
        self._store: Any = None  # of the current attempt
        self._attempts: collections.Counter[str] = collections.Counter()
        self._our_group: Any = None  # the default group, if we made it
        self._made_for: object = None  # its backend, and its GPUs if the marker lists them

    def connect(self, nodeid: str, settings: Settings) -> Peers:
        """Returns the link to the other ranks for one attempt at a test."""
        position = _position()
        if not dist.is_available():
            raise MemleakError("ranks needs torch.distributed, which this build of torch lacks")
        if settings.ranks not in (None, position.world_size):
            reason = f"needs {settings.ranks} ranks, and torchrun gave {position.world_size}"
            raise pytest_private.skip_at_the_test(reason)
        # Under an old prefix, gloo would find the last test's addresses.
        self._attempts[nodeid] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"memleak/{restart}/{nodeid}/{self._attempts[nodeid]}"
        self._root_store = self._root_store or self._open_store(settings)
        self._store = dist.PrefixStore(prefix, self._root_store)
        try:
            return Peers(position, self._store, settings.timeout, not self.under_torchrun)
        except RuntimeError as error:
            if position.local_size == position.world_size or "GLOO_SOCKET_IFNAME" in os.environ:
                raise
            raise MemleakError(
                f"the ranks could not connect over gloo ({text.exception(error)}). It uses the "
                "address of this machine's name, which may be loopback: set GLOO_SOCKET_IFNAME to "
                "the interface that joins the nodes, with NCCL too"
            ) from error

    def join(self, peers: Peers, settings: Settings, device: torch.device) -> None:
        """Sees to it that there is a default group. One that the user made is used as it is."""
        backend = choose_backend(settings, device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Without `device_id`, torch 2.16 ties an NCCL group to the GPU of the local rank.
        has_listed_gpus = backend == "nccl" and not isinstance(settings.device, str)
        needed = backend, settings.devices if has_listed_gpus else ()
        if self._holds_our_group() and self._made_for != needed:
            self.leave()
        if not dist.is_initialized():
            times = TIMEOUTS_UNDER_TORCHRUN if self.under_torchrun else _TIMEOUTS_UNDER_OUR_LAUNCHER
            dist.init_process_group(
                backend,
                store=dist.PrefixStore("group", self._store),
                rank=peers.rank,
                world_size=peers.world_size,
                timeout=_timedelta(times * settings.timeout + _EXTRA_SECONDS_FOR_TORCH),
                device_id=device if has_listed_gpus and device.index is not None else None,
            )
            self._our_group, self._made_for = dist.group.WORLD, needed
        if dist.get_world_size() != peers.world_size:
            raise MemleakError(
                f"ranks={peers.world_size}, but the process group that already exists has "
                f"{dist.get_world_size()}"
            )

    def leave(self, is_broken: bool = False) -> None:
        """Destroys the default group if we made it, or if its connections were cut."""
        if self._holds_our_group() or (is_broken and dist.is_initialized()):
            dist.destroy_process_group()
        self._our_group = None

    def _holds_our_group(self) -> bool:
        ours = self._our_group
        return ours is not None and dist.is_initialized() and dist.group.WORLD is ours

    def _open_store(self, settings: Settings) -> Any:
        if self._store_file is None:
            timeout = _timedelta(TIMEOUTS_UNDER_TORCHRUN * settings.timeout)
            return next(dist.rendezvous("env://", timeout=timeout))[0]
        store = dist.FileStore(str(self._store_file), -1)
        store.set_timeout(_timedelta(FOREVER_SECONDS))
        return store


def _position() -> Position:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return Position(rank, size, local_size, int(os.environ.get("LOCAL_RANK", rank)))


def _timedelta(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(seconds, FOREVER_SECONDS))


class _Precedence(enum.IntEnum):
    """The report of the rank with the lowest value stands for all."""

    FAILED = 0
    SKIPPED = 1
    CUT_SHORT = 2  # It failed only because another rank did.
    PASSED = 3


@dataclass(frozen=True)
class _RankOutcome:
    """What one rank tells the others about a phase."""

    report: Any  # from `records.pack`
    output: list[tuple[str, str]]  # titles and texts
    precedence: _Precedence
    fault_number: int | None
    summary: str
    why_cut: str | None


class RankAgreement:
    """One rank's part in one attempt at a test that has several."""

    def __init__(
        self, groups: ProcessGroups, nodeid: str, settings: Settings, config: pytest.Config
    ) -> None:
        self.peers = groups.connect(nodeid, settings)
        self.must_join = bool(settings.ranks)  # It has yet to get its process group.
        self._groups, self._nodeid, self._settings, self._config = groups, nodeid, settings, config
        self._was_cut = False  # Some rank's collective had to be cut.

    def join_the_group(self, device: torch.device) -> None:
        self.must_join = False
        self._groups.join(self.peers, self._settings, device)

    def result_without_measuring(self, why: str) -> Result | None:
        """Takes this rank's turn in the exchange of results, unless it has had it."""
        peers = self.peers
        if peers.has_exchanged("result"):
            return None
        nothing = RankResult(peers.rank, message=f"Rank {peers.rank} measured nothing: {why}")
        report = RankReport(nothing, fault=None if peers.why_cut else peers.fault_number)
        return peers.gather(report, lambda all_: merge(Result(self._nodeid, "error"), all_, ()))

    def agree(self, report: pytest.TestReport, follows_another: bool) -> pytest.TestReport:
        """Returns the report of a phase that all ranks share, which has the root cause.

        `follows_another` says that this rank fails only because it was told of another's error.
        """
        peers = self.peers
        if not report.passed:
            peers.fault()
        mine = codec.encode(self._outcome(report, follows_another))
        shared = peers.exchange(report.when or "", mine, _choose)
        self._was_cut |= shared["was_cut"]
        agreed = records.unpack(self._config, shared["report"])
        agreed.sections = report.sections
        if self._groups.under_torchrun and peers.world_size > 1:
            agreed.sections = [
                (f"{title} (rank {rank})", printed)
                for rank, output in enumerate(shared["output"])
                for title, printed in (report.sections if rank == peers.rank else output)
            ]
        if peers.why_alone and agreed.passed and report.when != "teardown":
            agreed.outcome, agreed.longrepr = "failed", peers.why_alone
        if shared["remark"] and agreed.failed:
            _add_remark(agreed, shared["remark"])
        return agreed

    def close(self, may_keep_the_group: bool) -> None:
        """Ends the link. A rank of our own launcher exits next, so its group may always stay."""
        self.peers.close()
        if self._was_cut or (self._groups.under_torchrun and not may_keep_the_group):
            self._groups.leave(is_broken=self._was_cut)

    def _outcome(self, report: pytest.TestReport, follows_another: bool) -> _RankOutcome:
        peers = self.peers
        summary = "" if report.passed else records.summary_line(report)
        if report.passed:
            precedence = _Precedence.PASSED
        elif follows_another or peers.why_cut or any(t in summary for t in _BROKEN_CONNECTION):
            precedence = _Precedence.CUT_SHORT
        else:
            precedence = _Precedence.FAILED if report.failed else _Precedence.SKIPPED
        # Our own launcher reads each rank's output by itself.
        sections = report.sections if self._groups.under_torchrun else []
        return _RankOutcome(
            records.pack(self._config, report),
            [(title, _end_of(printed)) for title, printed in sections],
            precedence,
            peers.fault_number,
            text.printable(summary.partition("\n")[0][:200]),
            peers.why_cut,
        )


def _end_of(output: str) -> str:
    most = _MAX_SHARED_CHARACTERS
    if len(output) <= most:
        return output
    return f"[the last {most:,} of {len(output):,} characters]\n{output[-most:]}"


def _add_remark(report: Any, remark: str) -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("ranks", remark)
    else:
        report.longrepr = f"{report.longrepr}\n\n{remark}"


def _choose(payloads: list[Any]) -> dict[str, Any]:
    """Picks the report that stands for all ranks. A rank that was not heard from gives None."""
    outcomes = {rank: codec.decode(_RankOutcome, one) for rank, one in enumerate(payloads) if one}

    def order(rank: int) -> tuple[int, float]:
        one = outcomes[rank]
        has_passed = one.precedence is _Precedence.PASSED
        return one.precedence, 0 if has_passed else one.fault_number or math.inf

    chosen = min(outcomes, key=order)
    return {
        "report": outcomes[chosen].report,
        "output": [outcomes[rank].output if one else [] for rank, one in enumerate(payloads)],
        "remark": "\n".join(_remarks(outcomes, chosen, len(payloads))),
        "was_cut": any(one.why_cut for one in outcomes.values()),
    }


def _remarks(outcomes: dict[int, _RankOutcome], chosen: int, world_size: int) -> list[str]:
    """Returns what the chosen report does not tell of the other ranks."""
    if world_size == 1:
        return []
    remarks, first = [], outcomes[chosen]
    differing = {rank: one for rank, one in outcomes.items() if one.summary != first.summary}
    if differing or len(outcomes) < world_size:
        remarks.append(f"This failure is from rank {chosen}.")
    if first.why_cut:
        remarks.append(first.why_cut)
    cut_short = [rank for rank, one in differing.items() if one.precedence is _Precedence.CUT_SHORT]
    if cut_short:
        remarks.append(f"It cut short {text.rank_list(cut_short)}.")
    others = [rank for rank, one in differing.items() if one.summary and rank not in cut_short]
    return remarks + [f"Rank {r} also: {outcomes[r].summary}" for r in others[:_MAX_OTHER_FAILURES]]
