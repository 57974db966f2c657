"""Steps whose growth comes seldom, starts late, or has a limit."""

import bisect
import collections
import ctypes
import functools
import itertools
import queue
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.memleak(max_steps=3000)


class Job:
    """Each method is a step whose event comes every 400 steps, or begins at the 400th."""

    def __init__(self, leaks):
        self.leaks, self.kept, self.count, self.left, self.due = leaks, [], 0, 400, 400
        self.loader = torch.utils.data.DataLoader(range(800), batch_size=2)
        self.batches, self.phases = iter(self.loader), self.two_phases()
        self.lengths = random.Random(0)

    def event(self, size=8_000_000):
        self.kept[len(self.kept) * self.leaks :] = [bytes(size)]  # culprit: event

    def modulo(self):
        self.count += 1
        if self.count % 400 == 0:
            self.event()

    def countdown(self):
        self.left -= 1
        if not self.left:
            self.left = 400
            self.event()

    def deadline(self):
        self.count += 1
        if self.count >= self.due:
            self.due += 400
            self.event()

    def crosses(self, every):
        return self.count // every > (self.count - 1) // every

    def triggers(self):
        self.count += 1
        for every, action in ((10, int), (400, self.event)):
            if self.crosses(every):
                action()

    def epochs(self):
        if next(self.batches, None) is None:
            self.batches = iter(self.loader)
            next(self.batches)
            self.event()

    def comprehension(self):
        self.count += 1
        table = {10: int, 400: self.event}
        return [action() for every, action in table.items() if self.count % every == 0]

    def any_of(self):
        self.count += 1
        if any(self.count % every == 0 for every in (400, 800)):
            self.event()

    def stages(self):
        self.count += 1
        (int, lambda: self.event(20_000))[bisect.bisect([400], self.count)]()

    def ramp(self):
        self.count += 1
        weight = min(1, max(0, (self.count - 400) / 1000))
        if weight > 0:
            self.event(20_000)

    def in_a_range(self):
        self.count += 1
        if self.count in range(400, 10**6, 400):
            self.event()

    def tokens(self):
        self.count += self.lengths.randint(80, 120)
        if self.count >= 40_000:
            self.count = 0
            self.event()

    def late(self):
        self.count += 1
        if self.count > 400:
            self.event(20_000)

    def two_phases(self):
        for _ in range(400):
            yield self.event(0) if self.count else None
        while True:
            yield self.event(20_000)

    def generator(self):
        next(self.phases)


