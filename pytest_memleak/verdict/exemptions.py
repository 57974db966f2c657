"""Take growth that is bounded or allowed out of the signals, and say that this was done."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .. import signals as s
from ..recording import Exemption
from ..support import text
from .rules import HANDLES_PROOF
from .shape import Shape

_FOLLOWS_LIVE = (s.LIVE, s.RESIDENT, s.ADDRESS, s.MAPPED, s.ALLOCATED, *s.CEILINGS, s.DRIVER)


def subtracted(
    shapes: dict[s.SignalSpec, Shape], exemptions: Sequence[Exemption]
) -> dict[s.SignalSpec, Shape]:
    """It is taken to have come when live bytes rose, so that their stairs and noise go with it."""
    left = dict(shapes)
    for device in {exemption.device for exemption in exemptions}:
        if (live := shapes.get(s.LIVE.on(device))) is None or live.drift.rate <= 0:
            continue
        rate = sum(_rate(exemption, live) for exemption in exemptions if exemption.device == device)
        rate = min(rate, live.drift.rate)
        course = (live.floor - live.floor[0]) / live.drift.rate  # in steps' worth of growth
        holes = shapes[s.FREE_HEAP].drift.rate if device is None and s.FREE_HEAP in shapes else 0
        parts = sorted(
            (part for part in s.LIVE_PARTS if part in shapes and device is None),
            key=lambda part: -shapes[part].drift.rate,
        )
        specs = [spec.on(device) for spec in (*_FOLLOWS_LIVE, *parts[:1])]
        for spec in specs + [s.CHILDREN_RESIDENT] * (parts[:1] == [s.CHILDREN]):
            if shape := shapes.get(spec):
                # What is kept also pins free space, and the allocators reserve in its proportion.
                pinned = 0 if spec.exact else max(holes, 0) * rate / live.drift.rate
                taken = min(rate + pinned, max(shape.drift.rate, 0))
                left[spec] = replace(shape, y=shape.y - taken * course)
    for spec in s.HANDLES:
        rate = sum(exemption.handles.get(spec.kind, 0) for exemption in exemptions)
        if rate and (shape := shapes.get(spec)):
            remains = (shape.drift.rate - rate) * shape.span >= HANDLES_PROOF / 2
            left[spec] = replace(shape, y=np.round(shape.y - rate * shape.x) * remains)
    return left


def _rate(exemption: Exemption, live: Shape) -> float:
    """Over the window, which a buffer may have filled before or within."""
    until = live.x[-1] if exemption.full_at is None else min(exemption.full_at, live.x[-1])
    return exemption.rate * max(float(until) - live.start, 0) / max(live.span, 1)


def unproven(exemptions: Sequence[Exemption], window_start: float) -> list[Exemption]:
    return [e for e in exemptions if e.claim and (e.full_at or 0) > window_start]


def notes(exemptions: Sequence[Exemption], window_start: float) -> Iterator[str]:
    for exemption in exemptions:
        grows = f"`{exemption.holder}` grows {text.rate(exemption.rate)}"
        if exemption.size is None:
            why = (
                f"allow={exemption.pattern!r} accepts it"
                if exemption.pattern
                else "it is a test tool's"
            )
            grows = (
                f"`{exemption.holder}` leaves {' and '.join(exemption.handles)} behind"
                * bool(exemption.handles)
                or grows
            )
            yield text.printable(f"{grows}. That is subtracted, as {why}.")
        elif exemption not in unproven([exemption], window_start):
            yield text.printable(
                f"{grows} until it is full, with about {text.size(exemption.size)}, at about step "
                f"{text.about(exemption.full_at or 0)}. That is bounded, and is not counted."
            )
