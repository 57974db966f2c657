"""`measure()` leaves the process as it was, and keeps its own memory out of the numbers."""

import gc
import logging
import os
import sys
import warnings

import pytest
import torch

from pytest_memleak import MemleakError, measure


def state():
    return (
        *(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 2000, gc.get_debug()),
        *(sys.gettrace(), dict(os.environ), list(logging.root.handlers), list(warnings.filters)),
        *(len(os.listdir("/dev/fd")), torch.get_rng_state().tolist()),
    )


@pytest.mark.parametrize("collector", ["on", "off", "frozen"])
@pytest.mark.parametrize("ending", ["pass", "leak", ValueError, KeyboardInterrupt])
def test_measure_leaves_everything_as_it_was(collector, ending):
    kept = []

    def step():
        kept.append(bytes(50_000 * (ending == "leak")))
        if len(kept) == 20 and not isinstance(ending, str):
            raise ending

    try:
        {"on": gc.enable, "off": gc.disable, "frozen": gc.freeze}[collector]()
        before = state()
        if isinstance(ending, str):
            assert measure(step, steps=40).verdict == ending
        else:
            with pytest.raises(ending):
                measure(step)
        assert state() == before
    finally:
        gc.enable()
        gc.unfreeze()


def test_the_harness_is_not_in_the_numbers():
    gc.disable()  # so that our own cyclic garbage would show too
    try:
        result = measure(lambda: None, steps=2000)
    finally:
        gc.enable()
    assert abs(result.host_mb_per_1k) < 0.02
    assert set(result.to_frame()["signal"]) >= {"live", "heap", "resident", "descriptors"}


@pytest.mark.parametrize(
    ("step", "keywords", "message"),
    [(print, {"ranks": 2}, "only the marker"), (None, {}, "must be a function")],
)
def test_measure_refuses(step, keywords, message):
    with pytest.raises(MemleakError, match=message):
        measure(step, **keywords)
