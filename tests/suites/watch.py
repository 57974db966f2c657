import copy
import pickle

import pytest
import torch
from support import leaky, net, train_step
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.memleak(device="cpu", diagnose_seconds=0)
X = torch.ones(8, 16)


def loop(model, *optimizers, steps=100):
    for _ in range(steps):
        model.zero_grad()
        model(X).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def sgd(model, kind=torch.optim.SGD):
    return kind(model.parameters(), lr=1e-4)


def test_two_optimizers(memleak):
    model = net()
    with memleak.watch():
        loop(model, sgd(model[0]), sgd(model[2]))


def test_chosen_optimizer(memleak):
    model = net()
    often, rarely = sgd(model), sgd(model)
    with memleak.watch(rarely):
        loop(model, often, often, rarely)


def test_subclass(memleak):
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    model = net()
    sgd(model)  # torch hooks the step of each class that has had an instance
    with memleak.watch():
        loop(model, sgd(model, Clipped))


@pytest.mark.memleak(ranks=2)
def test_zero(memleak):
    model = DistributedDataParallel(net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-4)
    with memleak.watch():
        loop(model, optimizer)


def test_module(memleak):
    model = net()
    with memleak.watch(model):
        loop(model)


def test_tick(memleak):
    model = net()
    with memleak.watch():
        for _ in range(100):
            loop(model, sgd(model), steps=2)
            memleak.tick()


def test_tick_alone(memleak):
    for _ in range(100):
        memleak.tick()


def test_compiled_model(memleak):
    model = net()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with memleak.watch(model):
        loop(compiled)


def test_compiled_while_watched(memleak):
    model = net()
    with memleak.watch(model):
        loop(torch.compile(model, fullgraph=True, backend="aot_eager"))


def test_copied_and_saved_while_watched(memleak):
    model = net()
    with memleak.watch(model):
        loop(copy.deepcopy(model), steps=3)
        pickle.dumps(model)
        loop(model)


def test_compiled_model_with_an_optimizer(memleak):
    model = torch.compile(net(), fullgraph=True, backend="aot_eager")
    with memleak.watch():
        loop(model, sgd(model))


def test_compiled_function(memleak):
    model = net()
    run = torch.compile(lambda x: model(x) * 2, fullgraph=True, backend="eager")
    with memleak.watch(model):
        for _ in range(100):
            run(X)
            memleak.tick()


def test_nothing_steps(memleak):
    with memleak.watch():
        loop(net())


def test_too_short(memleak):
    model = net()
    with memleak.watch():
        loop(model, sgd(model), steps=10)


@pytest.mark.memleak(max_steps=400)
@pytest.mark.parametrize("size", [0, 20_000])
def test_stop(memleak, size):
    step = leaky(size, train_step()) if size else train_step()
    with memleak.watch(stop=True):
        while True:
            step()


def test_precision_accumulation_and_checkpoints(memleak):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    for index in memleak.steps():
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = checkpoint(model, torch.randn(1 + index % 7, 16), use_reentrant=False).sum()
        loss.backward()
        if index % 5 == 4:
            optimizer.step()
            optimizer.zero_grad()


def test_recompiles(memleak):
    model = torch.compile(net(), dynamic=False, backend="aot_eager")
    for index in memleak.steps():
        model(torch.ones(1 + min(index // 70, 4), 16)).sum().backward()


@pytest.mark.parametrize("watched", ["module", "optimizer"])
def test_a_caught_exception(memleak, watched):
    model = net()
    optimizer = sgd(model)
    with memleak.watch(model if watched == "module" else None):
        loop(model, optimizer, steps=30)
        with pytest.raises(RuntimeError):
            optimizer.step(lambda: model(torch.ones(3)))
        loop(model, optimizer, steps=70)


def test_a_step_for_each_group(memleak):
    model = net()
    optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model[::2]], lr=1e-4)
    groups = optimizer.param_groups
    with memleak.watch():
        for _ in range(100):
            loop(model, steps=1)
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
            optimizer.param_groups = groups


def test_steps_without_a_forward_pass(memleak):
    optimizer = sgd(net())
    with memleak.watch():
        for _ in range(100):
            optimizer.step()


def test_a_second_phase(memleak):
    model, leak = net(), leaky()
    first, second = sgd(model), sgd(model)
    with memleak.watch():
        loop(model, first)
        for _ in range(300):
            loop(model, second, steps=1)
            leak()
