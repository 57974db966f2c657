"""Find what keeps the memory: compare three snapshots, then see which line changes the holder."""

import collections
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..torch_private import is_torch
from . import allowed, blame, bounds, chains, objects, rehearsal
from .case import EXPLAINS, LEAST_SHARE, Case, Search
from .holder import Holder, report
from .libraries import Census, name_of
from .objects import Edge
from .slots import Slots
from .snapshot import SAMPLE, WIDE, Load, Pick, Snapshot, user_roots
from .tensors import Weigher

_TRACED_HOLDERS = 6
_WATCHED_OWNERS = 2000
_WEIGHING_GAP = 128
_NUMBERS = {float, bool}  # which lie outside malloc's heap; an int may be a pointer into it

# An object that lived through all snapshots, and the variable or attribute of it that the
# weight hangs from. No edge means its own size and its items.
Key = tuple[int, Edge | None]


@dataclass
class Tally:
    bytes: float = 0
    count: int = 0
    nodes: int = 0
    heaviest: Load | None = None
    opaque: Any = None  # one of its new objects that is of a compiled type
    kinds: set[type] = field(default_factory=set)


@dataclass
class _Group:
    """Owners whose paths differ only in an index, such as each sample of a dataset."""

    keys: list[Key] = field(default_factory=list)
    bytes: list[float] = field(default_factory=lambda: [0.0, 0.0])
    counts: list[int] = field(default_factory=lambda: [0, 0])
    nodes: int = 0


def find(case: Case, gap: int, thorough: bool, libraries: bool = True) -> Search:
    """`thorough` also looks inside the old items of long containers, which takes longer."""
    census = Census(case if libraries else None)
    lengths: dict[object, int] = {key: length for key, (_, length) in census.lengths.items()}
    graphs: dict[Any, list[int]] = {}
    slots = Slots()

    def sampler(container: Any, parent: Any, edge: Edge) -> Pick:
        count = objects.length(container)
        # By its place too, for a list that is replaced by a longer one.
        before = lengths.get(id(container), lengths.get((id(parent), edge), count))
        lengths.setdefault((id(parent), edge), count)
        if before <= WIDE or (thorough and count < 200_000):
            return Pick(count)
        return Pick(SAMPLE, max(count - before, 0))

    snapshots, comes_last = [], functools.partial(bounds.comes_last, case)
    for round_ in range(3):
        yield from case.advance(gap * bool(round_))
        roots = [*user_roots(case), *census.generators, *(census.grown() if round_ else ())]
        weigher = Weigher(case.leak.device, graphs, 200_000 if round_ else 2000)
        most = 1_000_000 if thorough else 200_000
        keep = round_ == 2
        snapshots.append(Snapshot(case, roots, sampler, weigher, most, keep, comes_last, slots))
    # A stair that fell into a short gap stands for a whole cycle.
    holders = _holders(case, snapshots, max(gap, round(case.leak.cycle) * case.leak.stairs), census)
    for holder in (holder for holder in holders if slots.fills(holder.value)):
        holder.by_index, holder.swells = True, False
    del snapshots, census
    graphs.clear()
    # What is to be subtracted has to be weighed over more steps than what is only named.
    wide = min(_WEIGHING_GAP, int(case.seconds / 12 / max(case.step_seconds, 1e-9)))
    if (
        libraries
        and wide >= 4 * gap
        and case.affords(2 * wide - 1)
        and any(_excusable(case, h) for h in holders)
    ):
        del holders
        yield from find(case, wide, thorough)
        return
    try:
        yield from blame.lines(case, holders, gap)
        if not case.leak.within_epoch:
            yield from bounds.find(case, holders, case.fitting(gap, 2))
    finally:
        for holder in holders:
            report(case, holder, holder.place)


def _excusable(case: Case, holder: Holder) -> bool:
    if case.leak.within_epoch:
        return False
    limited = holder.by_index or bounds.capacity(holder.value)
    return bool(limited or allowed.pattern_for(holder.name, case.terms.allow))


