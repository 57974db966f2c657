"""Settings: their validation, and their ways into pytest."""

import json
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_memleak import MemleakError
from pytest_memleak.settings import Settings, merge, parse
from pytest_memleak.support.keywords import KEYWORDS

seeded = settings(derandomize=True, deadline=None, database=None)
TEST = """
import pytest

@pytest.mark.memleak({})
def test_it(memleak):
    memleak(lambda: None)
"""


@seeded
@given(st.floats(min_value=0, allow_nan=False))
def test_a_number_means_the_same_as_text(number):
    for spelling in (number, repr(number), f' "{number!r}" '):
        assert parse({"max_mb_per_1k": spelling}) == {"max_mb_per_1k": number}


@seeded
@given(
    st.dictionaries(
        st.sampled_from(list(KEYWORDS)),
        st.one_of(
            st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.lists(st.text())
        ),
        max_size=3,
    )
)
def test_any_input_gives_settings_or_one_line(keywords):
    try:
        merged = merge(parse(keywords))
    except MemleakError as error:
        assert "\n" not in str(error)
        assert any(name in str(error) for name in keywords)
    else:
        assert merge(parse(json.loads(json.dumps(merged.to_json(), allow_nan=False)))) == merged


def test_every_keyword_is_a_setting():
    assert list(KEYWORDS) == list(Settings().to_json())


def test_a_side_overrides_the_budget_wherever_it_was_set():
    merged = merge(parse({"max_host_mb_per_1k": math.inf}), parse({"max_mb_per_1k": 2}))
    assert (merged.host_budget, merged.cuda_budget) == (math.inf, 2)


def test_a_nearer_length_replaces_a_farther_one():
    assert merge(parse({"min_steps": 500}), parse({"steps": 50})).min_steps is None
    assert merge(parse({"steps": 50}), parse({"max_steps": 500})).steps is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("max_mb_per_1000=5", "unknown keyword 'max_mb_per_1000'; did you mean 'max_mb_per_1k'?"),
        ("5", "the memleak marker takes keywords only"),
        ("max_mb_per_1k=-1", "max_mb_per_1k=-1 must not be negative"),
        ("max_mb_per_1k=float('nan')", "max_mb_per_1k=nan must be a number, not NaN"),
        ("max_mb_per_1k='lots'", "max_mb_per_1k='lots' must be a number"),
        ("max_mb_per_1k=True", "max_mb_per_1k=True must be a number"),
        ("min_steps=500, max_steps=100", "min_steps=500 is more than max_steps=100"),
        ("steps=100, max_steps=100", "steps fixes the length"),
        ("steps=100, period=50", "period=50 needs at least 150 steps"),
        ("steps=2", "steps=2 must be at least 4"),
        ("steps=10**8 + 1", "steps=100000001 must be at most 100,000,000"),
        ("ranks=257", "ranks=257 must be at most 256"),
        ("ranks=2, isolate=False", "ranks starts fresh processes"),
        ("ranks=2, device=['cuda:0']", "device lists 1 devices for ranks=2"),
        ("max_peak_host_mb=1, isolate=False", "max_peak_host_mb needs a fresh process"),
        ("backend='nccl', device='cpu'", "backend='nccl' cannot run with device='cpu'"),
        ("ignore=['group-unuse']", "ignore=['group-unuse'] names no health check; did you mean"),
    ],
)
def test_a_bad_marker_gives_one_line(pytester, arguments, message):
    pytester.makepyfile(test_bad=TEST.format(arguments))
    (report,) = pytester.inline_run().getfailures()
    assert str(report.longrepr).startswith(f"test_bad.py::test_it: {message}")
    assert "\n" not in str(report.longrepr)


FILES = [
    ("pytest.ini", "[pytest]"),
    ("tox.ini", "[pytest]"),
    ("pyproject.toml", "[tool.pytest.ini_options]"),
    *[("pyproject.toml", "[tool.pytest]"), ("pytest.toml", "[pytest]")]
    * (pytest.version_tuple[0] > 8),
]


@pytest.mark.parametrize("value", ["7", "7.0", '"7"'])
@pytest.mark.parametrize(("file", "section"), FILES)
def test_suite_defaults_in_every_kind_of_file(pytester, file, section, value):
    from pytest_memleak.plugin import options

    lines = [section, f"memleak_max_mb_per_1k = {value}", f"memleak_steps = {value}"]
    lines += ["memleak_isolate = false", 'memleak_ignore = ["same-batches", "shared-gpu"]']
    (pytester.path / file).write_text("\n".join(lines))
    pytester.makepyfile(TEST.format("timeout=3"))
    (item,), _ = pytester.inline_genitems("--memleak-set", "timeout=4")
    assert options.resolve(item) == Settings(
        max_mb_per_1k=7, steps=7, isolate=False, timeout=4, ignore=("same-batches", "shared-gpu")
    )


@pytest.mark.parametrize(("file", "section"), FILES)
def test_a_count_that_may_have_a_thousands_mark_is_refused(pytester, file, section):
    (pytester.path / file).write_text(f"{section}\nmemleak_max_steps = 10.000")
    result = pytester.runpytest()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*max_steps='10.000' is ambiguous*10000*"])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--memleak-set=steps", "*takes KEY=VALUE*"),
        ("--memleak-set=step=5", "*--memleak-set: unknown keyword 'step'; did you mean 'steps'?"),
        ("-omemleak_ranks=two", "*memleak_*ranks='two' must be a number"),
        ("--memleak-baseline=absent.json", "*baseline *absent.json: the file does not exist"),
        ("--memleak-json=.", "*cannot write *: it is a folder"),
    ],
)
def test_bad_options_stop_the_run_before_any_test(pytester, argument, message):
    result = pytester.runpytest(argument)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


def test_skipping(pytester):
    pytester.makepyfile(TEST.format("ranks=2") + "\ndef test_other(): pass")
    pytester.runpytest("--memleak-skip").assert_outcomes(skipped=1, passed=1)


def test_an_unused_plugin_imports_nothing_heavy(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_it(request):
            assert request.config.pluginmanager.has_plugin("memleak")
            assert not request.config.pluginmanager.has_plugin("memleak-runner")
            assert not {"torch", "numpy", "pandas", "psutil", "plotly"} & sys.modules.keys()
        """
    )
    command = [sys.executable, "-m", "pytest", "-p", "no:xdist", "-p", "no:hypothesispytest"]
    command.append("-pno:randomly")  # which imports numpy
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
