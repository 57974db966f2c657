"""Seeded synthetic traces with known answers, through a real measurement and the real `decide`."""

import numpy as np
import pytest
from synthetic import BUDGET, judge, judge_each, run, schedule

from pytest_memleak import signals as s
from pytest_memleak.measurement.table import CAPACITY, Table
from pytest_memleak.recording import Ending, Loop, Setup
from pytest_memleak.verdict.fit import thin, window_start
from pytest_memleak.verdict.rules import Judgement, bounded_growth
from pytest_memleak.verdict.shape import Shape
from pytest_memleak.verdict.summary import rank_result

SEEDS = range(25)
MAPPED_IN = (s.RESIDENT, s.ADDRESS)


def rate(decision):
    return decision.shapes.rate(s.LIVE)


def length(decision):
    return decision.shapes.recording.steps


def correlated(rng, count, correlation, scale):
    noise = rng.normal(0, scale, count)
    for index in range(1, count):
        noise[index] = correlation * noise[index - 1] + (1 - correlation**2) ** 0.5 * noise[index]
    return noise


@pytest.mark.parametrize("seed", SEEDS)
def test_lines(seed):
    rng = np.random.default_rng(seed)
    under, over, noise = rng.uniform(0, 4500), rng.uniform(5500, 9e4), 10 ** rng.uniform(1, 5.5)
    assert run(lambda x: under * x + rng.exponential(noise, len(x))).judgement is Judgement.UNDER
    leak = run(lambda x: over * x + rng.exponential(noise, len(x)))
    assert (leak.judgement, length(leak)) == (Judgement.OVER, 10_000)
    assert rate(leak) == pytest.approx(over, rel=0.02)


def test_a_flat_trace_passes_at_the_least_length():
    flat = run(lambda x: 5e7 * (x > 0))
    assert (flat.judgement, length(flat)) == (Judgement.UNDER, 256)


