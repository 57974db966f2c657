"""Eight ranks of eight workers each. A step mostly waits, as it does for a GPU."""

import json
import os
import sys
import time

import psutil
import torch

RANKS = WORKERS = 8
steps, seconds = int(sys.argv[1]), float(sys.argv[2])
torch.set_num_threads(1)
parent = psutil.Process().parent()
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
is_first = all(os.fork() for _ in range(RANKS - 1))
loader = iter(torch.utils.data.DataLoader(range(steps), num_workers=WORKERS))
batch, in_hooks = torch.ones(4), 0.0
began, parents_time = time.monotonic(), sum(parent.cpu_times()[:4])
for _ in loader:
    before = time.thread_time()
    model(batch)
    optimizer.step()
    in_hooks += time.thread_time() - before
    time.sleep(seconds)
if is_first:
    loop, parents_time = time.monotonic() - began, sum(parent.cpu_times()[:4]) - parents_time
    print(json.dumps({"loop": loop, "hooks": in_hooks, "watcher": parents_time}), flush=True)
    for _ in range(RANKS - 1):
        os.wait()
