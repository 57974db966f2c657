"""The command `pytest-memleak`. None of its verbs imports torch."""

import argparse
import collections
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .command import attach, cli, nodes, unfinished
from .command.names import script_name
from .command.watcher import Command, refuse_launch_keywords
from .report import console, files, github
from .report.model import Report, fails
from .result import Result
from .settings import merge, parse
from .support import text
from .support.debug import suppressed
from .support.errors import MemleakError
from .support.keywords import REPORT_FOLDER, pairs, spell_for_the_command_line
from .verdict import baseline

_RISES_PRINTED = 3  # for each test of a history


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    spell_for_the_command_line()
    try:
        return int(options.action(options))
    except MemleakError as error:
        print(f"error: {error}", file=sys.stderr)
        return cli.BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pytest-memleak")
    verbs = parser.add_subparsers(required=True, metavar="{run,fit,attach,report,history}")
    run = verbs.add_parser(
        "run",
        help="watch an unmodified command",
        usage="%(prog)s [options] -- COMMAND ...",
        description="Run a command, and judge the memory of each Python process in it that steps. "
        "Exits with the command's own status if that is not 0, else with 1 unless it passed, and "
        "with 2 on bad input.",
        allow_abbrev=False,
    )
    add = run.add_argument
    add("--stop", action="store_true", help="end the command once the verdict is in")
    add(
        "--step",
        metavar="MODULE:FUNCTION|FILE.py:LINE",
        help="default: an optimizer step, or else a call of a module",
    )
    fit = verbs.add_parser(
        "fit",
        help="find the largest batch that fits",
        usage="%(prog)s [options] -- COMMAND ... {} ...",
        description="Run a command with several whole numbers in place of {}, and print the "
        "largest with which it fits the GPU. Exits with 1 if none fits, and with 2 on bad input or "
        "if a trial fails for another reason.",
        allow_abbrev=False,
    )
    add = fit.add_argument
    add("--min", type=_whole, default=1, metavar="N", help="the least number; default: 1")
    add("--max", type=_whole, default=10**6, metavar="N", help="the greatest; default: 1000000")
    fit.set_defaults(action=_fit, step=None, stop=False, name=None)
    for add in (run.add_argument, fit.add_argument):
        add(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="a keyword of the marker",
        )
        add("--simulate", metavar="GPU", help="run on a simulated GPU, such as t4 or 8xa100-80gb")
        add(
            "--keep-writes", action="store_true", help="keep what a simulated job or a trial writes"
        )
        add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    running = verbs.add_parser(
        "attach",
        help="measure a job that is already running",
        description="Read the memory of a process and its descendants from outside, and say "
        "whether it reaches the limit within --hours. The job is not stopped, and needs nothing "
        "installed. Exits with 1 unless it passed, and with 2 on bad input.",
        allow_abbrev=False,
    )
    add = running.add_argument
    add("pid", type=int, metavar="PID")
    add("--seconds", type=_positive, default=60.0, help="how long to read; default: 60")
    add("--hours", type=_positive, default=24.0, help="how long the job must last; default: 24")
    add("--set", action="append", default=[], metavar="host_limit_mb=MB", help="another limit")
    running.set_defaults(action=_attach)
    for add in (run.add_argument, running.add_argument):
        add("--json", type=_path, metavar="FILE", help="write the JSON report to FILE")
        add(
            "--dir",
            type=_path,
            help=f"the report folder; without --json, {REPORT_FOLDER} by default",
        )
        add("--name", help="the result's name; default: the script's")
    report = verbs.add_parser(
        "report",
        help="merge JSON reports and render them",
        description="Merge JSON reports, print the table and write the report folder. "
        "Exits with 1 if a test failed, and with 2 on bad input.",
    )
    report.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    report.add_argument("--dir", type=_path, default=REPORT_FOLDER, help="default: %(default)s")
    for verb, action in ((run, _run), (report, _report)):
        verb.add_argument("--baseline", type=_path, metavar="FILE", help="also fail what got worse")
        verb.set_defaults(action=action)
    past = verbs.add_parser(
        "history",
        help="chart many JSON reports by commit",
        description="Write a page with each test's rate and peak across reports, and print where "
        "they rose. Exits with 2 if a file cannot be read; the page then has the others.",
    )
    past.add_argument("reports", nargs="+", type=_path, metavar="REPORT.json", help="or a folder")
    past.add_argument("--dir", type=_path, default="memleak-history", help="default: %(default)s")
    past.set_defaults(action=_history)
    return parser


