import asyncio
import builtins
import concurrent.futures
import contextlib
import logging
import os
import signal
import threading
import unittest
import warnings
from unittest import mock

import freezegun
import pytest
import torch
from support import leaky, net, raising_at, train_step

pytestmark = pytest.mark.memleak(steps=60, diagnose_seconds=0, device="cpu")
needs_subtests = pytest.mark.skipif(pytest.version_tuple[0] < 9, reason="no subtests")
here_too = pytest.mark.parametrize(
    "where", ["fresh", pytest.param("here", marks=pytest.mark.memleak(isolate=False))]
)


@here_too
def test_caught(memleak, where):
    with contextlib.suppress(BaseException):
        memleak(leaky())


def test_caught_error(memleak):
    with contextlib.suppress(ZeroDivisionError):
        memleak(raising_at(5, lambda: 1 / 0))


@pytest.mark.filterwarnings("ignore")
def test_in_a_thread(memleak):
    thread = threading.Thread(target=memleak, args=(leaky(),))
    thread.start()
    thread.join()


def test_second_in_an_executor(memleak):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.map(memleak, [int, leaky()])


@pytest.mark.memleak(ranks=2)
def test_caught_on_ranks(memleak):
    with contextlib.suppress(BaseException):
        memleak(leaky(20_000 * memleak.rank))


@pytest.mark.xfail(strict=True)
def test_caught_and_expected(memleak):
    with contextlib.suppress(BaseException):
        memleak(leaky())


@needs_subtests
@here_too
def test_subtest_fails(memleak, subtests, where):
    memleak(int)
    with subtests.test():
        assert where == "elsewhere"


@needs_subtests
def test_subtest_leaks(memleak, subtests):
    with subtests.test():
        memleak(leaky())


@needs_subtests
def test_subtest_logs(memleak, subtests):
    with subtests.test():
        memleak(lambda: logging.getLogger("train").warning("%s", torch.ones(20_000)))


@needs_subtests
class Case(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def _fixture(self, memleak):
        self.memleak = memleak

    def test_unittest_subtest(self):
        with self.subTest():
            self.memleak(leaky())


@pytest.fixture(params=["open", "time", "json", "os", "pyfakefs", "freezegun"])
def patched(request, monkeypatch):
    targets = {
        "time": ["time.monotonic", "time.time", "time.sleep"],
        "json": ["json.dumps", "json.loads", "subprocess.run", "subprocess.Popen"],
        "os": ["os.listdir", "os.getpid", "os.read", "os.open", "io.open"],
    }
    with contextlib.ExitStack() as stack:
        for target in targets.get(request.param, ()):
            stack.enter_context(mock.patch(target, return_value=1))
        if request.param == "open":
            monkeypatch.setattr(builtins, "open", mock.mock_open(read_data="x"))
            stack.enter_context(
                mock.patch.dict(os.environ, {"PYTEST_CURRENT_TEST": ""}, clear=True)
            )
        elif request.param == "pyfakefs":
            request.getfixturevalue("fs")
        elif request.param == "freezegun":
            stack.enter_context(freezegun.freeze_time("2020-01-01"))
        yield


@pytest.mark.memleak(min_steps=64, max_seconds=0, diagnose_seconds=20)
def test_patched_leak(memleak, patched):
    memleak(leaky(400_000))


def test_patched_clean(memleak, patched):
    memleak(lambda: warnings.warn("x" * 20_000, DeprecationWarning, stacklevel=1))


@pytest.mark.memleak(ranks=2)
@pytest.mark.parametrize("patched", ["open", "json"], indirect=True)
def test_patched_ranks(memleak, patched):
    memleak(leaky(20_000 * memleak.rank))


def test_patched_assertion(memleak, monkeypatch):
    monkeypatch.setattr(builtins, "open", mock.mock_open(read_data="x"))
    assert memleak.rank == 2


def test_reports_nothing(memleak, request):
    rank = request.config.pluginmanager.get_plugin("memleak-rank")
    post = rank._outbox.post
    rank._outbox.post = lambda kind, data=None: kind == "report" or post(kind, data)
    memleak(int)


def stream():
    yield


async def handle():
    pass


async def chunks():
    yield


LAZY = {
    "generator": lambda: stream(),
    "coroutine": lambda: handle(),
    "chunks": lambda: chunks(),
    "tuple": lambda: (1, stream()),
    "dict": lambda: {"tokens": enumerate(stream())},
    "map": lambda: map(print, [1]),
    "context": contextlib.contextmanager(stream).__call__,
}
DRAINS = {
    "list": list,
    "enumerate": lambda steps: tuple(enumerate(steps)),
    "comprehension": lambda steps: [index for index in steps],  # noqa: C416
}
in_place = pytest.mark.memleak(isolate=False)


@in_place
@pytest.mark.parametrize("kind", LAZY)
def test_lazy(memleak, kind):
    memleak(LAZY[kind])


@in_place
@pytest.mark.parametrize("kind", DRAINS)
def test_drained(memleak, kind):
    DRAINS[kind](memleak.steps())


@in_place
@pytest.mark.parametrize("way", ["map", "next", "comprehension", "run"])
def test_not_lazy(memleak, way):
    step = train_step()
    if way == "run":
        memleak(lambda: (asyncio.run(handle()), list(stream())))
        return
    steps = memleak.steps()
    if way == "map":
        list(map(lambda _: step().item(), steps))  # noqa: C417
    elif way == "comprehension":
        assert [step().item() for _ in steps]
    while next(steps, None) is not None:
        step()


@pytest.mark.memleak(max_mb_per_1k=1)
class TestNothingMeasures:
    def test_plain(self):
        pass


@pytest.mark.memleak(ignore="marker-unused")
class TestSilenced:
    def test_silenced(self):
        pass


@pytest.mark.memleak(max_mb_per_1k=1)
class TestOneMeasures:
    def test_selected(self):
        pass

    def test_deselected(self, memleak):
        memleak(int)


def test_lbfgs(memleak):
    model = net()
    before = model[0].weight.clone()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=2)
    memleak.train(model, batch=torch.ones(2, 16), optimizer=optimizer)
    assert not torch.equal(before, model[0].weight)


def test_killed(memleak):
    memleak(raising_at(3, lambda: os.kill(os.getpid(), signal.SIGKILL)))


@pytest.mark.memleak(diagnose_seconds=20)
def test_a_newline_in_a_name(memleak):
    holder = type("Odd\n::error::type", (), {})
    model = net()
    kept = vars(model)["kept\n::warning::boom"] = []
    model.register_forward_hook(lambda *_: kept.append((holder(), bytes(20_000))))
    memleak.forward(model, batch=torch.ones(16))


def test_a_newline_in_an_error(memleak):
    def fail():
        raise ValueError("bad\n::warning::boom")

    with contextlib.suppress(ValueError):
        memleak(fail)
