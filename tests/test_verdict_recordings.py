"""Real recordings, judged again. Each rule beyond the drift has one that goes wrong without it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from record import write

from pytest_memleak import signals as s
from pytest_memleak.command.journal import Journal
from pytest_memleak.recording import Ending
from pytest_memleak.settings import Settings
from pytest_memleak.verdict import decide as deciding
from pytest_memleak.verdict import health, rules, summary
from pytest_memleak.verdict.rules import Judgement
from pytest_memleak.verdict.shape import Shape

FOLDER = Path(__file__).parent / "data/recordings"


def decide(name, ending=Ending.LENGTH, **keywords):
    recording = Journal(FOLDER, name).read().recording
    return deciding.decide(replace(recording, ending=ending), Settings(**keywords))


@pytest.mark.parametrize(
    ("name", "verdict", "rate"),
    [
        *[(name, "pass", 0) for name in ("clean", "varying", "teeth", "levels_off")],
        ("just_under", "pass", 4),
        ("just_over", "leak", 6),
        ("stairs", "leak", 7.7),
        ("fragmentation", "leak", 82),
    ],
)
def test_verdicts_and_rates(name, verdict, rate):
    result = summary.rank_result(decide(name))
    assert result.verdict == verdict
    assert result.host_mb_per_1k == pytest.approx(rate, rel=0.1, abs=0.5)


def test_other_settings_give_another_verdict():
    assert decide("just_under", max_mb_per_1k=3).judgement is Judgement.OVER
    assert decide("just_over", max_mb_per_1k=7).judgement is Judgement.UNDER
    assert summary.rank_result(decide("clean", max_peak_host_mb=100)).verdict == "over_peak"


def test_teeth():
    (check,) = health.within_epoch(decide("teeth").shapes, "a step", ())
    assert "climbs 40" in check.message
    assert decide("varying").shapes.sawtooth(s.LIVE) is None


@pytest.mark.parametrize(
    ("name", "ending", "right", "owner", "rule", "without"),
    [
        ("teeth", Ending.NONE, Judgement.UNDER, Shape, "_through_jumps", None),
        ("one_jump", Ending.LENGTH, Judgement.UNDER, Shape, "without_its_one_jump", None),
        ("levels_off", Ending.LENGTH, Judgement.UNDER, rules, "_levelled", False),
        ("first_stair", Ending.NONE, Judgement.OPEN, Shape, "above_its_high", 0),
        ("takes_off", Ending.NONE, Judgement.OPEN, rules, "_taking_off", False),
    ],
)
def test_each_rule_is_needed(monkeypatch, name, ending, right, owner, rule, without):
    if rule == "_taking_off":  # as under an allocator that does not tell what else is mapped
        monkeypatch.setattr(deciding, "reaches_new_high", lambda *_: False)
        monkeypatch.setattr(deciding, "_touches_existing_pages", lambda *_: False)
    assert decide(name, ending).judgement is right
    monkeypatch.setattr(owner, rule, lambda *_, **__: without)
    assert decide(name, ending).judgement is not right


def test_a_recording_is_saved_whole(tmp_path):
    stored = Journal(FOLDER, "teeth").read()
    write(Journal(tmp_path, "copy"), stored)
    copied = Journal(tmp_path, "copy").read()
    assert copied.recording.table.tolist() == stored.recording.table.tolist()
    assert vars(copied.recording) | {"table": None} == vars(stored.recording) | {"table": None}


def test_judging_needs_neither_torch_nor_a_process():
    program = f"""
import sys
from pytest_memleak.command.journal import Journal
from pytest_memleak.settings import Settings
from pytest_memleak.verdict.conclude import conclude
recording = Journal({str(FOLDER)!r}, "just_over").read().recording
print(conclude(recording, Settings()).result.message)
assert not {{"torch", "psutil", "pytest"}} & sys.modules.keys()
"""
    assert b"Host memory on rank 0 grows 6" in subprocess.check_output(
        [sys.executable, "-Xutf8", "-c", program]
    )
