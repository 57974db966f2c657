"""watch() and looking ahead in the real Lightning Trainer, Hugging Face Trainer and Accelerate."""

import pytest
from harness import SUITES, marked_line, slow

each_trainer = pytest.mark.parametrize("trainer", ["lightning", "transformers", "accelerate"])


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("trainers", slow=["two"])


@pytest.fixture(scope="module")
def evaluations(run_suite):
    return run_suite("evaluations")


@each_trainer
@pytest.mark.parametrize("ranks", ["one", slow("two")])
def test_clean(suite, trainer, ranks):
    case = suite[f"{trainer}[none-{ranks}]"]
    case.assert_passed()
    logs_later = ["event-not-covered"] * (trainer == "transformers")  # every 500 steps by default
    assert (case.entry["steps"], list(case.checks)) == (160, logs_later)


@each_trainer
@pytest.mark.parametrize(
    ("leak", "ranks"), [("step", "one"), ("epoch", "one"), slow("step", "two")]
)
def test_a_leak_in_a_callback(suite, trainer, ranks, leak):
    case = suite[f"{trainer}[{leak}-{ranks}]"]
    case.assert_failed("leak", r"\.kept` holds")
    assert case.entry["host_mb_per_1k"] == pytest.approx(20, rel=0.15)
    assert case.entry["findings"][0]["line"] == marked_line(SUITES / "trainers.py", "metric")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_an_evaluation_is_covered(evaluations, trainer):
    clean, leak = evaluations[f"{trainer}[0]"], evaluations[f"{trainer}[8000000]"]
    clean.assert_passed()
    assert (clean.entry["steps"], clean.checks) == (1200, {})
    leak.assert_failed("leak")
    assert leak.entry["findings"][0]["line"] == marked_line(SUITES / "evaluations.py", trainer)
