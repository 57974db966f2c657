import pytest
from steps import lasting


@pytest.fixture
def step():
    step = lasting(10)
    for _ in range(400):  # a fixture is not traced
        step()
    return step


@pytest.mark.limit_leaks("2 MB")
@pytest.mark.parametrize("turn", range(3))
def test_call(step, turn):
    for _ in range(400):
        step()
