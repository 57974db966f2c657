"""What counts as worse than the baseline, and the gate through a real run."""

import json
from dataclasses import replace

import pytest
from harness import run_pytest
from samples import result

from pytest_memleak.result import PeakPart, StepPeak
from pytest_memleak.verdict.baseline import review


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [
        ({"rate": 0.0}, {"rate": 1.5}, "regression"),
        ({"rate": 0.0}, {"rate": 0.9}, "pass"),
        ({"rate": -3.0}, {"rate": 0.0}, "pass"),
        ({"rate": 0.0, "margin": 2}, {"rate": 1.5}, "pass"),
        ({"rate": 0.0}, {"rate": 1.5, "margin": 2}, "pass"),
        ({"rate": 40.0}, {"rate": 43.0, "verdict": "pass"}, "pass"),
        ({"rate": 0.0}, {"rate": 9.0}, "leak"),
        ({"peak": 300.0}, {"peak": 340.0}, "regression"),
        ({"peak": 300.0}, {"peak": 325.0}, "pass"),
        ({"peak": 50.0}, {"peak": 59.0}, "pass"),
        ({"peak": 300.0}, {"peak": 400.0, "isolated": False}, "pass"),
        ({"peak": 300.0}, {"peak": 400.0, "start": 300.0}, "pass"),  # other tests' imports
    ],
)
def test_worse(before, now, verdict):
    assert review(result(**before), result(**now)).verdict == verdict


def with_peak(low, high=None, kept=20.0, live=200.0, idle=10.0, **fields):
    whole, peak = result(**fields), StepPeak("host", low, high or low, (), live, kept, idle)
    return replace(whole, ranks=(replace(whole.ranks[0], step_peak=peak),))


@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        (with_peak(5), with_peak(25), "needs more host memory than in the baseline: 5 MB before"),
        (with_peak(5), with_peak(14), ""),
        (with_peak(5, 20), with_peak(45, 50), ""),  # shapes that vary
        (with_peak(5), with_peak(5, peak=380.0), ""),  # the whole process's peak is noisy
        (with_peak(5), with_peak(5, peak=500.0), "peaks higher"),
        (with_peak(16), with_peak(16, peak=463.0, idle=170), ""),  # ten blocks left unused
        (with_peak(16), with_peak(16, peak=663.0, idle=170), "peaks higher"),
        (with_peak(5), with_peak(5, kept=50, live=230), "keeps more host memory"),
        (with_peak(5), with_peak(5, kept=50), ""),  # the server imported less
        (with_peak(5), with_peak(5, live=230), ""),  # or more
        (result(), with_peak(50, peak=340.0), "peaks higher"),  # an old baseline
        (result(), with_peak(50), ""),
    ],
)
def test_the_steps_own_peak(before, now, said):
    reviewed = review(before, now)
    assert reviewed.verdict == ("regression" if said else "pass")
    assert said in reviewed.message


def test_a_line_that_has_not_changed_is_not_blamed():
    def made(parameters, *sizes):
        parts = tuple(PeakPart(mb, "a.py", at, f"line {at}") for at, mb in enumerate(sizes, 1))
        whole = with_peak(sum(sizes), kept=parameters, live=200 + parameters)
        peak = replace(whole.ranks[0].step_peak, parts=parts)
        rank = replace(whole.ranks[0], step_peak=peak, breakdown_mb={"parameters": parameters})
        return replace(whole, ranks=(rank,))

    larger_model = review(made(20, 8, 8), made(60, 8, 8))
    assert not larger_model.findings
    assert "No line of the traced step" in larger_model.message
    assert "parameters 20 MB before, 60 now" in larger_model.message
    risen, same = review(made(20, 8, 8), made(20, 8, 30)).findings
    assert (risen.line, same.line) == (2, 1)
    assert "smaller tensors" in risen.fix
    assert "not the cause" in same.fix


PEAKS = """
import os, pytest, torch

torch.set_num_threads(1)
MORE = int(os.environ["MORE"])
pytestmark = pytest.mark.memleak(min_steps=8, device="cpu")

@pytest.mark.parametrize("how", [
    "adaptive",
    pytest.param("fixed", marks=pytest.mark.memleak(steps=8, max_mb_per_1k="inf")),
    pytest.param("accepted", marks=pytest.mark.memleak(compare=False)),
])
def test_temporaries(memleak, how):
    calls = []
    def step():
        calls.append(torch.ones(2_000_000).numel())
        same = torch.ones(2_000_000)
        (torch.ones(500_000 + 2_500_000 * MORE) * 2).sum() + same[0]
    assert memleak(step).steps == len(calls) or how != "fixed"

@pytest.mark.memleak(max_peak_host_mb=100, ranks=2)
def test_over(memleak):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 2500))
    memleak.forward(model, batch=torch.ones(2000, 1))

@pytest.mark.memleak(min_steps=96)
def test_temporaries_now_and_then(memleak):
    for step in memleak.steps():
        if step % 10 == 7:
            torch.ones(1_000_000 + 5_000_000 * MORE).sum()

@pytest.mark.memleak(steps=8, max_mb_per_1k="inf")
def test_temporaries_that_vary(memleak):
    sizes = iter([6_000_000] * 48 * MORE + [1_000_000] * 100)
    memleak(lambda: torch.ones(next(sizes)).sum())
"""


