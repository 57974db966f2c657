import random

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.parametrize("leak", ["clean", "leak"])


def planted(leak):
    """10 MB per 1,000 calls."""
    kept = []

    def keep(*_):
        if leak == "leak":
            kept.append(torch.ones(2400))  # culprit

    return keep


def tokens(length):
    return torch.randint(1000, 20_000, (1, length))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def test_distilgpt2_train(memleak, leak):
    model, ids = distilgpt2(), tokens(16)
    model.register_forward_hook(planted(leak))
    memleak.train(model, batch={"input_ids": ids, "labels": ids})


def test_distilgpt2_generate(memleak, leak):
    model, keep = distilgpt2(), planted(leak)
    memleak(lambda: keep(model.generate(tokens(8), max_new_tokens=3, pad_token_id=0)))


def test_distilbert(memleak, leak):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    model.register_forward_hook(planted(leak))
    memleak.forward(model, data=lambda: tokens(random.randint(8, 64)))


def test_resnet18(memleak, leak):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model.register_forward_hook(planted(leak))
    batch = torch.randn(2, 3, 64, 64), torch.tensor([1, 2])
    memleak.train(model, batch=batch, loss_fn=F.cross_entropy)
