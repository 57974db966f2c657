import ctypes
import io
import random
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch
from support import leaky, libc, net
from transformers import (
    BertConfig,
    BertModel,
    DistilBertConfig,
    DistilBertModel,
    GPT2Config,
    GPT2LMHeadModel,
    ResNetConfig,
    ResNetModel,
)

pytestmark = pytest.mark.memleak(device="cpu")
SHORT = pytest.mark.memleak(max_steps=400, diagnose_seconds=0)
both = pytest.mark.parametrize("size", [0, pytest.param(10_000, marks=SHORT)])
KERNEL = """
#include <stdlib.h>
void scale_scores(float *scores, long count) {
    volatile float *workspace = malloc(20000);
    for (long i = 0; i < count; i++) workspace[i % 5000] = scores[i];
}
"""


def tokens(shortest=8, longest=8):
    return torch.randint(100, (2, random.randint(shortest, longest)))


def planted(model, size):
    leak = leaky(size) if size else lambda: None
    model.register_forward_hook(lambda *_: leak() and None)
    return model


def gpt2():
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=16, n_layer=2, n_head=2, **ids))


@both
def test_gpt2_train(memleak, size):
    ids = tokens()
    memleak.train(planted(gpt2(), size), batch={"input_ids": ids, "labels": ids})


@both
def test_gpt2_generate(memleak, size):
    model = gpt2().eval()
    memleak(lambda: (model.generate(tokens(), max_new_tokens=3), size and libc.malloc(size)))


@both
def test_distilbert(memleak, size):
    config = DistilBertConfig(vocab_size=100, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    memleak.train(planted(DistilBertModel(config), size), data=lambda: tokens(4, 32))


@both
def test_resnet(memleak, size):
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    memleak.train(planted(ResNetModel(config), size), batch=torch.randn(2, 3, 32, 32))


@both
def test_onnx_runtime(memleak, size):
    file = io.BytesIO()
    torch.onnx.export(net(), (torch.ones(2, 16),), file, input_names=["x"], dynamo=False)
    session, x = onnxruntime.InferenceSession(file.getvalue()), np.ones((2, 16), np.float32)
    memleak(lambda: (session.run(None, {"x": x}), size and libc.malloc(size)))


@pytest.mark.memleak(max_steps=300)
def test_c_library_in_bert(memleak, tmp_path):
    (tmp_path / "kernel.c").write_text(KERNEL)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", "kernel.so", "kernel.c"], cwd=tmp_path, check=True
    )
    kernel = ctypes.CDLL(str(tmp_path / "kernel.so"))
    config = BertConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=5, num_attention_heads=2
    )
    model = BertModel(config)
    attention = model.encoder.layer[3].attention
    forward = attention.forward

    def fused(states, *arguments, **keywords):
        kernel.scale_scores(ctypes.c_void_p(states.data_ptr()), ctypes.c_long(8))  # culprit: c
        return forward(states, *arguments, **keywords)

    attention.forward = fused
    memleak.forward(model, data=lambda: tokens(4, 32))


@pytest.mark.memleak(warmup=4, steps=12)
def test_a_wide_bert_beside_a_million_objects(memleak):
    dataset = [{"text": f"sample {index}", "label": [index]} for index in range(250_000)]
    model, outputs = BertModel(BertConfig(vocab_size=200, num_hidden_layers=3)).eval(), []
    for _ in memleak.steps():
        with torch.no_grad():
            output = model(tokens() + random.choice(dataset)["label"][0] % 7)
        outputs.append(output.last_hidden_state)  # culprit: large
