"""Leaking and clean jobs. `python jobs.py NAME` trains one as a script would."""

import collections
import ctypes
import os
import sys

import torch

STEPS = 600
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


class Job:
    def __init__(self):
        self.model = torch.nn.Linear(100, 100)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        self.batch = torch.ones(100, 100)
        self.kept, self.recent, self.steps = [], collections.deque(maxlen=20), 0

    def step(self):
        self.optimizer.zero_grad()
        output = self.model(self.batch)
        output.mean().backward()
        self.steps += 1
        self.keep(output)
        self.optimizer.step()


class Clean(Job):
    def keep(self, output):
        pass


class Bounded(Job):
    def keep(self, output):
        self.recent.append(output.detach())


class Tensors(Job):
    def keep(self, output):
        self.kept.append(output.detach())  # culprit: Tensors


class Native(Job):
    def keep(self, output):
        ctypes.memset(libc.malloc(40_000), 1, 40_000)  # culprit: Native


class Descriptors(Job):
    def keep(self, output):
        os.open(os.devnull, os.O_RDONLY)  # culprit: Descriptors


JOBS = {job.__name__: job for job in Job.__subclasses__()}
job = None


def begin(name):
    """Every way in reaches the job by this one variable, and so can name its holder alike."""
    global job
    job = JOBS[name]()
    return job.step


def train():
    for _ in range(STEPS):
        job.step()


if __name__ == "__main__":
    begin(sys.argv[1])
    train()
