import pytest

from pytest_memleak import measure

pytestmark = pytest.mark.memleak(max_steps=300)
clean_and_leaking = pytest.mark.parametrize("size", [0, 20_000])
kept = []


def handle(size):
    if size:
        kept.append(bytes(size))  # culprit: handle


@clean_and_leaking
def test_function(memleak, size):
    memleak(lambda: handle(size))


@clean_and_leaking
@pytest.mark.memleak(isolate=False)
def test_here(memleak, size):
    memleak(lambda: handle(size))


@clean_and_leaking
def test_steps(memleak, size):
    for _ in memleak.steps():
        handle(size)


@clean_and_leaking
def test_watch(memleak, size):
    with memleak.watch(stop=True):
        for _ in range(5000):
            handle(size)
            memleak.tick()


@clean_and_leaking
@pytest.mark.memleak
def test_marker(size):
    handle(size)


@clean_and_leaking
def test_unmarked(size):
    handle(size)


def test_measure():
    assert measure(lambda: handle(0)).passed
    result = measure(lambda: handle(20_000), max_steps=300)
    assert (result.verdict, result.findings[0].holder) == ("leak", "kept")


@pytest.mark.memleak(ranks=2)
def test_needs_ranks(memleak):
    memleak(int)


@pytest.mark.memleak(device="cuda")
def test_needs_cuda(memleak):
    memleak(int)


def test_needs_device(memleak):
    print(memleak.device)


def test_needs_forward(memleak):
    memleak.forward(object(), batch=1)


def test_needs_train(memleak):
    memleak.train(object(), batch=1)
