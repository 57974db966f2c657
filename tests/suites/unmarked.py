import asyncio
import os
import sys
import time
import unittest
from unittest import mock

import pytest
import torch

kept, order = [], []


def test_clean():
    assert torch.ones(100).sum() == 100


def test_leaks():
    order.append("leaks")
    kept.append(torch.ones(5000))  # culprit: unmarked


def test_needs_the_test_before():
    assert order == ["leaks"]


def test_makes_a_folder(tmp_path):
    (tmp_path / "out").mkdir()


def test_makes_a_folder_for_good():
    os.mkdir("out")


@pytest.fixture
def once():
    called = mock.Mock()
    yield called
    called.assert_called_once()


def test_counts_calls_afterwards(once):
    once()


def test_patches(monkeypatch):
    monkeypatch.setattr(sys, "ballast", torch.ones(5000), raising=False)


def test_finalizes(request):
    request.addfinalizer(torch.ones(5000).zero_)


def test_slow():
    time.sleep(0.3)


def test_fails():
    assert not order


@pytest.mark.skip
def test_skipped():
    pass


@pytest.mark.asyncio
async def test_async_leaks():
    await asyncio.sleep(0)
    kept.append(torch.ones(5000))


class Case(unittest.TestCase):
    def test_unittest_leaks(self):
        kept.append(torch.ones(5000))
