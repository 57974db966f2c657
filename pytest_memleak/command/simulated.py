"""Prepares the simulated GPUs of a command, and keeps what it writes off the disk."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..support import debug
from ..support.unpatched import os, temporary_folder

if TYPE_CHECKING:
    from ..simulate.session import Simulation
    from ..simulate.writes import ThrowawayWrites


class SimulatedJob(NamedTuple):
    """What a command is started with."""

    simulation: Simulation
    environment: dict[str, str]
    writes: ThrowawayWrites | None

    @classmethod
    @contextlib.contextmanager
    def prepared(
        cls, choice: str, env: Mapping[str, str] | None, job_folder: str, keeps_writes: bool
    ) -> Iterator[SimulatedJob]:
        from ..simulate.session import Simulation

        with tempfile.TemporaryDirectory(
            prefix="memleak-", dir=temporary_folder(), ignore_cleanup_errors=True
        ) as name:
            simulation = Simulation(Path(name, "gpu").absolute(), choice)
            environment = simulation.environment(os.environ if env is None else env)
            writes = None
            if not keeps_writes:
                from ..simulate.writes import ThrowawayWrites, download_caches

                ours = [Path(job_folder), simulation.folder, simulation.cache]
                ours += map(Path, filter(None, [os.environ.get(debug.VARIABLE)]))
                writes = ThrowawayWrites(Path(name, "writes"), ours, download_caches(environment))
            yield cls(simulation, environment, writes)
