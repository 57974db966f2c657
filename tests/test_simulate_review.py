"""The parts of a simulation that need no CUDA build: the keyword, the refusals and the verdict."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from harness import Watched
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_memleak import MemleakError, measure
from pytest_memleak.report import markdown
from pytest_memleak.report.model import Report
from pytest_memleak.result import RankResult, Result
from pytest_memleak.settings import Settings, merge, parse
from pytest_memleak.simulate import events, toolkit
from pytest_memleak.simulate.review import review
from pytest_memleak.support import gpu_models
from pytest_memleak.support.gpu_models import GpuChoice
from pytest_memleak.verdict import baseline

MODELS = "t4 v100-16gb v100-32gb a10g l4 l40s rtx3090 rtx4090 a100-40gb a100-80gb h100 h200"
PASS = Result(
    "t", "pass", peak_cuda_mb=100, isolated=True, ranks=(RankResult(0, peak_cuda_mb=100),)
)


def test_the_models():
    assert list(gpu_models.known()) == MODELS.split()
    assert parse({"simulate": " 8xA100-80GB"}) == {"simulate": "8xa100-80gb"}
    assert merge({"isolate": False}, parse({"simulate": "t4"})).isolate


@settings(derandomize=True, max_examples=200)
@given(st.text(max_size=6), st.sampled_from(["", *MODELS.split()]))
def test_any_text_is_a_choice_or_a_clear_error(prefix, model):
    try:
        choice = GpuChoice.parse(prefix + model)
    except MemleakError as error:
        assert "choose from t4" in str(error) or "from 1 to 16" in str(error)
    else:
        assert GpuChoice.parse(str(choice)) == choice


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"simulate": "a100"}, "names no known GPU; choose from .*a100-40gb, a100-80gb"),
        ({"simulate": True}, "names no known GPU"),
        ({"simulate": "0xt4"}, "from 1 to 16 GPUs"),
        ({"simulate": "t4", "isolate": False}, "isolate=False cannot be set"),
        ({"simulate": "t4"}, "simulate needs a fresh process"),
    ],
)
def test_bad_keywords(keywords, said):
    with pytest.raises(MemleakError, match=said):
        measure(print, **keywords)


@pytest.mark.parametrize(
    ("version", "cuda", "said"),
    [
        ("2.13.0+cpu", None, "needs a CUDA build of torch, and 2.13.0[+]cpu is not one; install"),
        ("2.6.0+cu124", "12.4", "needs torch 2.9 or newer"),
        ("2.14.1", "99.0", "headers in NVIDIA's wheels"),
    ],
)
def test_a_torch_that_cannot_be_simulated(tmp_path, version, cuda, said):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    facts = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\n"
    (tmp_path / "torch/version.py").write_text(facts)
    done = Watched(tmp_path, "--simulate=t4", "touch", "ran").wait()
    assert (done.code, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("error: ") and not (tmp_path / "ran").exists()
    assert re.search(said, done.stderr)


def test_another_platform(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(MemleakError, match="only on Linux"):
        toolkit.find()


def test_nothing_is_loaded_without_the_keyword():
    code = (
        "import sys, pytest_memleak.__main__, pytest_memleak.plugin.runner, "
        "pytest_memleak.plugin.attempt; print([m for m in sys.modules if '.simulate.' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_events_are_read_once_and_only_when_whole(tmp_path):
    (tmp_path / "events").touch()
    for event in (events.Missing("a"), events.Tight(0, 5), events.Missing("a")):
        events.post(str(tmp_path), event)
    with open(tmp_path / "events", "a") as file:
        file.write(json.dumps({"type": "Missing", "call": "b"})[:-3])
    assert events.read(str(tmp_path)) == [events.Missing("a"), events.Tight(0, 5)]


@pytest.mark.parametrize(
    ("event", "budget", "verdict"),
    [
        (events.Missing("cuX"), None, "error"),
        (events.Failure("It hung."), None, "error"),
        (events.Tight(0, 10**8), None, "inconclusive"),
        (events.Workspace("cuDNN", 20 * 10**6), 119, "inconclusive"),
        (events.Workspace("cuDNN", 20 * 10**6), 121, "pass"),
        (events.MadeUp("branch", "/job/a.py", 3), None, "pass"),
    ],
)
def test_what_an_event_makes_of_a_pass(event, budget, verdict):
    chosen = Settings(simulate="2xt4", max_peak_cuda_mb=budget)
    result = review(PASS, [event], chosen, Path("/job"))
    assert (result.verdict, result.simulated) == (verdict, "t4")
    assert "(simulated t4)" in str(result).splitlines()[0]
    assert ("a.py:3" in str(result)) == isinstance(event, events.MadeUp)
    assert review(result, [event], chosen, Path("/job")) == result
    assert "simulated `t4`" in markdown.render(Report.of([result], None), None)


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [("t4", "t4", "regression"), (None, "t4", "pass"), ("t4", None, "pass")],
)
def test_a_simulated_figure_is_never_compared_with_a_measured_one(before, now, verdict):
    def run(model, peak):
        ranks = (RankResult(0, peak_cuda_mb=peak),)
        return replace(
            PASS, simulated=model, ranks=ranks, settings=Settings(simulate=model).to_json()
        )

    result = baseline.review(run(before, 100), run(now, 200))
    assert result.verdict == verdict
    assert any("not compared" in check.message for check in result.checks) == (before != now)
    assert bool(baseline.of_rank(run(before, 100), 0, Settings(simulate=now))) == (before == now)
