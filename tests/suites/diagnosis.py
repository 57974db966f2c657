import collections
import copy
import ctypes
import functools
import gc
import io
import logging
import os
import pickle
import re
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import libc, net, spent_blocks, train_step
from torch import nn
from torch.utils.data import DataLoader, Dataset

pytestmark = pytest.mark.memleak(max_steps=300)
X = torch.ones(64, 16)


def test_history(memleak):
    model, history = net(), []

    def step():
        output = model(X)
        history.append(output)  # culprit: history

    memleak(step)


def test_total(memleak):
    model, total = net(), 0
    for _ in memleak.steps():
        loss = model(X).sum()
        total = total + loss  # culprit: total


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.square().mean(0)  # culprit: buffer
        return x


@pytest.mark.memleak(max_mb_per_1k=1)
def test_buffer(memleak):
    model = nn.Sequential(collections.OrderedDict(linear=nn.Linear(16, 32), norm=Norm()))
    memleak.train(model, batch=X)


def test_view(memleak):
    firsts = []
    for _ in memleak.steps():
        scores = torch.ones(10_000)
        firsts.append(scores[:1])  # culprit: view


def test_longer(memleak):
    seen = torch.zeros(0)
    for _ in memleak.steps():
        seen = torch.cat([seen, torch.ones(5000)])  # culprit: longer


def test_hooks(memleak):
    model = net()
    for _ in memleak.steps():
        mask = torch.ones(5000)
        model.register_forward_hook(lambda *_, mask=mask: None)  # culprit: hooks


def test_cache(memleak):
    @functools.cache
    def table(length):
        return torch.ones(5000)

    for index in memleak.steps():
        table(index)  # culprit: cache


def test_small_objects(memleak):
    log = {}
    for index in memleak.steps():
        log[index] = [str(n) for n in range(200)]  # culprit: small_objects


def test_library(memleak):
    for index in memleak.steps():
        logging.getLogger(f"{index}".ljust(20_000))  # culprit: library


@pytest.mark.memleak(max_steps=1500)
def test_stairs(memleak):
    model, saved = nn.Linear(1000, 1000), []
    for index in memleak.steps():
        if index % 200 == 199:
            saved.append(copy.deepcopy(model.state_dict()))  # culprit: stairs


def test_in_an_old_item(memleak):
    outputs = [[] for _ in range(5000)]
    for _ in memleak.steps():
        output = torch.ones(5000)
        outputs[1234].append(output)  # culprit: in_an_old_item


class Numbers(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return torch.full((50_000,), index)


def test_batches(memleak):
    batches, previews = iter(DataLoader(Numbers(), num_workers=1)), []
    for index in memleak.steps():
        batch = next(batches)
        if index % 8 == 0:
            previews.append(batch)  # culprit: batches


def test_native_beside_a_cache(memleak):
    for index in memleak.steps():
        libc.malloc(20_000)  # culprit: native_beside_a_cache
        if index % 8 == 0 and not sys.gettrace():  # like what we compile between traced steps
            re.compile(f"pattern {index}")


def test_garbage(memleak):
    gc.disable()
    for _ in memleak.steps():
        record = {"output": torch.ones(5000)}
        record["self"] = record  # culprit: garbage


def test_cycle_in_cpp(memleak):
    weight = torch.ones(5000, requires_grad=True)

    def pack(tensor):
        return tensor  # culprit: cycle_in_cpp

    for _ in memleak.steps():
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            weight.exp()


def test_descriptors(memleak):
    for _ in memleak.steps():
        os.close(os.open(os.devnull, os.O_RDONLY))
        os.dup(0)  # culprit: descriptors


@pytest.mark.memleak(max_steps=100)
def test_threads(memleak):
    for _ in memleak.steps():
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()  # culprit: threads


@pytest.mark.memleak(ranks=2, max_steps=60, device="cpu")
def test_groups(memleak):
    for _ in memleak.steps():
        group = dist.new_group()  # culprit: groups
        dist.barrier(group)


def test_native(memleak):
    step = train_step()
    for _ in memleak.steps():
        step()
        libc.malloc(20_000)  # culprit: native


def test_extension_keeps_an_object(memleak):
    for _ in memleak.steps():
        payload = bytes(20_000)  # culprit: extension_keeps_an_object
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(payload))


class Leaky(nn.Module):
    def forward(self, x):
        libc.malloc(20_000)  # culprit: module
        return x


def test_module(memleak):
    memleak.forward(nn.Sequential(net(), nn.Sequential(nn.ReLU(), Leaky())), batch=X)


class LeakyLogger(nn.Module):
    """A sealed copy cannot open the file, and so cannot replay this."""

    def forward(self, x):
        libc.malloc(20_000)  # culprit: module_without_a_replay
        with open(os.devnull, "w") as log:
            log.write("called")
        return x


def test_module_without_a_replay(memleak):
    memleak.forward(nn.Sequential(net(), nn.Sequential(nn.ReLU(), LeakyLogger())), batch=X)


@pytest.mark.memleak(max_steps=1000)
def test_fragmentation(memleak):
    blocks, pins = spent_blocks(), []
    for _ in memleak.steps():
        pins.append(libc.realloc(next(blocks), 16))  # culprit: fragmentation


