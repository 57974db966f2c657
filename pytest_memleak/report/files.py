"""Reads reports from disk and writes them to it."""

import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..result import VERDICTS
from ..support.codec import decode, encode
from ..support.debug import suppressed
from ..support.errors import MemleakError
from .model import SCHEMA, Report

_FOLDER = ("report.json", "summary.md", "samples.csv", "index.html")
MAX_BYTES = 256 * 10**6
# Parsing can take 25 times a file's size, so a larger one is looked over first.
_PARSED_UNSEEN = 10**6
_BYTES_PER_CONTAINER = 16  # A report has over 30 for each list and object.
_LONGEST_LITERAL = len("false")
_NO_REPORT = 'this is not a pytest-memleak report, which has "schema" and "tests"'


def read(path: Path, role: str = "report") -> Report:
    try:
        return _parse(_load(path))
    except MemleakError as error:
        raise MemleakError(f"{role} {path}: {error}") from None


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:  # A pipe or a device has no size to ask for.
            large = os.fstat(file.fileno()).st_size > MAX_BYTES
            content = b"" if large else file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise MemleakError("the file does not exist") from None
    except OSError as error:
        raise MemleakError(f"it cannot be read ({error.strerror})") from None
    if large or len(content) > MAX_BYTES:
        raise MemleakError(f"the file is too large, over {MAX_BYTES // 10**6} MB")
    if len(content) > _PARSED_UNSEEN and not _looks_like_a_report(content):
        raise MemleakError(_NO_REPORT)
    try:
        return json.loads(content)  # which tells UTF-8, -16 and -32 apart, with or without a BOM
    except json.JSONDecodeError as error:
        raise MemleakError(_what_is_wrong(error)) from None
    except (ValueError, RecursionError) as error:
        raise MemleakError(f"the file is not valid JSON, or is cut off ({error})") from None


def _what_is_wrong(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the file is empty"
    rest = error.doc[error.pos :].strip()
    fails_at_the_end = len(rest) <= _LONGEST_LITERAL and not rest.endswith("}")
    is_unfinished = error.msg.startswith("Unterminated") or fails_at_the_end
    is_cut_off = is_unfinished and error.doc.lstrip().startswith("{") and error.msg != "Extra data"
    return (
        f"the file {'is cut off' if is_cut_off else 'is not valid JSON'} "
        f"({error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno})"
    )


def _looks_like_a_report(content: bytes) -> bool:
    plain = content.replace(b"\0", b"")  # UTF-16 and -32 pad ASCII with zeros
    sparse = plain.count(b"[") + plain.count(b"{") < len(plain) / _BYTES_PER_CONTAINER
    return sparse and all(key in plain for key in (b'"schema"', b'"tests"', b'"nodeid"'))


def _parse(data: Any) -> Report:
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) in (int, float) and schema > SCHEMA:  # type: ignore[operator]
        raise MemleakError(
            f"it has the newer schema {schema}, and this release reads up to {SCHEMA}; "
            "upgrade pytest-memleak"
        )
    if isinstance(schema, bool) or schema != SCHEMA or "tests" not in data:
        raise MemleakError(_NO_REPORT)
    report = decode(Report, data)
    for test in report.tests:
        for verdict in (test.verdict, *(rank.verdict for rank in test.ranks)):
            if verdict not in VERDICTS:
                raise MemleakError(f"{test.nodeid} has the unknown verdict {verdict!r}")
        if any(len(s.steps) != len(s.values) for rank in test.ranks for s in rank.signals):
            raise MemleakError(
                f"{test.nodeid} has a signal whose steps and values differ in number"
            )
    return report


def check_folder(folder: Path) -> None:
    for name in _FOLDER:
        check_writable(folder / name)


def check_writable(path: Path) -> None:
    """Raises MemleakError if a report cannot be written there. It leaves nothing behind."""
    try:
        if path.is_dir():
            raise MemleakError(f"cannot write {path}: it is a folder")
        nearest = next(folder for folder in path.parents if folder.exists())
        if not nearest.is_dir():
            raise MemleakError(f"cannot write {path}: {nearest} is a file, not a folder")
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise MemleakError(f"cannot write {path}: {error.strerror}") from None


def write(contents: Mapping[Path, str]) -> None:
    """Writes all the files or none of them, so that a reader never sees half of a report."""
    partials: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            data = content.encode("utf-8", "backslashreplace")
            if path.exists() and not path.is_file():  # such as /dev/stdout, which is not replaced
                path.write_bytes(data)
                continue
            target = Path(os.path.realpath(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            partials[target] = target.with_name(f".memleak-{uuid.uuid4().hex}.tmp")
            with partials[target].open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Some file systems say only now that they are full.
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        kept = "; the earlier report is unchanged" if any(map(os.path.isfile, contents)) else ""
        raise MemleakError(f"cannot write {path}: {error.strerror}{kept}") from None
    finally:
        for partial in partials.values():
            with suppressed(OSError):
                partial.unlink()


def write_json(report: Report, path: Path) -> None:
    write({path: _json(report)})


def write_folder(report: Report, earlier: Report | None, folder: Path) -> None:
    from . import html, markdown, samples

    write(
        {
            folder / "report.json": _json(report),
            folder / "summary.md": markdown.render(report, earlier),
            folder / "samples.csv": samples.render(report.tests),
            folder / "index.html": html.render(report, earlier),
        }
    )


def _json(report: Report) -> str:
    return json.dumps({"schema": SCHEMA, **encode(report)}, separators=(",", ":")) + "\n"
