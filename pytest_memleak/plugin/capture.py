"""Keep what pytest captures out of the numbers.

Captured log records (and the tensors in their arguments), warnings and in-memory output would
look like a leak. After each step they are moved to a file, and at the end they are put back.
"""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest

_PLAIN = (str, int, float, bool, bytes, type(None))


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `items`

    def add(self, item: object) -> None:
        pickle.dump(item, self._file)

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()

    def items(self) -> Iterator[Any]:
        with self._file, contextlib.suppress(EOFError):
            self._file.seek(0)
            while True:
                yield pickle.load(self._file)


class _Logs:
    def __init__(self, handler: Any) -> None:
        self._handler, self._stream, self._spool = handler, handler.stream, _Spool()

    def drain(self) -> None:
        handler = self._handler
        if handler.stream is not self._stream:  # caplog.clear()
            self._stream = handler.stream
            self._spool.clear()
        if handler.records:
            with handler.lock:
                self._spool.add(([*map(_plain, handler.records)], self._stream.getvalue()))
                handler.records.clear()
                self._stream.seek(0)
                self._stream.truncate()

    def restore(self) -> None:
        self.drain()
        for records, text in self._spool.items():
            self._handler.records += map(logging.makeLogRecord, records)
            self._stream.write(text)


def _plain(record: logging.LogRecord) -> dict[str, Any]:
    """A record's fields, without the objects that it would keep alive."""
    fields = dict(vars(record), exc_info=None)
    arguments = record.args if isinstance(record.args, tuple) else (record.args,)
    if not all(type(value) in _PLAIN for value in (record.msg, *arguments)):
        fields.update(msg=getattr(record, "message", None) or str(record.msg), args=())
    return {
        name: value if name == "args" or type(value) in _PLAIN else repr(value)
        for name, value in fields.items()
    }


class _Warnings:
    def __init__(self, recorded: list[warnings.WarningMessage]) -> None:
        self._recorded, self._spool = recorded, _Spool()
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
            self._spool.add((index, str(caught.message)))
        del self._recorded[self._before :]

    def restore(self) -> None:
        self.drain()
        firsts = dict(self._kinds.values())
        for index, text in self._spool.items():
            caught = firsts[index]
            if text != str(caught.message):
                caught = copy.copy(caught)
                caught.message = caught.category.__new__(caught.category, text)
            self._recorded.append(caught)


class _Output:
    """capsys and --capture=sys keep output in memory; the default capture uses a file."""

    def __init__(self, buffer: io.BytesIO) -> None:
        self._buffer, self._spool = buffer, _Spool()

    def drain(self) -> None:
        if not self._buffer.closed and self._buffer.tell():
            self._spool.add(self._buffer.getvalue())
            self._buffer.seek(0)
            self._buffer.truncate()

    def restore(self) -> None:
        self.drain()
        written = b"".join(self._spool.items())
        if not self._buffer.closed:
            self._buffer.write(written)


@contextlib.contextmanager
def set_aside(config: pytest.Config) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    stores: list[_Logs | _Warnings | _Output] = []
    if logs := config.pluginmanager.get_plugin("logging-plugin"):
        stores += [_Logs(logs.caplog_handler), _Logs(logs.report_handler)]
    # catch_warnings(record=True) shows a warning by appending it to its list.
    recorded = getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)
    if isinstance(recorded, list):
        stores.append(_Warnings(recorded))
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        if isinstance(buffer, io.BytesIO) and type(stream).__module__ == "_pytest.capture":
            stores.append(_Output(buffer))

    def drain() -> None:
        for store in stores:
            store.drain()

    try:
        yield drain
    finally:
        for store in stores:
            store.restore()
