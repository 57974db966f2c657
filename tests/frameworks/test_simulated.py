"""Transformers, Lightning and Inductor run on a simulated GPU."""

import importlib.util

import pytest
from harness import needs_a_cuda_build

pytest.importorskip("transformers")
if not importlib.util.find_spec("lightning"):  # Its import changes every test's environment.
    pytest.skip("needs Lightning", allow_module_level=True)
pytestmark = [pytest.mark.cuda, needs_a_cuda_build]
SLOW = (
    "generate[sampled]",
    "generate[beams]",
    "trainer[2]",
    "lightning[1]",
    "inductor[reduce-overhead]",
)
USUAL = ("generate[greedy]", "trainer[1]", "lightning[2]", "inductor[default]")


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("simulated_frameworks", slow=SLOW)


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_it_runs_to_its_end(suite, name):
    suite[name].assert_passed()
    assert suite[name].entry["peak_cuda_mb"] > 0


def test_the_made_up_tokens_of_generate_are_noted(suite):
    assert "branched on a made-up value" in " ".join(
        suite["generate[greedy]"].entry["ranks"][0]["notes"]
    )
