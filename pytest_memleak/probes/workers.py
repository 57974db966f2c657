"""Hooks DataLoader workers, to read their allocators from within.

From outside only a worker's resident memory shows, and a leak can hide from that in free heap
inherited from the parent. The hook is put in place before they start and lies dormant until the
parent asks, through a page of memory that both share.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import mmap
import multiprocessing
import struct
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..compat.torch_private import (
    loaded,
    loader_parts,
    never_compile,
    patched_loader,
    without_compiler,
)
from ..support.debug import suppressed
from ..support.unpatched import io, os, temporary_folder
from . import collector, heap
from .objects import python_objects

# The page holds a header, a slot for each worker, the answer of a diagnosis, and a token.
# The header has a count of the requests and of the glances, and the `Request` for a diagnosis.
_HEADER = struct.Struct("qqddd")
# A slot has a worker's pid, its id, the pid of the rank that started it, and the live bytes that it
# has gained since its first fetch: at the last request, and at the last request or glance.
_SLOT = struct.Struct("qqqqq")
_SLOTS = 4096  # a pid picks its slot, so there are enough for two workers seldom to share one
_MAIL_AT = _HEADER.size + _SLOTS * _SLOT.size
_MAIL_BYTES = 65536
_TOKEN_AT = _MAIL_AT + _MAIL_BYTES
_TOKEN_BYTES = 16


class Request(NamedTuple):
    """Asks the workers to diagnose their growth."""

    rate: float = 0.0  # bytes a fetch; without one, only a reading is asked for
    seconds: float = 0.0
    fetches: float = math.inf  # in a worker's life


# Diagnoses a worker's dataset from within. The iterator is advanced once at each fetch.
Diagnose = Callable[[Any, Request, "SharedPage"], Iterator[None]]


class SharedPage:
    """The memory through which a process asks its workers, and they answer.

    The parent calls `request`, and later `reading` or `mail`. A worker calls `before_fetch`, which
    answers the newest request, and its diagnosis calls `post`.
    """

    current: SharedPage | None = None

    def __init__(self, diagnose: Diagnose, descriptor: int, may_collect: bool) -> None:
        self.may_collect = may_collect  # the workers' garbage
        self._memory = mmap.mmap(descriptor, _TOKEN_AT)
        self._diagnose = diagnose
        # The rest is each worker's own copy.
        self._baseline: int | None = None  # live bytes at its first fetch
        self._answered = -1  # the count of the last request that it answered
        self._glanced = -1  # likewise for glances
        self._gain_at_the_request = 0
        self._expected = 0.0  # live bytes during a diagnosis, had the growth merely gone on
        self._diagnosis: Iterator[None] | None = None

    def request(self, diagnosis: Request | None = None) -> None:
        """Asks for a reading at each worker's next fetch. A diagnosis lasts until it is reset."""
        counter, glances, *asked = _HEADER.unpack_from(self._memory)
        if diagnosis and diagnosis.rate:
            self._memory[_MAIL_AT:_TOKEN_AT] = bytes(_MAIL_BYTES)
        _HEADER.pack_into(self._memory, 0, counter + 1, glances, *(diagnosis or asked))

    def reading(self, pid: int) -> tuple[int, int] | None:
        """Returns a worker's id and the live bytes that it has gained, if it has answered."""
        owner, number, _, grown, _ = _SLOT.unpack_from(self._memory, self._slot(pid))
        return (number, grown) if owner == pid else None

    def glance(self) -> dict[int, int]:
        """Returns the latest gain of each of this process's workers by its pid, and asks again.

        That leaves the `reading` as it is. If samples followed a validation's workers within its
        run, they would see a cache fill in two jumps, which is how a leak looks.
        """
        counter, glances, *asked = _HEADER.unpack_from(self._memory)
        _HEADER.pack_into(self._memory, 0, counter, glances + 1, *asked)
        me = os.getpid()  # Forked ranks share the page.
        return {pid: grown for pid, _, rank, _, grown in self._used_slots() if rank == me}

    def workers(self) -> int:
        """Returns how many a loader has, going by the highest id that has answered."""
        return max((number + 1 for _, number, *_ in self._used_slots()), default=0)

    def post(self, message: bytes) -> None:
        """Leaves a diagnosis's answer for the parent, unless another worker was first."""
        if not self.mail() and len(message) < _MAIL_BYTES:
            self._memory[_MAIL_AT + 1 : _MAIL_AT + len(message)] = message[1:]
            self._memory[_MAIL_AT] = message[0]  # last, so that a reader never sees half

    def mail(self) -> bytes:
        return self._memory[_MAIL_AT : self._memory.find(b"\0", _MAIL_AT)]

    def before_fetch(self, dataset: Any) -> None:
        info = loaded().utils.data.get_worker_info()
        if info is None:
            return
        counter, glances, *fields = _HEADER.unpack_from(self._memory)
        if self._baseline is None:
            if self.may_collect:
                collector.freeze()  # or each collection would copy the parent's objects
            self._baseline = self._live()
        request = Request(*fields)
        if request.rate:
            self._advance_diagnosis(dataset, request)
        elif self._diagnosis:  # it is over, and what it has left behind is not the job's
            self._diagnosis = None
            self._baseline += max(self._live() - int(self._expected), 0)
        is_requested = counter != self._answered
        if is_requested or glances != self._glanced:
            live = self._live() if is_requested else heap.live_bytes()  # A glance collects nothing.
            gain = (min(live, int(self._expected)) if self._diagnosis else live) - self._baseline
            if is_requested:
                self._gain_at_the_request = gain
            self._answered, self._glanced = counter, glances
            pid, rank = os.getpid(), multiprocessing.parent_process()
            slot = pid, info.id, rank.pid if rank else 0, self._gain_at_the_request, gain
            _SLOT.pack_into(self._memory, self._slot(pid), *slot)

    def _advance_diagnosis(self, dataset: Any, request: Request) -> None:
        if not self._diagnosis:
            self._diagnosis = self._diagnose(dataset, request, self)
            self._expected = self._live()
        self._expected += request.rate
        next(self._diagnosis, None)

    def _live(self) -> int:
        if self.may_collect and gc.isenabled() and not self._diagnosis:
            collector.collect()
        return heap.live_bytes()

    def _used_slots(self) -> list[list[int]]:
        fields = np.frombuffer(memoryview(self._memory)[_HEADER.size : _MAIL_AT], np.int64)
        slots = fields.reshape(_SLOTS, -1)
        return list(slots[slots[:, 0] > 0].tolist())

    @staticmethod
    def _slot(pid: int) -> int:
        return _HEADER.size + pid % _SLOTS * _SLOT.size


