import asyncio
import logging
import os
import sqlite3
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


@pytest.fixture
def stores():
    database = sqlite3.connect(":memory:")
    database.execute("create table t(a)")
    return [], database, mock.MagicMock()


def test_fills_its_fixtures(stores):
    history, database, client = stores
    history.append(bytearray(100_000))
    database.execute("insert into t values(?)", (bytes(20_000),))
    client.upload(bytes(20_000))


def test_is_captured(caplog, capsys):
    logging.warning("x" * 10_000)
    print("y" * 10_000)


class TestInstance:
    def test_fills_its_instance(self):
        vars(self).setdefault("kept", []).append(bytes(20_000))


@pytest.fixture(scope="module")
def lasting():
    return []


def test_fills_a_lasting_fixture(lasting):
    lasting.append(bytes(20_000))


def test_leaks_in_plain_python():
    """Traced line by line, one run takes a thousand times as long."""

    def ends_in_7(name):
        return name.endswith("7")

    for number in range(5000):
        ends_in_7(str(number))
    kept.append(bytearray(2_000_000))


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
    def setUp(self):
        self.history = []

    def test_unittest_sets_up(self):
        self.history.append(bytes(20_000))

    def test_unittest_leaks(self):
        kept.append(torch.ones(5000))
