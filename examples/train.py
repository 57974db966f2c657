"""A small training script, which knows nothing of pytest-memleak. The manual's commands run it."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--leak", action="store_true", help="keep every validation's outputs")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(6)]
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())
outputs = []

for _ in range(options.epochs):
    for _ in range(100):
        loss = model(torch.randn(options.batch, 64, 256, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for _ in range(40):
            outputs.append(model(torch.randn(options.batch, 64, 256, device=device)))
    if not options.leak:
        outputs.clear()
