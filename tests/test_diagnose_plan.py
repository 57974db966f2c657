"""The table of searches, its budget, and the causes that it finds, without a measurement."""

import collections
import dataclasses
from pathlib import Path

import pytest

from pytest_memleak.diagnose import causes, plan, wording
from pytest_memleak.diagnose.by_line.native import NativeAllocation
from pytest_memleak.diagnose.causes import Bound, Specimen
from pytest_memleak.diagnose.diagnosis import CannotTell, Diagnosis, Leak, SearchBudget, matches
from pytest_memleak.diagnose.heap_diff import blame
from pytest_memleak.diagnose.heap_diff.holder import Contents, Gain, Holder, Location
from pytest_memleak.diagnose.heap_diff.holder_causes import Feeding
from pytest_memleak.diagnose.heap_diff.routes import Route
from pytest_memleak.diagnose.survivors.storages import Evidence
from pytest_memleak.signals import LIVE

RATE = 1000


@pytest.fixture
def diagnose(monkeypatch):
    """Returns a function that walks a table of searches, and returns the diagnosis."""

    def walk(*searches, steps_left=100):
        monkeypatch.setattr(plan, "SEARCHES", searches)
        diagnosis = Diagnosis(Leak(LIVE, RATE), SearchBudget(60, steps_left), roots={})
        steps = len(list(plan.diagnose(diagnosis)))
        assert steps == diagnosis.budget.steps_taken
        return diagnosis

    return walk


def row(line, rate, applies=plan.always):
    """Returns a search that takes five steps and blames a line."""

    def find(diagnosis):
        yield from diagnosis.budget.advance(5)
        diagnosis.add(NativeAllocation(place=(__file__, line), rate=rate))

    return plan.Search(f"line {line}", find, applies)


def lines(diagnosis):
    return [finding.line for finding in wording.explanation(diagnosis, Path(), 0).findings]


def test_searches_that_apply_run_until_the_growth_is_explained(diagnose):
    skipped = row(2, RATE, applies=lambda diagnosis: False)
    diagnosis = diagnose(row(1, RATE / 2), skipped, row(3, RATE / 2), row(4, RATE))
    assert (lines(diagnosis), diagnosis.budget.steps_taken) == ([1, 3], 10)


def test_a_line_that_two_searches_find_is_reported_once(diagnose):
    assert lines(diagnose(row(1, RATE / 4), row(1, RATE / 4))) == [1]


def test_what_was_found_stands_when_the_steps_run_out(diagnose):
    diagnosis = diagnose(row(1, RATE / 4), row(2, RATE / 4), steps_left=7)
    assert (lines(diagnosis), diagnosis.budget.steps_taken, len(diagnosis.remarks)) == ([1], 7, 1)


def test_a_search_that_cannot_tell_rules_nothing_out(diagnose):
    def cannot_tell(diagnosis):
        raise CannotTell("it has no means")

    diagnosis = diagnose(
        plan.Search("first", cannot_tell, plan.always, "one cause"),
        plan.Search("second", lambda diagnosis: None, plan.always, "another"),
    )
    assert (diagnosis.ruled_out, diagnosis.remarks) == (["another"], [])


@pytest.mark.parametrize(("better_rate", "expected"), [(RATE, [2]), (RATE / 4, [2, 1])])
def test_a_suspect_is_reported_only_if_growth_is_left_to_explain(diagnose, better_rate, expected):
    def suspect(diagnosis):
        diagnosis.clues.suspects.append(NativeAllocation(place=(__file__, 1), rate=RATE))

    diagnosis = diagnose(plan.Search("suspect", suspect, plan.always), row(2, better_rate))
    assert lines(diagnosis) == expected


def test_a_rate_matches_within_one_tolerance_either_way():
    assert [rate for rate in (600, 750, 1250, 1400) if matches(rate, RATE)] == [750, 1250]


def test_a_search_for_the_line_says_when_its_time_ran_out():
    kept = collections.deque()
    diagnosis = Diagnosis(Leak(LIVE, RATE), SearchBudget(seconds=2, deadline=0), roots={})
    location = Location("kept", Route.to(kept), [Route.to(kept)])
    holder = Holder("kept", location, Contents.of(kept), Gain())
    assert list(blame.find_lines(diagnosis, [holder], gap=4)) == []
    assert diagnosis.remarks == [
        "The search for the line stopped because its time ran out (diagnose_seconds=2)."
    ]


TENSOR = Specimen("tensor", "[4]", "float32", "cpu", has_graph=True)
# A value for each field that some kind of cause has.
FIELDS = {
    "place": (__file__, 1),
    "rate": 1000.0,
    "holder": "kept",
    "bound": Bound(1e6, 100, "`maxlen=100`", frees_memory=True),
    "feeding": Feeding.BY_ANOTHER_THREAD,
    "evidence": Evidence.HOOKED,
    "handles": {"threads": 0.5},
    "others": ("head", "tail"),
    **dict.fromkeys(("example", "tensor"), TENSOR),
    **dict.fromkeys(("type_name", "link_type", "noun"), "Node"),
    **dict.fromkeys(("items", "hooks", "parameters", "figures", "maxsize"), 3),
    **dict.fromkeys(("nodes", "bytes_per_call", "bytes_with_them"), 2.5),
}


def subclasses(base):
    return [kind for child in base.__subclasses__() for kind in (child, *subclasses(child))]


@pytest.mark.parametrize("kind", [k for k in subclasses(causes.Cause) if hasattr(k, "kind")])
def test_each_kind_of_cause_crosses_from_a_worker_and_words_itself(kind):
    names = {field.name for field in dataclasses.fields(kind)}
    cause = kind(**{name: value for name, value in FIELDS.items() if name in names})
    assert causes.from_json(causes.to_json([cause])) == [cause]
    assert not cause.description().endswith(".") and cause.advice().endswith(".")
