"""Give a rank its process group and its link to the others, under our launcher or torchrun."""

import collections
import datetime
from typing import Any

import torch
import torch.distributed as dist

from ..compat import pytest_private
from ..distributed.devices import choose_backend
from ..distributed.link import Link
from ..distributed.peers import Peers, Seat
from ..settings import Settings
from ..support import text
from ..support.errors import MemleakError
from ..support.unpatched import os
from . import options


class Groups:
    """Lives as long as the process. Under torchrun one group serves many tests in a row."""

    def __init__(self, rank: Any) -> None:
        self._rank = rank
        self._root: Any = None
        self._store: Any = None
        self._attempts: collections.Counter[str] = collections.Counter()
        self._ours: Any = None  # the default group, if we made it
        self.torchrun = not rank and options.under_torchrun()

    def link(self, nodeid: str, settings: Settings) -> Link:
        seat = self._seat(settings)
        if seat is None:
            return Link()
        if not dist.is_available():
            raise MemleakError("ranks needs torch.distributed, which this build of torch lacks")
        if settings.ranks not in (None, seat.world_size):
            reason = f"needs {settings.ranks} ranks, and torchrun gave {seat.world_size}"
            raise pytest_private.skip_at_the_test(reason)
        # A new prefix each time: gloo would find the last test's addresses under an old one.
        self._attempts[nodeid] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"memleak/{restart}/{nodeid}/{self._attempts[nodeid]}"
        self._store = dist.PrefixStore(prefix, self._root_store(seat, settings))
        try:
            return Peers(seat, self._store, settings.timeout)
        except RuntimeError as error:
            if seat.local_size == seat.world_size or "GLOO_SOCKET_IFNAME" in os.environ:
                raise
            raise MemleakError(
                f"the ranks could not connect over gloo ({text.exception(error)}). It uses the "
                "address of this machine's name, which may be loopback: set GLOO_SOCKET_IFNAME to "
                "the interface that joins the nodes, with NCCL too"
            ) from error

    def join(self, link: Link, settings: Settings, device: torch.device) -> None:
        """See that there is a default group. One that the user made is used as it is."""
        backend = choose_backend(settings, device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if self._holds_ours() and dist.get_backend() != backend:
            self.leave()
        if not dist.is_initialized():
            dist.init_process_group(
                backend,
                store=dist.PrefixStore("group", self._store),
                rank=link.rank,
                world_size=link.world_size,
                # Our launcher ends a hang sooner, and shows every rank's stack.
                timeout=_seconds(settings.timeout * (3 if self.torchrun else 6) + 60),
            )
            self._ours = dist.group.WORLD
        if dist.get_world_size() != link.world_size:
            raise MemleakError(
                f"ranks={link.world_size}, but the process group that already exists has "
                f"{dist.get_world_size()}"
            )

    def leave(self, broken: bool = False) -> None:
        if self._holds_ours() or (broken and dist.is_initialized()):
            dist.destroy_process_group()
        self._ours = None

    def _holds_ours(self) -> bool:
        return self._ours is not None and dist.is_initialized() and dist.group.WORLD is self._ours

    def _seat(self, settings: Settings) -> Seat | None:
        if not (self.torchrun or settings.ranks):
            return None
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return Seat(rank, size, local_rank, local_size, supervised=not self.torchrun)

    def _root_store(self, seat: Seat, settings: Settings) -> Any:
        if self._root is None and self._rank:
            self._root = dist.FileStore(str(self._rank.folder.store_file), -1)
            self._root.set_timeout(_seconds(10**6))
        elif self._root is None:
            meeting = dist.rendezvous("env://", timeout=_seconds(3 * settings.timeout))
            self._root = next(meeting)[0]
        return self._root


def _seconds(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(seconds, 10**6))
