"""The record by the clock, and the rules that judge it, on seeded formulas."""

import numpy as np
import pytest

from pytest_memleak.command.journal import Journal, RankState
from pytest_memleak.result import Result
from pytest_memleak.settings import MB, Settings
from pytest_memleak.signals import HEAP
from pytest_memleak.timeline import MOST_TRACKS, Timeline, Track
from pytest_memleak.verdict import attached, by_the_clock
from pytest_memleak.verdict.by_the_clock import Trial

SEEDS = range(20)


def track_of(times, resident, gpu=0):
    track = Track("job.py", 1)
    for row in zip(times, resident, np.broadcast_to(gpu, len(times)), strict=True):
        track.add(*row)
    return track


@pytest.mark.parametrize("seed", SEEDS[:5])
def test_a_track_keeps_its_extremes_and_its_whole_length_in_bounded_room(seed):
    random = np.random.default_rng(seed)
    times, values = np.arange(10_000.0), random.uniform(100, 200, 10_000)
    values[random.integers(10_000)] = 999
    track = track_of(times, values, random.uniform(0, 9, 10_000))
    assert len(track.times) <= 256
    assert (track.times[0], track.times[-1], track.resident.max()) == (0, 9999, 999)
    assert 0 < np.diff(track.times).min() <= np.diff(track.times).max() < 1000


def test_processes_without_end_share_a_bounded_number_of_tracks():
    timeline = Timeline(0)
    lasting = timeline.new_track("train.py", 1, 0)
    for pid in range(2, 1000):
        track = timeline.new_track("worker", pid, 1)
        track.add(pid, MB, 0)
        track.has_ended = True
    assert (len(timeline.tracks), timeline.track_of(1)) == (MOST_TRACKS, lasting)


def test_a_journal_stays_small_and_keeps_both_ends(tmp_path):
    journal = Journal(str(tmp_path), "rank")
    journal.save(RankState())
    for step in range(10_000):
        journal.add(step, {HEAP: step})
    steps, values = journal.read().recording.table
    assert (steps[0], steps[-1], len(steps) <= 4096) == (0, 9999, True)
    assert (steps == values).all()


def judged(seed, mb_per_hour, noise_mb, gpu_mb_per_hour=None):
    times = np.arange(0, 60, 0.3)
    noise = np.random.default_rng(seed).uniform(0, noise_mb, len(times))
    gpu = 0 if gpu_mb_per_hour is None else MB * (1000 + gpu_mb_per_hour * times / 3600)
    track = track_of(times, MB * (1000 + mb_per_hour * times / 3600 + noise), gpu)
    timeline = Timeline(0, [track], track, limit=25_000 * MB, capacity=25_000 * MB)
    rooms = {} if gpu_mb_per_hour is None else {1: (15_000 * MB, 16_000 * MB)}
    job = attached.Job(timeline, rooms, "", False, None, "pytest-memleak run -- python job.py")
    return attached.judge(Result("job.py", "error"), job, 24, None)


@pytest.mark.parametrize("seed", SEEDS)
def test_attach_tells_whether_the_limit_comes_in_time(seed):
    assert judged(seed, 0, 5).verdict == judged(seed, 500, 5).verdict == "pass"
    leak = judged(seed, 4000, 5)
    assert leak.verdict == "leak"
    assert leak.forecast.seconds_left == pytest.approx(6 * 3600, rel=0.05)
    assert judged(seed, 1000, 500).verdict == "inconclusive"


def test_attach_judges_the_gpu_too():
    result = judged(0, 0, 1, gpu_mb_per_hour=3000)
    assert (result.verdict, result.forecast.side) == ("leak", "cuda")
    assert result.forecast.seconds_left == pytest.approx(5 * 3600, rel=0.01)
    assert "GPU 1.05 GB, 3,000 MB per hour" in result.message


def test_one_jump_in_a_short_reading_is_no_pass():
    times = np.arange(0, 60, 0.3)
    assert attached.trend(times, 100.0 * MB * (times > 54)).high * 60 > 99 * MB


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("gains", "leaks"),
    [
        ([50, 50], True),
        ([50] * 6, True),
        ([200, 0, 0, 0], False),
        ([50, 50, 50, 0, 0, 0], False),
        ([0.2] * 6, False),
    ],
)
def test_a_driver_leaks_if_it_gains_with_each_of_its_last_trials(seed, gains, leaks):
    trials = [Trial(10 * n + 1, 10 * n + 8, 300) for n in range(len(gains))]
    times = np.arange(0, 10 * len(gains), 0.25)
    levels = 300 + sum(gain * (times > t.end + 0.5) for gain, t in zip(gains, trials, strict=True))
    noise = np.random.default_rng(seed).uniform(0, 2, len(times))
    growth = by_the_clock.growth(track_of(times, MB * (levels + noise)), trials, Settings())
    assert (growth is not None) == leaks
