"""Leaks whose holder is native, in C or on another thread, and leaks among slow steps."""

import asyncio
import atexit
import contextvars
import ctypes
import itertools
import queue
import sqlite3
import subprocess
import sys
import threading
import time
from multiprocessing.pool import ThreadPool

import pytest
import torch

pytestmark = pytest.mark.memleak(max_steps=300)


def test_native_weight(memleak):
    database, cursors = sqlite3.connect(":memory:"), []
    for _ in memleak.steps():
        cursor = database.execute("select randomblob(20000) union all select 1")
        cursors.append(cursor)  # culprit: native_weight


def test_a_table_in_c(memleak):
    class Session:
        def __init__(self):
            self.scratch = torch.zeros(5000)
            atexit.register(self.close)  # culprit: a_table_in_c
            self.close()

        def close(self):
            self.closed = True

    memleak(Session)


def test_a_missing_decref(memleak):
    def step():
        fields = {"text": bytes(20_000), "arguments": []}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(fields))  # culprit: a_missing_decref
        return len(fields)

    memleak(step)


def test_a_saved_error(memleak):
    error = KeyError()

    def fast_path(x):
        raise error  # culprit: a_saved_error

    def step():
        try:
            fast_path(torch.ones(5000))
        except KeyError:
            return

    memleak(step)


def test_a_context_variable(memleak):
    current = contextvars.ContextVar("current", default=None)
    memleak(lambda: current.set([current.get(), bytes(20_000)]))  # culprit: a_context_variable


def test_a_cycle(memleak):
    batches = itertools.cycle(bytes(20_000) for _ in itertools.count())
    memleak(lambda: next(batches))  # culprit: a_cycle


def test_another_thread(memleak):
    requests, audit = queue.Queue(), []

    def handle():
        audit.append(bytes(20_000))  # culprit: another_thread

    def serve():
        for request in iter(requests.get, None):
            request()
            requests.task_done()

    threading.Thread(target=serve, daemon=True).start()
    memleak(lambda: (requests.put(handle), requests.join()))


def test_a_producer(memleak):
    asked, made = threading.Semaphore(0), threading.Semaphore(0)

    def decode(_):
        made.release()
        return bytes(20_000)

    pool, ended = ThreadPool(1), threading.Event()
    indices = iter(lambda: asked.acquire() and not ended.is_set(), False)
    results = pool.imap(decode, indices)  # culprit: a_producer
    try:
        for _ in memleak.steps():
            asked.release(2)
            made.acquire(), made.acquire()
            time.sleep(0.001)
    finally:
        ended.set()
        asked.release()
        assert next(results)


def test_tasks(memleak):
    async def log(batch):
        await asyncio.sleep(0)

    async def main():
        async for _ in memleak.steps():
            asyncio.ensure_future(log(bytes(20_000)))  # noqa: RUF006  # culprit: tasks

    asyncio.run(main())


def test_a_loop_that_ends(memleak):
    def train():
        outputs = []
        for _ in range(300):
            outputs.append(torch.ones(5000))  # culprit: a_loop_that_ends
            memleak.tick()

    with memleak.watch():
        train()


def test_a_server(memleak):
    code = "kept = []\nwhile input(): print(kept.append(b'x' * (50_000 + len(kept))), flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        memleak(lambda: (print(1, file=server.stdin, flush=True), server.stdout.readline()))


@pytest.mark.memleak(max_steps=10_000, max_seconds=1)
def test_slow_steps(memleak):
    history = []

    def step():
        time.sleep(0.01)
        history.append(bytes(10_000))  # culprit: slow_steps

    memleak(step)
