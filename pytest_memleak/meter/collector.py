"""Keep garbage out of the samples, cheaply, and leave the collector as it was found."""

from __future__ import annotations

import gc

# Python 3.12 starts with a few hundred objects frozen; a user's freeze takes in far more.
_FROZEN_BY_PYTHON = 2000


def collector_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


class Collector:
    """Freezing what exists cuts a collection from a tenth of a second to microseconds."""

    def __init__(self, fresh: bool) -> None:
        self._fresh = fresh
        # A freeze can only be undone as a whole, so the user's own is left alone.
        self._ours = fresh or gc.get_freeze_count() < _FROZEN_BY_PYTHON

    def collect(self, freeze: bool = False) -> None:
        if collector_on():  # if the user turned it off, garbage piles up in production too
            gc.collect()
        if freeze and self._ours:
            gc.freeze()

    def thaw(self) -> None:
        if self._ours:
            gc.unfreeze()

    def restore(self) -> None:
        if not self._fresh:  # a fresh process ends with its test, and ends sooner frozen
            self.thaw()
