"""The link between real ranks: votes over gloo, everything else through the store."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..compat.torch_private import abort_nccl, collectives_started
from ..support.debug import suppressed
from ..support.unpatched import json, os, time
from .collectives import gloo_group
from .link import Ballot, Link, PeerLeft

_WATCH_SECONDS = 0.25
# How long a rank that has failed waits for the others, where a launcher will end them anyway.
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Seat:
    """A process's place in a job."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    supervised: bool  # by our launcher, which ends ranks that hang


class Peers(Link):
    """Lives for one attempt at one test. All ranks make the same exchanges in the same order."""

    def __init__(self, seat: Seat, store: Any, timeout: float) -> None:
        self.rank, self.world_size = seat.rank, seat.world_size
        self.local_rank, self.local_size = seat.local_rank, seat.local_size
        self.alone: str | None = None  # why it gave up on the others
        self.on_wait: Callable[[bool], None] = lambda waiting: None
        self._seat = seat
        self._store = store
        # Under a launcher it is the launcher's timeout that ends a hang, with every rank's stack.
        self._timeout = 10**6 if seat.supervised else 3 * timeout
        self._exchanged: list[str] = []
        self._voting = True
        self._last_vote: Any = None
        before = _connections()
        votes = dist.PrefixStore("votes", store)
        self._votes = gloo_group(votes, seat.rank, seat.world_size, self._timeout)
        self._own = _connections().keys() - before.keys()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="memleak-peers", daemon=True)
        self._watcher.start()
        self.pids = tuple(p.pid for p in psutil.Process(os.getppid()).children())

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._stop_voting()
        if not self.alone:
            self._votes = self._last_vote = None

    def vote(self, ballot: Ballot) -> Ballot:
        if not self._voting:
            raise PeerLeft
        flags, work = self._cast(ballot)
        self.on_wait(True)
        try:
            work.wait()
        except RuntimeError:  # a peer died or timed out
            flags[-1] = 1
        finally:
            self.on_wait(False)
        agreed = Ballot(*flags.tolist())
        if agreed.left:
            self._voting = False
            raise PeerLeft
        return agreed

    def fault(self) -> None:
        if self.ticket is None:
            self.ticket = int(self._store.add("faults", 1))

    def has_exchanged(self, name: str) -> bool:
        return name in self._exchanged

    def exchange(self, name: str, payload: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Only rank 0 reads every payload, so the traffic is linear in the number of ranks."""
        if name == "result":
            self._stop_voting()
        self._exchanged.append(name)
        if not self.alone:
            self.on_wait(True)
            try:
                self._store.set(f"{name}/{self.rank}", json.dumps(payload))
                if self.rank == 0:
                    given = [self._await(f"{name}/{rank}") for rank in range(self.world_size)]
                    self._store.set(name, json.dumps(reduce(given)))
                return self._await(name)
            except (TimeoutError, dist.DistError) as error:
                self.alone = f"Rank {self.rank} lost touch with the other ranks: {error}"
            finally:
                self.on_wait(False)
        return reduce([payload if rank == self.rank else None for rank in range(self.world_size)])

    def _cast(self, ballot: Ballot) -> tuple[torch.Tensor, Any]:
        self.votes_cast += 1
        flags = torch.tensor(ballot, dtype=torch.int32, device="cpu")
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        return flags, self._votes.allreduce([flags], options)

    def _stop_voting(self) -> None:
        # This meets the others' next vote, or their own last one. Nobody votes after it.
        if self._voting:
            self._voting = False
            self._last_vote = self._cast(Ballot(left=True))

    def _await(self, key: str) -> Any:
        began = time.monotonic()
        impatient = self.ticket is not None and self._seat.supervised
        announce_at = 0.1 if self.ticket is not None else 1.0
        while not self._store.check([key]):
            waited = time.monotonic() - began
            if waited > (_PATIENCE_SECONDS if impatient else self._timeout):
                raise TimeoutError(f"no word of {key!r} in {waited:.0f} s")
            if waited > announce_at:
                announce_at += 2.0
                self._announce()
            time.sleep(min(0.001 + waited / 10, 0.1))
        return json.loads(self._store.get(key))

    def _announce(self) -> None:
        """Tell ranks that may be waiting for us in a collective that we will not come."""
        addresses = [local for local, _ in _connections().values()]
        notice = [self.rank, len(self._exchanged), _default_sequence(), addresses]
        self._store.set("waiting", json.dumps(notice))

    def _watch(self) -> None:
        suspect = None
        while not self._closed.wait(_WATCH_SECONDS):
            with suppressed(dist.DistError):
                if not self._store.check(["waiting"]):
                    continue
                rank, exchange, sequence, addresses = json.loads(self._store.get("waiting"))
                mine = _default_sequence()
                stuck = rank != self.rank and exchange > len(self._exchanged) and mine > sequence
                if stuck and suspect == mine:
                    self._cut(rank, {tuple(address) for address in addresses})
                suspect = mine if stuck else None

    def _cut(self, rank: int, addresses: set[tuple[str, int]]) -> None:
        """Make the collective that this rank is blocked in raise. gloo has no call for that."""
        self.stranded = (
            f"Rank {rank} stopped while rank {self.rank} went on and waited for it in a "
            "collective. Every rank must take the same number of steps; for uneven data, use "
            "DistributedSampler or DDP's join()."
        )
        if dist.is_initialized():
            abort_nccl(dist.group.WORLD)  # which moves data without sockets
        store_port = int(os.environ.get("MASTER_PORT", 0))
        for descriptor, (local, remote) in _connections().items():
            ours = descriptor in self._own or store_port in (local[1], remote[1])
            if remote in addresses and not ours:
                with suppressed(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
                    end.shutdown(socket.SHUT_RDWR)


def _default_sequence() -> int:
    return collectives_started(dist.group.WORLD) if dist.is_initialized() else 0


def _connections() -> dict[int, tuple[tuple[str, int], tuple[str, int]]]:
    """Both ends of this process's TCP connections, by descriptor."""
    try:
        connections = psutil.Process().net_connections("tcp")
    except Exception:  # psutil reads files, which the test may have mocked; a hang then times out
        return {}
    return {
        c.fd: ((c.laddr[0], c.laddr[1]), (c.raddr[0], c.raddr[1]))
        for c in connections
        if c.laddr and c.raddr and c.fd >= 0
    }
