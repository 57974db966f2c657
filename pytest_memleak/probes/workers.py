"""A hook inside DataLoader workers, which reads their allocators from within.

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
import struct
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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

_SLOTS = 4096
_SLOT = struct.Struct("qqq")  # pid, worker id, live bytes gained since its first fetch
_HEADER = struct.Struct("qddd")  # request counter, and the Request for a diagnosis
_MAIL_AT = _HEADER.size + _SLOTS * _SLOT.size
_MAIL_BYTES = 65536
_TOKEN_AT = _MAIL_AT + _MAIL_BYTES


class Request(NamedTuple):
    rate: float = 0.0  # bytes a fetch; without one, only a reading is asked for
    seconds: float = 0.0
    fetches: float = math.inf  # in a worker's life


# Run inside a worker, one `next` per fetch, on its dataset.
Inquiry = Callable[[Any, Request, "SharedPage"], Iterator[None]]


class SharedPage:
    current: SharedPage | None = None

    def __init__(self, inquiry: Inquiry, descriptor: int, gentle: bool) -> None:
        self.gentle = gentle  # the workers' garbage is left alone
        self._memory = mmap.mmap(descriptor, _TOKEN_AT)
        self._inquiry = inquiry
        # The rest is each worker's own copy.
        self._baseline: int | None = None
        self._answered = -1
        self._expected = 0.0  # live bytes during a diagnosis, had the growth merely gone on
        self._diagnosis: Iterator[None] | None = None

    def request(self, diagnosis: Request | None = None) -> None:
        """Ask for a reading at each worker's next fetch. A diagnosis lasts until it is reset."""
        counter, *asked = _HEADER.unpack_from(self._memory)
        if diagnosis and diagnosis.rate:
            self._memory[_MAIL_AT:_TOKEN_AT] = bytes(_MAIL_BYTES)
        _HEADER.pack_into(self._memory, 0, counter + 1, *(diagnosis or asked))

    def reading(self, pid: int) -> tuple[int, int] | None:
        """A worker's id and the live bytes it has gained, if it is one of ours and has answered."""
        owner, number, grown = _SLOT.unpack_from(self._memory, self._slot(pid))
        return (number, grown) if owner == pid else None

    def workers(self) -> int:
        """How many a loader has, going by the highest id that has answered."""
        slots = _SLOT.iter_unpack(self._memory[_HEADER.size : _MAIL_AT])
        return max((number + 1 for pid, number, _ in slots if pid), default=0)

    def post(self, message: bytes) -> None:
        if not self.mail() and len(message) < _MAIL_BYTES:
            self._memory[_MAIL_AT + 1 : _MAIL_AT + len(message)] = message[1:]
            self._memory[_MAIL_AT] = message[0]  # last, so that a reader never sees half

    def mail(self) -> bytes:
        return self._memory[_MAIL_AT : self._memory.find(b"\0", _MAIL_AT)]

    def before_fetch(self, dataset: Any) -> None:
        info = loaded().utils.data.get_worker_info()
        if info is None:
            return
        counter, *fields = _HEADER.unpack_from(self._memory)
        request = Request(*fields)
        if self._baseline is None:
            if not self.gentle:
                collector.freeze()  # or each collection would copy the parent's objects
            self._baseline = self._live()
        if request.rate:
            if not self._diagnosis:
                self._diagnosis = self._inquiry(dataset, request, self)
                self._expected = self._live()
            self._expected += request.rate
            next(self._diagnosis, None)
        elif self._diagnosis:  # what it has left behind is not the job's
            self._diagnosis = None
            self._baseline += max(self._live() - int(self._expected), 0)
        if counter != self._answered:
            self._answered, pid = counter, os.getpid()
            live = int(min(self._live(), self._expected if self._diagnosis else math.inf))
            _SLOT.pack_into(self._memory, self._slot(pid), pid, info.id, live - self._baseline)

    def _live(self) -> int:
        if gc.isenabled() and not (self.gentle or self._diagnosis):
            collector.collect()
        return heap.live_bytes()

    @staticmethod
    def _slot(pid: int) -> int:
        return _HEADER.size + pid % _SLOTS * _SLOT.size


@contextlib.contextmanager
def hooked(inquiry: Inquiry, may_collect: bool = True) -> Iterator[None]:
    """Workers that start inside this block carry the hook. Spawned ones do on Linux only."""
    found = heap.find_heap()
    if SharedPage.current or not hasattr(os, "fork") or not (found and found.sees_tensors):
        yield
        return
    token, gentle = os.urandom(16), not may_collect
    # It has no name, so nothing is ever left behind.
    with tempfile.TemporaryFile(dir=temporary_folder()) as file:
        os.pwrite(file.fileno(), token, _TOKEN_AT)
        loop = _Loop(inquiry, f"/proc/{os.getpid()}/fd/{file.fileno()}", token, gentle)
        with (
            patched_loader("worker", loop.replacing),
            _fetching(SharedPage(inquiry, file.fileno(), gentle)),
        ):
            yield


class _Loop:
    """A worker's main function. Pickled, it takes the hook to a worker that is not forked."""

    _original: Any = None  # on the class, so that it is not pickled
    _own_token = b""  # of the page that this process made, or was forked with

    def __init__(self, inquiry: Inquiry, path: str, token: bytes, gentle: bool) -> None:
        self._inquiry, self._path, self._token, self._gentle = inquiry, path, token, gentle

    def replacing(self, original: Any) -> _Loop:
        _Loop._original, _Loop._own_token = original, self._token
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        with contextlib.ExitStack() as stack:
            if _Loop._own_token != self._token:
                with suppressed(OSError), io.open(self._path, "r+b") as file:
                    # By now the descriptor's number may stand for another file.
                    if os.pread(file.fileno(), len(self._token), _TOKEN_AT) == self._token:
                        stack.enter_context(
                            _fetching(SharedPage(self._inquiry, file.fileno(), self._gentle))
                        )
            (_Loop._original or getattr(*loader_parts()["worker"][0]))(*arguments, **keywords)


@contextlib.contextmanager
def _fetching(page: SharedPage) -> Iterator[None]:
    before_fetch = without_compiler(page.before_fetch)

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def hooked_fetch(self: Any, index: Any) -> Any:
            __tracebackhide__ = True
            before_fetch(self.dataset)
            return original(self, index)

        never_compile(hooked_fetch)
        return hooked_fetch

    python_objects()
    SharedPage.current = page
    try:
        with patched_loader("fetch", wrap):
            yield
    finally:
        SharedPage.current = None
