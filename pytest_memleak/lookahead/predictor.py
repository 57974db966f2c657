"""Choose the steps to follow, and turn what they show into events."""

import contextlib
import linecache
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..recording import Event
from . import linear
from .syntax import Kind, Site, calls, names
from .tracer import Step, Tracer, Visit

FIRST_LOOK = (3, 4, 5, 6)  # steps; the first two are unlike the rest
_MOST_STEPS = 32  # that are followed in one run
_SHORT = 40  # a period of which three passes are followed, not two
_FEW_VISITS = 8
_CAPACITY = re.compile(r"(?i).*(cap|size|len|limit|full|items|entries|keep|window)")
_TICK = 0.01  # seconds, in which a clock's course is counted
_LAST_STEP = re.compile(
    r"(?i)_*(maximum$|(max|total|num)_?(train(ing)?_?)?(time)?(step|iter|update))"
)


class Limit(NamedTuple):
    """A line that may limit a container from some step on."""

    event: Event
    file: str
    lines: range  # of its function
    touched: frozenset[int]  # the objects that it reads
    length: int | None  # if it tests a length: what that will be then
    steers: frozenset[str] | None  # the names in its branches, unless it looks like a limit anyway


class EventPredictor:
    def __init__(self, root: Path, again: bool) -> None:
        """It looks `again` at each event, for those that only that one leads to."""
        self.due = FIRST_LOOK[0] - 1  # the count of finished steps at which it is to be called
        self.changes = 0
        self._root, self._again, self._tracer = root, again, Tracer()
        self._looks: list[tuple[int, ...]] = [FIRST_LOOK]
        self._planned = set(self._looks)
        self._seen: dict[int, Step] = {}
        self._following = contextlib.ExitStack()
        self._events: dict[tuple[Site, int], list[Event]] = {}
        self._limits: dict[Site, Limit] = {}

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._tracer.notes)

    @property
    def limits(self) -> list[Limit]:
        return list(self._limits.values())

    def events(self, step_seconds: float) -> tuple[Event, ...]:
        def in_steps(event: Event) -> Event:
            steps = math.ceil((event.seconds or 0) / max(step_seconds, 1e-9))
            return replace(event, first=steps, period=steps) if steps else event

        found = (in_steps(event) for events in self._events.values() for event in events)
        return tuple(dict.fromkeys(found))

    def close(self) -> None:
        self._following.close()
        self._looks.clear()
        self._seen.clear()
        self.due = -1

    def pause(self) -> None:
        self._following.close()

    def between(self, done: int) -> None:
        """After `done` steps, and before the next."""
        for look in [look for look in self._looks if look[-1] <= done]:
            self._looks.remove(look)
            if all(step in self._seen for step in look):
                self._learn(look)
        if FIRST_LOOK in self._looks and self._seen and not self._may_show_more():
            self._looks.remove(FIRST_LOOK)
        wanted = {step for look in self._looks for step in look}
        self._seen = {step: seen for step, seen in self._seen.items() if step in wanted}
        if done + 1 in wanted:
            self._seen[done + 1] = self._following.enter_context(self._tracer.step())
            self.due = done + 1
        else:
            self._tracer.forget_returns()
            self.due = min((step for step in wanted if step > done), default=0) - 1

    def _may_show_more(self) -> bool:
        """An event needs a site that each step of the look passes, with a number that moves."""
        first, *later = self._seen.values()
        for site, visits in first.visits.items():
            if not all(site in step.visits for step in later):
                continue
            for nth in zip(visits, *(step.visits[site] for step in later), strict=False):
                for column in zip(*(visit.readings for visit in nth), strict=True):
                    still = later and site.kind is not Kind.LOOP and len({*column}) == 1
                    kind = type(column[-1])
                    if kind is linear.Chance or (kind in (int, float) and not still):
                        return True
        return False

    def _learn(self, look: Sequence[int]) -> None:
        steps, gap = [self._seen[step] for step in look], look[1] - look[0]
        for site in steps[-1].visits:
            # In an inner loop, two readings will often look like a counter's by chance.
            inner = len(steps) < 3 and len(steps[-1].visits[site]) > _FEW_VISITS
            if inner or not all(site in step.visits for step in steps):
                continue
            # One line may serve several triggers, so a step's nth visit is set against the nth.
            for nth, visits in enumerate(zip(*(s.visits[site] for s in steps), strict=False)):
                if gap > 1 and (site, nth) in self._events:
                    continue  # steps that lie apart would see a known period at one phase only
                if site.kind is Kind.LOOP:
                    events = [] if nth else [*self._epochs(site, steps, gap)]
                else:
                    events = self._turns(site, visits, look[-1], gap)
                if events and site.kind is not Kind.WRAP and not self._is_no_event(site):
                    self._keep(site, nth, events, look[-1], gap)

    def _is_no_event(self, site: Site) -> bool:
        """The job's end, or a bend in a schedule. A like loop after it makes it a phase's end."""
        code, outline, _ = self._tracer.spots[site]
        ends = site.ends is not None and site.ends is self._tracer.outermost
        last = getattr(site.ends, "end_lineno", 0)
        later = (loop for loop in outline.loops if loop.lineno > last)
        return code in self._tracer.schedules or (
            ends and not any(calls(loop) & calls(site.ends or loop) for loop in later)
        )

    def _keep(self, site: Site, nth: int, events: list[Event], now: int, gap: int) -> None:
        match self._events.get((site, nth)), events:
            case [before], [again] if not (before.period or again.period) and before.first <= now:
                # It has come, and lies ahead once more: a count was reset, or a deadline moved.
                events = [replace(before, period=again.first - before.first, perhaps_the_end=False)]
                self._limits.pop(site, None)
            case [_, *_], _:
                return
        self._events[site, nth] = events
        self.changes += 1
        for event in events if self._again else ():
            if event.period and event.period > 1 and not event.seconds:
                first = event.first + event.period * (event.first <= now)
                self._plan(range(first, first + 3 * event.period, event.period))
            elif not event.period and gap == 1:
                self._plan(range(event.first + 1, event.first + 4))

    def _plan(self, steps: range) -> None:
        look = tuple(steps[: 3 if steps.step <= _SHORT else 2])
        if look not in self._planned and len({*look}.union(*self._planned)) <= _MOST_STEPS:
            self._planned.add(look)
            self._looks.append(look)

    def _event(self, site: Site, first: int, period: int | None = None) -> Event:
        file = self._tracer.spots[site].code.co_filename
        cached = file in linecache.cache
        source = linecache.getline(file, site.line).strip()[:200]
        if not cached:
            linecache.cache.pop(file, None)
        name = file.removeprefix(f"{self._root}{os.sep}").rpartition(f"-packages{os.sep}")[2]
        return Event(name.replace(os.sep, "/"), site.line, source, first, period)

    def _epochs(self, site: Site, steps: Sequence[Step], gap: int) -> Iterator[Event]:
        """Of a `for` that goes on from step to step."""
        length = steps[-1].visits[site][0].readings[0]
        rounds = [step.rounds[site] for step in steps]
        if type(length) is int and all(rounds) and sum(site in s.entered for s in steps) < 2:
            period = math.ceil(length * gap / sorted(rounds)[len(rounds) // 2])
            once = site.ends is self._tracer.outermost
            yield self._event(site, period + 1, None if once else period)

    def _turns(self, site: Site, visits: Sequence[Visit], now: int, gap: int) -> list[Event]:
        columns = dict(
            zip(site.leaves, zip(*(v.readings for v in visits), strict=True), strict=True)
        )
        leaves = {leaf: linear.by_visit(column, gap) for leaf, column in columns.items()}
        times = [visit.time for visit in visits]
        clocks = {
            leaf: clock
            for leaf, column in columns.items()
            if not leaves[leaf] and (clock := linear.by_clock(column, times, _TICK))
        }
        moves = any(leaf and leaf.slope for leaf in leaves.values())
        if moves and (flips := linear.flips(site.test, leaves)):
            events = self._pattern(site, [now + flip * gap for flip in flips], gap)
            fixed = (node for node, leaf in leaves.items() if leaf and not leaf.slope)
            last = any(_LAST_STEP.match(name) for node in fixed for name in names(node))
            if not (last or self._is_no_event(site)):
                self._note_limit(site, events[0], visits[-1], leaves, flips[0])
            return [replace(e, perhaps_the_end=last and not e.period) for e in events]
        still = {k: leaf and linear.LinearValue(leaf.value) for k, leaf in leaves.items()}
        if clocks and (flips := linear.flips(site.test, still | clocks)):
            return [replace(self._event(site, now, 1), seconds=flips[0] * _TICK)]
        is_a_sum = self._tracer.spots[site].outline.is_a_sum
        sums = {
            leaf: mean
            for leaf, column in columns.items()
            if not leaves[leaf] and is_a_sum(leaf) and (mean := linear.on_average(column))
        }
        if sums and (flips := linear.flips(site.test, still | sums)):
            wait = now + flips[0] * gap
            return [replace(self._event(site, wait, wait), by_chance=True)]
        drawn = any(leaf and type(leaf.value) is linear.Chance for leaf in leaves.values())
        if drawn and (chance := linear.chance(site.test, leaves)):
            wait = math.ceil(gap / chance)
            return [replace(self._event(site, wait, wait), by_chance=True)]
        return []

    def _pattern(self, site: Site, flips: Sequence[int], gap: int) -> list[Event]:
        if len(flips) == linear.FLIPS:
            cycles = [later - flip for flip, later in zip(flips, flips[2:], strict=False)]
            period = max(cycles[-2:])
            return [self._event(site, flips[cycles.index(period)], period)]
        firsts = [flip for flip in flips if flip - gap not in flips]
        return [self._event(site, first) for first in firsts]

    def _note_limit(
        self, site: Site, event: Event, visit: Visit, leaves: linear.Leaves, visits: int
    ) -> None:
        if event.period and site.kind is not Kind.WRAP:
            return
        lengths = [
            int(line.value + line.slope * visits)
            for leaf, line in leaves.items()
            if line and line.slope > 0 and getattr(getattr(leaf, "func", None), "id", "") == "len"
        ]
        code, outline, _ = self._tracer.spots[site]
        touched, length = frozenset(visit.touched), next(iter(lengths), None)
        alike = not site.statement or any(map(_CAPACITY.match, names(site.test)))
        steers = None if alike else frozenset(names(site.statement or site.test))
        limit = Limit(event, code.co_filename, outline.lines, touched, length, steers)
        self._limits.setdefault(site, limit)
