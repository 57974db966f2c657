"""Prepares what a command runs in: simulated GPUs, and a disk that forgets what is written."""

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


class Surroundings(NamedTuple):
    """What a command is started with. A plain one has only its environment."""

    environment: Mapping[str, str] | None
    simulation: Simulation | None = None
    writes: ThrowawayWrites | None = None

    @classmethod
    @contextlib.contextmanager
    def without_consequences(
        cls, gpus: str | None, env: Mapping[str, str] | None, job_folder: str, keeps_writes: bool
    ) -> Iterator[Surroundings]:
        """Prepares a job whose results are not meant to be kept: a simulated one, or a trial."""
        from ..simulate.session import TRACKERS_OFF, Simulation

        with tempfile.TemporaryDirectory(
            prefix="memleak-", dir=temporary_folder(), ignore_cleanup_errors=True
        ) as name:
            environment = {**(os.environ if env is None else env), **TRACKERS_OFF}
            ours = [Path(job_folder), *map(Path, filter(None, [os.environ.get(debug.VARIABLE)]))]
            simulation = writes = None
            if gpus:
                simulation = Simulation(Path(name, "gpu").absolute(), gpus)
                environment = simulation.environment(environment)
                ours += [simulation.folder, simulation.cache]
            if not keeps_writes:
                from ..simulate.writes import ThrowawayWrites, download_caches

                writes = ThrowawayWrites(Path(name, "writes"), ours, download_caches(environment))
            yield cls(environment, simulation, writes)
