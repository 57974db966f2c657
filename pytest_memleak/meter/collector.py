"""Keep garbage out of the samples, cheaply, and leave the collector as it was found."""

from __future__ import annotations

import gc
import math

from ..probes import heap

# Python 3.12 starts with a few hundred objects frozen; a user's freeze takes in far more.
_FROZEN_BY_PYTHON = 2000
_WORTH_COLLECTING_BYTES = 4_000_000


def collector_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


class Collector:
    """Freezing what exists cuts a collection from a tenth of a second to microseconds."""

    _tidy_bytes = -math.inf  # the fewest live bytes seen since the last full collection

    def __init__(self, fresh: bool) -> None:
        self._fresh = fresh
        # A freeze can only be undone as a whole, so the user's own is left alone.
        self._ours = fresh or gc.get_freeze_count() < _FROZEN_BY_PYTHON
        self._put_off = False

    def begin(self, garbage_counts: bool) -> None:
        """Collect and freeze. The full collection is most of the fixed cost of a run in place.

        Frozen garbage tilts no trend, so it may stay while the process has hardly grown, unless
        it would count towards a peak or lies where the heap's statistics don't see it.
        """
        live = heap.live_bytes()
        Collector._tidy_bytes = min(Collector._tidy_bytes, live)
        tidy = live - Collector._tidy_bytes < _WORTH_COLLECTING_BYTES
        self._put_off = tidy and self._ours and not (self._fresh or garbage_counts)
        if self._put_off:
            gc.freeze()
        else:
            self.collect(freeze=True)
            Collector._tidy_bytes = heap.live_bytes()

    def collect(self, freeze: bool = False) -> None:
        if collector_on():  # if the user turned it off, garbage piles up in production too
            gc.collect()
        if freeze and self._ours:
            gc.freeze()

    def thaw(self) -> None:
        """For a diagnosis, which a collection of old garbage must not interrupt."""
        if self._ours:
            gc.unfreeze()
        if self._put_off:
            self.collect()

    def restore(self) -> None:
        if self._ours and not self._fresh:  # a fresh one ends with its test, and sooner frozen
            gc.unfreeze()
