"""`python -m pytest_memleak report`: merge and render JSON reports, without torch."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from . import text
from .errors import MemleakError
from .keywords import REPORT_FOLDER
from .report import baseline, files, github, table
from .report.model import Report, fails
from .result import Result


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pytest_memleak")
    command = parser.add_subparsers(required=True, metavar="report").add_parser(
        "report",
        help="merge JSON reports and render them",
        description="Merge JSON reports, print the table and write the report folder. "
        "Exits with 1 if a test failed, and with 2 on bad input.",
    )
    command.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    command.add_argument("--baseline", type=Path, metavar="FILE", help="also fail what got worse")
    command.add_argument(
        "--dir", type=Path, default=Path(REPORT_FOLDER), help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    try:
        return _report(options.reports, options.baseline, options.dir)
    except MemleakError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _report(paths: Sequence[Path], baseline_path: Path | None, folder: Path) -> int:
    shards = [files.read(path) for path in paths]
    earlier = files.read(baseline_path, "baseline") if baseline_path else None
    for name in files.FOLDER:
        files.check_writable(folder.absolute() / name)
    before = {test.nodeid: test for test in earlier.tests} if earlier else {}
    merged: dict[str, Result] = {}
    for test in (test for shard in shards for test in shard.tests):
        test = baseline.review(before.get(test.nodeid), test, test.settings.get("ignore") or ())
        # Of two runs of one test the worse stands, and any run stands over a skip.
        merged[test.nodeid] = Report((test, merged.get(test.nodeid, test))).worst_first()[0]
    report = Report.of(merged.values(), shards[0].environment.get("commit"))
    files.write_folder(report, earlier, folder)
    for warning in github.write_summary(report, earlier):
        print(warning, file=sys.stderr)

    encoding = sys.stdout.encoding
    lines = table.render(report, earlier, shutil.get_terminal_size().columns, encoding)
    for test in report.worst_first():
        remarks = [test.message] * fails(test) + [f"[{c.name}] {c.message}" for c in test.checks]
        if remarks:
            # The bar keeps a CI runner from reading a line of a message as a command.
            lines += [
                "",
                *(f"| {line}" for line in "\n".join([test.nodeid, *remarks]).splitlines()),
            ]
    lines += [*github.commands(report, Path.cwd()), f"Report: {folder / 'index.html'}"]
    try:
        print(text.encodable("\n".join(lines), encoding), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would meet it again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(any(map(fails, report.tests)))


if __name__ == "__main__":
    sys.exit(main())
