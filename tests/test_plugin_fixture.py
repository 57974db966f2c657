"""The marker and the fixture, through one real pytest run."""

import pytest
from harness import SUITES, marked_line


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("interface", "--memleak-report", env={"COLUMNS": "80"})


@pytest.mark.parametrize(
    "name",
    [
        *("clean", "not_isolated", "exact_steps", "forward", "train_learns", "marker_alone"),
        *("unittest_clean", "capture_is_no_leak", "peak_within_budget"),
    ],
)
def test_passes(suite, name):
    suite[name].assert_passed()


@pytest.mark.parametrize("name", ["leak", "own_loop_leaks", "unittest_leak"])
def test_a_leak_fails_with_its_rate(suite, name):
    suite[name].assert_failed("leak")
    entry = suite[name].entry
    assert entry["host_mb_per_1k"] == pytest.approx(20.4, abs=0.4)
    assert (entry["cuda_mb_per_1k"], entry["steps"], entry["confirmed"]) == (None, 600, True)
    assert entry["ranks"][0]["steps_to_limit"] > 0


def test_the_wording_of_a_leak(suite):
    suite["leak"].assert_failed(
        "leak",
        r"Host memory on rank 0 grows 20\.\d MB per 1,000 steps \(\S+ to \S+\)\. "
        r"The budget is 5\.\n"
        r"  ▁\S{6}█  \+12\.\d MB in 600 steps, with no sign of levelling off\n"
        r"  At this rate the \S+ GB limit is reached after about [\d,]+ steps\.",
    )


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("break", "Too few steps.* after 20 "),
        ("loop_never_entered", "Nothing was measured"),
        ("unused", "test_unused: the memleak fixture was never used"),
        ("twice", "measures once"),
        ("raises", "1 / 0.*ZeroDivisionError.*in step 7 "),
        ("loop_raises", "assert 11 != 11.*in step 12 "),
        ("fails_afterwards", "assert 256 == 1"),
        ("spent_generator", "data is spent after 5 batches"),
        ("missing_gpu", "test_missing_gpu: device.*cuda:63"),
        ("fixture_error", "no dataset"),
        ("random_parameter[token]", "parameters differ from process to process"),
    ],
)
def test_nothing_measured_is_an_error(suite, name, pattern):
    suite[name].assert_failed("error", pattern)


def test_an_exception_fails_a_run_that_was_lengthened(suite):
    case = suite["raises_when_lengthened"]
    case.assert_failed("error", "IndexError.*in step 301 .*had gone on")
    assert case.entry["message"].startswith("IndexError")
    assert "had gone on" not in suite["raises"].text


def test_an_infinite_budget_only_reports(suite):
    suite["only_reports"].assert_passed()
    assert suite["only_reports"].entry["host_mb_per_1k"] > 20


def test_the_length_of_the_data_is_the_period(suite):
    suite["epoch_leak"].assert_failed("leak")
    assert suite["epoch_leak"].entry["host_mb_per_1k"] == pytest.approx(100, rel=0.05)


def test_a_period_covers_an_event_beyond_the_least_length(suite):
    suite["period"].assert_failed("leak")
    assert suite["period"].entry["host_mb_per_1k"] == pytest.approx(50, rel=0.05)


def test_an_epoch_too_long_to_cover_warns(suite):
    assert "5,000 steps" in suite["long_epoch"].checks["epoch-not-covered"]
    assert "MemleakWarning: [epoch-not-covered]" in suite.stdout
    assert not suite["long_epoch_ignored"].checks


def test_a_peak_inside_a_step_is_seen(suite):
    suite["peak_inside_a_step"].assert_failed("over_peak")
    assert 1000 < suite["peak_inside_a_step"].entry["peak_host_mb"] < 2000
    parts = suite["peak_within_budget"].entry["ranks"][0]["breakdown_mb"]
    assert parts["optimizer state"] == pytest.approx(2 * parts["parameters"], abs=0.001)


def test_the_nearest_marker_wins(suite):
    for case, budget in (("function", 8), ("parameter", 9)):
        settings = suite[f"merge[{case}]"].entry["settings"]
        wanted = {"max_mb_per_1k": budget, "max_seconds": 9, "timeout": 100, "max_steps": 600}
        assert {name: settings[name] for name in wanted} == wanted


def test_a_marker_on_the_module_only_sets_defaults(suite):
    case = suite["module_marker_repeats_nothing"]
    assert (case.outcome, case.entry) == ("passed", None)


def test_skip_and_xfail(suite):
    assert (suite["expected_leak"].outcome, suite["expected_leak"].verdict) == ("xfailed", "leak")
    for name in ("skips", "unittest_skip"):
        assert (suite[name].outcome, suite[name].verdict) == ("skipped", "skipped")


def test_output_and_figures_reach_junit(suite):
    assert "printed by the test" in suite["leak"].output
    assert suite["leak"].properties["memleak_verdict"] == "leak"
    assert float(suite["leak"].properties["memleak_host_mb_per_1k"]) > 20


@pytest.mark.slow
def test_an_ascii_terminal_gets_an_ascii_sparkline(run_suite):
    suite = run_suite("interface", "-k", "own_loop_leaks", env={"PYTHONIOENCODING": "ascii"})
    assert "  _.-:=+*#  +12" in suite.stdout


def test_the_table_and_the_folder(suite):
    table = suite.stdout.partition("= memory =")[2].partition("JSON report")[0].splitlines()[1:]
    assert table[0].split() == [
        "test",
        "verdict",
        "host",
        "CUDA",
        "budget",
        "peak",
        "steps",
        "trend",
    ]
    assert "test_epoch_leak" in table[1]
    assert max(map(len, table)) <= 80
    written = {path.name for path in (suite.folder / "memleak-report").iterdir()}
    assert written == {"index.html", "report.json", "samples.csv", "summary.md"}


@pytest.fixture(scope="module")
def serving(run_suite):
    plugins = ("-ppytest_asyncio.plugin", "-panyio.pytest_plugin")
    return run_suite("serving", *plugins, files={"serve.py": (SUITES / "serve.py").read_text()})


@pytest.mark.parametrize("plugin", ["asyncio", "anyio"])
@pytest.mark.slow
def test_a_handler_through_an_async_client(serving, plugin):
    serving[f"{plugin}[0]"].assert_passed()
    line = marked_line(SUITES / "serving.py", "handler")
    serving[f"{plugin}[20000]"].assert_failed("leak")
    finding = serving[f"{plugin}[20000]"].entry["findings"][0]
    assert (finding["file"], finding["line"]) == ("test_serving.py", line)


def test_a_command_from_a_test(serving):
    serving["a_script[0]"].assert_passed()
    serving["a_script[20000]"].assert_failed("leak")
    assert serving["a_script[20000]"].entry["findings"][0]["holder"] == "kept"
    serving["a_script_that_is_not_there"].assert_failed("error", "cannot start absent-command")