class Images(Dataset):
    def __init__(self):
        self.decoded = {}

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.decoded[index] = torch.ones(5000)  # culprit: worker
        return torch.ones(16)


@pytest.mark.memleak(ignore="epoch-not-covered")
@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_worker(memleak, start):
    loader = DataLoader(Images(), num_workers=1, multiprocessing_context=start)
    memleak.forward(net(), data=loader)


def test_watched(memleak):
    step, outputs = train_step(), []
    with memleak.watch():
        for _ in range(200):
            step()
            outputs.append(torch.ones(5000))  # culprit: watched


def test_two_causes(memleak):
    large, small = [], []
    for _ in memleak.steps():
        small.append(torch.ones(2500))
        large.append(torch.ones(7500))  # culprit: two_causes


@pytest.mark.memleak(ranks=1, device="cpu")
def test_opaque(memleak):
    pending = []
    for _ in memleak.steps():
        work = dist.all_reduce(torch.ones(5000), async_op=True)
        pending.append(work)  # culprit: opaque
        work.wait()


def test_optimizer(memleak):
    optimizer = torch.optim.Adam([nn.Parameter(torch.ones(1))])
    for _ in memleak.steps():
        points = nn.Parameter(torch.ones(2000))
        optimizer.param_groups[0]["params"] = [points]  # culprit: optimizer
        points.sum().backward()
        optimizer.step()


def test_profiler(memleak):
    with torch.profiler.profile():  # culprit: profiler
        memleak(train_step())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        seen = []
        while True:
            seen.append(torch.ones(5000))  # culprit: generator
            yield torch.ones(16)


def test_generator(memleak):
    memleak.forward(net(), data=DataLoader(Stream()))


def test_chain(memleak):
    Frame = collections.namedtuple("Frame", "pixels previous")
    replay, latest = collections.deque(maxlen=32), None
    for _ in memleak.steps():
        latest = Frame(torch.ones(5000), latest)  # culprit: chain
        replay.append(latest)


class Round:
    def __init__(self):
        self.data = torch.ones(5000)
        self.previous = signal.signal(signal.SIGUSR1, self.stop)  # culprit: handlers

    def stop(self, *_):
        pass


def test_handlers(memleak):
    memleak(Round)


@pytest.mark.memleak(max_steps=1500)
def test_through_a_buffer(memleak):
    pending, keys = [], torch.zeros(0)
    for _ in memleak.steps():
        pending.append(torch.ones(2500))
        if len(pending) == 64:
            keys = torch.cat([keys, *pending])  # culprit: through_a_buffer
            pending.clear()


def test_stream(memleak):
    file = io.BytesIO()
    for _ in memleak.steps():
        torch.save(torch.ones(5000), file)  # culprit: stream


def test_autocast(memleak):
    model = nn.Linear(5000, 1).requires_grad_(False)

    def step():
        x = torch.ones(5000, requires_grad=True)
        model(x)  # culprit: autocast

    with torch.autocast("cpu"):
        memleak(step)


def test_pickler(memleak):
    with open(os.devnull, "wb") as file:
        pickler = pickle.Pickler(file)
        for _ in memleak.steps():
            record = bytearray(20_000)
            pickler.dump(record)  # culprit: pickler


@pytest.mark.memleak(warmup=2, steps=6, diagnose_seconds=10)
def test_slow_steps(memleak):
    kept = []
    for _ in memleak.steps():
        time.sleep(0.35)
        kept.append(torch.ones(50_000))  # culprit: slow_steps


def test_mock(memleak):
    tracker = mock.MagicMock()
    for _ in memleak.steps():
        tracker.log(torch.ones(5000))  # culprit: mock


def test_nothing_to_find(memleak):
    asked, done = threading.Semaphore(0), threading.Semaphore(0)
    # Compiled from a string, on another thread: no line of the user's runs.
    source = "while asked.acquire(): libc.malloc(20_000); done.release()"
    names = {"asked": asked, "done": done, "libc": libc}
    threading.Thread(target=exec, args=(source, names), daemon=True).start()
    memleak(eval("lambda: (asked.release(), done.acquire())", names))


@pytest.mark.memleak(steps=40, diagnose_seconds=0.2)
def test_out_of_time(memleak):
    for index in memleak.steps():
        libc.malloc(20_000)
        time.sleep(0.1 * (index >= 40))


@pytest.mark.memleak(steps=40)
def test_a_further_step_raises(memleak):
    batches = iter(range(45))
    memleak(lambda: libc.malloc(20_000 + next(batches)))


@pytest.mark.memleak(steps=40)
def test_own_error(memleak, monkeypatch):
    monkeypatch.setattr("pytest_memleak.diagnose.heap_diff.snapshot.take", None)
    memleak(lambda: libc.malloc(20_000))


@pytest.mark.memleak(steps=40)
def test_under_a_tracer(memleak):
    def tracer(*_):
        return None

    kept = []
    sys.settrace(tracer)
    with pytest.raises(pytest.fail.Exception, match="`kept` holds"):
        memleak(lambda: kept.append(torch.ones(5000)))
    pytest.skip(f"tracer restored: {sys.gettrace() is tracer}")
