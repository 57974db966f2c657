"""Jobs without torch, whose memory grows in different ways: `python growing.py NAME`."""

import collections
import os
import subprocess
import sys
import time

kept = []


def step():
    pass


def block(kilobytes):
    return b"x" * int(kilobytes * 1000)


def keeps_nothing():
    for _ in range(1000):
        step()


def runs_for_a_while():
    until = time.monotonic() + 5
    while time.monotonic() < until:
        step()
        time.sleep(0.005)


def a_cache_fills():
    cache = {}
    for index in range(2300):
        step()
        cache.setdefault(index % 2000, block(30))


def the_last_five_are_kept():
    for index in range(4000):
        step()
        if index % 500 == 499:
            kept.append(block(10_000))
            del kept[:-5]


class Cycle:
    def __init__(self, kilobytes, parts):
        self.itself, self.data, self.parts = self, block(kilobytes), [[] for _ in range(parts)]


def garbage_gets_old(steps=3000, kilobytes=20, parts=20):
    kept.extend([] for _ in range(100_000))  # So many old objects make full collections rare.
    recent = collections.deque(maxlen=400)
    for _ in range(steps):
        step()
        recent.append(Cycle(kilobytes, parts))


def large_garbage_gets_old():
    """It makes so few objects that the first full collection would come after gigabytes."""
    garbage_gets_old(2500, 100, 1)


def a_variable_grows_at_each_step():
    for index in range(600):
        step()
        batch = block(50 * index)
    assert batch


def gains_seldom():
    for _ in range(5):
        for _ in range(100):
            step()
            time.sleep(0.006)
        for _ in range(20):
            kept.append(block(500))  # culprit: seldom


def leaks():
    for _ in range(600):
        step()
        time.sleep(0.003)
        kept.append(block(100))


def four_processes_leak():
    for process in [subprocess.Popen([sys.executable, __file__, "leaks"]) for _ in range(4)]:
        process.wait()


def grows_slowly():
    for _ in range(2000):
        step()
        kept.append(block(3))


def leaks_for_long():
    for _ in range(1_000_000):
        step()
        time.sleep(0.003)
        kept.append(block(100))  # culprit: long


def needs_too_much_at_once():
    keeps_nothing()
    time.sleep(0.5)
    kept.extend(time.sleep(0.02) or b"x" * 4_000_000 for _ in range(100))  # culprit: at once


def a_helper_leaks():
    for _ in range(500):
        time.sleep(0.01)
        kept.append(block(200))


def grows_by_the_clock():
    """Gains 10 MB a second."""
    began = time.monotonic()
    while True:
        time.sleep(0.005)
        while len(kept) < 100 * (time.monotonic() - began):
            kept.append(block(100))


def forks_many_trials():
    for _ in range(70):
        if os.fork() == 0:
            keeps_nothing()
            sys.exit()
        os.wait()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
