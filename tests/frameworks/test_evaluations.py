"""Looking ahead in the real Lightning Trainer and Hugging Face Trainer."""

import pytest
from harness import SUITES, marked_line


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("evaluations")


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_an_evaluation_is_covered(suite, trainer):
    clean, leak = suite[f"{trainer}[0]"], suite[f"{trainer}[8000000]"]
    clean.assert_passed()
    assert (clean.entry["steps"], clean.checks) == (1200, {})
    leak.assert_failed("leak")
    assert leak.entry["findings"][0]["line"] == marked_line(SUITES / "evaluations.py", trainer)
