"""Python's collector. Freezing what exists cuts a collection from 0.1 s to microseconds."""

import gc

# Python 3.12 starts with a few hundred objects frozen; a user's freeze takes in far more.
_FROZEN_BY_PYTHON = 2000


def collector_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


def may_freeze() -> bool:
    """A freeze can only be undone as a whole, so the user's own is left alone."""
    return gc.get_freeze_count() < _FROZEN_BY_PYTHON
