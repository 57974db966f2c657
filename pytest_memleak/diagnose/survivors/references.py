"""Finds the call that takes a reference to an object and never gives it back.

Before and after each operation, it counts the loose references to the objects at hand: those that
no variable and no container accounts for. New objects are then followed to the end of the step and
beyond. They are followed by their addresses, so each dies exactly when it would have.
"""

import collections
import contextlib
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...compat import frames
from ...compat.object_header import Headers
from ...support import debug
from ...support.unpatched import time
from ...tracing.ownership import Place
from .. import objects, tensors
from ..calls import attribution, contents, operations
from ..calls.callees import Callee
from ..calls.operations import Moment, Operation
from ..causes import Call, Cause, Specimen
from ..diagnosis import MIN_SHARE, RATE_TOLERANCE, CannotTell, Diagnosis, FurtherSteps

_STEPS = 5  # in which new objects are taken up, unless the leak comes in stairs
_TIME_SHARE = 1 / 3
_FEWEST_STEPS = 2
_MAX_FOLLOWED = 10_000
_READS_A_LOOK = 16  # on average, of the objects that are no longer at hand
_HEAVY_SHARE = 0.02  # of a step's growth. A lighter object is followed only while it is at hand.


@dataclass(frozen=True, kw_only=True)
class TakenReference(Cause):
    """A call that keeps a reference to an object. Its rate is None if Python cannot weigh that."""

    kind = "retained"

    example: Specimen

    def description(self) -> str:
        amount = self.per_step if self.rate else "Python cannot weigh its native memory"
        return f"This line takes a reference to {self.example.one()}, which stays alive: {amount}"

    def advice(self) -> str:
        return (
            "If the extension has a way to release the object, call that. Otherwise it may be "
            "missing a Py_DECREF."
        )

    def kept_by_a_library(self) -> str:
        return f"a reference to {self.example.one()} that the call has been given"


class _Taking(NamedTuple):
    """An operation after which an object had more loose references."""

    place: Place
    callee: Callee
    may_be_harmless: bool  # The result may hold them, or torch's autograd.


@dataclass(slots=True)
class _Followed:
    """What is known of an object that is new."""

    kind: int  # the id of its class
    step: int
    example: Specimen
    is_opaque: bool
    made_at: Place | None
    bytes: float = 0
    parts: tuple[int, ...] = ()  # the ids of what it referred to when it was last at hand
    loose: int = 0  # references, at the last look
    fewest_loose: float = float("inf")
    is_in_a_call: bool = False  # A callback has returned it to an operation that still runs.
    takings: list[_Taking] = field(default_factory=list)

    @property
    def was_taken_later(self) -> bool:
        """Whether it had fewer loose references at some time, so that its maker has left none."""
        return self.fewest_loose < self.loose

    def is_worth_following(self, heavy: float) -> bool:
        is_suspect = self.takings or self.is_in_a_call or self.is_opaque
        return bool(is_suspect or self.bytes >= heavy or not self.step)

    def taker(self) -> _Taking | None:
        """Returns the operation to which its last references are due, if only one can be."""
        suspects = [one for one in self.takings if not one.may_be_harmless]
        if not (self.was_taken_later or (suspects and not self.made_at)):
            return None
        suspects = suspects or self.takings
        # An operation in a callback ends first, and those around it show its references again.
        is_clear = len({one.callee for one in suspects}) == 1 or len(suspects) <= self.loose
        return suspects[0] if suspects and is_clear else None


