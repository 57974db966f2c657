"""Seeded synthetic traces with known answers, run through the real schedule and rules."""

import functools

import numpy as np
import pytest

from pytest_memleak.settings import Settings
from pytest_memleak.trend import sawtooth
from pytest_memleak.trend.fit import fit, thin, window_start
from pytest_memleak.trend.judge import (
    Call,
    Ending,
    Trend,
    bounded_growth,
    judge_exact,
    judge_handles,
    judge_noisy,
)
from pytest_memleak.trend.lull import STIR_RESIDENT_BYTES, Lull
from pytest_memleak.trend.plan import Plan
from pytest_memleak.trend.trace import CAPACITY, Trace

BUDGET = 5000  # bytes a step
SEEDS = range(25)


def schedule(plan):
    steps = [0]
    while steps[-1] < plan.most:
        steps.append(plan.next_sample(steps[-1]))
    return np.array(steps, dtype=float)


def lulled(plan, x, y, name="heap", affordable=np.inf, sole_ender=True):
    """Which of the planned samples a meter would take, and where it would open a window."""
    lull, taken = Lull(plan, BUDGET, sole_ender), np.ones(len(x), dtype=bool)
    for index in np.flatnonzero(x <= plan.least):
        risen = y[index] - y[:index][taken[:index]][-1] if index and name == "resident" else 0
        if lull.skips(
            int(x[index]), affordable, functools.partial(bool, risen > STIR_RESIDENT_BYTES)
        ):
            taken[index] = False
        else:
            lull.note(int(x[index]), {name: y[index]})
    return taken, lull.opening


def kept(*arguments, **keywords):
    return lulled(*arguments, **keywords)[0]


def run(memory, observe=False, **settings):
    """The call, the step at which it was made, and the trend."""
    plan = Plan.of(Settings(**settings), observe=observe)
    x = schedule(plan)
    y = 3e8 + memory(x)
    taken, opening = lulled(plan, x, y)
    x, y, look = x[taken], y[taken], plan.least
    for end in range(1, len(x) + 1):
        last = end == len(x)
        if x[end - 1] >= look or last:
            look = x[end - 1] * 1.05
            trend = Trend.of(
                x[:end], y[:end], opening(window_start(x[:end], plan.period)), plan.period
            )
            call = judge_exact(trend, BUDGET, Ending.LENGTH if last else Ending.NONE)
            if call is not Call.OPEN or last:
                return call, x[end - 1], trend


def correlated(rng, count, correlation, scale):
    noise = rng.normal(0, scale, count)
    for index in range(1, count):
        noise[index] = correlation * noise[index - 1] + (1 - correlation**2) ** 0.5 * noise[index]
    return noise


@pytest.mark.parametrize("seed", SEEDS)
def test_lines(seed):
    rng = np.random.default_rng(seed)
    under, over, noise = rng.uniform(0, 4500), rng.uniform(5500, 1e5), 10 ** rng.uniform(1, 5.5)
    assert run(lambda x: under * x + rng.exponential(noise, len(x)))[0] is Call.UNDER
    call, steps, trend = run(lambda x: over * x + rng.exponential(noise, len(x)))
    assert (call, steps) == (Call.OVER, 10_000)
    assert trend.fit.rate == pytest.approx(over, rel=0.02)


def test_a_flat_trace_passes_at_the_least_length():
    assert run(lambda x: 5e7 * (x > 0))[:2] == (Call.UNDER, 256)


