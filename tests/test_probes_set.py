"""The set of probes: its protocol, its work without torch, and a diagnosis's own memory."""

import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_memleak import MemleakError
from pytest_memleak import signals as s
from pytest_memleak.probes import probe_set
from pytest_memleak.probes.objects import ObjectsProbe
from pytest_memleak.probes.overhead import DiagnosisOverhead, Footprint
from pytest_memleak.probes.probe import Probe
from pytest_memleak.probes.probe_set import ProbeSet


@pytest.fixture
def with_probe(monkeypatch):
    """Makes a set in which the given probe has the place of the one for pinned memory."""
    made = []

    def make(probe):
        monkeypatch.setattr(probe_set, "PinnedProbe", lambda: probe)
        made.append(ProbeSet(fresh=False, may_collect=False, local_ranks=1, exact_peak=False))
        return made[-1]

    yield make
    for probes in made:
        probes.close()


@pytest.mark.parametrize("size", [1, 400])
def test_an_estimate_of_small_objects_stays_close_to_their_size(size):
    estimating, exact, kept = ObjectsProbe(may_estimate=True), ObjectsProbe(), []
    for step in range(100):
        kept += (bytearray(size) for _ in range(5))
        estimate, truth = {}, {}
        estimating.add_to_sample(step, estimate)
        exact.add_to_sample(step, truth)
        assert estimate[s.OBJECTS] == pytest.approx(truth[s.OBJECTS], abs=30_000)


def test_a_probe_needs_only_one_method(with_probe):
    class Least(Probe):
        def add_to_sample(self, step, sample):
            sample[s.PINNED] = 10 * step

    probes = with_probe(Least())
    probes.begin_diagnosis(0, {}, {})
    probes.end_diagnosis(0)
    assert probes.read(7)[s.PINNED] == 70
    assert probes.totals(7).host


def test_a_probe_is_taken_through_its_life_cycle(with_probe):
    calls = []

    class Whole(Probe):
        def add_to_sample(self, step, sample):
            calls.append(("sample", step, s.RESIDENT in sample))

        def before_diagnosis(self, step):
            calls.append(("diagnosis", step))

        def add_to_totals(self, step, totals):
            return replace(totals, host=f"mine at {step}")

        def notes(self):
            yield "A note."

        def close(self):
            calls.append("closed")

    probes = with_probe(Whole())
    probes.read(1)
    probes.begin_diagnosis(2, {}, {})
    totals = probes.totals(3)
    probes.close()
    assert calls == [("sample", 1, True), ("diagnosis", 2), "closed"]
    assert totals.host == "mine at 3"
    assert "A note." in totals.notes


def test_a_probe_that_fails_measures_nothing(with_probe):
    class Broken(Probe):
        def add_to_sample(self, step, sample):
            raise OSError("mocked")

    with pytest.raises(MemleakError) as raised:
        with_probe(Broken()).read(0)
    assert isinstance(raised.value.__cause__, OSError)


def test_what_a_diagnosis_takes_is_left_out_and_the_leak_is_not():
    overhead = DiagnosisOverhead()
    overhead.subtracted(10, {s.HEAP: 1000})
    overhead.begin({s.HEAP: 100}, {})
    assert overhead.subtracted(11, {s.HEAP: 1100 + 5000}) == {s.HEAP: 1100}
    overhead.weigh_leftovers(overhead.end(), 12, {s.HEAP: 1200 + 70})
    assert overhead.subtracted(13, {s.HEAP: 9000 + 70}) == {s.HEAP: 9000}


def test_a_jump_of_the_job_during_a_diagnosis_stays_in_the_samples():
    overhead = DiagnosisOverhead()
    overhead.subtracted(10, {s.HEAP: 0})
    overhead.begin({s.HEAP: 0}, {})
    overhead.add_work(Footprint(), Footprint(heap=5e6))
    assert overhead.subtracted(11, {s.HEAP: 105e6})[s.HEAP] == pytest.approx(100e6, rel=0.01)


@pytest.mark.parametrize("begins_at", [150, 220, 299])
def test_a_job_that_grows_in_jumps_keeps_its_own_figures_during_a_diagnosis(begins_at):
    def job(step):
        return {s.HEAP: 20e6 * (step // 150), s.OBJECTS: 2e6 * (step // 150)}

    overhead = DiagnosisOverhead()
    overhead.subtracted(begins_at, job(begins_at))
    overhead.begin({s.HEAP: 20e6 / 150, s.OBJECTS: 2e6 / 150}, job(150))
    overhead.add_work(Footprint(), Footprint(heap=5e6))
    for step in range(begins_at + 1, 750):
        sample = job(step) | {s.HEAP: job(step)[s.HEAP] + 5e6}
        assert overhead.subtracted(step, sample) == job(step)


def test_what_another_thread_allocates_during_our_work_is_not_ours():
    overhead = DiagnosisOverhead()
    overhead.subtracted(10, {s.HEAP: 1000})
    overhead.begin({s.HEAP: 100}, {s.HEAP: 0})
    overhead.add_work(Footprint(), Footprint(heap=50e6 + 5e6))  # The job then frees that batch.
    assert overhead.subtracted(11, {s.HEAP: 1100 + 5e6}) == {s.HEAP: 1100}


def test_garbage_of_the_job_that_is_freed_during_our_work_stays_freed():
    overhead = DiagnosisOverhead()
    overhead.add_work(Footprint(heap=30e6, resident=30e6), Footprint(heap=20e6, resident=20e6))
    sample = {s.HEAP: 20e6, s.RESIDENT: 20e6}
    assert overhead.subtracted(1, dict(sample)) == sample
    assert (overhead.live, overhead.resident) == (0, 0)


def test_heap_that_our_work_has_freed_counts_for_the_job_that_fills_it():
    overhead = DiagnosisOverhead()
    overhead.add_work(Footprint(), Footprint(heap=1e6, resident=50e6))
    assert overhead.resident == 50e6
    overhead.subtracted(10, {s.FREE_HEAP: 60e6})
    assert overhead.resident == 50e6
    overhead.subtracted(20, {s.FREE_HEAP: 4e6})
    assert overhead.resident == 5e6


WITHOUT_TORCH = """
import sys
from pytest_memleak import signals as s
from pytest_memleak.probes import heap, workers
from pytest_memleak.probes.probe_set import ProbeSet

if sys.argv[1] == "unknown":
    heap._candidates = lambda: iter(())
with workers.hooked(None):
    probes = ProbeSet(fresh=True, may_collect=True, local_ranks=1, exact_peak=True)
    probes.prepare(float("inf"))
    signal = s.RESIDENT if probes.misses_live_bytes else s.HEAP
    before = probes.read(0)[signal]
    kept = b"x" * 10_000_000
    print(probes.read(1)[signal] - before)
    assert not probes.totals(1).gpus
    probes.close()
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("allocator", ["usual", "unknown"])
def test_host_memory_is_read_without_torch(allocator):
    gained = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, allocator])
    assert int(gained) == pytest.approx(10_000_000, rel=0.05)
