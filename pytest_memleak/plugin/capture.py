"""Keeps what pytest captures out of the numbers.

Captured log records (and the tensors in their arguments), warnings and in-memory output would
look like a leak. After each step they are moved to a file, and at the end they are put back.
"""

import contextlib
import copy
import logging
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from ..compat import pytest_private, python_private
from ..support.unpatched import io, temporary_folder

_PLAIN = (str, int, float, bool, bytes, type(None))


class Spool:
    """A temporary file that several owners add items to. Each reads back only its own."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=temporary_folder())  # noqa: SIM115 - see `close`

    def close(self) -> None:
        self._file.close()

    def add(self, owner: object, item: object) -> None:
        pickle.dump((id(owner), item), self._file)

    def end(self) -> int:
        return self._file.seek(0, io.SEEK_END)

    def items(self, owner: object, since: int) -> Iterator[Any]:
        """Yields what `owner` has added from the position `since` on."""
        end = self.end()
        self._file.seek(since)
        while self._file.tell() < end:
            key, item = pickle.load(self._file)
            if key == id(owner):
                yield item


class _Logs:
    """The records and the text in one of pytest's log handlers."""

    def __init__(self, handler: Any, spool: Spool) -> None:
        self._handler, self._stream = handler, handler.stream
        self._spool, self._since = spool, spool.end()

    def drain(self) -> None:
        handler = self._handler
        if handler.stream is not self._stream:  # caplog.clear() was called.
            self._stream, self._since = handler.stream, self._spool.end()
        if handler.records:
            with handler.lock:
                self._spool.add(
                    self, ([*map(_plain_fields, handler.records)], self._stream.getvalue())
                )
                handler.records.clear()
                self._stream.seek(0)
                self._stream.truncate()

    def restore(self) -> None:
        self.drain()
        for records, text in self._spool.items(self, self._since):
            self._handler.records += map(logging.makeLogRecord, records)
            self._stream.write(text)


def _plain_fields(record: logging.LogRecord) -> dict[str, Any]:
    """Returns a record's fields, without the objects that it would keep alive."""
    fields = dict(vars(record), exc_info=None)
    arguments = record.args if isinstance(record.args, tuple) else (record.args,)
    if not all(type(value) in _PLAIN for value in (record.msg, *arguments)):
        fields.update(msg=getattr(record, "message", None) or str(record.msg), args=())
    return {
        name: value if name == "args" or type(value) in _PLAIN else repr(value)
        for name, value in fields.items()
    }


class _Warnings:
    """The warnings that pytest or `recwarn` records.

    A warning may not survive pickling. So the first from each place stays in memory, and only the
    texts go to the file.
    """

    def __init__(self, recorded: list[warnings.WarningMessage], spool: Spool) -> None:
        self._recorded, self._spool, self._since = recorded, spool, spool.end()
        self._before = len(recorded)
        self._kinds: dict[object, tuple[int, warnings.WarningMessage]] = {}  # the first of each

    def drain(self) -> None:
        if len(self._recorded) == self._before:
            return
        self._before = min(self._before, len(self._recorded))
        for caught in self._recorded[self._before :]:
            caught.source = None
            kind = caught.category, caught.filename, caught.lineno
            index, _ = self._kinds.setdefault(kind, (len(self._kinds), caught))
            self._spool.add(self, (index, str(caught.message)))
        del self._recorded[self._before :]

    def restore(self) -> None:
        self.drain()
        firsts = dict(self._kinds.values())
        for index, text in self._spool.items(self, self._since):
            caught = firsts[index]
            if text != str(caught.message):
                caught = copy.copy(caught)
                caught.message = caught.category.__new__(caught.category, text)
            self._recorded.append(caught)


class _Output:
    """The output that capsys or --capture=sys keeps in memory. The default capture uses a file."""

    def __init__(self, buffer: io.BytesIO, spool: Spool) -> None:
        self._buffer, self._spool, self._since = buffer, spool, spool.end()

    def drain(self) -> None:
        if not self._buffer.closed and self._buffer.tell():
            self._spool.add(self, self._buffer.getvalue())
            self._buffer.seek(0)
            self._buffer.truncate()

    def restore(self) -> None:
        self.drain()
        if not self._buffer.closed:
            self._buffer.writelines(self._spool.items(self, self._since))


@contextlib.contextmanager
def set_aside(config: pytest.Config, spool: Spool) -> Iterator[Callable[[], None]]:
    """Yields a function that moves what was captured to `spool`. At the end all is put back."""
    stores: list[_Logs | _Warnings | _Output] = []
    if logs := config.pluginmanager.get_plugin("logging-plugin"):
        kind = type(logs.caplog_handler)  # A subtest adds one more of these.
        stores += (_Logs(h, spool) for h in logging.root.handlers if type(h) is kind)
    if (recorded := python_private.recorded_warnings()) is not None:
        stores.append(_Warnings(recorded, spool))
    buffers = map(pytest_private.capture_buffer, (sys.stdout, sys.stderr))
    stores += (_Output(buffer, spool) for buffer in buffers if buffer is not None)

    def drain() -> None:
        for store in stores:
            store.drain()

    try:
        yield drain
    finally:
        for store in stores:
            store.restore()