def tally(snapshot: Snapshot, old: set[int], only: set[int] | None = None) -> dict[Key, Tally]:
    """Charge each object to the nearest of its owners that is `old`.

    With `only`, an object counts if it, or one between it and that owner, is in that set.
    """
    anchors: list[Key] = [(0, None)]
    counted = [False]
    for branch, (parent, edge) in zip(snapshot.branches[1:], snapshot.links[1:], strict=True):
        anchors.append(
            (id(branch), None) if id(branch) in old else _key(snapshot, anchors, old, parent, edge)
        )
        counted.append(id(branch) not in old)
    tallies: dict[Key, Tally] = collections.defaultdict(Tally)
    for load in snapshot.loads:
        if only is not None and load.identity not in only and not counted[load.parent]:
            continue
        own = load.branch >= 0
        entry = tallies[anchors[load.branch] if own else _key(snapshot, anchors, old, *load[:2])]
        entry.bytes += load.bytes
        entry.count += 1
        entry.nodes += load.nodes
        if load.identity not in old and (not entry.heaviest or load.bytes >= entry.heaviest.bytes):
            entry.heaviest = load
        if load.identity not in old and type(load.value) not in entry.kinds:
            entry.kinds.add(type(load.value))
            entry.opaque = load.value if objects.is_opaque(type(load.value)) else entry.opaque
    return tallies


def _key(snapshot: Snapshot, anchors: list[Key], old: set[int], parent: int, edge: Edge) -> Key:
    owner = snapshot.branches[parent]
    if id(owner) not in old:
        return anchors[parent]
    return id(owner), edge if edge.kind in ("name", "attribute") else None


def _holders(case: Case, snapshots: Sequence[Snapshot], gap: int, census: Census) -> list[Holder]:
    """Owners that grew in both intervals, the largest first."""
    last = snapshots[-1]
    first, second, third = ({id(branch) for branch in s.branches[1:]} for s in snapshots)
    # A library's container joins the walk only once it has grown, with its new items alone.
    late = {id(root) for _, root in census.grown()} - first
    old = (first | late) & second & third
    tallies = [tally(snapshot, old) for snapshot in snapshots]
    where = {id(branch): index for index, branch in enumerate(last.branches)}
    groups: dict[str, _Group] = collections.defaultdict(_Group)
    for key in {key for one in tallies for key in one if key[0] in old}:
        a, b, c = (one.get(key) or Tally() for one in tallies)
        if key[0] in late:
            a = Tally(2 * b.bytes - c.bytes, 2 * b.count - c.count, 2 * b.nodes - c.nodes)
        if not a.bytes == b.bytes == c.bytes:
            path = last.path(where[key[0]], key[1], wildcard=True)
            group = groups[path if key[0] in late else re.sub(r"\d+", "#", path)]
            group.keys.append(key)
            group.nodes += c.nodes - a.nodes
            for interval, (then, now) in enumerate(((a, b), (b, c))):
                group.bytes[interval] += now.bytes - then.bytes
                group.counts[interval] += now.count + now.nodes - then.count - then.nodes
    holders, unweighed = [], []
    weights, depths = last.extents()
    for group in groups.values():
        rate = sum(group.bytes) / (2 * gap)
        more_objects = min(group.counts) > 0
        # With no more objects than before, only even growth tells a leak from a varying size.
        even = min(group.bytes) > 0.7 * max(group.bytes) and rate < 3 * case.leak.rate
        pins = case.leak.fragmented and any(
            key in tallies[-1] and tallies[-1][key].kinds - _NUMBERS for key in group.keys
        )
        large = rate >= LEAST_SHARE * case.leak.rate or (pins and more_objects)
        if min(group.bytes) > 0 and (more_objects or even) and large:
            holder = _holder(last, where, tallies[-1], group, gap)
            if group.bytes[1] - group.bytes[0] > case.leak.bend.size * gap**2 / 2 > 0:
                # Its items get larger, so it grew more slowly while the run was measured.
                holder.bend = case.leak.bend
                since = case.terms.now + case.steps_taken - gap - holder.bend.step
                holder.rate = max(rate - holder.bend.size * since, LEAST_SHARE * rate)
            length = snapshots[0].lengths.get(id(holder.value))
            alike = length is not None and length == last.lengths.get(id(holder.value))
            holder.swells = not more_objects or (alike and len(group.keys) == 1)
            below = where.get(id(holder.value), 0)
            gained = last.lengths.get(id(holder.value), 0) - (length or math.inf)
            age = 2 * gap * (1 + (length or 0) / gained) if gained > 0 else math.inf
            light = below and len(group.keys) == 1 and _is_emptied(case, weights[below], age)
            if not light or holder.nodes or case.leak.fragmented:
                holders.append(chains.recognise(holder, last, where, depths))
            else:
                case.buffered = True
            continue
        if min(group.bytes) > 0 and case.terms.allow:
            case.slight.add(_holder(last, where, tallies[-1], group, gap).name)
        if more_objects and (kept := tallies[-1][group.keys[0]].opaque) is not None:
            holder = _holder(last, where, tallies[-1], group, gap)
            unweighed.append(replace(holder, example=kept, cause="opaque"))
    if sum(holder.rate for holder in holders) < EXPLAINS * case.leak.rate:
        # What Python sees of these may be a small part, too.
        partly = [h for h in holders if not h.cause and any(map(objects.is_opaque, h.kinds))]
        for holder in [*partly, *unweighed][:_TRACED_HOLDERS]:
            _weigh_by_release(case, holder, snapshots[0], gap)
        holders += (h for h in unweighed if h.cause or h.rate >= LEAST_SHARE * case.leak.rate)
    holders.sort(key=lambda holder: -holder.rate)
    excused = {growth.path for growth in case.excused}
    for holder in holders[: _TRACED_HOLDERS + len(excused)]:
        if holder.name.startswith("<"):
            holder.name, holder.in_library = name_of(holder.owner), True
    return [holder for holder in holders if holder.name not in excused][:_TRACED_HOLDERS]


