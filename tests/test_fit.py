"""`pytest-memleak fit`: the search on formulas, and the command on real jobs."""

import math
import os
import random
import subprocess
import sys

import pytest
from harness import JOB, needs_a_cuda_build

from pytest_memleak.fit.search import Search


def search(peak, fits, limit, most=10**6):
    found, tried = Search(1, most), []
    while (number := found.next_number()) is not None:
        assert number not in tried
        tried.append(number)
        found.add(number, peak(number) if fits(number) else None)
        found.limit = limit
    return found.largest, len(tried)


@pytest.mark.parametrize("answer", [0, 1, 2, 3, 17, 52, 1000, 40_000])
def test_a_linear_peak_takes_few_trials(answer):
    limit = 900 + 7 * answer + 3
    found, trials = search(lambda n: 900 + 7 * n, lambda n: n <= answer, limit)
    assert found == (answer or None)
    assert trials <= 5


def test_it_finds_the_answer_whatever_the_allocator_wastes():
    counts = []
    for seed in range(500):
        choose = random.Random(seed)
        slope, flat = 10 ** choose.uniform(-1, 3), choose.choice([0, 4000, 9000])

        def peak(number, slope=slope, flat=flat):
            return max(2000 + slope * number, flat)

        answer = math.floor((15_000 * choose.uniform(0.85, 1.02) - 2000) / slope)
        found, trials = search(peak, lambda n, answer=answer: n <= answer, 15_000)
        assert found == answer
        counts.append(trials - math.log2(answer))
    assert max(counts) <= 12  # trials beyond those of a bisection that knows the range


def test_a_number_without_effect_ends_at_the_greatest():
    assert search(lambda n: 5, lambda n: True, 100, most=1000) == (1000, 4)


def fit(folder, job, *arguments):
    (folder / "job.py").write_text(job)
    command = [sys.executable, "-m", "pytest_memleak", "fit", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | JOB, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "python", "job.py"], "the command has no {}"),
        (["--min=9", "--max=3", "python", "{}"], "--min 9 is more than --max 3"),
        (["--min=0", "python", "{}"], "whole number above 0"),
        (["--keep-writes", "python", "job.py", "{}"], "failed for another reason.*ValueError: 2"),
    ],
)
def test_what_cannot_be_searched(tmp_path, arguments, said):
    done = fit(tmp_path, "import sys\nraise ValueError(sys.argv[1])", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert all(part in done.stderr for part in said.split(".*"))


# The evaluation takes 200 MB for each of the batch, and has the optimizer's state beside it.
TRAINING = """
import sys, torch
batch = int(sys.argv[1])
model = torch.nn.Linear(10_000, 10_000, bias=False, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
print("the job's own output")
torch.save({}, "weights.pt")
while True:
    for _ in range(40):
        model(torch.ones(batch, 10_000, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model(torch.ones(2500 * batch, 10_000, device="cuda"))
"""


@pytest.mark.cuda
@needs_a_cuda_build
def test_the_largest_batch_covers_the_optimizer_and_the_evaluation(tmp_path):
    done = fit(tmp_path, TRAINING, "--simulate=t4", "--min=16", "python", "job.py", "{}")
    usable_mb = (14_913 - 130 - 300) * 2**20 / 1e6
    assert (done.returncode, done.stdout) == (0, f"{(usable_mb - 1220) // 200:.0f}\n"), done.stderr
    assert "own output" not in done.stderr and done.stderr.count("\n") <= 7
    assert not (tmp_path / "weights.pt").exists()


@pytest.mark.cuda
@needs_a_cuda_build
def test_nothing_fits_though_the_job_is_ended_just_after_its_peak(tmp_path):
    options = "--simulate=t4", "--set=max_peak_cuda_mb=3000", "--min=16", "--max=16"
    job = f"{TRAINING}    import time; model.register_forward_hook(lambda *_: time.sleep(0.5))"
    done = fit(tmp_path, job, *options, "python", "job.py", "{}")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Nothing fits, not even 16." in done.stderr
