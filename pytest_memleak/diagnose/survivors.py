"""Find tensors that outlive their step although no Python object leads to them."""

import collections
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ..compat import frames, torch_private
from ..tracing import tracer
from ..tracing.ownership import Place
from . import objects, tensors
from .diagnosis import LEAST_SHARE, Diagnosis, Growth, Search

# The evidence against a line, strongest first.
_RETURNED, _HOOKED, _CAST, _KEPT, _PASSED, _MADE = range(6)
_CAUSES = ("returned", "hooked", "cast", "kept", "passed", "made")


@dataclass
class _Seen:
    reference: Any
    bytes: int
    specimen: dict[str, Any]
    step: int
    suspects: dict[int, Place] = field(default_factory=dict)
    # By frame: references beyond that frame's variables, and hooks.
    marks: dict[int, tuple[int, int]] = field(default_factory=dict)
    owners: tuple[int, int] | None = None  # the mark that first had it, and its owners in C++ then


class Storages:
    """The storages that have passed through the user's variables, held weakly."""

    def __init__(self, device: str) -> None:
        self.seen: dict[int, _Seen] = {}
        self.step = 0
        self._device = device

    def note(self, tensor: Any, place: Place | None) -> _Seen | None:
        storage = tensors.storage_of(tensor)
        if storage is None or str(storage.device) != self._device:
            return None
        address = torch_private.storage_address(storage)  # the weak reference keeps it from reuse
        if address not in self.seen:
            from torch.multiprocessing.reductions import StorageWeakRef

            entry = _Seen(
                StorageWeakRef(storage), storage.nbytes(), tensors.specimen(tensor), self.step
            )
            self.seen[address] = entry
            if place:
                entry.suspects[_MADE] = place
        return self.seen[address]

    def alive(self) -> list[_Seen]:
        self.seen = {key: seen for key, seen in self.seen.items() if not seen.reference.expired()}
        return list(self.seen.values())


def local_tensors(frame: FrameType, returned: object) -> Iterator[Any]:
    return _tensors_among([*frames.variables(frame).values(), returned])


def _tensors_among(values: list[Any]) -> Iterator[Any]:
    for value in values:
        parts = value if type(value) in (tuple, list) and len(value) <= 8 else (value,)
        yield from filter(objects.is_tensor, parts)


def find(case: Diagnosis, gap: int, weak: list[Growth]) -> Search:
    """Findings that a better one should replace go into `weak`."""
    storages = Storages(case.leak.device)

    def observe(place: Place | None, frame: FrameType, returned: object) -> None:
        found = {id(tensor): tensor for tensor in local_tensors(frame, None)}
        names = collections.Counter(map(id, frames.variables(frame).values()))
        for key in found:
            references = sys.getrefcount(found[key]) - names[key]
            if (seen := storages.note(found[key], place)) and place:
                hooks = len(torch_private.backward_hooks(found[key]) or ())
                before = seen.marks.get(id(frame) ^ key, (references, hooks))
                seen.marks[id(frame) ^ key] = references, hooks
                if hooks > before[1]:
                    seen.suspects[_HOOKED] = place
                elif references > before[0] and returned is None:
                    seen.suspects.setdefault(_CAST if _cached_cast(found[key]) else _KEPT, place)
                owners = id(frame) ^ key, torch_private.owners_in_cpp(found[key])
                seen.owners = seen.owners or owners
                if owners[0] == seen.owners[0] and owners > seen.owners:
                    seen.suspects.setdefault(_CAST if _cached_cast(found[key]) else _PASSED, place)
        for tensor in _tensors_among([returned]):
            if (seen := storages.note(tensor, place)) and place and _is_pack_hook(frame):
                seen.suspects[_RETURNED] = place

    steps = case.fitting(gap // 2, 6)
    with tracer.lines(observe):
        for storages.step in range(steps + 1):
            yield from case.advance(1)
    yield from case.advance(case.fitting(2 * steps, 3))  # what later steps replace is no leak
    weights: collections.Counter[tuple[int, Place]] = collections.Counter()
    born: dict[tuple[int, Place], set[int]] = collections.defaultdict(set)
    examples = {}
    for seen in sorted(storages.alive(), key=lambda seen: seen.bytes):
        if seen.step and seen.suspects:  # the first step meets the parameters and the data
            key = min(seen.suspects.items())
            weights[key] += seen.bytes
            born[key].add(seen.step)
            examples[key] = seen.specimen
    for key in sorted(weights, key=lambda key: (key[0], -weights[key])):
        rate = weights[key] / steps
        # Old data that the steps merely come across weighs nothing like the growth, or has no
        # evidence against it beyond where it was first seen.
        plausible = key[0] < _PASSED or rate <= 1.3 * case.leak.rate
        repeated = min(born[key]) <= steps / 2 < max(born[key]) or case.leak.stairs
        if rate >= LEAST_SHARE * case.leak.rate and repeated and plausible:
            if key[0] < _KEPT:
                case.found(_CAUSES[key[0]], key[1], rate, example=examples[key])
            else:
                weak.append(Growth(_CAUSES[key[0]], key[1], rate, facts={"example": examples[key]}))


def _cached_cast(tensor: Any) -> bool:
    torch = torch_private.loaded()
    casting = torch.is_autocast_enabled(tensor.device.type) and torch.is_autocast_cache_enabled()
    return bool(casting and tensor.is_leaf and tensor.requires_grad)


def _is_pack_hook(frame: FrameType) -> bool:
    hooks = torch_private.pack_hooks()
    if hooks is None:  # any callback from a library will do
        return bool(frame.f_back) and frame.f_code.co_name not in (
            "forward",
            "__call__",
            "backward",
        )
    return any(getattr(hook, "__code__", None) is frame.f_code for hook in hooks)