def _is_emptied(case: Case, weight: float, age: float) -> bool:
    """What has grown all along is heavy by now, and has the items of more steps than a cycle's."""
    leak = case.leak
    young = age <= 1.1 * leak.cycle and 2 * age * leak.rate < leak.grown
    return young or weight < leak.grown / 20


def _weigh_by_release(case: Case, holder: Holder, first: Snapshot, gap: int) -> None:
    value = holder.value
    if (before := first.lengths.get(id(value))) is None or len(holder.slots) > 1:
        return
    count = objects.length(value)
    if count > before and (freed := rehearsal.freed_by_emptying(case, value)):
        rate = freed * (count - before) / (2 * gap)
        if rate >= LEAST_SHARE * case.leak.rate:  # less may mean that something else keeps them too
            holder.rate, holder.cause, holder.nested = max(rate, holder.rate), "", False
            holder.example = next((item for _, item in objects.items(value, 0, 1)), None)


def _holder(
    last: Snapshot, where: dict[int, int], tallies: dict[Key, Tally], group: _Group, gap: int
) -> Holder:
    key = max(group.keys, key=lambda key: tallies[key].bytes)
    heaviest = tallies[key].heaviest
    holder = Holder(
        name=last.path(where[key[0]], key[1], wildcard=len(group.keys) > 1),
        owner=last.branches[where[key[0]]],
        edge=key[1],
        rate=sum(group.bytes) / (2 * gap),
        nodes=group.nodes / (2 * gap),
        example=heaviest and heaviest.value,
        kinds=frozenset(tallies[key].kinds),
        slots=[(last.branches[where[owner]], edge) for owner, edge in group.keys[:_WATCHED_OWNERS]],
    )
    holder.nested = bool(heaviest and last.branches[heaviest.parent] is not holder.value)
    holder.hidden = not (key[1] or last.links[where[key[0]]][1].kind)
    parent = holder.parent = last.branches[last.links[where[key[0]]][0]]
    if is_torch(type(parent), "optim.Optimizer") and holder.owner is parent.state:
        # step() only follows suit: the cause is the line that changes the parameters.
        groups = parent.param_groups
        holder.slots = [(groups, None), *((one, Edge("item", "params")) for one in groups[:WIDE])]
        holder.cause = "optimizer"
    return holder
