"""python language_model.py MODEL DEVICE STEPS: trains, and prints each step's seconds."""

import sys
import time

import torch
import transformers as hf

name, device, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
config, shape, dtype = {
    "gpt2": (hf.GPT2Config(), (8, 1024), torch.float32),
    "gpt2-one": (hf.GPT2Config(), (1, 1024), torch.float32),
    "llama-7b": (hf.LlamaConfig(), (1, 1024), torch.bfloat16),
}[name]
with torch.device(device):
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(steps):
    began = time.perf_counter()
    tokens = torch.randint(config.vocab_size, shape).to(device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(time.perf_counter() - began, flush=True)