def _path(given: str) -> Path:
    return Path(os.path.expanduser(given))


def _run(options: argparse.Namespace) -> int:
    command = _command(options, "run -- bash train.sh")
    if command.settings.simulate:
        command = replace(command, stop=True)
    elif options.keep_writes:
        raise MemleakError("--keep-writes needs --simulate; a real job's writes are always kept")
    return cli.run(command, options.json, _folder(options), options.baseline)


def _fit(options: argparse.Namespace) -> int:
    from .fit import cli

    return cli.run(_command(options, "fit -- python train.py --batch {}"), options.min, options.max)


def _command(options: argparse.Namespace, example: str) -> Command:
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        raise MemleakError(f"give the command to watch: pytest-memleak {example}")
    simulate = {} if options.simulate is None else {"simulate": options.simulate}
    keywords = parse(pairs(options.set, "--set") | simulate)
    refuse_launch_keywords(keywords)
    name, how = options.name or script_name(words), (options.stop, options.step)
    return Command(words, name, merge(keywords), Path.cwd(), *how, keeps_writes=options.keep_writes)


def _attach(options: argparse.Namespace) -> int:
    keywords = parse(pairs(options.set, "--set"))
    for name in keywords.keys() - {"host_limit_mb"}:
        raise MemleakError(f"attach sees no steps, so it takes only host_limit_mb, not {name}")
    reports = cli.ReportFiles(options.json, _folder(options), None, ())
    limit = keywords.get("host_limit_mb")
    return attach.run(options.pid, options.seconds, options.hours, limit, options.name, reports)


def _folder(options: argparse.Namespace) -> Path | None:
    folder: Path | None = options.dir or (None if options.json else Path(REPORT_FOLDER))
    return folder


def _positive(given: str) -> float:
    with suppressed(ValueError):
        if 0 < (number := float(given)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {given!r}")


def _whole(given: str) -> int:
    if given.isdecimal() and int(given) > 0:
        return int(given)
    raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {given!r}")


def _report(options: argparse.Namespace) -> int:
    shards, folder = [files.read(path) for path in options.reports], options.dir
    earlier = files.read(options.baseline, "baseline") if options.baseline else None
    files.check_folder(folder.absolute())
    before = earlier.by_name() if earlier else {}
    runs: dict[str, list[Result]] = collections.defaultdict(list)
    for test in (test for shard in shards for test in shard.tests):
        runs[test.nodeid].append(unfinished.reviewed(test))
    merged = (_one_of(tests, before.get(nodeid)) for nodeid, tests in runs.items())
    report = Report.of(merged, shards[0].commit)
    files.write_folder(report, earlier, folder)
    for warning in github.write_summary(report, earlier):
        print(warning, file=sys.stderr)
    _say(
        [*console.render(report, earlier, sys.stdout.encoding), f"Report: {folder / 'index.html'}"]
    )
    return int(any(map(fails, report.tests)))


def _history(options: argparse.Namespace) -> int:
    from .report import history, history_page

    files.check_writable((page := options.dir / "index.html").absolute())
    entries, problems = history.read(options.reports)
    for problem in problems:
        print(f"error: {text.printable(problem)}", file=sys.stderr)
    if entries:
        past = history.History.of(entries)
        rows = history_page.summaries(past)
        files.write({page: history_page.render(past, rows, problems)})
        rises = [
            text.printable(f"{past.label(mark.at)} {mark.kind} {row.name}: {mark.description}")
            for row in rows
            for mark in row.rises[-_RISES_PRINTED:]
        ]
        count = f"{text.plural(len(rows), 'test')} in {text.plural(len(entries), 'report')}"
        _say([*console.quoted("\n".join(rises)), f"{count}. History: {page}"])
    return cli.BAD_INPUT if problems else 0


def _say(lines: Sequence[str]) -> None:
    try:
        print(text.encodable("\n".join(lines), sys.stdout.encoding), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would meet it again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _one_of(runs: Sequence[Result], before: Result | None) -> Result:
    """Returns the worst of a test's runs, where the nodes of a job count as one run."""
    parts = [run for run in runs if run.world_size]
    whole = [run for run in runs if not run.world_size] + ([nodes.join(parts)] if parts else [])
    reviewed = (baseline.review(before, run, run.settings.get("ignore") or ()) for run in whole)
    return Report(tuple(reviewed)[::-1]).worst_first()[0]


if __name__ == "__main__":
    sys.exit(main())
