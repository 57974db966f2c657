"""Finds tensors that outlive their step although no Python object leads to them.

Each storage that passes through the user's variables gets a weak reference, and a note of each line
that may have taken hold of it. Those that are alive some steps later are charged to the line with
the strongest evidence.
"""

import collections
import enum
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from ...compat import frames, torch_private
from ...tracing import tracer
from ...tracing.ownership import Place
from .. import objects, tensors
from ..causes import Cause, Specimen
from ..diagnosis import MIN_SHARE, RATE_TOLERANCE, Diagnosis, FurtherSteps, Leak

_MAX_ITEMS = 8  # A longer tuple or list is data, and is not looked into after each line.


class Evidence(enum.IntEnum):
    """What a line did to a tensor, the strongest evidence first."""

    RETURNED_TO_AUTOGRAD = enum.auto()
    HOOKED = enum.auto()
    CAST = enum.auto()
    REFERENCED = enum.auto()
    PASSED_TO_CPP = enum.auto()
    MADE = enum.auto()


# For each, what happens and what to do.
_WORDING = {
    Evidence.RETURNED_TO_AUTOGRAD: (
        "This callback hands a tensor to autograd, and the two then keep each other alive in a "
        "cycle that only C++ holds",
        "Return `tensor.detach()` instead.",
    ),
    Evidence.HOOKED: (
        "This line hooks a tensor that then never dies, as when the hook refers to the tensor",
        "Do not use the tensor inside its own hook, or remove the hook after backward.",
    ),
    Evidence.CAST: (
        "autocast takes this line's input for a weight, and caches its cast until the block ends",
        "Enter autocast once a step, not around the loop, or pass it cache_enabled=False.",
    ),
    Evidence.REFERENCED: (
        "This line takes a reference to a tensor that is then held out of Python's reach, as in "
        "a cycle through `ctx` or by an extension",
        "Use ctx.save_for_backward(...), store a `.detach()`, or release the reference.",
    ),
    Evidence.PASSED_TO_CPP: (
        "This line hands a tensor to compiled code, and the tensor then never dies",
        "Do this once, outside the step, or release what it makes or caches.",
    ),
    Evidence.MADE: (
        "A tensor allocated here stays alive, though no Python object was found to keep it",
        "Look at the extension, hook or autograd Function that it is passed to.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class UnreachableTensor(Cause):
    """Tensors that something out of Python's reach keeps."""

    kind = "unreachable"

    evidence: Evidence
    example: Specimen

    def description(self) -> str:
        return f"{_WORDING[self.evidence][0]}: {self.per_step} ({self.example.details()})"

    def advice(self) -> str:
        return _WORDING[self.evidence][1]


class _Holds(NamedTuple):
    """What has hold of a tensor, as one frame sees it."""

    references: int  # besides that frame's variables
    hooks: int


_Sighting = tuple[int, int]  # the ids of a frame, and of a tensor among its variables


@dataclass
class Storage:
    """What is known of one storage."""

    reference: Any  # a weak one
    bytes: int
    specimen: Specimen
    step: int  # in which it was first seen
    suspects: dict[Evidence, Place] = field(default_factory=dict)
    holds: dict[_Sighting, _Holds] = field(default_factory=dict)  # after the last line
    first_owners: tuple[_Sighting, int] | None = None  # how many it had in C++ at first sight


class Storages:
    """The storages on one device that have passed through the user's variables."""

    def __init__(self, device: str) -> None:
        self.step = 0
        self._device = device
        self._by_address: dict[int, Storage] = {}

    def note(self, tensor: Any, place: Place | None) -> Storage | None:
        """Returns the entry for a tensor's storage, or None if it has none on this device."""
        storage = tensors.storage_of(tensor)
        if storage is None or str(storage.device) != self._device:
            return None
        address = torch_private.storage_address(storage)  # The weak reference keeps it from reuse.
        if address not in self._by_address:
            from torch.multiprocessing.reductions import StorageWeakRef

            suspects = {Evidence.MADE: place} if place else {}
            self._by_address[address] = Storage(
                StorageWeakRef(storage),
                storage.nbytes(),
                tensors.specimen(tensor),
                self.step,
                suspects,
            )
        return self._by_address[address]

    def alive(self) -> list[Storage]:
        entries = self._by_address.items()
        self._by_address = {key: entry for key, entry in entries if not entry.reference.expired()}
        return list(self._by_address.values())

    def gather_evidence(self, place: Place | None, frame: FrameType, returned: object) -> None:
        """Notes what the line that has just run did to the tensors in a frame."""
        found = {id(tensor): tensor for tensor in tensors_in(frame)}
        variables = collections.Counter(map(id, frames.variables(frame).values()))
        for identity in found:
            # The count includes a few references of ours, but always equally many.
            references = sys.getrefcount(found[identity]) - variables[identity]
            if (storage := self.note(found[identity], place)) and place:
                sighting = id(frame), identity
                _compare(storage, found[identity], sighting, references, place, returned)
        for tensor in _tensors_among([returned]):
            if (storage := self.note(tensor, place)) and place and _is_pack_hook(frame):
                storage.suspects[Evidence.RETURNED_TO_AUTOGRAD] = place


def tensors_in(frame: FrameType, returned: object = None) -> Iterator[Any]:
    """Yields the tensors among a frame's variables, and in what it returns."""
    return _tensors_among([*frames.variables(frame).values(), returned])


def find(diagnosis: Diagnosis) -> FurtherSteps:
    """Adds the lines whose tensors survive. Those with weak evidence become only suspects."""
    budget, storages = diagnosis.budget, Storages(diagnosis.leak.device)
    steps = budget.fitting(diagnosis.gap // 2, 6)
    with tracer.lines(storages.gather_evidence):
        for step in range(steps + 1):
            storages.step = step
            yield from budget.advance(1)
    yield from budget.advance(budget.fitting(2 * steps, 3))  # What later steps replace is no leak.
    by_line: dict[tuple[Evidence, Place], list[Storage]] = collections.defaultdict(list)
    for storage in storages.alive():
        if storage.step and storage.suspects:  # The first step meets the parameters and the data.
            by_line[min(storage.suspects.items())].append(storage)
    rates = {key: sum(storage.bytes for storage in kept) / steps for key, kept in by_line.items()}
    for evidence, place in sorted(by_line, key=lambda key: (key[0], -rates[key])):
        kept, rate = by_line[evidence, place], rates[evidence, place]
        if _is_growth(kept, evidence, rate, steps, diagnosis.leak):
            example = max(reversed(kept), key=lambda storage: storage.bytes).specimen
            cause = UnreachableTensor(place=place, rate=rate, evidence=evidence, example=example)
            if evidence < Evidence.REFERENCED:
                diagnosis.add(cause)
            else:  # An object that outlives its step with the tensor would say more.
                diagnosis.clues.suspects.append(cause)


def _is_growth(
    kept: list[Storage], evidence: Evidence, rate: float, steps: int, leak: Leak
) -> bool:
    """Returns True if a line's survivors are growth, and not old data that a step came across."""
    first, last = min(storage.step for storage in kept), max(storage.step for storage in kept)
    is_repeated = leak.stairs or first <= steps / 2 < last
    is_too_heavy = evidence >= Evidence.PASSED_TO_CPP and rate > (1 + RATE_TOLERANCE) * leak.rate
    return is_repeated and not is_too_heavy and rate >= MIN_SHARE * leak.rate


def _compare(
    storage: Storage,
    tensor: Any,
    sighting: _Sighting,
    references: int,
    place: Place,
    returned: object,
) -> None:
    """Suspects a line if the tensor has gained a hook, a reference or an owner in C++ by it."""
    holds = _Holds(references, len(torch_private.backward_hooks(tensor) or ()))
    before, storage.holds[sighting] = storage.holds.get(sighting, holds), holds
    if holds.hooks > before.hooks:
        storage.suspects[Evidence.HOOKED] = place
    elif holds.references > before.references and returned is None:
        evidence = Evidence.CAST if _is_cached_by_autocast(tensor) else Evidence.REFERENCED
        storage.suspects.setdefault(evidence, place)
    owners = torch_private.owners_in_cpp(tensor)
    storage.first_owners = storage.first_owners or (sighting, owners)
    first_sighting, first_owners = storage.first_owners
    if sighting == first_sighting and owners > first_owners:
        evidence = Evidence.CAST if _is_cached_by_autocast(tensor) else Evidence.PASSED_TO_CPP
        storage.suspects.setdefault(evidence, place)


def _tensors_among(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        parts = value if type(value) in (tuple, list) and len(value) <= _MAX_ITEMS else (value,)
        yield from filter(objects.is_tensor, parts)


def _is_cached_by_autocast(tensor: Any) -> bool:
    torch = torch_private.loaded()
    caches = torch.is_autocast_enabled(tensor.device.type) and torch.is_autocast_cache_enabled()
    return bool(caches and tensor.is_leaf and tensor.requires_grad)


def _is_pack_hook(frame: FrameType) -> bool:
    """Returns True for the frame of a function that packs the tensors which autograd saves."""
    hooks = torch_private.pack_hooks()
    if hooks is None:  # This torch does not tell, so any callback from a library will do.
        is_a_models = frame.f_code.co_name in ("forward", "__call__", "backward")
        return frame.f_back is not None and not is_a_models
    return any(getattr(hook, "__code__", None) is frame.f_code for hook in hooks)