@pytest.mark.parametrize("seed", SEEDS)
def test_stairs(seed):
    rng = np.random.default_rng(seed)
    period, rate = rng.integers(10, 256), rng.uniform(6000, 1e5)
    call, _, trend = run(lambda x: x // period * period * rate + rng.normal(0, 300, len(x)))
    assert call is Call.OVER
    assert trend.fit.rate == pytest.approx(rate, rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_stairs_longer_than_the_least_length_need_their_period(seed):
    rng = np.random.default_rng(seed)
    period = int(rng.integers(300, 3000))
    call, _, trend = run(lambda x: (x - 1) // period * period * 1e4 * (x > 0), period=period)
    assert call is Call.OVER
    assert trend.fit.rate == pytest.approx(1e4, rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("leak", "expected"), [(0, Call.UNDER), (10_000, Call.OVER)])
def test_a_sawtooth_neither_fails_nor_hides_a_leak(seed, leak, expected):
    rng = np.random.default_rng(seed)
    period, slope = rng.integers(5, 3000), 10 ** rng.uniform(4, 5.3)
    assert run(lambda x: x % period * slope + leak * x + rng.normal(0, 300, len(x)))[0] is expected


@pytest.mark.parametrize("seed", SEEDS)
def test_saturation(seed):
    rng = np.random.default_rng(seed)
    full, slope = rng.integers(200, 7500), rng.uniform(1e4, 1e5)
    call, _, trend = run(lambda x: np.minimum(x, full) * slope + rng.normal(0, 300, len(x)))
    assert call is Call.UNDER
    grown, until = bounded_growth(trend, BUDGET)
    assert grown == pytest.approx(full * slope, rel=0.15)
    assert until == pytest.approx(full, rel=0.15)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_jump_passes_even_in_a_run_of_fixed_length(seed):
    rng = np.random.default_rng(seed)
    at, height = rng.integers(1, 400), 10 ** rng.uniform(6, 9)

    def memory(x):
        return height * (x >= at) + rng.normal(0, 300, len(x))

    assert run(memory)[0] is Call.UNDER
    assert run(memory, steps=400)[0] is Call.UNDER


@pytest.mark.parametrize("epochs", [3, 4, 5, 8])
def test_a_watched_loop_of_a_few_epochs_shows_a_leak_in_each(epochs):
    call, _, trend = run(lambda x: np.maximum(x - 1, 0) // 100 * 2e6, True, steps=100 * epochs)
    assert call is Call.OVER
    assert trend.fit.rate == pytest.approx(20_000, rel=0.1)


@pytest.mark.parametrize("every", [110, 150, 180, 250])
def test_one_more_handle_in_the_window_keeps_the_run_going(every):
    x = np.arange(0.0, 257, 8)
    assert judge_handles(Trend.of(x, x // every, window_start(x)), Ending.NONE) is Call.OPEN


def test_resident_growth_that_has_just_begun_keeps_the_run_going():
    x = np.arange(0.0, 257, 8)
    trend = Trend.of(x, 7e4 * np.maximum(x - 210, 0), window_start(x))
    assert judge_noisy(trend, BUDGET, Ending.NONE) is Call.OPEN


def test_the_clock_confirms_nothing():
    x = np.arange(0.0, 1000, 8)
    assert judge_exact(Trend.of(x, 1e4 * x, 400), BUDGET, Ending.CLOCK) is Call.LIKELY
    noisy = np.random.default_rng(0).normal(0, 1e8, len(x))
    assert judge_exact(Trend.of(x, noisy, 400), BUDGET, Ending.CLOCK) is Call.OPEN


def test_resident_memory_fails_only_after_tens_of_megabytes():
    x = np.arange(0.0, 1000, 8)
    assert judge_noisy(Trend.of(x, 1e4 * x, 400), BUDGET, Ending.LENGTH) is Call.UNDER
    assert judge_noisy(Trend.of(x, 1e5 * x, 400), BUDGET, Ending.LENGTH) is Call.OVER


@pytest.mark.parametrize(("steps", "correlation"), [(256, 0), (256, 0.55), (4000, 0), (4000, 0.85)])
def test_the_interval_covers_the_true_slope(steps, correlation):
    rng = np.random.default_rng(0)
    x = schedule(Plan.of(Settings(steps=steps)))
    fits = [
        fit(x, 7000 * x + correlated(rng, len(x), correlation, 1e5), window_start(x))
        for _ in range(1000)
    ]
    # 99% of 1,000, less three standard deviations of that count.
    assert sum(line.low <= 7000 <= line.high for line in fits) >= 980


def test_the_longest_run_fits_the_trace():
    assert len(schedule(Plan.of(Settings(steps=10**8)))) < CAPACITY


def test_a_full_trace_is_thinned_and_goes_on():
    trace = Trace()
    for step in range(5 * CAPACITY):
        trace.add(step, {"heap": 3 * step})
    x, series = trace.series()
    assert (x[0], x[-1]) == (0, 5 * CAPACITY - 1)
    assert np.array_equal(series["live"], 3 * x)


@pytest.mark.parametrize("seed", SEEDS)
def test_thinning_keeps_the_extremes(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=rng.integers(2, 2000))
    kept = thin(y, 120)
    assert len(kept) <= 120
    assert {0, len(y) - 1, y.argmin(), y.argmax()} <= set(kept)


def test_a_calm_run_leaves_samples_out_if_it_could_go_on():
    plan = Plan.of(Settings())
    x = schedule(plan)
    x = x[x <= plan.least]
    assert kept(plan, x, 50 * x, affordable=600).all()  # the clock would end a longer run
    assert kept(plan, x, 50 * x, sole_ender=False).all()
    taken = x[kept(plan, x, 50 * x)]
    assert len(taken) < len(x) / 2
    assert np.diff(taken).max() == 32
    assert taken[-1] == 256


@pytest.mark.parametrize("onset", range(100, 232, 3))
def test_resident_memory_that_takes_off_in_a_lull_keeps_the_run_going(onset):
    plan = Plan.of(Settings())
    x = schedule(plan)
    x = x[x <= plan.least]
    y = np.maximum(x - onset, 0) * 80_000
    taken = kept(plan, x, y, "resident")
    trend = Trend.of(x[taken], y[taken], window_start(x[taken]))
    assert not taken.all()
    assert judge_noisy(trend, BUDGET, Ending.NONE) is Call.OPEN


@pytest.mark.parametrize(
    ("name", "rate", "settings", "observe"),
    [
        ("heap", BUDGET / 5, {}, False),
        ("heap", -BUDGET / 5, {}, False),
        ("cuda:0 allocated", 0, {}, False),
        ("resident", 40_000, {}, False),
        ("descriptors", 0.01, {}, False),
        ("children", 0, {}, False),
        ("heap", 0, {"period": 50}, False),
        ("heap", 0, {"steps": 256}, False),
        ("heap", 0, {"max_steps": 1000}, False),
        ("heap", 0, {}, True),
    ],
)
def test_no_later_sample_is_left_out_where_it_could_matter(name, rate, settings, observe):
    plan = Plan.of(Settings(**settings), observe=observe)
    x = schedule(plan)
    assert kept(plan, x, rate * x, name)[x > 16].all()


@pytest.mark.parametrize("period", [100, 128, 140, 150, 160, 200])
def test_a_lull_lets_no_staircase_pass_that_every_sample_would_show(period):
    def passes(first, **settings):
        def memory(x):
            return np.maximum((x - first) // period + 1, 0) * 2e6

        return run(memory, **settings)[0] is Call.UNDER

    for first in range(90, period + 1, 5):
        # So near a max_steps leaves no room for a lull.
        assert passes(first, max_steps=1279) or not passes(first, max_steps=1280)


def test_the_first_samples_are_all_taken_when_memory_runs_away():
    plan = Plan.of(Settings())
    x = schedule(plan)
    assert kept(plan, x, 1e6 * x).all()
    assert not kept(plan, x, 1e8 * (x > 0))[x <= 8].all()


@pytest.mark.parametrize("seed", SEEDS)
def test_teeth_are_told_from_noise_and_from_a_buffer_that_fills(seed):
    rng = np.random.default_rng(seed)
    period, slope = int(rng.integers(8, 600)), 10 ** rng.uniform(5.3, 6)
    plan = Plan.of(Settings(period=period))
    x = schedule(plan)
    x = x[x <= plan.least]
    noise = rng.normal(0, 5000, len(x))
    tooth = sawtooth.find(x, (x - 1) % period * slope + noise, BUDGET, period)
    assert tooth.rate == pytest.approx(slope, rel=0.05)
    assert tooth.cycle == pytest.approx(period, rel=0.3)
    for other in (rng.exponential(1e7, len(x)), np.minimum(x, 0.7 * x[-1]) * slope + noise):
        assert sawtooth.find(x, other, BUDGET, period) is None
