"""What `allow` and the other exemptions accept, what they don't, and how holders are named."""

import re
import sys

import pytest
from harness import SUITES, marked_line
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_memleak.diagnose.naming import pattern_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sets a limit on descriptors")

SECRET = "hunter" + "two"
LIBRARY = """
def make():
    cache = {}
    def lookup(size):
        cache[object()] = bytes(size)
    return lookup
lookup, by_key = make(), {}
"""
# As `pip install --target` leaves them.
INSTALLED = {
    **{f"target/{name}.py": LIBRARY for name in ("knownlib", "newlib")},
    "target/libs-1.0.dist-info/RECORD": "knownlib.py,,\nnewlib.py,,\n",
    "pytest.ini": "[pytest]\npythonpath = target",
}


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("excused", "--memleak-report", files=INSTALLED, env={"API_TOKEN": SECRET})


def holders(case):
    return {finding["holder"] for finding in case.entry["findings"]}


@pytest.mark.parametrize(
    "name",
    [
        "an_allowed_library",
        "an_allowed_descriptor[False]",
        "many_open_files",
        "a_hook_that_removes_itself_on_a_slow_machine",
    ],
)
def test_passes(suite, name):
    suite[name].assert_passed()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("named_like_a_test_tool", {"hypothesis.scores", "coverage"}),
        ("a_library", {"knownlib.lookup.cache"}),
        ("another_library[0]", {"newlib.lookup.cache"}),
        ("another_library[200000]", {"newlib.lookup.cache"}),
        ("another_key", {"stores['b']"}),
        ("late_growth", {"kept"}),
        ("a_secret_key", {"calls[...]"}),
        ("a_secret_attribute", {"owner[...]"}),
        ("a_secret_global", {"[...]"}),
        ("a_secret_submodule", {"heads[...].seen"}),
        ("a_secret_in_a_library", {"knownlib.by_key[...]"}),
    ],
)
def test_fails_with_its_holder(suite, name, expected):
    suite[name].assert_failed("leak")
    assert holders(suite[name]) == expected


def test_a_package_in_a_target_folder_is_not_the_users_code(suite):
    assert suite["a_library"].entry["findings"][0]["file"] == "test_excused.py"


def test_one_allowed_descriptor_hides_no_other(suite):
    case = suite["an_allowed_descriptor[True]"]
    case.assert_failed("leak", "descriptors on rank 0 grows by 1,000 per")
    found = [(finding["kind"], finding["line"]) for finding in case.entry["findings"]]
    assert found == [("handles", marked_line(SUITES / "excused.py", "descriptor"))]


def test_no_value_of_the_run_is_in_a_report(suite):
    written = [*(suite.folder / "memleak-report").iterdir(), *suite.folder.glob("out.*")]
    assert not [file for file in written if SECRET in file.read_text("utf-8")]
    assert SECRET not in suite.stdout


PARTS = st.sampled_from([".a", ".b", "[0]", "[1]", "[10]", "['a']", "['b']", "[...]", "[#]"])
NAMES = st.lists(PARTS, max_size=3).map(lambda parts: "x" + "".join(parts))


@settings(derandomize=True, database=None, max_examples=500)
@given(NAMES, NAMES)
@example("x[10]", "x1")
def test_a_holders_name_as_a_pattern_matches_no_other(name, other):
    assert (pattern_for(other, [name]) is not None) == (name == other)
    assert pattern_for(name, [re.sub(r"^x", "*", name)])
