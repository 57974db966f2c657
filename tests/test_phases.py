"""The phases of a job are judged, under `watch()` and in a command alike."""

import re
import shutil

import numpy as np
import pytest
from harness import SUITES, Watched, marked_line, slow

from pytest_memleak.verdict.excuses import rises_steadily
from pytest_memleak.verdict.shape import Moves

SCRIPT = SUITES / "phased.py"
# For each job that leaks: its holder, and what the message says.
LEAKS = {
    "validation_keeps_its_outputs": ("kept", r"by about 20\.\d MB each time that the evaluation"),
    "the_last_million_outputs_are_kept": ("kept", "each time that the evaluation"),
    "validation_writes_to_a_buffer": ("written", "each time that the evaluation"),
    "results_are_kept_after_the_loop": ("history", "each time that the evaluation"),
    "one_function_trains_and_validates": ("seen['val']", "each time that the evaluation"),
    "prediction_keeps_graphs": ("kept", "keeps autograd graphs"),
    "prediction_sums_graphs": ("total", "keeps autograd graphs"),
    "trials_are_kept": ("best", "MB per 1,000 steps"),
    "the_first_loop_leaks": ("kept", "for as long as it ran"),
}
HEALTHY = {
    "the_last_results_replace_the_former": "",
    "the_best_weights_are_replaced": "",
    "the_last_five_are_kept": "",
    "validation_workers_cache_their_samples": "",
    "the_cache_of_validation_workers_fills_more_slowly": "",
    "features_are_collected_once": r"ran once, and collected .* in `outputs`",
    "folds_leave_garbage": "",
    "trials_get_wider": "larger values",
    "batches_get_larger": "larger values",
    "images_from_workers_get_larger": "larger values",
    "results_are_dropped_before_each_validation": "",
    "batches_get_larger_and_another_loop_follows": "larger values",
    "each_epoch_loads_more_data": "larger values",
    "the_best_results_and_the_last_are_kept": "",
    "a_comprehension_collects_the_results": "",
    "results_are_joined": "",
    "a_teacher_is_part_of_the_step": "",
}
OTHERS = (
    *("five_validations_keep_theirs", "validation_leaks_natively"),
    "each_epochs_data_keeps_the_former",
    *("a_buffer_fills", "a_deque_will_not_fit", "validation_workers_keep_their_samples"),
)
# A command takes seconds to import torch, so by default only these jobs also run as one.
AS_A_COMMAND = (
    *("results_are_kept_after_the_loop", "the_last_results_replace_the_former"),
    *("trials_are_kept", "folds_leave_garbage"),
)


def both_ways(names):
    commands = (("run", n) if n in AS_A_COMMAND else slow("run", n) for n in names)
    return pytest.mark.parametrize(("way", "name"), [*(("watch", n) for n in names), *commands])


@pytest.fixture(scope="module")
def suite(run_suite):
    jobs = {"JOBS": " ".join([*LEAKS, *HEALTHY, *OTHERS])}
    return run_suite("watched_phases", files={SCRIPT.name: SCRIPT.read_text()}, env=jobs)


@pytest.fixture
def run(tmp_path):
    shutil.copy(SCRIPT, tmp_path)

    def run(name, *options):
        limit = "--set=host_limit_mb=3000"
        return Watched(tmp_path, limit, *options, "python", SCRIPT.name, name).wait()

    return run


@pytest.fixture
def result(request, run, way, name):
    if way == "run":
        return run(name).entry
    return request.getfixturevalue("suite")[f"job[{name}]"].entry


def places(entry):
    return [(finding["holder"], finding["line"]) for finding in entry["findings"]]


def notes(entry):
    return " ".join(entry["ranks"][0]["notes"])


def kinds(entry):
    return [(phase["kind"], phase["runs"], phase["steps"]) for phase in entry["phases"]]