SPELLINGS = ["modulo", "countdown", "deadline", "triggers", "epochs", "late", "generator"]
SPELLINGS += ["comprehension", "in_a_range", "tokens", "any_of", "stages", "ramp"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_leaks(memleak, spelling):
    memleak(getattr(Job(True), spelling))


@pytest.mark.parametrize("spelling", ["modulo", "late"])
def test_clean(memleak, spelling):
    memleak(getattr(Job(False), spelling))


@pytest.mark.memleak(look_ahead=False)
def test_not_looking(memleak):
    memleak(Job(True).modulo)


def test_own_loop(memleak):
    job = Job(True)
    for step in memleak.steps():
        if (step + 1) % 400 == 0:
            job.event()


@pytest.mark.memleak(ranks=2)
def test_on_one_rank(memleak):
    job = Job(True)
    for _ in memleak.steps():
        torch.distributed.barrier()
        if memleak.rank:
            job.modulo()


@pytest.mark.parametrize(
    "gate", ["warns", pytest.param("fails", marks=pytest.mark.memleak(fail_on="all"))]
)
def test_out_of_reach(memleak, gate):
    for step in memleak.steps():
        if step % 50_000 == 49_999:  # culprit: reach
            print(step)


def test_leaves_the_state_alone(memleak):
    class Counter:
        reads = 0

        @property
        def value(self):
            self.reads += 1
            return self.reads

    counter, twin = Counter(), random.Random(0)
    random.seed(0)
    for step in memleak.steps():
        if random.random() < 2 and counter.value % 300 == 0:
            time.sleep(0)
        assert counter.reads == step + 1
        twin.random()
    assert random.getstate() == twin.getstate()


def test_a_look_ends_once_nothing_can_come_of_it(memleak):
    tracers, theirs, training = collections.Counter(), sys.gettrace(), True

    def step():
        tracers[sys.gettrace() is theirs] += 1
        return training and 1

    memleak(step)
    assert tracers[False] == 2  # which show that no number moves


def test_without_source(memleak):
    scope = {}
    exec("def step():\n    return 1", scope)
    memleak(scope["step"])


def test_a_rare_event_keeps_its_last_three(memleak):
    job = Job(True)
    for _ in memleak.steps():
        job.modulo()
        del job.kept[:-3]


def test_a_late_cache(memleak):
    cache = {}
    for step in memleak.steps():
        if step >= 500:
            cache[step % 600] = bytes(10_000)


runs_on = pytest.mark.memleak(max_steps=None)


@pytest.mark.parametrize("places", [pytest.param(15_000, marks=runs_on), 20_000, 90_000, 500_000])
def test_a_list_filled_by_index(memleak, places):
    ring = [None] * places
    for step in memleak.steps():
        ring[step % len(ring)] = bytes(20_000)  # culprit: ring


def test_an_array_of_objects(memleak):
    table, places = np.zeros(90_000, object), itertools.count()

    def step():
        table[next(places)] = (bytes(20_000), 1.0)  # culprit: table

    memleak(step)


@runs_on
def test_a_ring_whose_items_are_archived(memleak):
    ring, archive = [None] * 15_000, []
    for step in memleak.steps():
        if ring[step % 15_000]:
            archive.append(ring[step % 15_000])
        ring[step % 15_000] = bytes(10_000)


def test_inside_the_items_of_a_long_list(memleak):
    groups = [[] for _ in range(5000)]
    for step in memleak.steps():
        groups[step % 5000].append(torch.ones(5000))  # culprit: groups


@runs_on
def test_a_full_buffer_fragments_for_a_while(memleak):
    buffer = collections.deque(maxlen=8000)
    memleak(lambda: buffer.append(torch.ones(5000)))


@runs_on
def test_the_last_ten_of_a_rare_event(memleak):
    kept = []
    for step in memleak.steps():
        if step % 1000 == 999:
            kept.append(bytes(10_000_000))
            if len(kept) > 10:
                kept.pop(0)


def test_each_epoch_is_joined_and_kept(memleak):
    epochs, epoch = [], []
    for step in memleak.steps():
        epoch.append(torch.ones(2500))
        if step % 800 == 799:
            epochs.append(torch.cat(epoch))  # culprit: joined
            epoch = []


def test_deque(memleak):
    buffer = collections.deque(maxlen=50_000)
    memleak(lambda: buffer.append(bytes(10_000)))


def test_lru_cache(memleak):
    cached, keys = functools.lru_cache(30_000)(lambda key: bytes(10_000)), itertools.count()
    memleak(lambda: cached(next(keys)))


@pytest.mark.parametrize("evicts", [False, True])
def test_a_limit_in_the_source(memleak, evicts):
    items = []

    def step():
        items.append(bytearray(10_000))
        if len(items) > 20_000 and evicts:
            items.pop(0)

    memleak(step)


def test_a_limit_beside_an_idle_thread(memleak):
    """Such as a plugin's."""
    ended = threading.Event()
    threading.Thread(target=ended.wait).start()
    time.sleep(0.1)
    try:
        test_a_limit_in_the_source(memleak, evicts=True)
    finally:
        ended.set()


class Cyclic:
    def __init__(self):
        self.itself, self.data = self, bytearray(10_000)


@pytest.mark.parametrize(
    "how", ["copied", pytest.param("reached", marks=pytest.mark.memleak(max_steps=None))]
)
def test_a_limit_on_cycles(memleak, how):
    items = []

    def step():
        items.append(Cyclic())
        if len(items) > 20_000:
            items.pop(0)

    memleak(step)


@pytest.mark.memleak(max_steps=600)
def test_cycles_from_before_the_run(memleak):
    buffer = collections.deque((Cyclic() for _ in range(5000)), maxlen=5000)
    memleak(lambda: buffer.append(Cyclic()))


@pytest.mark.memleak(max_steps=None, max_seconds=2)
def test_the_clock_stops_it_short_of_a_limit(memleak):
    items, naps = [], itertools.chain([0] * 11_000, itertools.repeat(0.001))

    def step():
        items.append(bytearray(10_000))
        if len(items) > 20_000:
            items.pop(0)
        if nap := next(naps):
            time.sleep(nap)

    memleak(step)


def test_a_queue(memleak):
    waiting = queue.Queue(20_000)

    def step():
        if waiting.full():
            waiting.get()
        waiting.put(bytearray(10_000))

    memleak(step)


def test_a_ring_out_of_reach(memleak):
    slots, count = {}, itertools.count()

    def step():
        slots[next(count) % 20_000] = bytearray(10_000)

    memleak(step)


@pytest.mark.parametrize("most", [500, 20_000])
def test_ever_larger_items(memleak, most):
    buffer = collections.deque(maxlen=most)
    for step in memleak.steps():
        buffer.append(bytes(10_000 + (20 if most < 1000 else 2) * step))


@pytest.mark.memleak(allow="vendor*")
@pytest.mark.parametrize("own", [0, 8000])
def test_allow_ever_larger_items(memleak, own):
    vendor_cache, malloc = [], ctypes.CDLL(None).malloc
    for step in memleak.steps():
        vendor_cache.append(bytes(10_000 + 50 * step))
        malloc(own)


@pytest.mark.memleak(allow="vendor*")
def test_rare_beside_the_allowed(memleak):
    vendor_cache, job = [], Job(True)
    for step in memleak.steps():
        tensor = torch.ones(5000)
        vendor_cache.append(tensor)
        if step % 100 == 99:
            job.event(2_000_000)


@pytest.mark.memleak(allow="vendor*")
def test_two_holders(memleak):
    vendor_cache, first, second = [], [], []
    for _ in memleak.steps():
        vendor_cache.append(bytes(500))
        first.append(bytes(20_000))
        second.append(bytes(10_000))


def test_a_limit_out_of_reach(memleak):
    items = []
    for _ in memleak.steps():
        items.append(bytes(10_000))
        if len(items) > 20_000:
            items.pop(0)


def test_an_event_is_no_limit(memleak):
    items, rate = [], 1.0
    for step in memleak.steps():
        items.append(bytes(10_000))
        if step > 20_000:
            rate /= 2


def test_too_large(memleak):
    buffer = collections.deque(maxlen=500_000)
    memleak(lambda: buffer.append(bytes(10_000)))


def test_evicted_and_still_kept(memleak):
    buffer, archive = collections.deque(maxlen=50_000), []
    for _ in memleak.steps():
        buffer.append(bytes(10_000))
        archive.append(buffer[-1])


def test_under_a_buffer(memleak):
    buffer, debug = collections.deque(maxlen=20_000), []
    for _ in memleak.steps():
        buffer.append(bytes(30_000))
        debug.append(bytes(8000))


@pytest.mark.memleak(allow=["vendor*", "gone"])
@pytest.mark.parametrize("own", [0, 8000])
def test_allow(memleak, own):
    vendor_cache, mine = [], []
    for _ in memleak.steps():
        vendor_cache.append(bytes(30_000))
        mine.append(bytes(own))


@pytest.mark.memleak(max_steps=600)
@settings(max_examples=5, database=None, deadline=None)
@given(st.lists(st.integers()))
def test_hypothesis(numbers):
    assert sum(sorted(numbers)) == sum(numbers)


@pytest.mark.memleak(fail_on="marker-unused")
class TestUnused:
    def test_under_an_unused_marker(self):
        assert Job(False).kept == []
