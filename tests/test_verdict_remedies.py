"""Only a remedy whose part is large enough is advised."""

import pytest
import torch

from pytest_memleak.probes.model_state import ModelState
from pytest_memleak.recording import ModelSizes
from pytest_memleak.verdict.remedies import Peak, advice

GB = 10**9
TRAINED = ModelSizes(2 * GB, 2 * GB, optimizer_state=4 * GB, buckets=2 * GB)
WORDS = ("batch of", "Checkpoint", "fused", "bucket_view", "Adafactor", "LoRA", "Shard", "16 bits")


def advised(peak, limit, ranks=1):
    said = " ".join(advice(peak, limit * GB, ranks))
    return {word for word in WORDS if word in said}, said


@pytest.mark.parametrize(
    ("limit", "wanted"),
    [
        (27, {"batch of", "Checkpoint", "Adafactor", "LoRA", "Shard"}),
        (23, {"batch of", "Checkpoint", "LoRA", "Shard"}),
        (14, {"batch of", "Checkpoint"}),
        (9, set()),
    ],
)
def test_a_peak_of_activations(limit, wanted):
    assert advised(Peak(28 * GB, TRAINED, gradients=0), limit)[0] == wanted


def test_the_batch_is_a_share_of_the_activations():
    assert "about 50% of this one" in advised(Peak(28 * GB, TRAINED, gradients=0), 18)[1]


def test_no_batch_helps_a_peak_in_the_optimizer():
    found, _ = advised(Peak(12 * GB, TRAINED, 2 * GB, is_in_the_optimizer=True), 10.5)
    assert found == {"fused", "bucket_view", "Adafactor", "LoRA", "Shard"}


def test_a_state_that_was_never_allocated_counts():
    model = ModelSizes(29 * GB, 29 * GB, buckets=29 * GB, state_to_come=58 * GB)
    found, said = advised(Peak(80 * GB, model, 0, is_complete=False), 79, ranks=8)
    assert found == {"LoRA", "Shard"}
    assert "No batch size helps: the model's own state comes to 145 GB" in said
    assert "at least 66 GB short" in said and "over 8 GPUs" in said
    assert "have room for 145 GB: h200." in said


def test_inference_is_not_told_to_train_less():
    model = ModelSizes(20 * GB, in_float32=20 * GB)
    assert advised(Peak(21 * GB, model, 0), 15)[0] == {"16 bits"}


def test_without_a_model_only_the_shortfall_is_known():
    found, said = advised(Peak(200 * GB, ModelSizes(), 0), 150)
    short = "It can have 150 GB, so it is 50 GB short."
    assert (found, said) == (set(), f"{short} None of the known GPUs holds 200 GB.")


def test_a_gpu_must_also_hold_the_cache_that_could_not_be_used():
    peak = Peak(15.8 * GB, TRAINED, 0, is_complete=False)
    assert "v100-16gb" in advised(peak, 12.4)[1]
    assert "v100-16gb" not in advised(peak._replace(cached=2.7 * GB), 12.4)[1]


def test_the_state_of_an_optimizer_whose_first_step_was_cut_short():
    model = torch.nn.Sequential(*(torch.nn.Linear(100, 100, bias=False) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    assert ModelState(model, optimizer).sizes().state_to_come == 4 * 80_000
    model[:3](torch.ones(100)).sum().backward()
    optimizer.step()
    assert ModelState(model, optimizer).sizes().state_to_come == 0
    del optimizer.state[model[2].weight]
    assert ModelState(model, optimizer).sizes().state_to_come == 80_000
