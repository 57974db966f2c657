"""Takes growth that is bounded or allowed out of the signals, and says that this was done."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .. import signals as s
from ..recording import Exemption
from ..signals import SignalSpec
from ..support import text
from .rules import HANDLES_SUSPECT
from .shape import Shape

# Whatever is kept raises all of these.
_FOLLOW_LIVE = (s.LIVE, s.RESIDENT, s.ADDRESS, s.MAPPED, s.ALLOCATED, *s.CEILINGS, s.DRIVER)


def subtracted(
    shapes: dict[SignalSpec, Shape], exemptions: Sequence[Exemption]
) -> dict[SignalSpec, Shape]:
    """Returns the shapes without the exempted growth. An unchanged one is the same object."""
    left = dict(shapes)
    for device in {exemption.device for exemption in exemptions}:
        on_device = [exemption for exemption in exemptions if exemption.device == device]
        left.update(_without_bytes(shapes, on_device, device))
    for spec in s.HANDLES:
        rate = sum(exemption.handles.get(spec.kind, 0) for exemption in exemptions)
        if rate and spec in shapes:
            left[spec] = _without_handles(shapes[spec], rate)
    return left


def unproven(exemptions: Sequence[Exemption], window_start: float) -> list[Exemption]:
    """Returns those whose limit was only read in the code, and not reached before the window."""
    return [one for one in exemptions if one.claim and (one.full_at or 0) > window_start]


def notes(exemptions: Sequence[Exemption], window_start: float) -> Iterator[str]:
    """Yields a sentence for each exemption that stands."""
    doubtful = unproven(exemptions, window_start)
    for exemption in exemptions:
        if exemption.size is None:
            yield text.printable(_allowed_note(exemption))
        elif exemption not in doubtful:
            yield text.printable(
                f"`{exemption.holder}` grows {text.rate(exemption.rate)} until it is full, with "
                f"about {text.size(exemption.size)}, at about step "
                f"{text.about(exemption.full_at or 0)}. That is bounded, and is not counted."
            )


def _allowed_note(exemption: Exemption) -> str:
    if exemption.handles:
        does = f"leaves {' and '.join(exemption.handles)} behind"
    else:
        does = f"grows {text.rate(exemption.rate)}"
    why = f"allow={exemption.pattern!r} accepts it" if exemption.pattern else "it is a test tool's"
    return f"`{exemption.holder}` {does}. That is subtracted, as {why}."


def _without_bytes(
    shapes: dict[SignalSpec, Shape], exemptions: Sequence[Exemption], device: int | None
) -> Iterator[tuple[SignalSpec, Shape]]:
    """Subtracts the growth at the steps where live bytes rose, so that its stairs go with it."""
    live = shapes.get(s.LIVE.on(device))
    if live is None or live.drift.rate <= 0:
        return
    rate = min(sum(_rate_in_window(exemption, live) for exemption in exemptions), live.drift.rate)
    steps_worth = (live.floor - live.floor[0]) / live.drift.rate
    # What is kept also pins free space, of which the exempted growth has its share.
    holes = shapes[s.FREE_HEAP].drift.rate if device is None and s.FREE_HEAP in shapes else 0
    pinned = max(holes, 0) * rate / live.drift.rate
    for spec in _raised_signals(shapes, device):
        if shape := shapes.get(spec):
            taken = min(rate if spec.exact else rate + pinned, max(shape.drift.rate, 0))
            yield spec, replace(shape, y=shape.y - taken * steps_worth)


def _raised_signals(shapes: dict[SignalSpec, Shape], device: int | None) -> list[SignalSpec]:
    """Returns the signals that show the growth. Of the host's parts, the fastest is taken to."""
    specs = [spec.on(device) for spec in _FOLLOW_LIVE]
    parts = [part for part in s.LIVE_PARTS if part in shapes]
    if device is None and parts:
        fastest = max(parts, key=lambda part: shapes[part].drift.rate)
        specs.append(fastest)
        if fastest == s.CHILDREN:
            specs.append(s.CHILDREN_RESIDENT)
    return specs


def _rate_in_window(exemption: Exemption, live: Shape) -> float:
    """Averages the rate over the window, before or within which a buffer may have filled."""
    until = live.x[-1] if exemption.full_at is None else min(exemption.full_at, live.x[-1])
    return exemption.rate * max(float(until) - live.start, 0) / max(live.span, 1)


def _without_handles(shape: Shape, rate: float) -> Shape:
    if (shape.drift.rate - rate) * shape.span < HANDLES_SUSPECT:  # the rest is a rounding error
        return replace(shape, y=np.zeros_like(shape.y))
    return replace(shape, y=np.round(shape.y - rate * shape.x))
