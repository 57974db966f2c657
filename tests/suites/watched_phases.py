import os

import phased
import pytest


@pytest.mark.memleak(device="cpu", host_limit_mb=3000)
@pytest.mark.parametrize("name", os.environ["JOBS"].split())
def test_job(memleak, name):
    with memleak.watch():
        getattr(phased, name)()