@pytest.mark.parametrize("seed", SEEDS)
def test_stairs(seed):
    rng = np.random.default_rng(seed)
    period, slope = rng.integers(10, 256), rng.uniform(6000, 1e5)
    leak = run(lambda x: x // period * period * slope + rng.normal(0, 300, len(x)))
    assert leak.judgement is Judgement.OVER
    assert rate(leak) == pytest.approx(slope, rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_stairs_longer_than_the_least_length_need_their_period(seed):
    period = int(np.random.default_rng(seed).integers(300, 3000))
    leak = run(lambda x: (x - 1) // period * period * 1e4 * (x > 0), period=period)
    assert leak.judgement is Judgement.OVER
    assert rate(leak) == pytest.approx(1e4, rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("leak", "expected"), [(0, Judgement.UNDER), (10_000, Judgement.OVER)])
def test_a_sawtooth_neither_fails_nor_hides_a_leak(seed, leak, expected):
    rng = np.random.default_rng(seed)
    period, slope = rng.integers(5, 3000), 10 ** rng.uniform(4, 5.3)
    assert (
        run(lambda x: x % period * slope + leak * x + rng.normal(0, 300, len(x))).judgement
        is expected
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_saturation(seed):
    rng = np.random.default_rng(seed)
    full, slope = rng.integers(200, 7500), rng.uniform(1e4, 1e5)
    judgement, _, shapes = run(lambda x: np.minimum(x, full) * slope + rng.normal(0, 300, len(x)))
    assert judgement is Judgement.UNDER
    grown, until = bounded_growth(shapes[s.LIVE], BUDGET)
    assert grown == pytest.approx(full * slope, rel=0.15)
    assert until == pytest.approx(full, rel=0.15)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_jump_passes_even_in_a_run_of_fixed_length(seed):
    rng = np.random.default_rng(seed)
    at, height = rng.integers(1, 400), 10 ** rng.uniform(6, 9)

    def memory(x):
        return height * (x >= at) + rng.normal(0, 300, len(x))

    assert run(memory).judgement is Judgement.UNDER
    assert run(memory, steps=400).judgement is Judgement.UNDER


@pytest.mark.parametrize("epochs", [3, 4, 5, 8])
def test_a_watched_loop_of_a_few_epochs_shows_a_leak_in_each(epochs):
    watched = Setup(loop=Loop.THEIRS)
    leak = run(lambda x: np.maximum(x - 1, 0) // 100 * 2e6, setup=watched, steps=100 * epochs)
    assert leak.judgement is Judgement.OVER
    assert rate(leak) == pytest.approx(20_000, rel=0.1)


@pytest.mark.parametrize("every", [110, 150, 180, 250])
def test_one_more_handle_in_the_window_keeps_the_run_going(every):
    x = np.arange(0.0, 257, 8)
    assert judge(x, x // every, specs=[s.DESCRIPTORS])[:2] == (Judgement.OPEN, s.DESCRIPTORS)


def test_resident_growth_that_has_just_begun_keeps_the_run_going():
    x = np.arange(0.0, 257, 8)
    assert (
        judge(x, 7e4 * np.maximum(x - 210, 0), specs=[s.CHILDREN_RESIDENT]).judgement
        is Judgement.OPEN
    )


def test_the_clock_confirms_nothing():
    x = np.arange(0.0, 1000, 8)
    assert judge(x, 1e4 * x, Ending.CLOCK).judgement is Judgement.LIKELY
    assert (
        judge(x, np.random.default_rng(0).normal(0, 1e8, len(x)), Ending.CLOCK).judgement
        is Judgement.OPEN
    )
    assert judge(x, 0 * x, Ending.CLOCK).judgement is Judgement.OPEN


@pytest.mark.parametrize(("epochs", "expected"), [(3, "pass"), (5, "pass"), (16, "leak")])
def test_free_heap_is_a_trend_only_if_it_rises_more_than_a_few_times(epochs, expected):
    """Live bytes creep, so that a pass has a forecast. It must be by them alone."""
    x = np.arange(0.0, 100 * epochs, 8)
    holes = dict.fromkeys((s.RESIDENT, s.ADDRESS, s.FREE_HEAP), x // 100 * 3e7)
    creeping = {s.HEAP: 400 * x, s.MAPPED: 0 * x}
    result = rank_result(judge_each(x, holes | creeping, Ending.LENGTH, host_limit_mb=3000))
    assert result.verdict == expected
    assert (result.forecast.steps_left > 1e6) == (expected == "pass")


def test_a_jump_is_no_rate_to_be_expected_of_further_steps():
    x = np.arange(0.0, 75, 2)
    assert Shape(x, 1e7 * (x > 50), 30).drift.rate > 1e5
    assert Shape(x, 1e7 * (x > 50), 30).lasting_rate == 0
    for jump in (-1e7, 0, 1e7):
        assert Shape(x, 1e4 * x + jump * (x > 50), 30).lasting_rate == pytest.approx(1e4)


def test_resident_memory_fails_only_after_tens_of_megabytes():
    x = np.arange(0.0, 1000, 8)
    assert judge(x, 1e4 * x, Ending.LENGTH, MAPPED_IN).judgement is Judgement.UNDER
    assert judge(x, 1e5 * x, Ending.LENGTH, MAPPED_IN).judgement is Judgement.OVER


@pytest.mark.parametrize(("steps", "correlation"), [(256, 0), (256, 0.55), (4000, 0), (4000, 0.85)])
def test_the_interval_covers_the_true_slope(steps, correlation):
    rng, x = np.random.default_rng(0), schedule(steps=steps)
    lines = [
        Shape(x, 7000 * x + correlated(rng, len(x), correlation, 1e5), window_start(x)).drift
        for _ in range(1000)
    ]
    # 99% of 1,000, less three standard deviations of that count.
    assert sum(line.low <= 7000 <= line.high for line in lines) >= 980


def test_the_longest_run_fits_the_table():
    assert len(schedule(steps=10**8)) < CAPACITY


def test_a_full_table_is_thinned_and_goes_on():
    table, specs = Table(), [s.ALLOCATED.on(device) for device in range(40)]
    for step in range(5 * CAPACITY):
        table.add(step, dict.fromkeys(specs, 3 * step))
    x, *rows = table.view()
    assert (x[0], x[-1], len(rows)) == (0, 5 * CAPACITY - 1, 40)
    assert np.array_equal(rows[-1], 3 * x)


@pytest.mark.parametrize("seed", SEEDS)
def test_thinning_keeps_the_extremes(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=rng.integers(2, 2000))
    kept = thin(y, 120)
    assert len(kept) <= 120
    assert {0, len(y) - 1, y.argmin(), y.argmax()} <= set(kept)


@pytest.mark.parametrize("onset", range(100, 232, 3))
def test_resident_memory_that_begins_to_grow_late_is_caught(onset):
    leak = run(lambda x: np.maximum(x - onset, 0) * 80_000, MAPPED_IN, max_steps=1280)
    assert leak[:2] == (Judgement.OVER, s.RESIDENT)


@pytest.mark.parametrize(
    ("period", "first"), [(100, 90), (100, 100), (128, 105), (140, 100), (150, 105), (160, 110)]
)
def test_a_staircase_with_one_stair_in_the_first_window_is_caught(period, first):
    def memory(x):
        return np.maximum((x - first) // period + 1, 0) * 2e6

    assert run(memory, max_steps=1280).judgement is Judgement.OVER


@pytest.mark.parametrize("seed", SEEDS)
def test_teeth_are_told_from_noise_and_from_a_buffer_that_fills(seed):
    rng = np.random.default_rng(seed)
    period, slope = int(rng.integers(8, 600)), 10 ** rng.uniform(5.3, 6)

    def sawtooth(memory):
        noisy = run(lambda x: memory(x) + rng.normal(0, 5000, len(x)), period=period)
        return noisy.shapes.sawtooth(s.LIVE)

    found = sawtooth(lambda x: (x - 1) % period * slope)
    assert found.rate == pytest.approx(slope, rel=0.05)
    assert found.cycle == pytest.approx(period, rel=0.3)
    assert sawtooth(lambda x: rng.exponential(1e7, len(x))) is None
    assert sawtooth(lambda x: np.minimum(x, 200) * slope) is None


@pytest.mark.parametrize("start", [0, 100, 200])
@pytest.mark.parametrize("spec", [s.OBJECTS, s.RAM_FILES])
def test_a_signal_that_is_still_at_first_is_caught_when_it_moves(spec, start):
    decision = run(lambda x: 20_000 * np.maximum(x - start, 0), specs=(spec,), max_steps=2000)
    assert decision.judgement is Judgement.OVER
    assert decision.shapes.rate(s.LIVE) == pytest.approx(20_000, rel=0.01)


def test_short_teeth_of_workers_that_are_slow_to_start():
    """Recorded under Python 3.15, in units of 10 KB: epochs of 20 steps that keep 200 KB each."""
    x = np.array([0, 1, 2, 3, *range(4, 31, 2), *range(31, 42)], float)
    y = [204, 318, 240, 245, 423, 463, 504, 545, 564, 626, 666, 666, 666, 254, 427, 467, 508, 549]
    y += [569, 589, 611, 632, 652, 672, 671, 672, 672, 672, 302]
    sawtooth = Shape(x, 1e4 * np.array(y), 0).sawtooth(1e6, 41)
    assert sawtooth == pytest.approx((200_000, 20), rel=0.1)


def test_short_teeth_after_a_spike_at_the_start():
    """Recorded likewise. Until a worker first answers, its resident memory stands in."""
    x = np.array([0, 1, 2, 3, *range(4, 41, 2)], float)
    y = [0, 167, 41, 110, 179, 219, 259, 300, 340, 381, 421, 422, 422, 48, 180, 220, 260, 301]
    y += [341, 362, 402, 402, 402]
    sawtooth = Shape(x, 1e4 * np.array(y), 0).sawtooth(1e6, 41)
    assert sawtooth == pytest.approx((200_000, 20), rel=0.1)


@pytest.mark.parametrize("specs", [(s.HEAP,), (s.HEAP, *MAPPED_IN)])
@pytest.mark.parametrize(("until", "judgement"), [(700, Judgement.UNDER), (10**6, Judgement.OVER)])
def test_growth_after_a_pass_is_followed_beyond_a_peers_end(specs, until, judgement):
    decision = run(lambda x: 200_000 * (x.clip(260, until) - 260), specs, peer_until=600)
    assert decision.judgement is judgement
    assert length(decision) > 700
