"""Compares three snapshots, and describes the holders that grew in both intervals."""

import collections
import contextlib
import functools
import gc
import itertools
import math
import operator
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...probes import heap
from ...support import debug
from .. import objects, sandbox
from ..diagnosis import EXPLAINED_SHARE, MAX_SHARE, MIN_SHARE, Diagnosis, matches
from ..naming import Names
from ..tensors import specimen
from . import indirect
from .holder import Gain, Growth, Holder, NewObjects, Owner
from .holder_causes import OpaqueItems
from .libraries import Addresses
from .snapshot import Account, Snapshot, Tally

# Each part of each holder is looked at after every line, which limits their number.
_MAX_HOLDERS = 6
_MAX_PARTS = 2000
_NUMBERS = {float, bool}  # These lie outside malloc's heap. An int may be a pointer into it.
# A holder counts as emptied now and then if it has under this share of all that has grown,
_EMPTIED_SHARE = 0.05
# or if its oldest item is no older than so many cycles.
_EMPTIED_CYCLES = 1.1
_REFERENCES_OF_A_SOLE_ITEM = 2  # its container's, and the argument of getrefcount


def grown_holders(
    diagnosis: Diagnosis, snapshots: Sequence[Snapshot], gap: int, in_libraries: set[int]
) -> list[Holder]:
    """Returns the holders that grew, largest first. Only the last snapshot needs its objects.

    `in_libraries` are the ids of containers that the first snapshot lacks, since they became roots
    only once they had grown.
    """
    with contextlib.closing(Addresses(diagnosis.budget)) as addresses:
        return _Comparison(diagnosis, snapshots, gap, in_libraries, addresses).holders()


@dataclass
class _Group:
    """Accounts whose paths differ only in numbers, such as one for each sample of a dataset."""

    scope: str  # the function or module in which the paths start
    paths: dict[Account, str] = field(default_factory=dict)
    # What they gained together in each of the two intervals.
    bytes: list[float] = field(default_factory=lambda: [0.0, 0.0])
    counts: list[int] = field(default_factory=lambda: [0, 0])
    nodes: int = 0  # in both
    has_namesake: bool = False  # in another scope, which grows too

    def add(self, account: Account, path: str, tallies: Sequence[Tally]) -> None:
        self.paths[account] = path
        self.nodes += tallies[-1].nodes - tallies[0].nodes
        for interval, (then, now) in enumerate(itertools.pairwise(tallies)):
            self.bytes[interval] += now.bytes - then.bytes
            self.counts[interval] += now.count + now.nodes - then.count - then.nodes

    @property
    def gains_bytes(self) -> bool:
        return min(self.bytes) > 0

    @property
    def gains_objects(self) -> bool:
        return min(self.counts) > 0

    @property
    def is_single(self) -> bool:
        return len(self.paths) == 1


