"""What a measurement needs from the other ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..result import Result
from ..support.codec import decode, encode
from ..verdict.rank_report import RankReport


class Ballot(NamedTuple):
    """One rank's vote on how the run goes on. The highest value of each field is carried."""

    more: bool = False  # It wants further steps.
    capped: bool = False  # Its growth endangers the process.
    late: bool = False  # Its `max_seconds` have run out.
    hurry: bool = False  # It wants a sample at the next step.
    period: int = 0  # These two are the `RunExtension` that it wants.
    start: int = 0
    left: bool = False  # It takes no more steps.


class PeerLeft(Exception):
    """Another rank will take no more steps."""


class Link:
    """A rank that has no others. `peers.Peers` overrides this for one that has."""

    rank = 0
    world_size = 1
    local_rank = 0
    local_size = 1
    batches = ""  # a digest of the first batches that this rank read from a loader
    votes_cast = 0  # each is a collective
    pids: tuple[int, ...] = ()  # of the ranks on this machine
    fault_number: int | None = None  # 1 if it was the first rank to raise or skip, and so on
    why_cut: str | None = None  # set if we had to cut a collective that this rank was blocked in

    def vote(self, ballot: Ballot) -> Ballot:
        """Returns what all ranks have agreed on, or raises PeerLeft."""
        return ballot

    def exchange(self, name: str, payload: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Every rank gives a JSON value, and gets back what rank 0 makes of them all."""
        return reduce([payload])

    def fault(self) -> None:
        """Notes that this rank has raised or skipped."""

    def gather(
        self, mine: RankReport, merge: Callable[[list[RankReport | None]], Result]
    ) -> Result:
        """Hands in this rank's report, and returns the result that all ranks share."""

        def reduce(payloads: list[Any]) -> Any:
            return encode(merge([payload and decode(RankReport, payload) for payload in payloads]))

        return decode(Result, self.exchange("result", encode(mine), reduce))
