"""Growth that must not be excused, and healthy steps that must not fail."""

import itertools
import os
import resource
import time
import types

import knownlib
import newlib
import pytest
import torch
from support import net

pytestmark = pytest.mark.memleak(max_steps=400)
KNOWN = "knownlib.lookup.cache"


@pytest.fixture
def many_descriptors():
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def test_named_like_a_test_tool(memleak):
    hypothesis, coverage = types.SimpleNamespace(scores=[]), []
    for _ in memleak.steps():
        hypothesis.scores.append(bytes(20_000))
        coverage.append(bytes(20_000))


def test_a_library(memleak):
    memleak(lambda: knownlib.lookup(20_000))


@pytest.mark.memleak(allow=KNOWN)
def test_an_allowed_library(memleak):
    memleak(lambda: knownlib.lookup(20_000))


@pytest.mark.memleak(allow=KNOWN)
@pytest.mark.parametrize("known", [0, 200_000])
def test_another_library(memleak, known):
    memleak(lambda: (known and knownlib.lookup(known), newlib.lookup(20_000)))


@pytest.mark.memleak(allow="stores['a']")
def test_another_key(memleak):
    stores = {"a": [], "b": []}
    for _ in memleak.steps():
        stores["a"].append(bytes(100_000))
        stores["b"].append(bytes(20_000))


@pytest.mark.memleak(allow="os.dup(0)")
@pytest.mark.parametrize("other", [False, True])
def test_an_allowed_descriptor(memleak, many_descriptors, other):
    for _ in memleak.steps():
        os.dup(0)
        if other:
            os.open(os.devnull, os.O_RDONLY)  # culprit: descriptor


def test_many_open_files(memleak, many_descriptors):
    shards = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    memleak(lambda: torch.ones(len(shards)))


def test_late_growth(memleak):
    kept = []
    with memleak.watch():
        for size in itertools.chain([0] * 19_000, [100_000] * 1000):
            kept += [bytes(size)] * bool(size)
            memleak.tick()


def test_a_hook_that_removes_itself_on_a_slow_machine(memleak):
    layer, seen, error = torch.nn.Linear(8, 5000), [], torch.ones(1)

    def collect(module, inputs, output):
        seen.append(output.detach().clone())
        if error.mul_(0.95) < 0.005:
            handle.remove()

    handle = layer.register_forward_hook(collect)
    for _ in memleak.steps():
        time.sleep(0.01)
        layer(torch.ones(1, 8))


# In each of these, the only way to the holder leads through the secret.
def test_a_secret_key(memleak):
    calls = {os.environ["API_TOKEN"]: []}
    memleak(lambda: calls[os.environ["API_TOKEN"]].append(bytes(20_000)))


def test_a_secret_attribute(memleak):
    owner = types.SimpleNamespace(**{os.environ["API_TOKEN"]: []})
    memleak(lambda: getattr(owner, os.environ["API_TOKEN"]).append(bytes(20_000)))


def test_a_secret_global(memleak):
    globals()[os.environ["API_TOKEN"]] = []
    memleak(lambda: globals()[os.environ["API_TOKEN"]].append(bytes(20_000)))


def test_a_secret_submodule(memleak):
    heads = torch.nn.ModuleDict({os.environ["API_TOKEN"]: net()})
    heads[os.environ["API_TOKEN"]].seen = []
    memleak(lambda: heads[os.environ["API_TOKEN"]].seen.append(bytes(20_000)))


def test_a_secret_in_a_library(memleak):
    knownlib.by_key[os.environ["API_TOKEN"]] = []
    memleak(lambda: knownlib.by_key[os.environ["API_TOKEN"]].append(bytes(20_000)))
