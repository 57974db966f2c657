"""Each job through each way in that runs under pytest."""

import json
import os
from pathlib import Path

import jobs
import pytest

from pytest_memleak import measure
from pytest_memleak.support.codec import encode

pytestmark = pytest.mark.parametrize("name", jobs.JOBS)
limited = pytest.mark.memleak(max_steps=jobs.STEPS)


@limited
def test_call(memleak, name):
    memleak(jobs.begin(name))


@limited
def test_steps(memleak, name):
    step = jobs.begin(name)
    for _ in memleak.steps():
        step()


def test_watch(memleak, name):
    jobs.begin(name)
    with memleak.watch():
        jobs.train()


@pytest.fixture
def begun(name):
    if not isinstance(jobs.job, jobs.JOBS[name]):
        jobs.begin(name)


def test_unmarked(name, begun):
    jobs.job.step()


@limited
def test_measure(memleak, name):
    """It is marked only to get a process of its own."""
    result = measure(jobs.begin(name), max_steps=jobs.STEPS)
    Path(f"measure-{name}.json").write_text(json.dumps(encode(result)))
    memleak(os.getpid)
