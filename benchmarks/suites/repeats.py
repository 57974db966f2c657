import pytest
import steps

pytestmark = pytest.mark.memleak(diagnose_seconds=0)
CLEAN = {
    "transformer": steps.transformer,
    "varying transformer": lambda: steps.transformer(8, 64),
    "convolutional": steps.convolutional,
    "varying convolutional": lambda: steps.convolutional(12, 48),
}


def leaking(size):
    step = steps.small()
    return lambda: (step(), size and steps.libc.malloc(size - 8))  # malloc adds 8 bytes


@pytest.mark.parametrize("turn", range(50))
@pytest.mark.parametrize("size", [4000, 6000])
def test_margin(memleak, size, turn):
    memleak(leaking(size))


@pytest.mark.memleak(max_mb_per_1k=0.1)
@pytest.mark.parametrize("turn", range(10))
@pytest.mark.parametrize("size", [0, 200])
def test_margin_tiny(memleak, size, turn):
    memleak(leaking(size))


@pytest.mark.parametrize("turn", range(50))
@pytest.mark.parametrize("name", CLEAN)
def test_clean(memleak, name, turn):
    memleak(CLEAN[name]())
