"""Run the real sampler, and so the real `decide`, on memory that follows a formula."""

from dataclasses import replace

import numpy as np

from pytest_memleak import signals as s
from pytest_memleak.measurement.sampler import Sampler
from pytest_memleak.recording import Ending, Recording, Setup
from pytest_memleak.settings import Settings
from pytest_memleak.verdict.decide import decide
from pytest_memleak.verdict.schedule import Schedule

BUDGET = 5000  # bytes a step
QUIET = {s.HEAP: 3e8, s.OBJECTS: 1e7, s.RESIDENT: 2e8, s.ADDRESS: 9e8, s.DESCRIPTORS: 9}


class Formula:
    """In the place of a rank's probes."""

    def __init__(self, values):
        self.values, self.step = values, 0

    def read(self, step):
        return QUIET | {spec: QUIET.get(spec, 0) + y[step] for spec, y in self.values.items()}

    def quick_sample(self):
        sample = self.read(self.step)
        return sample[s.ADDRESS], sample[s.RESIDENT]

    def room(self, spec, value):
        return 1e15

    def prepare(self, _):
        pass

    def collect(self, freeze):
        pass


def run(memory, specs=(s.HEAP,), setup=None, peer_until=0, **keywords):
    """The decision on `memory(steps)`, which each of `specs` follows, beside a peer."""
    settings, setup = Settings(**keywords), setup or Setup()
    y = memory(np.arange(Schedule.of(settings, setup).max_steps + 1.0))
    probes = Formula(dict.fromkeys(specs, y))

    def vote(ballot):
        return ballot._replace(more=ballot.more or probes.step < peer_until)

    sampler = Sampler(settings, setup, probes, vote)
    sampler.start()
    for probes.step in range(1, len(y)):
        if sampler.tick():
            break
    return decide(sampler.recording(), settings)


def judge(x, y, ending=Ending.NONE, specs=(s.HEAP,), **keywords):
    """The decision on samples that were taken at the steps `x`."""
    return judge_each(x, dict.fromkeys(specs, y), ending, **keywords)


def judge_each(x, gains, ending, **keywords):
    """The same, with its own gain for each signal."""
    rows = {spec: level + 0 * x for spec, level in QUIET.items()}
    rows |= {spec: QUIET.get(spec, 0) + y for spec, y in gains.items()}
    recording = Recording(Setup(), tuple(rows), np.array([x, *rows.values()]), int(x[-1]))
    return decide(replace(recording, ending=ending), Settings(**keywords))


def schedule(**keywords):
    schedule, steps = Schedule.of(Settings(**keywords), Setup()), [0]
    while steps[-1] < schedule.max_steps:
        steps.append(schedule.sample_after(steps[-1]))
    return np.array(steps, dtype=float)
