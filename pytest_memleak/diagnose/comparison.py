"""Compare three snapshots, and describe the holders that grew in both intervals."""

import collections
import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..compat.torch_private import is_torch
from . import chains, objects, sandbox
from .diagnosis import EXPLAINS, LEAST_SHARE, Diagnosis
from .holder import Holder, specimen
from .libraries import Addresses
from .naming import Names
from .objects import Edge
from .snapshot import WIDE, Snapshot
from .tally import Key, Tally, tally

_TRACED_HOLDERS = 6
_WATCHED_OWNERS = 2000
_NUMBERS = {float, bool}  # which lie outside malloc's heap; an int may be a pointer into it


@dataclass
class _Group:
    """Owners whose paths differ only in numbers, such as each sample of a dataset."""

    scope: str
    paths: dict[Key, str] = field(default_factory=dict)
    bytes: list[float] = field(default_factory=lambda: [0.0, 0.0])
    counts: list[int] = field(default_factory=lambda: [0, 0])
    nodes: int = 0
    has_namesake: bool = False  # in another function or module, which grows too


def grown(case: Diagnosis, snapshots: Sequence[Snapshot], gap: int, late: set[int]) -> list[Holder]:
    """Returns the largest holders first. Only the last snapshot need still have its objects.

    The containers whose ids are `late` are libraries', which joined the walk once they had grown.
    """
    with contextlib.closing(Addresses(case)) as addresses:
        return _Comparison(case, snapshots, gap, late, addresses).holders()


