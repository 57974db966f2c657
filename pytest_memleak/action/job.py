"""Reads what the runner says of this job: its name, and the change that it tests."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

_MAX_NAME = 80


@dataclass(frozen=True)
class Change:
    """A pull request, or an entry of the merge queue, which has no number."""

    base_branch: str
    base_commit: str
    head_commit: str
    number: int | None = None
    from_a_fork: bool = False


def change() -> Change | None:
    """Returns None for `pull_request_target` too, whose checkout is not the pull request's code."""
    kind = os.environ["GITHUB_EVENT_NAME"]
    if kind not in ("pull_request", "merge_group"):
        return None
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())[kind]
    if kind == "merge_group":
        branch = event["base_ref"].removeprefix("refs/heads/")
        return Change(branch, event["base_sha"], event["head_sha"])
    base, head = event["base"], event["head"]
    from_a_fork = not head["repo"] or head["repo"]["id"] != base["repo"]["id"]
    return Change(base["ref"], base["sha"], head["sha"], event["number"], from_a_fork)


def name() -> str:
    """Returns the name of this job's artifact and comment, which is the same in every run."""
    given = os.environ.get("MEMLEAK_NAME") or os.environ["GITHUB_JOB"]
    matrix = json.loads(os.environ.get("MEMLEAK_MATRIX") or "null") or {}
    words = " ".join([given, *(str(matrix[key]) for key in sorted(matrix))])
    plain = "-".join(re.findall(r"[A-Za-z0-9_.]+", words))[:_MAX_NAME]
    if matrix or plain != given:  # Two jobs may differ only in what was left out.
        whole = json.dumps([given, matrix], sort_keys=True)
        plain += "-" + hashlib.sha256(whole.encode()).hexdigest()[:8]
    return f"memleak-{plain}"


def run_url() -> str:
    return "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(
        os.environ
    )