@both_ways(LEAKS)
def test_a_leak_has_its_holder_and_its_line(result, name):
    holder, said = LEAKS[name]
    assert result["verdict"] == "leak", notes(result)
    assert re.search(said, result["message"], re.DOTALL), result["message"]
    assert "levelled off" not in result["message"]
    assert places(result) == [(holder, marked_line(SCRIPT, name))], result["message"]


@both_ways(HEALTHY)
def test_a_healthy_job_passes(result, name):
    assert result["verdict"] == "pass", result["message"]
    assert re.search(HEALTHY[name], notes(result))
    assert result["forecast"] is None or result["forecast"]["steps_left"] > 500_000


@both_ways(["five_validations_keep_theirs"])
def test_each_phase_has_its_figures(result):
    training, validation = result["phases"]
    assert kinds(result) == [("train", 5, 750), ("eval", 5, 200)]
    assert training["line"] == marked_line(SCRIPT, "step")
    assert training["kept_host_mb"] == pytest.approx(0, abs=3)
    assert validation["host_mb_per_1k"] == pytest.approx(512, rel=0.1)
    assert validation["kept_host_mb"] == pytest.approx(102, rel=0.1)
    assert validation["peak_host_mb"] > result["ranks"][0]["start_host_mb"] + 100
    assert len(validation["spans"]) == 5
    assert result["host_mb_per_1k"] == pytest.approx(20.5 / 0.150, rel=0.05)
    assert places(result) == [("kept", marked_line(SCRIPT, "validation_keeps_its_outputs"))]
    assert re.search(r"holds 200 items.* weighs 10\d MB \(", result["message"]), result["message"]
    assert "Its limit" not in result["message"]  # Another function limits a `kept` of its own.
    assert re.search(r"\+8\d.* MB in 750 steps and \+2\d.* MB after them", result["message"])
    assert max(result["timeline"][0]["resident_mb"]) > 200


@both_ways(["validation_leaks_natively"])
def test_two_gains_without_a_holder_are_no_pass(result):
    assert (result["verdict"], result["confirmed"], result["findings"]) == ("leak", False, [])
    assert "No object that your code can reach" in result["message"]


@both_ways(["validation_workers_keep_their_samples"])
def test_the_workers_of_a_validation_count_for_it(result):
    assert (result["verdict"], result["confirmed"]) == ("leak", False), notes(result)
    assert "its DataLoader workers have kept" in result["message"]
    assert result["phases"][1]["kept_host_mb"] == pytest.approx(40, rel=0.15)


@pytest.mark.slow
def test_forked_ranks_count_only_their_own_workers(run):
    phases = run("forked_ranks_have_validation_workers").entry["phases"]
    kept = [phase["kept_host_mb"] for phase in phases if phase["kind"] == "eval"]
    assert kept == pytest.approx([40, 40], rel=0.15)


@both_ways(["results_are_dropped_before_each_validation"])
def test_the_results_of_the_last_validation_do_not_count_as_kept(result):
    assert result["phases"][1]["kept_host_mb"] < 5  # One run's results weigh 20 MB.


@both_ways(["each_epochs_data_keeps_the_former"])
def test_a_larger_value_that_contains_the_old_one_is_a_leak(result):
    assert result["verdict"] == "leak", notes(result)


@both_ways(["a_buffer_fills"])
def test_a_buffer_that_will_not_fit_is_named(result, name):
    assert result["verdict"] == "over_peak", notes(result)
    assert places(result) == [("replay", marked_line(SCRIPT, name))]
    room = 3000 - result["peak_host_mb"]
    assert result["forecast"]["steps_left"] == pytest.approx(room / 0.05, rel=0.2)


def test_a_bound_that_will_not_fit_is_no_leak(suite):
    suite["job[a_deque_will_not_fit]"].assert_failed("over_peak", "`replay` has a bound.* 50.* GB")


def test_a_limit_that_is_too_high_is_given_with_the_size_that_it_allows(suite):
    suite["job[the_last_million_outputs_are_kept]"].assert_failed(
        "leak", r"limit, 1,000,000 items, lets it reach about 51\d GB"
    )