@contextlib.contextmanager
def hooked(diagnose: Diagnose, may_collect: bool = True) -> Iterator[None]:
    """Hooks the workers that start inside this block. Spawned ones are hooked on Linux only.

    It does nothing unless torch is loaded.
    """
    can_hook = loaded() and hasattr(os, "fork") and heap.sees_tensors(heap.find_heap())
    if SharedPage.current or not can_hook:
        yield
        return
    token = os.urandom(_TOKEN_BYTES)
    # It has no name, so nothing is ever left behind.
    with tempfile.TemporaryFile(dir=temporary_folder()) as file:
        os.pwrite(file.fileno(), token, _TOKEN_AT)
        main = _WorkerMain(diagnose, f"/proc/{os.getpid()}/fd/{file.fileno()}", token, may_collect)
        with (
            patched_loader("worker", main.replacing),
            _fetch_hooked(SharedPage(diagnose, file.fileno(), may_collect)),
        ):
            yield


class _WorkerMain:
    """A worker's main function. Pickled, it takes the hook to a worker that is not forked."""

    _original: Any = None  # on the class, so that it is not pickled
    _own_token = b""  # of the page that this process made, or was forked with

    def __init__(self, diagnose: Diagnose, path: str, token: bytes, may_collect: bool) -> None:
        self._diagnose, self._may_collect = diagnose, may_collect
        self._path, self._token = path, token

    def replacing(self, original: Any) -> _WorkerMain:
        _WorkerMain._original, _WorkerMain._own_token = original, self._token
        return self

    def __call__(self, *arguments: object, **keywords: object) -> None:
        """Passes torch's arguments on to torch's own main function."""
        is_hooked = _WorkerMain._own_token == self._token
        page = None if is_hooked else self._open_page()
        with _fetch_hooked(page) if page else contextlib.nullcontext():
            [(owner, name)] = loader_parts()["worker"]
            (_WorkerMain._original or getattr(owner, name))(*arguments, **keywords)

    def _open_page(self) -> SharedPage | None:
        with suppressed(OSError), io.open(self._path, "r+b") as file:
            # By now the descriptor's number may stand for another file.
            if os.pread(file.fileno(), len(self._token), _TOKEN_AT) == self._token:
                return SharedPage(self._diagnose, file.fileno(), self._may_collect)
        return None


@contextlib.contextmanager
def _fetch_hooked(page: SharedPage) -> Iterator[None]:
    before_fetch = without_compiler(page.before_fetch)

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def hooked_fetch(self: Any, index: Any) -> Any:
            __tracebackhide__ = True
            before_fetch(self.dataset)
            return original(self, index)

        never_compile(hooked_fetch)
        return hooked_fetch

    python_objects()  # made now, so that a worker does not count it as growth
    SharedPage.current = page
    try:
        with patched_loader("fetch", wrap):
            yield
    finally:
        SharedPage.current = None
