"""A training script that needs too much memory in the way that its argument names."""

import gc
import resource
import sys

import psutil
import torch

mode = sys.argv[1]
torch.set_num_threads(1)
# What is kept between a wide layer's gradients would fragment the heap, and fail any budget.
model = torch.nn.Linear(1000, 1000 if mode == "temporary" else 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
kept, replay, size = [], [], {"keeps": 20_000, "runs_out": 1_000_000}.get(mode)

for step in range({"temporary": 60, "runs_out": 2000, "cycles": 2000}.get(mode, 400)):
    if mode == "runs_out" and step == 1:
        limit = psutil.Process().memory_info().vms + 600_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    if (mode, step) in (("too_large", 0), ("too_large_later", 40)):
        torch.empty(2**50, dtype=torch.uint8)
    if mode == "temporary":
        torch.ones(100_000_000).sum()  # culprit: temporary
    if mode == "cycles":
        gc.disable()
        cycle = [bytes(20_000 + step % 2)]  # culprit: cycle
        cycle.append(cycle)
    if mode == "capped":
        replay.append(torch.ones(20_000, dtype=torch.uint8))
        if len(replay) > 5000:  # culprit: limit
            replay.pop(0)
    if size:
        kept.append(torch.ones(size, dtype=torch.uint8))  # culprit: kept
    optimizer.zero_grad()
    model(torch.ones(1000)).sum().backward()
    optimizer.step()
