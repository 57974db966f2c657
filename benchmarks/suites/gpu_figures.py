"""Workloads whose peak others have measured on a real GPU. The manual credits them.

Each test rebuilds one from its description, and records torch's peak beside the published one.
"""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

MIB = 2**20
IMAGE_MODELS = {
    "resnet-18": hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    ),
    "resnet-50": hf.ResNetConfig(num_labels=1000),
    "mobilenet-v2": hf.MobileNetV2Config(num_labels=1001),
    "vit-large": hf.ViTConfig(
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        intermediate_size=4096,
        num_labels=1000,
    ),
}
LANGUAGE_MODELS = {
    "tinyllama-1.1b": hf.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
    ),
    "qwen2.5-1.5b": hf.Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
}


@pytest.fixture
def compare(memleak, request):
    """Returns a function that takes a step so many times, and records the last one's peak."""

    def compare(step, times, published_mib):
        for _ in range(times):
            torch.cuda.reset_peak_memory_stats()
            step()
        mib = torch.cuda.max_memory_allocated() / MIB
        with open("figures", "a") as file:
            print(json.dumps(["peak", [request.node.name, published_mib, mib]]), file=file)
        memleak(lambda: None)

    return compare


def in_half_precision(auto_class, config):
    with torch.device("cuda"):
        return auto_class.from_config(config, dtype=torch.float16).half().eval()


@pytest.mark.memleak(simulate="a10g")
@pytest.mark.parametrize(
    ("name", "batch", "pixels", "mib"),
    [
        ("resnet-18", 8, 224, 61.211),
        ("resnet-18", 32, 224, 151.024),
        ("resnet-18", 16, 512, 343.711),
        ("resnet-50", 1, 224, 65.953),
        ("resnet-50", 32, 224, 254.579),
        ("resnet-50", 16, 512, 563.142),
        ("mobilenet-v2", 8, 224, 62.291),
        ("mobilenet-v2", 128, 224, 768.214),
        ("vit-large", 1, 224, 595.668),
        ("vit-large", 128, 224, 1272.332),
    ],
)
def test_classify(compare, name, batch, pixels, mib):
    model = in_half_precision(hf.AutoModelForImageClassification, IMAGE_MODELS[name])
    images = torch.empty(batch, 3, pixels, pixels, dtype=torch.float16)
    with torch.inference_mode():
        compare(lambda: model(images.cuda()), 2, mib)


@pytest.mark.memleak(simulate="a10g")
@pytest.mark.parametrize(
    ("name", "batch", "prompt", "mib"),
    [
        ("tinyllama-1.1b", 8, 128, 2182.460),
        ("tinyllama-1.1b", 32, 512, 3247.807),
        ("qwen2.5-1.5b", 8, 128, 3048.561),
    ],
)
def test_generate(compare, name, batch, prompt, mib):
    model = in_half_precision(hf.AutoModelForCausalLM, LANGUAGE_MODELS[name])
    tokens = torch.randint(9, 999, (batch, prompt))

    @torch.inference_mode()
    def step():
        mask, lengths = torch.ones_like(tokens), {"min_new_tokens": 128, "max_new_tokens": 128}
        model.generate(tokens.cuda(), attention_mask=mask.cuda(), pad_token_id=0, **lengths)

    compare(step, 1, mib)


@pytest.mark.memleak(simulate="a100-80gb")
def test_train_a_gated_mlp(compare):
    like = {"device": "cuda", "dtype": torch.bfloat16}
    inputs = torch.empty(4, 4096, 4096, requires_grad=True, **like)
    sizes = ((4096, 11008), (4096, 11008), (11008, 4096))
    gate, widen, narrow = (nn.Linear(*size, bias=False, **like) for size in sizes)

    def step():
        outputs = narrow(F.silu(gate(inputs)) * widen(inputs))
        outputs.backward(torch.empty_like(outputs), retain_graph=True)

    compare(step, 3, 3452.25)


@pytest.mark.memleak(simulate="t4")
def test_train_a_llama(compare):
    config = hf.LlamaConfig(
        vocab_size=1000, hidden_size=256, intermediate_size=688, num_attention_heads=8
    )
    model, tokens = hf.LlamaModel(config).cuda(), torch.randint(1000, (2, 1024)).cuda()

    def step():
        model(tokens, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad(set_to_none=False)

    compare(step, 3, 1_642_860_544 / MIB)