def test_folds_and_calls_within_a_step_are_told_apart(suite):
    assert kinds(suite["job[a_teacher_is_part_of_the_step]"].entry) == [("train", 1, 300)]
    assert kinds(suite["job[trials_get_wider]"].entry) == [("train", 1, 60)] * 5
    assert suite["job[trials_are_kept]"].entry["steps"] == 16 * 20


@pytest.mark.parametrize(
    ("name", "options", "rate"),
    [
        ("each_prompt_is_kept", ["--stop"], 1000),
        slow("each_prompt_is_kept", [], 1000),
        ("transforms_are_no_steps", [], 100),
        slow("layers_are_no_steps", [], 100),
        slow("workers_keep_their_samples", [], 30),
    ],
)
def test_a_rate_is_that_of_the_loop_that_keeps_the_memory(run, name, options, rate):
    done = run(name, *options)
    done.assert_ended(1, "leak", "--set allow=")
    assert done.entry["host_mb_per_1k"] == pytest.approx(rate, rel=0.15)
    assert done.entry["findings"][0]["line"] == marked_line(SCRIPT, name)
    assert ("Then it ended the job" in done.stderr) == bool(options)


@pytest.mark.slow
def test_the_figures_of_a_stopped_job_are_those_of_its_end(run):
    entry = run("validations_keep_theirs_for_ever", "--stop", "--set=max_steps=3000").entry
    training, validation = entry["phases"]
    assert f"holds {validation['steps']:,} items" in entry["findings"][0]["holds"]
    assert entry["peak_host_mb"] == pytest.approx(training["peak_host_mb"], abs=25)


def test_a_driver_that_takes_no_steps_is_judged(run):
    done = run("the_driver_keeps_results")
    done.assert_ended(1, "leak", "takes no steps")
    each = re.search(r"about ([\d.]+) MB with each process", done.entry["message"])[1]
    assert float(each) == pytest.approx(40, rel=0.1)
    assert places(done.entry) == [("results", marked_line(SCRIPT, "the_driver_keeps_results"))]
    # The trials are forks, so what they share with the driver counts only for that.
    driver, *trials = (max(track["resident_mb"]) for track in done.entry["timeline"])
    assert max(trials) < driver / 4


@pytest.mark.slow
def test_a_driver_that_keeps_nothing_passes(run):
    run("the_driver_keeps_nothing").assert_ended(0, "pass")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option", "verdict"),
    [
        ("validation_keeps_its_outputs", "allow=kept", "pass"),
        ("five_validations_keep_theirs", "allow=kept", "pass"),
        ("validation_keeps_its_outputs", "max_mb_per_1k=inf", "pass"),
        ("features_are_collected_once", "max_bounded_mb=10", "leak"),
        ("a_buffer_fills", "total_steps=1000", "pass"),
    ],
)
def test_keywords_apply_to_phases(run, name, option, verdict):
    run(name, f"--set={option}").assert_ended(verdict != "pass", verdict)


def test_a_kill_is_the_first_sentence(run):
    done, line = run("killed_in_validation"), marked_line(SCRIPT, "killed_in_validation")
    done.assert_ended(137, "error", "had grown from", "not known who sent the signal")
    first = done.entry["message"].splitlines()[0]
    assert re.match(rf"phased.py \(pid \d+\) was killed by SIGKILL.*evaluation at .*:{line}", first)
    assert "for memory," not in done.entry["message"]
    assert done.entry["out_of_memory"] is None
    assert done.entry["peak_host_mb"] > done.entry["ranks"][0]["start_host_mb"] + 290
    assert places(done.entry) == [("kept", line)]


def test_batches_in_flight_are_no_steady_rise():
    rng, x = np.random.default_rng(0), np.arange(25) * 8.0
    noisy = (Moves.of(x, rng.normal(0, 1e7, len(x))) for _ in range(500))
    assert sum(rises_steadily(moves, 5000) for moves in noisy) <= 2
    assert rises_steadily(Moves.of(x, 20_000 * x + 1e7 * (x > 100)), 5000)
