"""What a measurement needs from the other ranks. This base class is a rank that has none."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..result import Result
from ..support.codec import decode, encode
from ..verdict.health import RankReport


class Ballot(NamedTuple):
    """One rank's vote. The highest value of each field is carried."""

    more: bool = False
    capped: bool = False
    late: bool = False
    hurry: bool = False
    period: int = 0
    start: int = 0
    left: bool = False


class PeerLeft(Exception):
    """Another rank will take no more steps."""


class Link:
    rank = 0
    world_size = 1
    local_rank = 0
    local_size = 1
    batches = ""  # a digest of the first batches that this rank read from a loader
    votes_cast = 0  # each is a collective
    pids: tuple[int, ...] = ()  # of the ranks on this machine
    ticket: int | None = None  # this rank's place in the order of faults
    stranded: str | None = None  # why this rank's collectives were cut

    def vote(self, ballot: Ballot) -> Ballot:
        return ballot

    def exchange(self, name: str, payload: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Every rank gives a JSON value, and gets back what rank 0 makes of them all."""
        return reduce([payload])

    def fault(self) -> None:
        """Say that this rank has raised or skipped."""

    def gather(
        self, mine: RankReport, merge: Callable[[list[RankReport | None]], Result]
    ) -> Result:
        """Hand in this rank's report, and get the result that all ranks share."""

        def reduce(payloads: list[Any]) -> Any:
            return encode(merge([payload and decode(RankReport, payload) for payload in payloads]))

        return decode(Result, self.exchange("result", encode(mine), reduce))
