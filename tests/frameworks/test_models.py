"""Real architectures in tiny random configurations, and a step that is not torch at all."""

import pytest
from harness import SUITES, marked_line

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("models")


@pytest.mark.parametrize(
    "name", ["gpt2_train", "gpt2_generate", "distilbert", "resnet", "onnx_runtime"]
)
def test_clean_passes_and_a_planted_leak_fails(suite, name):
    suite[f"{name}[0]"].assert_passed()
    suite[f"{name}[10000]"].assert_failed("leak")
    assert suite[f"{name}[10000]"].entry["host_mb_per_1k"] == pytest.approx(10.2, rel=0.1)


@pytest.mark.parametrize(
    ("name", "tag", "said"),
    [
        (
            "c_library_in_bert",
            "c",
            "`encoder.layer.3.attention` leaks 20 KB a call; its children and siblings don't",
        ),
        ("a_wide_bert_beside_a_million_objects", "large", "`outputs` holds"),
    ],
)
def test_the_cause_is_named(suite, name, tag, said):
    suite[name].assert_failed("leak", said)
    assert suite[name].entry["findings"][0]["line"] == marked_line(SUITES / "models.py", tag)
