"""The awkward job in a test, in each way that a test can take its steps."""

import os
from pathlib import Path

import awkward
import pytest

WAY, COMPANY = os.environ["WAY"], os.environ["COMPANY"]


@pytest.mark.memleak(**({} if WAY == "watch" else {"max_steps": 300}))
@pytest.mark.parametrize("leak", os.environ["LEAKS"].split())
def test_job(memleak, leak):
    job = Path("watched", leak), leak, COMPANY
    if WAY == "function":
        awkward.train(*job, drive=memleak)
    elif WAY == "loop":
        awkward.train(*job, steps=memleak.steps())
    else:
        with memleak.watch():
            awkward.train(*job, steps=range(1000))
