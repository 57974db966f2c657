"""Counting the steps of a loop that the test does not own, and common training techniques."""

import pytest


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("watch")


@pytest.mark.parametrize(
    "name",
    [
        *("two_optimizers", "chosen_optimizer", "subclass", "zero", "module", "tick"),
        *("tick_alone", "compiled_model", "compiled_model_with_an_optimizer", "compiled_function"),
        *("a_caught_exception[module]", "a_caught_exception[optimizer]", "a_step_for_each_group"),
        *("steps_without_a_forward_pass", "compiled_while_watched"),
        "copied_and_saved_while_watched",
    ],
)
def test_each_step_counts_once(suite, name):
    suite[name].assert_passed()
    assert suite[name].entry["steps"] == 100


def test_the_count_passes_to_an_optimizer_that_takes_over(suite):
    suite["a_second_phase"].assert_failed("leak", "grows 20", "A step is an optimizer step")


def test_a_result_says_what_a_step_was(suite):
    said = {name: suite[name].entry["step_is"] for name in ("subclass", "module", "tick")}
    assert said == {
        "subclass": "an optimizer step, with all the batches accumulated for it",
        "module": "a call of the watched module",
        "tick": "a call of memleak.tick()",
    }


def test_too_few_steps_are_an_error(suite):
    suite["nothing_steps"].assert_failed("error", r"no optimizer took a step.*memleak.tick\(\)")
    suite["too_short"].assert_failed("error", "Too few steps.* after 10 ")


def test_stop_ends_the_block_at_the_verdict(suite):
    suite["stop[0]"].assert_passed()
    suite["stop[20000]"].assert_failed("leak")
    assert [suite[f"stop[{size}]"].entry["steps"] for size in (0, 20_000)] == [256, 400]


@pytest.mark.parametrize("name", ["precision_accumulation_and_checkpoints", "recompiles"])
def test_no_false_alarm(suite, name):
    suite[name].assert_passed()
