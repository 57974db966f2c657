import itertools
import logging
import os
import unittest
import warnings

import pytest
import torch
from support import leaky, net, raising_at, train_step
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.memleak(max_steps=600, diagnose_seconds=0)
PYTEST_PID = int(os.environ.setdefault("PYTEST_PID", str(os.getpid())))


def test_clean(memleak):
    result = memleak(train_step())
    assert result is memleak.result
    assert (memleak.rank, memleak.world_size) == (0, 1)
    assert os.getpid() != PYTEST_PID


def test_leak(memleak):
    print("printed by the test")
    memleak(leaky())


@pytest.mark.memleak(isolate=False)
def test_not_isolated(memleak):
    memleak(train_step())
    assert os.getpid() == PYTEST_PID


@pytest.mark.memleak(max_host_mb_per_1k=float("inf"))
def test_only_reports(memleak):
    memleak(leaky())


@pytest.mark.memleak(steps=50, warmup=7)
def test_exact_steps(memleak):
    assert [int(index) for index in memleak.steps()] == list(range(57))


def test_own_loop_leaks(memleak):
    step = leaky()
    for _ in memleak.steps():
        step()


def test_break(memleak):
    for index in memleak.steps():
        if index == 20:
            break


def test_loop_never_entered(memleak):
    memleak.steps()


def test_unused(memleak):
    pass


def test_twice(memleak):
    memleak(lambda: None)
    memleak(lambda: None)


def test_raises(memleak):
    memleak(raising_at(7, lambda: 1 / 0))


def test_loop_raises(memleak):
    for index in memleak.steps():
        assert index != 11


@pytest.mark.memleak(max_steps=5000)
def test_raises_when_lengthened(memleak):
    """There are enough batches for a pass, but not to reach the evaluation that is seen ahead."""
    batches, evaluations = [None] * 300, []
    for index in memleak.steps():
        batches.pop()
        if index % 1000 == 999:
            evaluations.append(index)


def test_fails_afterwards(memleak):
    assert memleak(lambda: None).steps == 1


def test_spent_generator(memleak):
    memleak.forward(net(), data=(torch.randn(2, 16) for _ in range(5)))


def test_forward(memleak):
    seen = set()

    class Spy(nn.Module):
        def forward(self, x, scale):
            seen.add((self.training, torch.is_grad_enabled(), scale))

    model = nn.ModuleList([Spy().eval()])
    model.forward = lambda **batch: model[0](**batch)
    memleak.forward(model, batch={"x": torch.ones(1), "scale": 2})
    assert seen == {(False, False, 2)}
    assert (model.training, model[0].training) == (True, False)


def test_train_learns(memleak):
    x = torch.randn(40, 16)
    model, y = net(), (x[:, 0] > 0).long()
    loader = DataLoader(TensorDataset(x, y), batch_size=8)
    memleak.train(model, data=loader, loss_fn=nn.functional.cross_entropy)
    assert (model(x).argmax(1) == y).float().mean() > 0.9


def test_epoch_leak(memleak):
    kept = []

    class Epochs(list):
        def __iter__(self):
            kept.append(torch.ones(20_000_000, dtype=torch.uint8))
            return super().__iter__()

    memleak.forward(net(), data=Epochs([torch.ones(16)] * 200))


@pytest.mark.memleak(period=400, max_steps=2000)
def test_period(memleak):
    kept = []
    for index in memleak.steps():
        if index % 400 == 399:
            kept.append(torch.ones(20_000_000, dtype=torch.uint8))


def test_long_epoch(memleak):
    memleak.forward(net(), data=[torch.ones(16)] * 5000)


@pytest.mark.memleak(ignore="epoch-not-covered")
def test_long_epoch_ignored(memleak):
    memleak.forward(net(), data=[torch.ones(16)] * 5000)


@pytest.mark.memleak(max_peak_host_mb=700)
def test_peak_inside_a_step(memleak):
    memleak(raising_at(100, lambda: torch.ones(800_000_000, dtype=torch.uint8)))


@pytest.mark.memleak(max_peak_host_mb=700)
def test_peak_within_budget(memleak):
    memleak.train(net(), data=lambda: torch.randn(2, 16))


@pytest.mark.memleak(device="cuda:63")
def test_missing_gpu(memleak):
    memleak(lambda: None)


@pytest.fixture
def calls():
    counter = itertools.count()
    yield counter
    assert next(counter) >= 256


@pytest.mark.memleak
def test_marker_alone(calls):
    next(calls)


def test_module_marker_repeats_nothing(calls=itertools.count()):  # noqa: B008
    assert next(calls) == 0


class Case(unittest.TestCase):
    def setUp(self):
        self.step = leaky()

    @pytest.mark.memleak
    def test_unittest_leak(self):
        self.step()

    @pytest.mark.memleak
    def test_unittest_clean(self):
        self.assertTrue(self.step)

    @pytest.mark.memleak
    def test_unittest_skip(self):
        self.skipTest("not today")


@pytest.mark.memleak(max_mb_per_1k=7, timeout=100)
class TestMerging:
    @pytest.mark.memleak(max_mb_per_1k=8, max_seconds=9)
    @pytest.mark.parametrize(
        "case", ["function", pytest.param("parameter", marks=pytest.mark.memleak(max_mb_per_1k=9))]
    )
    def test_merge(self, memleak, case):
        memleak(lambda: None)


@pytest.mark.xfail(strict=True, reason="known")
def test_expected_leak(memleak):
    memleak(leaky())


def test_skips(memleak):
    pytest.skip("no data")


@pytest.fixture
def broken():
    raise OSError("no dataset")


def test_fixture_error(memleak, broken):
    pass


def test_capture_is_no_leak(memleak, caplog, recwarn, capsys):
    warnings.simplefilter("always")

    def step():
        logging.getLogger("train").warning("loss %s", torch.ones(20_000))
        print("x" * 20_000)
        for _ in range(30):
            warnings.warn("old", DeprecationWarning, stacklevel=1)

    steps = memleak(step).steps
    assert steps == 256
    assert len(caplog.records) == caplog.text.count("loss tensor") == steps
    assert caplog.records[0].getMessage().startswith("loss tensor([1.")
    assert len(recwarn) == 30 * steps
    assert len(capsys.readouterr().out) == 20_001 * steps


@pytest.mark.parametrize("token", [os.urandom(4).hex()], ids=["token"])
def test_random_parameter(memleak, token):
    memleak(lambda: None)