class _Counter:
    """Observes the operations. It takes up new objects in the `steps` after the first."""

    def __init__(self, diagnosis: Diagnosis, headers: Headers) -> None:
        self.followed: dict[int, _Followed] = {}  # by id
        self.steps = 0
        self.runs = collections.Counter[tuple[Place, Callee]]()  # in those steps
        self._budget, self._leak, self._headers = diagnosis.budget, diagnosis.leak, headers
        self._first_step = diagnosis.budget.steps_taken + 1
        self._old: dict[int, int] | None = None  # the ids of what outlived the first, and its class
        self._at_hand: Collection[int] = ()
        self._looks = 0  # since all were last read

    @property
    def _step(self) -> int:
        return self._budget.steps_taken - self._first_step

    def before(self, operation: Operation, moment: Moment) -> None:
        self._look(moment, None, ())
        operation.notes = {key: self.followed[key].loose for key in self._at_hand}

    def after(self, operation: Operation, moment: Moment) -> None:
        kind = type(moment.result(operation))
        is_hidden = objects.is_tensor_type(kind) or objects.is_opaque(kind)
        self._look(moment, operation.place, operation.notes)
        self.runs[operation.place, operation.callee] += 0 < self._step <= self.steps
        for key in operation.notes.keys() & self.followed.keys():
            entry = self.followed[key]
            entry.is_in_a_call = False
            if entry.loose > operation.notes[key]:
                is_autograds = entry.example.is_tensor and operation.callee.is_torchs
                taking = _Taking(operation.place, operation.callee, is_hidden or is_autograds)
                entry.takings.append(taking)

    def called_back(self, operation: Operation, place: Place, returned: Any) -> None:
        if 0 < self._step <= self.steps:
            near = contents.near([returned])
            self._follow_new_ones(near, place)
            for key in near.values.keys() & self.followed.keys() - operation.notes.keys():
                operation.notes[key] = self.followed[key].fewest_loose = 0
                self.followed[key].is_in_a_call = True

    def read(self, keys: Iterable[int], accounted: Mapping[int, int]) -> None:
        """Counts the loose references to these objects, and forgets those that have died."""
        for key in [key for key in keys if key in self.followed]:
            entry = self.followed[key]
            if count := self._headers.references(key, entry.kind):
                entry.loose = count - accounted.get(key, 0)
            else:
                del self.followed[key]

    def _look(self, moment: Moment, made_at: Place | None, also: Iterable[int]) -> None:
        """Brings up to date what is or was at hand, and now and then everything."""
        step, self._looks = self._step, self._looks + 1
        begins = step and self._old is None
        if begins or self._looks * _READS_A_LOOK >= len(self.followed):
            self._drop_light_ones(also)
            self._looks, also = 0, self.followed
        self.read({*self._at_hand, *also}, {})
        if begins:
            self._old, self.followed = {key: one.kind for key, one in self.followed.items()}, {}
        accounted = self._take_up(moment, made_at) if step <= self.steps else {}
        self.read(accounted, accounted)  # We refer to none of the objects any more.
        self._at_hand = accounted.keys() & self.followed.keys()
        for entry in map(self.followed.__getitem__, self._at_hand):
            entry.fewest_loose = min(entry.fewest_loose, entry.loose)

    def _take_up(self, moment: Moment, made_at: Place | None) -> dict[int, int]:
        """Follows the new objects at hand, and returns the references that are accounted for."""
        stack, variables = moment.stack(), frames.variables(moment.frame).values()
        near = contents.near([*(slot.value for slot in reversed(stack)), *variables])
        self._follow_new_ones(near, made_at)
        accounted = collections.Counter(id(slot.value) for slot in stack if slot.is_counted)
        accounted.update(map(id, variables))
        accounted.update(part for parts in near.parts.values() for part in parts)
        return {key: accounted[key] for key in near.values}

    def _follow_new_ones(self, near: contents.Contents, made_at: Place | None) -> None:
        weights = near.weights(self._leak.device)
        for key, value in near.values.items():
            is_old = self._old and self._old.get(key) == id(type(value))
            if not (is_old or key in self.followed or len(self.followed) >= _MAX_FOLLOWED):
                self.followed[key] = _new(value, self._step, made_at)
            if entry := self.followed.get(key):
                entry.bytes, entry.parts = weights[key], near.parts.get(key, ())

    def _drop_light_ones(self, in_use: Iterable[int]) -> None:
        heavy, in_use = _HEAVY_SHARE * self._leak.rate, {*self._at_hand, *in_use}
        wanted = [
            key
            for key, one in self.followed.items()
            if key in in_use or one.is_worth_following(heavy)
        ]
        self.followed = {key: self.followed[key] for key in _with_parts(wanted, self.followed)}


