"""Charges the changes of a counter to the lines after which they show."""

from collections.abc import Callable, Generator
from types import FrameType

from ...tracing import tracer
from ...tracing.ownership import Place
from ..diagnosis import SearchBudget

# Reads the counter. It is given the line that has just run, the frame, and what that returns.
Reader = Callable[[Place | None, FrameType, object], float]
Rates = dict[Place, float]  # per step

_SAME_AMOUNT = 0.1  # A line frees what another has taken if their amounts agree this closely.


def rates_by_line(budget: SearchBudget, steps: int, read: Reader) -> Generator[None, None, Rates]:
    """Traces so many steps, and returns how far each line moves the counter in one."""
    rates: Rates = {}
    last: float | None = None

    def after_line(place: Place | None, frame: FrameType, returned: object) -> None:
        nonlocal last
        now = read(place, frame, returned)
        if place and last is not None:
            rates[place] = rates.get(place, 0.0) + (now - last) / steps
        last = now

    with tracer.lines(after_line):
        if budget.steps_left > steps + 1:  # Tracing itself allocates in its first step.
            yield from budget.advance(1)
        rates.clear()
        yield from budget.advance(steps)
    return rates


def lasting(rates: Rates, min_rate: float) -> Rates:
    """Returns the lines that take `min_rate` or more, unless another line frees the same amount."""
    freed = [-rate for rate in rates.values() if rate <= -min_rate]
    kept = {}
    for place, rate in rates.items():
        if same := next((size for size in freed if abs(size - rate) < _SAME_AMOUNT * rate), None):
            freed.remove(same)
        elif rate >= min_rate:
            kept[place] = rate
    return kept