class _Comparison:
    """Charges each snapshot's weights to the objects that all three have, and compares the sums."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        snapshots: Sequence[Snapshot],
        gap: int,
        in_libraries: set[int],
        addresses: Addresses,
    ) -> None:
        self._diagnosis, self._leak, self._gap = diagnosis, diagnosis.leak, gap
        self._in_libraries, self._addresses = in_libraries, addresses
        self._first, self._second, self._last = snapshots
        self._old = _lasting_branches(snapshots, in_libraries)
        self._tallies = [snapshot.tally(self._old) for snapshot in snapshots]
        self._names = Names()

    def holders(self) -> list[Holder]:
        holders, unweighed = list[Holder](), list[Holder]()
        for group in self._groups():
            if not self._is_a_cause(group):
                if holder := self._minor_holder(group):
                    unweighed.append(holder)
            elif holder := self._major_holder(group):
                holders.append(holder)
        if sum(holder.gain.rate for holder in holders) < EXPLAINED_SHARE * self._leak.rate:
            # What Python sees of these may be a small part, too.
            partly = [h for h in holders if h.gain.new.include_opaque and not h.recognised]
            for holder in [*partly, *unweighed][:_MAX_HOLDERS]:
                self._weigh_by_emptying(holder)
            holders += unweighed
        holders.sort(key=lambda holder: -holder.gain.rate)
        exempted = {cause.holder for cause in self._diagnosis.terms.exempted}
        return [holder for holder in holders if holder.name not in exempted][:_MAX_HOLDERS]

    def _groups(self) -> list[_Group]:
        """Returns the accounts whose bytes have changed, in groups."""
        groups: dict[tuple[str, str], _Group] = {}
        for account in dict.fromkeys(account for one in self._tallies for account in one):
            if account.owner not in self._old:
                continue
            first, second, third = (one.get(account) or Tally() for one in self._tallies)
            in_a_library = account.owner in self._in_libraries
            if in_a_library:
                first = _one_interval_before(second, third)
            if first.bytes == second.bytes == third.bytes:
                continue
            path, scope = self._path(account, wildcard=True)
            pattern = path if in_a_library else re.sub(r"\d+", "#", path)
            group = groups.setdefault((pattern, scope), _Group(scope))
            group.add(account, path, (first, second, third))
        growing = collections.Counter(key[0] for key, group in groups.items() if group.gains_bytes)
        for (pattern, scope), group in groups.items():
            group.has_namesake = bool(scope) and growing[pattern] > 1
        return list(groups.values())

    def _path(self, account: Account, wildcard: bool) -> tuple[str, str]:
        branch = self._last.branch_by_id[account.owner]
        return self._names.path(self._last.way_back(branch, account.variable), wildcard)

    def _per_step(self, gain: float) -> float:
        return gain / (2 * self._gap)

    def _is_a_cause(self, group: _Group) -> bool:
        leak, rate = self._leak, self._per_step(sum(group.bytes))
        if not group.gains_bytes:
            return False
        if not group.gains_objects:  # Then only even growth tells a leak from a varying size.
            is_even = matches(min(group.bytes), max(group.bytes))
            return is_even and MIN_SHARE * leak.rate <= rate < MAX_SHARE * leak.rate
        # However small it is, a block in malloc's heap can pin the free space around it.
        pins = leak.fragmented and any(self._tallies[-1][a].kinds - _NUMBERS for a in group.paths)
        return pins or rate >= MIN_SHARE * leak.rate

    def _major_holder(self, group: _Group) -> Holder | None:
        """Describes a group that is a cause, unless it has no name or is emptied now and then."""
        if not (holder := self._holder(group)):
            return None
        self._correct_for_acceleration(holder, group)
        identity = id(holder.find())
        length_before, length = self._first.lengths.get(identity), self._last.lengths.get(identity)
        if not group.gains_objects or (group.is_single and length_before == (length or 0)):
            holder.gain.growth = Growth.LARGER_OBJECTS
        may_be_a_buffer = group.is_single and not holder.gain.nodes and not self._leak.fragmented
        if may_be_a_buffer and self._is_emptied_now_and_then(identity):
            debug.log(f"diagnosis: `{holder.name}` grows, but is emptied now and then")
            self._diagnosis.clues.buffered = True
            return None
        kinds = self._tallies[-1][self._heaviest(group)].kinds
        return indirect.recognise_a_chain(holder, kinds, self._last, self._names)

    def _minor_holder(self, group: _Group) -> Holder | None:
        """Describes a group that looks light, if it gains objects that Python cannot weigh.

        It also notes the names of light groups, since a pattern of `allow` may be meant for one.
        """
        opaque = self._tallies[-1][next(iter(group.paths))].opaque
        may_hide_more = group.gains_objects and opaque is not None
        may_be_allowed = group.gains_bytes and bool(self._diagnosis.terms.allow)
        if not (may_hide_more or may_be_allowed) or not (holder := self._holder(group)):
            return None
        if may_be_allowed:
            self._diagnosis.clues.slight_holders.add(holder.name)
        if not may_hide_more:
            return None
        holder.recognised = OpaqueItems(example=specimen(opaque))
        return holder

    def _correct_for_acceleration(self, holder: Holder, group: _Group) -> None:
        """Gives a holder whose items get larger the lower rate that it had during the run."""
        diagnosis, bend, gain = self._diagnosis, self._leak.bend, holder.gain
        if group.bytes[1] - group.bytes[0] > bend.size * self._gap**2 / 2 > 0:
            steps_since = diagnosis.terms.now + diagnosis.budget.steps_taken - self._gap - bend.step
            gain.rate = max(gain.rate - bend.size * steps_since, MIN_SHARE * gain.rate)
            gain.accelerates = True

    def _is_emptied_now_and_then(self, identity: int) -> bool:
        """Returns True if an object is too light or its items too young to have grown all along."""
        leak, branch = self._leak, self._last.branch_by_id.get(identity)
        if not branch:
            return False
        before, now = self._first.lengths.get(identity, 0), self._last.lengths.get(identity, 0)
        age = now / self._per_step(now - before) if 0 < before < now else math.inf  # in steps
        is_young = age <= _EMPTIED_CYCLES * leak.cycle and age * leak.rate < leak.grown / 2
        return is_young or self._last.bytes_below[branch] < _EMPTIED_SHARE * leak.grown

    def _heaviest(self, group: _Group) -> Account:
        return max(group.paths, key=lambda account: self._tallies[-1][account].bytes)

    def _holder(self, group: _Group) -> Holder | None:
        """Describes a group. It returns None for a library's container that no module leads to."""
        last, account = self._last, self._heaviest(group)
        branch, owner = last.branch_by_id[account.owner], Owner.USER
        path, _ = self._path(account, wildcard=not group.is_single)
        name = path if group.is_single else _common_name([*group.paths.values()])
        root = last.root_of(branch)
        if last.ids[root] in self._in_libraries:
            if not (address := self._addresses.of(last.branches[root])):
                return None
            last.reroute(root, address.route(last.branches[root]))
            label, qualified = last.links[root][1].key, self._names.qualified(*address)
            path, name = path.replace(label, qualified), name.replace(label, qualified)
            owner = Owner.TEST_TOOL if address.belongs_to_a_test_tool else Owner.LIBRARY
        holder = Holder.at(last, branch, account.variable, path)
        holder.name = f"{name} in {group.scope}" if group.has_namesake else name
        holder.location.owner = owner
        holder.location.parts = [
            last.route(last.branch_by_id[part.owner]).then(part.variable)
            for part in itertools.islice(group.paths, _MAX_PARTS)
        ]
        new = self._new_objects(self._tallies[-1][account], holder.find())
        holder.gain = Gain(self._per_step(sum(group.bytes)), self._per_step(group.nodes), new)
        indirect.recognise_an_optimizer(holder, last, branch)
        return holder

    def _new_objects(self, tally: Tally, value: Any) -> NewObjects:
        if not tally.heaviest:
            return NewObjects()
        new = NewObjects.of(self._last.values[tally.heaviest.identity], value, tally.kinds)
        return new._replace(is_nested=self._last.branches[tally.heaviest.parent] is not value)

    def _weigh_by_emptying(self, holder: Holder) -> None:
        """Learns the weight of a container's items from what emptying it frees in a copy."""
        value, gain = holder.find(), holder.gain
        before = self._first.lengths.get(id(value))
        if before is None and (midway := self._second.lengths.get(id(value))):  # It is a library's.
            before = 2 * midway - objects.length(value)
        if before is None or len(holder.location.parts) > 1 or not objects.is_container(value):
            return
        if (gained := objects.length(value) - before) <= 0:
            return
        weigh = functools.partial(_freed_per_item, value)
        if cache := holder.library_cache():
            weigh = functools.partial(_freed_per_entry, cache, self._last, self._addresses)
        freed = sandbox.result_in_a_copy(self._diagnosis, float, weigh)
        rate = self._per_step((freed or 0) * gained)
        debug.log(f"diagnosis: emptying `{holder.name}` in a copy frees {freed} bytes an item")
        if rate >= MIN_SHARE * self._leak.rate:  # With less, something else may keep them too.
            newest = next((specimen(item) for _, item in objects.items(value, last=1)), None)
            gain.rate = max(rate, gain.rate)
            gain.new = gain.new._replace(heaviest=newest, is_nested=False)
            holder.recognised = None