def _new(value: Any, step: int, made_at: Place | None) -> _Followed:
    kind = type(value)
    return _Followed(id(kind), step, tensors.specimen(value), objects.is_opaque(kind), made_at)


def _with_parts(keys: list[int], followed: dict[int, _Followed]) -> set[int]:
    found = set(keys)
    while keys:
        keys = [part for key in keys for part in followed[key].parts if part in followed]
        keys = list(set(keys) - found)
        found.update(keys)
    return found


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the calls whose objects survive, and clears the lines that only made those objects."""
    try:
        headers = Headers()
    except OSError as error:
        raise CannotTell("this process cannot read its own memory") from error
    with contextlib.closing(headers):
        counter = _Counter(diagnosis, headers)
        yield from _follow(counter, diagnosis)
        counter.read(counter.followed, {})
    survivors, steps = counter.followed, counter.steps
    debug.log(f"diagnosis: {len(survivors)} objects survive, such as {[*survivors.values()][-3:]}")
    for part in [part for one in survivors.values() for part in one.parts if part in survivors]:
        survivors[part].loose -= 1
    taken_later = (one for one in survivors.values() if one.was_taken_later and one.made_at)
    diagnosis.clues.only_make = {one.made_at for one in taken_later}
    by_taker: dict[tuple[Place, Callee], list[int]] = collections.defaultdict(list)
    for key, entry in survivors.items():
        taker = entry.taker()
        is_autograds = taker and taker.callee.is_torchs and entry.example.is_tensor
        if taker and taker.callee.is_foreign and not is_autograds:
            by_taker[taker.place, taker.callee].append(key)
    for (place, callee), keys in by_taker.items():
        call = attribution.call_of(callee, counter.runs[place, callee] / steps)
        kept = [survivors[key] for key in _with_parts(keys, survivors)]
        _add_a_cause(diagnosis, place, call, [survivors[key] for key in keys], kept, steps)


def _follow(counter: _Counter, diagnosis: Diagnosis) -> FurtherSteps:
    """Takes a step that meets the old objects, then the counter's steps, then as many again."""
    budget, began = diagnosis.budget, time.monotonic()
    seconds = _TIME_SHARE * budget.seconds
    wanted = budget.fitting(diagnosis.short_gap if diagnosis.leak.stairs else _STEPS, 8)
    with operations.traced(counter, seconds):
        yield from budget.advance(1)
        in_time = int(seconds / (time.monotonic() - began) / 3)
        counter.steps = (
            wanted if diagnosis.leak.stairs else min(wanted, max(in_time, _FEWEST_STEPS))
        )
        yield from budget.advance(2 * counter.steps)  # What later steps drop is no leak.


def _add_a_cause(
    diagnosis: Diagnosis,
    place: Place,
    call: Call,
    taken: list[_Followed],
    kept: list[_Followed],
    steps: int,
) -> None:
    """`kept` are the objects that a call has `taken`, with all that those refer to."""
    leak, times = diagnosis.leak, len({one.step for one in taken})
    gains = [sum(one.bytes for one in kept if one.step == step) for step in range(1, steps + 1)]
    rate = statistics.mean(gains) if leak.stairs else statistics.median(gains)
    is_weighed = MIN_SHARE * leak.rate <= rate
    if (times <= steps / 2 and not leak.stairs) or rate > (1 + RATE_TOLERANCE) * leak.rate:
        return
    # Another cause may well keep what cannot be weighed.
    if is_weighed or (any(one.is_opaque for one in kept) and not diagnosis.causes):
        heaviest = max(taken, key=lambda one: one.bytes)
        cause = TakenReference(
            place=place,
            rate=rate if is_weighed else None,
            example=heaviest.example,
            made_at=heaviest.made_at,
            call=call,
        )
        diagnosis.add(cause)
