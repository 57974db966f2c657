"""The link between real ranks. Votes go over gloo, and everything else through torch's store."""

import socket
import threading
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..compat.torch_private import abort_nccl, collectives_started
from ..support.debug import log_suppressed, suppressed
from ..support.unpatched import json, os, time
from .collectives import gloo_group
from .link import Ballot, Link, PeerLeft
from .position import Position

FOREVER_SECONDS = 10**6
# Under torchrun nothing of ours ends a hang, so a rank gives up after this many times `timeout`.
TIMEOUTS_UNDER_TORCHRUN = 3
# A rank that has failed waits this long for the others, if our launcher will end them anyway.
_PATIENCE_SECONDS = 10
# A rank says that it is waiting after this long, or sooner if it has failed, and then repeats that.
_ANNOUNCE_SECONDS, _ANNOUNCE_A_FAULT_SECONDS, _ANNOUNCE_AGAIN_SECONDS = 1.0, 0.1, 2.0
_WATCH_SECONDS = 0.25  # between two looks for such an announcement


class Peers(Link):
    """Lives for one attempt at one test. All ranks make the same exchanges in the same order.

    A rank may leave its loop while another waits for it in one of the user's collectives. The first
    then announces that it is waiting. A thread in the second sees that, and cuts the collective.
    """

    def __init__(self, position: Position, store: Any, timeout: float, supervised: bool) -> None:
        """If it is `supervised`, our launcher ends a hang, and shows every rank's stack."""
        self.rank, self.world_size = position.rank or 0, position.world_size
        self.local_rank, self.local_size = position.local_rank, position.local_size or 1
        self.why_alone: str | None = None  # set once it has given up on the others
        self.on_wait: Callable[[bool], None] = lambda waiting: None
        self._store, self._supervised = store, supervised
        self._timeout = FOREVER_SECONDS if supervised else TIMEOUTS_UNDER_TORCHRUN * timeout
        self._exchanged: list[str] = []
        self._voting = True
        self._last_vote: Any = None
        before = _connections()
        votes = dist.PrefixStore("votes", store)
        self._votes = gloo_group(votes, self.rank, self.world_size, self._timeout)
        self._own_descriptors = _connections().keys() - before.keys()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="memleak-peers", daemon=True)
        self._watcher.start()
        self.pids = tuple(p.pid for p in psutil.Process(os.getppid()).children())

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._stop_voting()
        if not self.why_alone:
            self._votes = self._last_vote = None

    def vote(self, ballot: Ballot) -> Ballot:
        if not self._voting:
            raise PeerLeft
        flags, work = self._cast(ballot)
        self.on_wait(True)
        try:
            work.wait()
        except RuntimeError:  # A peer has died, or has timed out.
            flags[-1] = 1
        finally:
            self.on_wait(False)
        agreed = Ballot(*flags.tolist())
        if agreed.left:
            self._voting = False
            raise PeerLeft
        return agreed

    def fault(self) -> None:
        if self.fault_number is None:
            self.fault_number = int(self._store.add("faults", 1))

    def has_exchanged(self, name: str) -> bool:
        return name in self._exchanged

    def exchange(self, name: str, payload: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Only rank 0 reads every payload, so the traffic is linear in the number of ranks."""
        if name == "result":
            self._stop_voting()
        self._exchanged.append(name)
        if not self.why_alone:
            self.on_wait(True)
            try:
                self._store.set(f"{name}/{self.rank}", json.dumps(payload))
                if self.rank == 0:
                    given = [self._await(f"{name}/{rank}") for rank in range(self.world_size)]
                    self._store.set(name, json.dumps(reduce(given)))
                return self._await(name)
            except (TimeoutError, dist.DistError) as error:
                self.why_alone = f"Rank {self.rank} lost touch with the other ranks: {error}"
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
        has_failed = self.fault_number is not None
        timeout = _PATIENCE_SECONDS if has_failed and self._supervised else self._timeout
        announce_at = _ANNOUNCE_A_FAULT_SECONDS if has_failed else _ANNOUNCE_SECONDS
        while not self._store.check([key]):
            waited = time.monotonic() - began
            if waited > timeout:
                raise TimeoutError(f"no word of {key!r} in {waited:.0f} s")
            if waited > announce_at:
                announce_at += _ANNOUNCE_AGAIN_SECONDS
                self._announce()
            time.sleep(min(0.001 + waited / 10, 0.1))
        return json.loads(self._store.get(key))

    def _announce(self) -> None:
        """Tells ranks that may be waiting for us in a collective that we will not come."""
        addresses = [local for local, _ in _connections().values()]
        notice = [self.rank, len(self._exchanged), _collectives_in_the_default_group(), addresses]
        self._store.set("waiting", json.dumps(notice))

    def _watch(self) -> None:
        """Cuts a collective that is seen twice in a row to wait for a rank that has left."""
        suspect = None
        while not self._closed.wait(_WATCH_SECONDS):
            with suppressed(dist.DistError):
                if not self._store.check(["waiting"]):
                    continue
                rank, exchange, sequence, addresses = json.loads(self._store.get("waiting"))
                mine = _collectives_in_the_default_group()
                stuck = rank != self.rank and exchange > len(self._exchanged) and mine > sequence
                if stuck and suspect == mine:
                    self._cut(rank, {tuple(address) for address in addresses})
                suspect = mine if stuck else None

    def _cut(self, rank: int, addresses: set[tuple[str, int]]) -> None:
        """Makes the collective that this rank is blocked in raise. gloo has no call for that."""
        self.why_cut = (
            f"Rank {rank} stopped while rank {self.rank} went on and waited for it in a "
            "collective. Every rank must take the same number of steps; for uneven data, use "
            "DistributedSampler or DDP's join()."
        )
        if dist.is_initialized():
            abort_nccl(dist.group.WORLD)  # NCCL moves data without sockets.
        store_port = int(os.environ.get("MASTER_PORT", 0))
        for descriptor, (local, remote) in _connections().items():
            ours = descriptor in self._own_descriptors or store_port in (local[1], remote[1])
            if remote in addresses and not ours:
                with suppressed(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
                    end.shutdown(socket.SHUT_RDWR)


def _collectives_in_the_default_group() -> int:
    return collectives_started(dist.group.WORLD) if dist.is_initialized() else 0


def _connections() -> dict[int, tuple[tuple[str, int], tuple[str, int]]]:
    """Returns both ends of this process's TCP connections, by descriptor."""
    try:
        connections = psutil.Process().net_connections("tcp")
    except Exception as error:  # The test may have mocked the files that psutil reads.
        log_suppressed(error)
        return {}
    return {
        c.fd: ((c.laddr[0], c.laddr[1]), (c.raddr[0], c.raddr[1]))
        for c in connections
        if c.laddr and c.raddr and c.fd >= 0
    }
