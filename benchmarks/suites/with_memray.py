import pytest
from steps import shared_step


@pytest.fixture
def step():
    step = shared_step()
    for _ in range(400):  # a fixture is not traced
        step()
    return step


@pytest.mark.limit_leaks("2 MB")
@pytest.mark.parametrize("turn", range(3))
def test_call(step, turn):
    for _ in range(400):
        step()