def test_a_peak_names_its_line_and_module(tmp_path):
    (tmp_path / "test_it.py").write_text(PEAKS)
    first = run_pytest(tmp_path, env={"MORE": "0"})
    first["over"].assert_failed("over_peak", "libraries alone", r"was running: `model.1` (19\.|20)")
    stored = json.loads((tmp_path / "out.json").read_text())
    stored["environment"]["commit"] = "0123456789abcdef"
    (tmp_path / "main.json").write_text(json.dumps(stored))
    suite = run_pytest(tmp_path, "--memleak-baseline=main.json", "-k", "temp", env={"MORE": "1"})
    suite["temporaries[accepted]"].assert_passed()
    suite["temporaries_that_vary"].assert_passed()
    varied = suite["temporaries_that_vary"].entry["ranks"][0]["step_peak"]
    assert (varied["low_mb"], varied["high_mb"]) == pytest.approx((4, 24), abs=1)
    suite["temporaries_now_and_then"].assert_failed("regression", r"test_it.py:30.*added 2[34]")
    for how in ("adaptive", "fixed"):
        case = suite[f"temporaries[{how}]"]
        case.assert_failed(
            "regression", "commit 0123456789ab", r"in the baseline\).*as in the base"
        )
        assert [finding["line"] for finding in case.entry["findings"]] == [18, 17]
        assert case.entry["ranks"][0]["step_peak"]["low_mb"] == pytest.approx(32, abs=1)


def test_a_difference_is_named():
    before = result(environment={"torch": "2.4.0"})
    now = replace(result(), settings=before.settings | {"steps": 50})
    (check,) = review(before, now).checks
    assert "torch was 2.4.0, is 2.13.0; steps was None, is 50" in check.message
    assert not review(before, now, ["baseline-differs"]).checks


PROJECT = """
import os, pytest

@pytest.mark.memleak(steps=100, device="cpu")
@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.memleak(ranks=2))])
def test_step(memleak, ranks):
    kept, size = [], int(os.environ["SIZE"]) * (memleak.rank == memleak.world_size - 1)
    memleak(lambda: kept.append(bytes(size)))

@pytest.mark.memleak(steps=100)
def test_leak(memleak):
    kept = []
    for _ in memleak.steps():
        kept.append(bytes(10 * int(os.environ["SIZE"])))
"""


@pytest.mark.slow
def test_a_pull_request_on_github_under_xdist(tmp_path):
    (tmp_path / "test_it.py").write_text(PROJECT)
    assert run_pytest(tmp_path, env={"SIZE": "0"}).code == 0
    summary = tmp_path / "summary"
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary), "SECRET": "hunter2"}
    # The baseline is the output too.
    arguments = "--memleak-baseline=out.json", "-p", "xdist.plugin", "-n1"
    suite = run_pytest(tmp_path, *arguments, env=env | {"SIZE": "3000"})
    suite["step[None]"].assert_failed("regression", r"rank 0 .* before, 3\.\d+ now")
    suite["step[2]"].assert_failed("regression", r"rank 1 .* before, 3\.\d+ now")
    assert "\n::error file=test_it.py,line=14," in suite.stdout
    assert "3 of 3 tests failed" in summary.read_text("utf-8")
    suite["step[None]"].assert_failed("regression", "`kept` holds", "compare=False")
    assert "\n::error file=test_it.py,line=8," in suite.stdout
    stored = (tmp_path / "out.json").read_text()
    assert "hunter2" not in stored
    assert {"torch", "allocator", "commit"} <= json.loads(stored)["environment"].keys()
    assert suite["step[2]"].entry["environment"]["threads"] == 1


WRITES = """
import numpy as np, os, pytest

@pytest.mark.memleak(steps=8, max_mb_per_1k="inf")
@pytest.mark.parametrize("how", ["mapped", "open", "reopened"])
def test_it(memleak, how, tmp_path):
    mapped = np.memmap(tmp_path / "mapped", np.uint8, "w+", shape=1)
    with open(tmp_path / "log", "wb", buffering=0) as log:
        def step():
            if how == "mapped":
                mapped[0] += 1
            else:
                (log if how == "open" else open(log.name, "ab", buffering=0)).write(b".")
        memleak(step)
    assert mapped[0] + (tmp_path / "log").stat().st_size == 8

def test_a_loop_that_raises_only_in_the_copy(memleak):
    pid = os.getpid()
    for _ in memleak.steps():
        assert os.getpid() == pid
    assert memleak.result.ranks[0].step_peak
"""


def test_steps_in_a_copy_leave_no_trace(tmp_path):
    (tmp_path / "test_it.py").write_text(WRITES)
    suite = run_pytest(tmp_path)
    assert suite.code == 0, suite.stdout
