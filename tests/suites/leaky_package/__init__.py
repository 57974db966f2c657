"""A library that the tests install as `leaky-things`."""

import functools
import threading

from .native import *  # noqa: F403


class Tokenizer:
    def __init__(self):
        self.table = bytes(20_000)

    @functools.lru_cache(maxsize=65_536)  # noqa: B019
    def __call__(self, text):
        return text.split()


def score(text):
    return len(Tokenizer()(text))


def batches():
    while True:
        yield bytes(20_000)


class Writer:
    def __init__(self, in_a_thread=False):
        self.values, self._closed = [], threading.Event()
        if in_a_thread:
            threading.Thread(target=self._closed.wait, daemon=True).start()

    def add(self, value):
        self.values.append(bytes(20_000))

    def close(self):
        self._closed.set()
