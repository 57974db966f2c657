"""The searches for a holder. They differ in the steps between snapshots, and in their depth."""

import enum
import functools
import math
from typing import Any

from ...probes import heap
from .. import evenness, naming, objects
from ..diagnosis import SHORT_GAP, Diagnosis, FurtherSteps
from ..objects import Edge, Part, undisturbed
from ..tensors import KnownNodes, Weigher
from . import blame, bounds, comparison, snapshot
from .holder import Contents, Growth, Holder
from .libraries import ContainerLengths
from .snapshot import LONG, MAX_NODES, MAX_OBJECTS, SAMPLE, Pick, Rules, Snapshot
from .tables import Tables

_GAPS = 4  # A search takes up to so many gaps: two to compare, one to trace and one for bounds.
# Growth that is to be subtracted is weighed again over this gap, for a more exact rate, if that is
# so many times longer than the first gap, and takes no more than this share of the time.
_WEIGHING_GAP = 128
_WORTH_WEIGHING_AGAIN = 4
_WEIGHING_SHARE = 1 / 12
# Within an epoch, a look that spans the epoch's end finds nothing. So short ones are repeated.
_TRIES_WITHIN_AN_EPOCH = 3
_GAPS_IN_AN_EPOCH = 8
_MAX_OBJECTS_IF_DEEP = 1_000_000
_MAX_NODES_AT_FIRST = 2000  # The first snapshot only has to mark the newest nodes of a graph.


class Reach(enum.Flag):
    """Where a search looks, besides short containers and the new items of long ones."""

    LIBRARIES = enum.auto()
    OLD_ITEMS = enum.auto()  # of long containers, which takes longer


_LONG_GAPS = {128: Reach.LIBRARIES | Reach.OLD_ITEMS, 512: Reach.LIBRARIES}


def over_a_short_gap(diagnosis: Diagnosis) -> FurtherSteps:
    """Finds most holders, in the fewest steps."""
    budget = diagnosis.budget
    live_before, steps_before = heap.live_bytes(), budget.steps_taken
    yield from _find(diagnosis, budget.fitting(diagnosis.short_gap, _GAPS))
    evenness.check_stairs(
        diagnosis, heap.live_bytes() - live_before, budget.steps_taken - steps_before
    )


def of_batches(diagnosis: Diagnosis) -> FurtherSteps:
    """Finds a holder of batches, and leaves steps for the search for their descriptors."""
    yield from _find(diagnosis, diagnosis.budget.fitting(SHORT_GAP, _GAPS + 2))


def within_an_epoch(diagnosis: Diagnosis) -> FurtherSteps:
    """Finds a holder that is emptied once an epoch. No other search can, so it is the last."""
    gap = min(max(int(diagnosis.leak.cycle / _GAPS_IN_AN_EPOCH), 1), SHORT_GAP)
    for _ in range(_TRIES_WITHIN_AN_EPOCH):
        if not diagnosis.explained:
            yield from _find(diagnosis, diagnosis.budget.fitting(gap, _GAPS))
    diagnosis.stop("the memory is freed at the end of each epoch")


def over_a_cycle(diagnosis: Diagnosis) -> FurtherSteps:
    """Finds the holder that a buffer is emptied into."""
    gap = math.ceil(diagnosis.leak.cycle)
    if diagnosis.budget.affords(2 * gap):
        yield from _find(diagnosis, gap)


def over_long_gaps(diagnosis: Diagnosis) -> FurtherSteps:
    """Finds a holder that grows only now and then, if that leaves time for other searches."""
    for gap, reach in _LONG_GAPS.items():
        if not diagnosis.explained and diagnosis.budget.affords(2 * gap):
            diagnosis.clues.long_gaps_tried.add(gap)
            yield from _find(diagnosis, gap, reach)


def over_untried_gaps(diagnosis: Diagnosis) -> FurtherSteps:
    """Spends what is left of the budget on the long gaps that have not been tried."""
    for gap, reach in _LONG_GAPS.items():
        has_room = diagnosis.budget.steps_left >= (_GAPS - 1) * gap
        if has_room and not diagnosis.explained and gap not in diagnosis.clues.long_gaps_tried:
            yield from _find(diagnosis, gap, reach)


def in_old_items(diagnosis: Diagnosis) -> FurtherSteps:
    """Finds a holder inside an old item of a long container."""
    yield from _find(diagnosis, diagnosis.budget.fitting(diagnosis.gap, _GAPS), Reach.OLD_ITEMS)