class _Comparison:
    def __init__(
        self,
        case: Diagnosis,
        snapshots: Sequence[Snapshot],
        gap: int,
        late: set[int],
        addresses: Addresses,
    ) -> None:
        self._case, self._gap, self._late, self._addresses = case, gap, late, addresses
        self._first, second, self._last = snapshots
        self._where = {identity: index for index, identity in enumerate(self._last.ids)}
        lasting = second.references & self._last.references
        old = {ids[0] for ids in lasting if ids in self._first.references or ids[0] in late}
        self._old = old & self._where.keys() & {*second.ids} & {*self._first.ids, *late}
        self._tallies = [tally(snapshot, self._old) for snapshot in snapshots]
        self._weights, self._depths = self._last.extents()
        self._names = Names()

    def holders(self) -> list[Holder]:
        case, holders, unweighed = self._case, list[Holder](), list[Holder]()
        for group in self._groups():
            if self._is_a_cause(group):
                holders += filter(None, [self._cause(group)])
                continue
            kept = self._tallies[-1][next(iter(group.paths))].opaque
            hides_more = min(group.counts) > 0 and kept is not None
            slight = min(group.bytes) > 0 and case.terms.allow
            if (slight or hides_more) and (holder := self._holder(group)):
                case.slight.update([holder.name] * bool(slight))
                if hides_more:
                    holder.example, holder.cause = specimen(kept), "opaque"
                    unweighed.append(holder)
        if sum(holder.rate for holder in holders) < EXPLAINS * case.leak.rate:
            # What Python sees of these may be a small part, too.
            partly = [holder for holder in holders if holder.keeps_opaque and not holder.cause]
            for holder in [*partly, *unweighed][:_TRACED_HOLDERS]:
                self._weigh_by_release(holder)
            holders += (h for h in unweighed if h.cause or h.rate >= LEAST_SHARE * case.leak.rate)
        holders.sort(key=lambda holder: -holder.rate)
        exempted = {growth.path for growth in case.exempted}
        return [holder for holder in holders if holder.name not in exempted][:_TRACED_HOLDERS]

    def _groups(self) -> list[_Group]:
        groups: dict[tuple[str, str], _Group] = {}
        for key in dict.fromkeys(key for one in self._tallies for key in one):
            a, b, c = (one.get(key) or Tally() for one in self._tallies)
            if key[0] in self._late:
                a = Tally(2 * b.bytes - c.bytes, 2 * b.count - c.count, 2 * b.nodes - c.nodes)
            if key[0] not in self._old or a.bytes == b.bytes == c.bytes:
                continue
            path, scope = self._path(key, wildcard=True)
            alike = path if key[0] in self._late else re.sub(r"\d+", "#", path)
            group = groups.setdefault((alike, scope), _Group(scope))
            group.paths[key] = path
            group.nodes += c.nodes - a.nodes
            for interval, (then, now) in enumerate(((a, b), (b, c))):
                group.bytes[interval] += now.bytes - then.bytes
                group.counts[interval] += now.count + now.nodes - then.count - then.nodes
        growing = collections.Counter(path for (path, _), g in groups.items() if min(g.bytes) > 0)
        for (path, scope), group in groups.items():
            group.has_namesake = bool(scope) and growing[path] > 1
        return list(groups.values())

    def _path(self, key: Key, wildcard: bool) -> tuple[str, str]:
        return self._names.path(self._last.way_back(self._where[key[0]], key[1]), wildcard)

    def _is_a_cause(self, group: _Group) -> bool:
        leak, rate = self._case.leak, sum(group.bytes) / (2 * self._gap)
        more_objects = min(group.counts) > 0
        # With no more objects than before, only even growth tells a leak from a varying size.
        even = min(group.bytes) > 0.7 * max(group.bytes) and rate < 3 * leak.rate
        pins = leak.fragmented and any(self._tallies[-1][k].kinds - _NUMBERS for k in group.paths)
        large = rate >= LEAST_SHARE * leak.rate or (pins and more_objects)
        return min(group.bytes) > 0 and (more_objects or even) and large

    def _cause(self, group: _Group) -> Holder | None:
        """Returns None for a holder that has no name, or that is emptied now and then."""
        if not (holder := self._holder(group)):
            return None
        case, gap, alone = self._case, self._gap, len(group.paths) == 1
        if group.bytes[1] - group.bytes[0] > case.leak.bend.size * gap**2 / 2 > 0:
            # Its items get larger, so it grew more slowly while the run was measured.
            holder.bend = case.leak.bend
            since = case.terms.now + case.steps_taken - gap - holder.bend.step
            holder.rate = max(holder.rate - holder.bend.size * since, LEAST_SHARE * holder.rate)
        identity = id(holder.route.find())
        length, now = self._first.lengths.get(identity), self._last.lengths.get(identity, 0)
        holder.swells = min(group.counts) <= 0 or (length == now and alone)
        gained, below = now - (length or math.inf), self._where.get(identity, 0)
        age = 2 * gap * (1 + (length or 0) / gained) if gained > 0 else math.inf
        light = below and alone and _is_emptied(case, self._weights[below], age)
        if light and not (holder.nodes or case.leak.fragmented):
            case.buffered = True
            return None
        kinds = self._tallies[-1][self._heaviest(group)].kinds
        return chains.recognise(holder, kinds, self._last, self._depths, self._names)

    def _heaviest(self, group: _Group) -> Key:
        return max(group.paths, key=lambda key: self._tallies[-1][key].bytes)

    def _holder(self, group: _Group) -> Holder | None:
        """Returns None for a library's container to which no way leads from any module."""
        last, key = self._last, self._heaviest(group)
        branch, entry = self._where[key[0]], self._tallies[-1][key]
        variable, _ = self._path(key, wildcard=len(group.paths) > 1)
        name = _common_name([*group.paths.values()]) if len(group.paths) > 1 else variable
        root, address = last.root_of(branch), None
        if last.ids[root] in self._late:
            if not (address := self._addresses.of(last.branches[root])):
                return None
            last.reroute(root, address.route(last.branches[root]))
            qualified, label = self._names.qualified(*address), last.links[root][1].key
            variable, name = (path.replace(label, qualified) for path in (variable, name))
        holder = Holder.at(last, branch, key[1], variable)
        holder.name = f"{name} in {group.scope}" if group.has_namesake else name
        holder.rate, holder.nodes = (
            sum(group.bytes) / (2 * self._gap),
            group.nodes / (2 * self._gap),
        )
        holder.in_library = address is not None
        holder.of_a_test_tool = address is not None and address.is_a_test_tools
        watched = [*group.paths][:_WATCHED_OWNERS]
        holder.slots = [last.route(self._where[owner]).then(edge) for owner, edge in watched]
        holder.describe_growth(entry.heaviest and last.values[entry.heaviest.identity], entry.kinds)
        if entry.heaviest:
            holder.nested = last.branches[entry.heaviest.parent] is not holder.route.find()
        self._recognise_an_optimizer(holder, branch)
        return holder

    def _recognise_an_optimizer(self, holder: Holder, branch: int) -> None:
        """Its `step` only follows suit: the cause is the line that changes its parameters."""
        above = self._last.links[branch][0]
        owner, parent = self._last.branches[branch], self._last.branches[above]
        if is_torch(type(parent), "optim.Optimizer") and owner is parent.state:
            groups = self._last.route(above).then(Edge("attribute", "param_groups"))
            each = (groups.then(Edge("item", i)) for i in range(len(parent.param_groups[:WIDE])))
            holder.slots = [groups, *(one.then(Edge("item", "params")) for one in each)]
            holder.cause = "optimizer"

    def _weigh_by_release(self, holder: Holder) -> None:
        case, value = self._case, holder.route.find()
        if (before := self._first.lengths.get(id(value))) is None or len(holder.slots) > 1:
            return
        count = objects.length(value)
        if count > before and (freed := sandbox.freed_by_emptying(case, value)):
            rate = freed * (count - before) / (2 * self._gap)
            if rate >= LEAST_SHARE * case.leak.rate:  # with less, something else may keep them too
                holder.rate, holder.cause, holder.nested = max(rate, holder.rate), "", False
                holder.example = next((specimen(v) for _, v in objects.items(value, 0, 1)), None)


def _common_name(paths: Sequence[str]) -> str:
    """Writes `#` for each number in which the paths differ, so that it names all and no other."""
    columns = zip(*(re.split(r"(\d+|#)", path) for path in paths), strict=True)
    return "".join(column[0] if len({*column}) == 1 else "#" for column in columns)


def _is_emptied(case: Diagnosis, weight: float, age: float) -> bool:
    """What has grown all along is heavy by now, and has the items of more steps than a cycle's."""
    leak = case.leak
    young = age <= 1.1 * leak.cycle and 2 * age * leak.rate < leak.grown
    return young or weight < leak.grown / 20
