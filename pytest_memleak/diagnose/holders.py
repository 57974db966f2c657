"""Find what keeps the memory: compare three snapshots, then see which line changes the holder."""

import functools
from typing import Any

from . import allowed, blame, bounds, comparison, objects
from .diagnosis import Diagnosis, Search
from .holder import Contents, Holder, report
from .libraries import ContainerLengths
from .looking import undisturbed
from .objects import Edge
from .slots import Slots
from .snapshot import SAMPLE, WIDE, Pick, Root, Snapshot, user_roots
from .tensors import Weigher

_WEIGHING_GAP = 128


def find(case: Diagnosis, gap: int, thorough: bool, libraries: bool = True) -> Search:
    """`thorough` also looks inside the old items of long containers, which takes longer."""
    with undisturbed():
        survey = _Survey(case, thorough, libraries)
        survey.first()
    yield from case.advance(gap)
    with undisturbed():
        survey.second()
    yield from case.advance(gap)
    with undisturbed():
        # A stair that fell into a short gap stands for a whole cycle.
        holders = survey.third(max(gap, round(case.leak.cycle) * case.leak.stairs))
        del survey
    # What is to be subtracted has to be weighed over more steps than what is only named.
    wide = min(_WEIGHING_GAP, int(case.seconds / 12 / max(case.step_seconds, 1e-9)))
    if (
        libraries
        and wide >= 4 * gap
        and case.affords(2 * wide - 1)
        and any(_excusable(case, holder) for holder in holders)
    ):
        yield from find(case, wide, thorough)
        return
    try:
        yield from blame.lines(case, holders, gap)
        if not case.leak.within_epoch:
            yield from bounds.find(case, holders, case.fitting(gap, 2))
    finally:
        for holder in holders:
            report(case, holder, holder.place)


def _excusable(case: Diagnosis, holder: Holder) -> bool:
    if case.leak.within_epoch:
        return False
    limited = holder.by_index or bounds.capacity(holder.route.find())
    return bool(limited or allowed.pattern_for(holder.name, case.terms.allow))


class _Survey:
    """Takes the three snapshots. Between them it knows objects by their ids alone."""

    def __init__(self, case: Diagnosis, thorough: bool, libraries: bool) -> None:
        self._case, self._thorough = case, thorough
        self._census = ContainerLengths(case if libraries else None)
        self._lengths: dict[object, int] = {**self._census.lengths}  # type: ignore[dict-item]
        self._graphs: dict[Any, list[int]] = {}
        self._slots = Slots()
        self._earlier: list[Snapshot] = []

    def first(self) -> None:
        self._keep(self._snapshot([], most_nodes=2000))

    def second(self) -> None:
        self._keep(self._snapshot(self._census.find_grown(self._earlier[0].ids)))

    def third(self, gap: int) -> list[Holder]:
        snapshots = [*self._earlier, self._snapshot(self._census.find_again())]
        holders = comparison.grown(self._case, snapshots, gap, self._census.grown)
        for holder in holders:
            if self._slots.fills(value := holder.route.find()):
                holder.by_index, holder.swells = True, False
                holder.contents = Contents.of(value, by_index=True)
        return holders

    def _keep(self, snapshot: Snapshot) -> None:
        snapshot.release()
        self._earlier.append(snapshot)

    def _snapshot(self, of_libraries: list[Root], most_nodes: int = 200_000) -> Snapshot:
        case = self._case
        roots = [*user_roots(case), *self._census.generators(), *of_libraries]
        weigher = Weigher(case.leak.device, self._graphs, most_nodes)
        most = 1_000_000 if self._thorough else 200_000
        comes_last = functools.partial(bounds.comes_last, case)
        return Snapshot(case, roots, self._sample, weigher, most, comes_last, self._slots)

    def _sample(self, container: Any, parent: Any, edge: Edge) -> Pick:
        count, lengths = objects.length(container), self._lengths
        # By its place too, for a list that is replaced by a longer one.
        before = lengths.get(id(container), lengths.get((id(parent), edge), count))
        lengths.setdefault((id(parent), edge), count)
        if before <= WIDE or (self._thorough and count < 200_000):
            return Pick(count)
        return Pick(SAMPLE, max(count - before, 0))