def _find(diagnosis: Diagnosis, gap: int, reach: Reach = Reach.LIBRARIES) -> FurtherSteps:
    """Compares three snapshots, `gap` steps apart, and adds a cause for each holder that grew."""
    budget, leak = diagnosis.budget, diagnosis.leak
    with undisturbed():
        snapshots = _ThreeSnapshots(diagnosis, reach)
        snapshots.take_first()
    yield from budget.advance(gap)
    with undisturbed():
        snapshots.take_second()
    yield from budget.advance(gap)
    with undisturbed():
        # A stair that fell into a short gap stands for a whole cycle.
        holders = snapshots.compare_with_third(max(gap, round(leak.cycle)) if leak.stairs else gap)
        del snapshots
    if not holders:
        return
    if Reach.LIBRARIES in reach and (longer := _gap_to_weigh_again(diagnosis, holders, gap)):
        yield from _find(diagnosis, longer, reach)
        return
    try:
        yield from blame.find_lines(diagnosis, holders, gap)
        if not leak.within_epoch:
            yield from bounds.find(diagnosis, holders, budget.fitting(gap, 2))
    finally:
        for holder in holders:
            if not holder.lacks_evidence:
                diagnosis.add(holder.cause(), blame.gauge(holder))
                diagnosis.counters[holder.name] = holder.count_items


def _gap_to_weigh_again(diagnosis: Diagnosis, holders: list[Holder], gap: int) -> int | None:
    """Returns a longer gap if a holder's growth may be exempted, and the budget has room for it."""
    budget = diagnosis.budget
    longer = min(_WEIGHING_GAP, int(budget.steps_in(_WEIGHING_SHARE * budget.seconds)))
    if diagnosis.leak.within_epoch or longer < _WORTH_WEIGHING_AGAIN * gap:
        return None
    may_be_exempted = any(
        holder.gain.growth is Growth.PLACES_FILL
        or bounds.capacity(holder.find())
        or naming.pattern_for(holder.name, diagnosis.terms.allow)
        for holder in holders
    )
    return longer if may_be_exempted and budget.affords(2 * longer - 1) else None


class _ThreeSnapshots:
    """Takes the snapshots of one search. Between them it knows objects by their ids alone."""

    def __init__(self, diagnosis: Diagnosis, reach: Reach) -> None:
        self._diagnosis, self._is_deep = diagnosis, Reach.OLD_ITEMS in reach
        self._containers = ContainerLengths(diagnosis.budget)
        if Reach.LIBRARIES in reach:
            self._containers.record()
        # By a container's parent and edge, for a list that is replaced by a longer one.
        self._first_lengths: dict[tuple[int, Edge], int] = {}
        self._nodes: KnownNodes = {}
        self._tables = Tables()
        self._earlier: list[Snapshot] = []

    def take_first(self) -> None:
        self._keep(self._take([], _MAX_NODES_AT_FIRST))

    def take_second(self) -> None:
        self._keep(self._take(self._containers.find_grown(self._earlier[0].ids), MAX_NODES))

    def compare_with_third(self, gap: int) -> list[Holder]:
        snapshots = [*self._earlier, self._take(self._containers.find_again(), MAX_NODES)]
        holders = comparison.grown_holders(self._diagnosis, snapshots, gap, self._containers.grown)
        for holder in holders:
            if self._tables.is_filling(value := holder.find()):
                holder.gain.growth = Growth.PLACES_FILL
                holder.contents = Contents.of(value, Growth.PLACES_FILL)
        return holders

    def _keep(self, taken: Snapshot) -> None:
        taken.release()
        self._earlier.append(taken)

    def _take(self, in_libraries: list[Part], max_nodes: int) -> Snapshot:
        diagnosis = self._diagnosis
        roots = [*snapshot.user_roots(diagnosis), *self._containers.generators(), *in_libraries]
        rules = Rules(
            self._pick,
            Weigher(diagnosis.leak.device, max_nodes, self._nodes),
            max_objects=_MAX_OBJECTS_IF_DEEP if self._is_deep else MAX_OBJECTS,
            # Evicting an item frees only what nothing else keeps.
            comes_last=functools.partial(bounds.may_evict, diagnosis.terms),
            known_tables=self._tables,
        )
        taken = snapshot.take(diagnosis, roots, rules)
        self._nodes |= rules.weigher.nodes
        return taken

    def _pick(self, container: Any, parent: Any, edge: Edge) -> Pick:
        """Picks all of a container that was short at first. Of a long one, it picks what is new."""
        length = objects.length(container)
        before = self._first_lengths.setdefault((id(parent), edge), length)
        before = self._containers.lengths.get(id(container), before)
        if before <= LONG or (self._is_deep and length < MAX_OBJECTS):
            return Pick(length)
        return Pick(SAMPLE, max(length - before, 0))