def _lasting_branches(snapshots: Sequence[Snapshot], in_libraries: set[int]) -> set[int]:
    """Returns the ids of the branches that are the same object in all three snapshots."""
    first, second, last = snapshots
    lasting = {
        reference[0]
        for reference in second.references & last.references
        if reference in first.references or reference[0] in in_libraries
    }
    return lasting & {*first.ids, *in_libraries} & {*second.ids} & {*last.ids}


def _one_interval_before(second: Tally, third: Tally) -> Tally:
    """Returns the first tally that even growth would have had."""
    return Tally(
        2 * second.bytes - third.bytes,
        2 * second.count - third.count,
        2 * second.nodes - third.nodes,
    )


def _common_name(paths: Sequence[str]) -> str:
    """Writes `#` for each number in which the paths differ, so that it names all and no other."""
    columns = zip(*(re.split(r"(\d+|#)", path) for path in paths), strict=True)
    return "".join(column[0] if len({*column}) == 1 else "#" for column in columns)


def _freed_per_item(container: Any) -> float:
    """Empties a container, and returns the bytes that an item freed. It runs only in a copy."""
    # The other items, such as those that the snapshot has, are not freed.
    counts = map(sys.getrefcount, objects.values(container))
    sole_items = operator.countOf(counts, _REFERENCES_OF_A_SOLE_ITEM)
    before = heap.live_bytes()
    objects.container_base(type(container)).clear(container)
    return (before - heap.live_bytes()) / sole_items


def _freed_per_entry(cache: Any, snapshot: Snapshot, addresses: Addresses) -> float:
    """The same for an `lru_cache`, which also links its entries outside its table."""
    snapshot.release()
    addresses.close()
    gc.unfreeze()
    gc.collect()  # What it keeps may lie in reference cycles.
    entries, before = int(cache.cache_info().currsize), heap.live_bytes()
    cache.cache_clear()
    gc.collect()
    return (before - heap.live_bytes()) / entries
