import time

import pytest
import steps
from steps import lasting, record, record_size, shared_step

from pytest_memleak import measure
from pytest_memleak.diagnose import investigation, plan

pytestmark = pytest.mark.memleak(device="cpu")


@pytest.mark.parametrize("seconds", [0.5, 1, 2, 3, 5])
def test_many_objects(seconds, monkeypatch):
    def timed(case):
        began = time.monotonic()
        yield from plan.diagnose(case)
        record("over", time.monotonic() - began - seconds)

    monkeypatch.setattr(investigation, "diagnose", timed)
    many = [[[] for _ in range(1000)] for _ in range(5000)]
    measure(lambda: steps.libc.malloc(20_000), max_steps=300, diagnose_seconds=seconds)
    assert many


def test_size():
    record_size()


@pytest.mark.parametrize("turn", range(9))
def test_ahead(memleak, turn):
    """Steps 3 to 6 are traced to look ahead."""
    step, stamps = lasting(10), []
    for _ in range(20):
        step()
    result = memleak(lambda: (stamps.append(time.perf_counter()), step()))
    usual = (stamps[result.steps - 1] - stamps[16]) / (result.steps - 17)
    record("ahead", stamps[6] - stamps[1] - 5 * usual)


@pytest.mark.parametrize("turn", range(21))
def test_added(memleak, turn):
    """The peak is found after the last measured step, if a report is asked for."""
    step, stamps = shared_step(), []
    began = time.perf_counter()
    result = memleak(lambda: (stamps.append(time.perf_counter()), step()))
    ended, last = time.perf_counter(), stamps[result.steps - 1]
    record("call", ended - began)
    record("after", ended - last)
    record("ms", 1000 * (last - stamps[0]) / (result.steps - 1))
    record("peak", result.ranks[0].step_peak is not None)
