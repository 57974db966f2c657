"""The state machine, driven by hand in this process."""

import contextlib
import gc
import sys
import weakref

import pytest

from pytest_memleak.measurement.finish import finish
from pytest_memleak.measurement.inputs import Context, Policy, Workload
from pytest_memleak.measurement.measurement import Measurement, Stage
from pytest_memleak.recording import Ending, Loop
from pytest_memleak.settings import Settings
from pytest_memleak.verdict.conclude import conclude


class Job:
    def __init__(self, size, limit=sys.maxsize):
        self.size, self.limit, self.kept = size, limit, []

    def step(self):
        if self.size:
            self.kept.append(bytearray(self.size))
        if len(self.kept) > self.limit:
            self.kept.pop(0)


@pytest.fixture
def begin():
    """Makes and starts a measurement of a job, and closes it after the test."""
    with contextlib.ExitStack() as measurements:

        def begin(job, loop=Loop.OURS, is_a_command=False, baseline=None, **keywords):
            settings = Settings(**keywords)
            policy = Policy.for_a_test(loop, settings)
            if is_a_command:
                policy = Policy.for_a_command(loop is Loop.EITHER, settings)
            context = Context("job", baseline=baseline)
            measurement = Measurement(settings, policy, context, Workload("a step", {"job": job}))
            measurements.callback(measurement.close)
            assert measurement.stage is Stage.NEW
            measurement.start()
            return measurement

        yield begin


def drive(measurement, job, most=5000, until=None):
    """Returns the stages that the measurement went through."""
    stages = [measurement.stage]
    for _ in range(most):
        if not measurement.wants_steps or measurement.stage is until:
            break
        job.step()
        measurement.tick()
        if measurement.stage is not stages[-1]:
            stages.append(measurement.stage)
    return stages


def report_of(measurement):
    return conclude(measurement.recording(), measurement.settings, measurement.context.baseline)


def test_a_clean_job_is_done_at_the_least_length(begin):
    measurement = begin(job := Job(0))
    assert drive(measurement, job) == [Stage.SAMPLING, Stage.DONE]
    measurement.tick()
    assert (measurement.steps, report_of(measurement).result.verdict) == (256, "pass")


def test_a_leak_is_explained_after_its_verdict(begin):
    measurement = begin(job := Job(20_000), max_steps=400)
    assert drive(measurement, job) == [Stage.SAMPLING, Stage.DIAGNOSING, Stage.DONE]
    report = report_of(measurement)
    assert (report.result.verdict, report.result.steps) == ("leak", 400)
    assert [finding.holder for finding in report.findings] == ["job.kept"]


def test_a_run_that_ends_before_a_limit_is_measured_anew_beyond_it(begin):
    measurement = begin(job := Job(10_000, limit=12_000))
    stages = drive(measurement, job, most=20_000)
    assert stages == [Stage.SAMPLING, Stage.DIAGNOSING, Stage.SAMPLING, Stage.DONE]
    result = report_of(measurement).result
    assert (result.verdict, result.warmup > job.limit) == ("pass", True)


@pytest.mark.parametrize("is_a_command", [False, True])
def test_a_loop_of_the_users_is_diagnosed_while_it_is_measured(begin, is_a_command):
    measurement = begin(job := Job(20_000), Loop.THEIRS, is_a_command)
    stages = drive(measurement, job, most=500)
    assert stages == [Stage.SAMPLING, Stage.SAMPLING_AND_DIAGNOSING, Stage.SAMPLING]
    so_far = report_of(measurement)
    measurement.end()
    assert measurement.stage is Stage.CUT_SHORT
    for report in (so_far, report_of(measurement)):
        assert (report.result.verdict, report.result.steps) == ("leak", 500)
        assert report.result.host_mb_per_1k == pytest.approx(20, rel=0.05)
        assert [finding.holder for finding in report.findings] == ["job.kept"]


@pytest.mark.parametrize(("size", "holders"), [(20_000, ["job.kept"]), (200_000, [])])
def test_an_unfinished_diagnosis_keeps_the_findings_on_the_same_growth(begin, size, holders):
    measurement = begin(job := Job(20_000), Loop.THEIRS, is_a_command=True)
    drive(measurement, job, most=200)
    job.size = 0
    while report_of(measurement).result.verdict == "leak" or measurement.steps < 400:
        drive(measurement, job, most=50)
    job.size = size
    drive(measurement, job, until=Stage.SAMPLING_AND_DIAGNOSING)
    drive(measurement, job, most=3)
    assert measurement.stage is Stage.SAMPLING_AND_DIAGNOSING
    measurement.end()
    report = report_of(measurement)
    assert (report.result.verdict, [one.holder for one in report.findings]) == ("leak", holders)


def test_tentative_steps_are_not_diagnosed(begin):
    measurement = begin(job := Job(20_000), Loop.THEIRS, is_a_command=True)
    for _ in range(300):
        job.step()
        measurement.tick(is_tentative=True)
        assert measurement.stage is Stage.SAMPLING


@pytest.mark.parametrize(("loop", "verdict"), [(Loop.OURS, "error"), (Loop.EITHER, "pass")])
def test_a_loop_that_runs_out_is_judged_if_its_user_may_end_it(begin, loop, verdict):
    measurement = begin(job := Job(0), loop)
    drive(measurement, job, most=100)
    assert finish(measurement).verdict == verdict
    assert measurement.ending is Ending.LENGTH


@pytest.mark.parametrize("loop", [Loop.OURS, Loop.THEIRS])
def test_a_rate_under_the_budget_but_over_the_baseline_is_diagnosed(begin, loop):
    before = begin(job := Job(0))
    drive(before, job)
    before.close()
    baseline = report_of(before).result
    measurement = begin(job := Job(20_000), loop, baseline=baseline, max_mb_per_1k=50)
    drive(measurement, job, most=600)
    report = report_of(measurement)
    assert report.result.verdict == "pass"
    assert [finding.holder for finding in report.findings] == ["job.kept"]


@pytest.mark.parametrize(
    ("loop", "stage"),
    [
        (Loop.OURS, Stage.SAMPLING),
        (Loop.OURS, Stage.DIAGNOSING),
        (Loop.THEIRS, Stage.SAMPLING_AND_DIAGNOSING),
    ],
)
@pytest.mark.parametrize("further_steps", [3, 20])
def test_close_puts_everything_back_in_any_stage(loop, stage, further_steps):
    def state():
        return sys.gettrace(), sys.getprofile(), gc.get_freeze_count() > 5000, list(gc.callbacks)

    before, job, settings = state(), Job(20_000), Settings(max_steps=300)
    policy = Policy.for_a_test(loop, settings)
    measurement = Measurement(settings, policy, Context("job"), Workload("a step", {"job": job}))
    measurement.start()
    drive(measurement, job, until=stage)
    drive(measurement, job, most=further_steps)
    assert measurement.stage is stage
    measurement.close()
    assert state() == before
    assert not measurement.wants_steps
    alive = weakref.ref(job)
    del job
    assert alive() is None


def test_an_out_of_memory_error_is_in_the_recording(begin):
    measurement = begin(job := Job(0))
    drive(measurement, job, most=20)
    measurement.end(RuntimeError("can't allocate memory: you tried to allocate 4096 bytes"))
    failure = measurement.recording().out_of_memory
    assert (failure.step, failure.on_cuda, failure.request) == (21, False, 4096)
    assert report_of(measurement).result.verdict == "error"
