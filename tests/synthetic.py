"""Run the real meter, and so the real `decide`, on memory that follows a formula."""

from dataclasses import replace

import numpy as np

from pytest_memleak import signals as s
from pytest_memleak.meter.meter import Meter
from pytest_memleak.recording import Ending, Recording, Setup
from pytest_memleak.settings import Settings
from pytest_memleak.verdict.decide import decide
from pytest_memleak.verdict.plan import Plan

BUDGET = 5000  # bytes a step
QUIET = {s.HEAP: 3e8, s.OBJECTS: 1e7, s.RESIDENT: 2e8, s.ADDRESS: 9e8, s.DESCRIPTORS: 9}


class Formula:
    """In the place of a rank's probes."""

    def __init__(self, values):
        self.values, self.step, self.whole_at = values, 0, 0

    def read(self, step, whole=False):
        self.whole_at = step if whole else self.whole_at
        return QUIET | {
            spec: QUIET.get(spec, 0) + y[self.whole_at if spec in s.SPARED else step]
            for spec, y in self.values.items()
        }

    spared = True  # whenever it is asked to

    def glance(self):
        sample = self.read(self.step)
        return sample[s.ADDRESS], sample[s.RESIDENT]

    def descriptors(self):
        return self.read(self.step)[s.DESCRIPTORS]

    def last_glance(self):
        return *self.glance(), self.descriptors()

    def room(self, spec, value):
        return 1e15

    def prepare(self, _):
        pass

    def collect(self, freeze):
        pass


def run(memory, specs=(s.HEAP,), setup=None, may_skip=True, peer_until=0, **keywords):
    """The decision on `memory(steps)`, which each of `specs` follows, beside a peer."""
    settings, setup = Settings(**keywords), setup or Setup()
    y = memory(np.arange(Plan.of(settings, setup).most + 1.0))
    probes = Formula(dict.fromkeys(specs, y))

    def vote(ballot):
        return ballot._replace(more=ballot.more or probes.step < peer_until)

    meter = Meter(settings, setup, probes, vote, may_skip=may_skip)
    meter.start()
    for probes.step in range(1, len(y)):
        if meter.tick():
            break
    return decide(meter.recording(), settings)


def judge(x, y, ending=Ending.NONE, specs=(s.HEAP,), **keywords):
    """The decision on samples that were taken at the steps `x`."""
    rows = {spec: level + 0 * x for spec, level in QUIET.items()}
    rows |= {spec: QUIET.get(spec, 0) + y for spec in specs}
    recording = Recording(Setup(), tuple(rows), np.array([x, *rows.values()]), int(x[-1]))
    return decide(replace(recording, ending=ending), Settings(**keywords))


def schedule(**keywords):
    plan, steps = Plan.of(Settings(**keywords), Setup()), [0]
    while steps[-1] < plan.most:
        steps.append(plan.sample_after(steps[-1]))
    return np.array(steps, dtype=float)
