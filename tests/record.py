"""`python tests/record.py` records real steps into tests/data/recordings, which tests then judge.

Each is made in a process of its own. The old files remain valid: record again only to add one.
"""

import collections
import math
import mmap
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from suites.support import libc, spent_blocks, train_step

from pytest_memleak.command.journal import Journal, RankState
from pytest_memleak.measurement.inputs import Context, Policy, Workload
from pytest_memleak.measurement.measurement import Measurement
from pytest_memleak.recording import Loop
from pytest_memleak.settings import Settings

FOLDER = Path(__file__).parent / "data/recordings"
kept, ring, blocks = [], collections.deque(maxlen=700), spent_blocks()


def keep(size, when=True):
    return when and kept.append(torch.ones(size, dtype=torch.uint8))


def map_in(when):
    if when:
        kept.append(mmap.mmap(-1, 81_920, mmap.MAP_PRIVATE))
        kept[-1].write(bytes(81_920))


# Beside a train step: the number of steps, and what else the step with an index does.
CASES = {
    "clean": (256, lambda i: None),
    "varying": (256, lambda i: (kept.clear(), keep(100_000 + i * 7919 % 50_000))),
    "just_under": (1000, lambda i: libc.malloc(3992)),
    "just_over": (1000, lambda i: libc.malloc(5992)),
    "stairs": (400, lambda i: keep(1_000_000, i % 130 == 129)),
    "teeth": (1000, lambda i: kept.clear() if i % 300 == 299 else keep(40_000)),
    "one_jump": (400, lambda i: keep(30_000_000, i == 350)),
    "levels_off": (1000, lambda i: ring.append(torch.ones(10_000))),
    "first_stair": (256, lambda i: keep(3_000_000, i == 250)),
    "takes_off": (256, lambda i: map_in(i > 222)),
    "fragmentation": (1000, lambda i: libc.realloc(next(blocks), 16)),
}


def write(journal, state):
    for step, *values in state.recording.table.T:
        read = zip(state.recording.specs, values, strict=True)
        journal.add(int(step), {spec: int(value) for spec, value in read if not math.isnan(value)})
    journal.save(state)


def record(name):
    steps, extra = CASES[name]
    settings, step = Settings(steps=steps, diagnose_seconds=0), train_step()
    policy = Policy.for_a_test(Loop.OURS, settings)
    measurement = Measurement(settings, policy, Context(name, fresh=True), Workload())
    measurement.start()
    for index in range(steps):
        step()
        extra(index)
        measurement.tick()
    recording = measurement.recording()
    recording = replace(recording, totals=replace(recording.totals, host=""))
    write(Journal(FOLDER, name), RankState(recording))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        record(name)
    for name in () if sys.argv[1:] else CASES:
        if not (FOLDER / f"{name}.state").exists():
            subprocess.run([sys.executable, __file__, name], check=True)
