"""Runs one step of `action.yml`, which passes every input in a `MEMLEAK_` variable."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence

from ..support import text
from . import baseline, comment, job, runner, summary
from .client import Client
from .runner import Folder, quoted


def prepare() -> int:
    for switch in ("comment", "upload"):
        if os.environ[f"MEMLEAK_{switch.upper()}"].lower() not in ("true", "false"):
            runner.log(f"The input `{switch}` must be true or false.", "error")
            return 1
    path = tempfile.mkdtemp(prefix="memleak-", dir=os.environ["RUNNER_TEMP"])
    folder, name = Folder(path), job.name()
    runner.set_output("folder", path)
    runner.set_output("report-dir", folder.report)
    runner.set_output("artifact-name", name)
    try:
        if change := job.change():
            baseline.fetch(_client(), name, change, folder)
        else:
            event = quoted(os.environ["GITHUB_EVENT_NAME"])
            folder.note(f"A run on {event} has no baseline. {baseline.ONLY_BUDGETS}")
    except Exception as error:  # Whatever went wrong here, the tests must still run.
        folder.baseline.unlink(missing_ok=True)
        why = f"the search failed: {quoted(text.exception(error))}"
        folder.note(f"There is no baseline, because {why}. {baseline.ONLY_BUDGETS}", "warning")
    return 0


def test() -> int:
    from . import pytest_run  # It imports pytest, which the other steps do not need.

    folder = Folder(os.environ["MEMLEAK_FOLDER"])
    directory = os.environ["MEMLEAK_WORKING_DIRECTORY"] or "."
    status = pytest_run.run(os.environ["MEMLEAK_ARGS"], directory, folder)
    runner.set_output("exit-code", status)
    return status


def publish() -> int:
    folder, name, change = Folder(os.environ["MEMLEAK_FOLDER"]), job.name(), job.change()
    status = int(code) if (code := os.environ["MEMLEAK_EXIT_CODE"]) else None
    if os.environ["MEMLEAK_UPLOAD_OUTCOME"] == "failure":
        folder.note("The report could not be kept as an artifact. See the job's log.", "warning")
    commit = text.short_commit(change.head_commit if change else os.environ["GITHUB_SHA"])
    about = f"This is {quoted(name)} for {quoted(commit)}, from [this run]({job.run_url()})."
    try:
        if change and change.number and os.environ["MEMLEAK_COMMENT"].lower() == "true":
            comment.write(_client(), name, change, summary.render(folder, status, about), folder)
    finally:  # The summary comes last, so that it can say why there is no comment.
        runner.write_summary(summary.render(folder, status, about))
    return 0


def _client() -> Client:
    env = os.environ
    return Client(env["GITHUB_API_URL"], env["GITHUB_REPOSITORY"], env["MEMLEAK_TOKEN"])


def main(arguments: Sequence[str] | None = None) -> int:
    steps = {"prepare": prepare, "test": test, "publish": publish}
    parser = argparse.ArgumentParser(prog="python -m pytest_memleak.action", description=__doc__)
    parser.add_argument("step", choices=steps)
    return steps[parser.parse_args(arguments).step]()


if __name__ == "__main__":
    sys.exit(main())
