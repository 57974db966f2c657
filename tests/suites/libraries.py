"""Leaks inside a library's calls, and leaks of the user's that only look like those."""

import ctypes
import itertools

import leaky
import numpy as np
import pytest
import torch
from installed_support import spent_blocks
from support import libc, net

pytestmark = pytest.mark.memleak(max_steps=300)


def test_argument(memleak):
    def step():
        pooled = np.empty(5000, np.float32)  # culprit: made
        rows = pooled.reshape(50, 100)
        leaky.keep_argument(pooled)  # culprit: argument
        return torch.from_numpy(rows).shape

    memleak(step)


def test_temporary(memleak):
    memleak(lambda: leaky.keep_argument(leaky.harmless(np.ones(2500))))  # culprit: temporary


def test_item(memleak):
    for _ in memleak.steps():
        reply = {"scores": np.ones(2500), "labels": np.ones(2500)}
        leaky.keep_item(reply)  # culprit: item


def test_tensor(memleak):
    weight = torch.ones(5000, requires_grad=True)

    def step():
        hidden = torch.ones(5000)
        loss = (hidden * weight).sum()
        leaky.keep_argument(hidden)  # culprit: tensor
        loss.backward()

    memleak(step)


def test_result(memleak):
    def step():
        payload = leaky.keep_result(len(np.ones(20_000)))  # culprit: result
        return np.frombuffer(payload, np.uint8).sum()

    memleak(step)


def test_callback(memleak):
    def step():
        leaky.keep_callbacks_result(lambda: bytes(20_000))  # culprit: callback

    memleak(step)


def test_native(memleak):
    def step():
        return np.ones(9000).sum(), leaky.allocate(20_000), leaky.harmless(1)  # culprit: native

    memleak(step)


def test_method(memleak):
    message = leaky.Message(1)
    memleak(lambda: message.measure(20_000))  # culprit: method


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.memleak(max_steps=2000)
def test_message(memleak, factor):
    request = leaky.Message(factor)

    def step():
        request.value = np.ones(2500).tobytes()  # culprit: message

    memleak(step)


@pytest.mark.memleak(max_steps=3000)
def test_an_arena_within_the_budget(memleak):
    request = leaky.Message(2)
    for _ in memleak.steps():
        request.value = bytes(4000)


def test_cache(memleak):
    memleak(lambda: leaky.score("a b"))  # culprit: cache


def test_container(memleak):
    writer = leaky.Writer()
    memleak(lambda: writer.add(np.ones(3).sum()))  # culprit: container


def test_descriptors(memleak):
    memleak(lambda: (leaky.harmless(1), leaky.open_and_forget()))  # culprit: descriptors


def test_threads(memleak):
    import psutil

    resident = []
    try:
        for step in memleak.steps():
            leaky.Writer(in_a_thread=True)  # culprit: threads
            if step in (100, 250):
                resident.append(psutil.Process().memory_info().rss)
    finally:
        print("resident", (resident[1] - resident[0]) / 150_000)


def test_own_list(memleak):
    kept = []
    memleak(lambda: kept.extend(itertools.islice(leaky.batches(), 1)))  # culprit: own_list


def test_own_extension(memleak):
    def step():
        made = np.ones(2500)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))

    memleak(step)


@pytest.mark.memleak(max_steps=3000)
def test_tee(memleak):
    training, preview = itertools.tee(leaky.batches())  # culprit: tee
    memleak(lambda: (next(training), preview))


def test_gradient(memleak):
    model = net()

    def step():
        model.zero_grad()
        loss = model(torch.randn(64, 16, requires_grad=True)).square().mean()
        loss.backward(create_graph=True)  # culprit: gradient

    memleak(step)


@pytest.mark.memleak(min_steps=32, max_steps=32)
def test_figures(memleak):
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    memleak(lambda: plt.figure())  # culprit: figures


@pytest.mark.memleak(max_steps=10_000)
def test_holes_that_come_late(memleak):
    blocks = spent_blocks()
    next(blocks)
    spent = itertools.chain([None] * 1400, blocks)
    memleak(lambda: libc.realloc(next(spent), 300))  # culprit: holes_that_come_late


@pytest.mark.memleak(max_steps=10_000)
def test_a_little_for_ever(memleak):
    memleak(lambda: leaky.allocate(300))


@pytest.mark.memleak(max_steps=10_000)
def test_nothing(memleak):
    memleak(lambda: leaky.harmless(np.ones(2500)))
