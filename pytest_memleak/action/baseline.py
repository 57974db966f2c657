"""Finds the base branch's report among the repository's artifacts, and says what it found."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from ..report import files
from ..support import text
from ..support.errors import MemleakError
from .client import MAX_BYTES, ApiError, Client
from .job import Change
from .runner import Folder, quoted

ONLY_BUDGETS = "Only the budgets are enforced."
_MAX_PAGES = 10
_MAX_TRIED = 5
# Runs of other events can bear the branch's name and yet test a pull request's code.
_BRANCH_EVENTS = ("push", "schedule", "workflow_dispatch")


class _Origin(Struct):
    id: int = 0
    repository_id: int = 0
    head_repository_id: int | None = None
    head_branch: str | None = None
    head_sha: str = ""


class _Artifact(Struct):
    id: int
    name: str
    size_in_bytes: int
    expired: bool
    workflow_run: _Origin | None = None

    @property
    def origin(self) -> _Origin:
        return self.workflow_run or _Origin()


class _Page(Struct):
    artifacts: list[_Artifact]


class _Run(Struct):
    event: str


def fetch(client: Client, name: str, change: Change, folder: Folder) -> None:
    """Leaves a usable report at `folder.baseline`, or a note on why there is none."""
    found: list[_Artifact] = []
    saw_all = True
    try:
        for artifact in _of_the_base_branch(client, name, change):
            found.append(artifact)  # Those before a page that fails are still of use.
    except ApiError as error:
        saw_all = False
        advice = " The job needs the permission `actions: read`." if error.denied else ""
        folder.note(f"The search for a baseline failed: {quoted(error)}.{advice}", "warning")
    live = [artifact for artifact in found if not artifact.expired]
    # Runs are ordered, and not uploads, since an old run can be run again.
    live.sort(key=lambda a: (a.origin.head_sha == change.base_commit, a.origin.id, a.id))
    for artifact in live[::-1][:_MAX_TRIED]:
        if _take(client, artifact, folder):
            folder.note(_which(artifact.origin.head_sha, change))
            return
    branch = quoted(change.base_branch)
    if live:
        why = f"no report of {branch} could be used"
    elif not saw_all:
        why = "the search failed"
    elif found:
        why = f"the reports of {branch} have expired. A push to it makes a new one"
    else:
        why = f"no run on {branch} has kept {quoted(name)}. This job must run on a push to it"
    folder.note(f"There is no baseline, because {why}. {ONLY_BUDGETS}", "warning")


def _of_the_base_branch(client: Client, name: str, change: Change) -> Iterator[_Artifact]:
    """Yields the branch's artifacts, up to the page that has the base commit's."""
    for page in client.pages(f"actions/artifacts?name={name}", _Page, _MAX_PAGES):
        ours = [
            artifact
            for artifact in page.artifacts
            if artifact.name == name
            and artifact.origin.head_branch == change.base_branch
            and artifact.origin.head_repository_id == artifact.origin.repository_id
        ]
        yield from ours
        if any(a.origin.head_sha == change.base_commit and not a.expired for a in ours):
            return


def _take(client: Client, artifact: _Artifact, folder: Folder) -> bool:
    try:
        event = client.get(f"actions/runs/{artifact.origin.id}", _Run).event
        if event not in _BRANCH_EVENTS:
            raise MemleakError(f"its run was started by {event}, and may have tested other code")
        if artifact.size_in_bytes > MAX_BYTES:
            raise MemleakError(f"the artifact is over {MAX_BYTES // 10**6} MB")
        _extract(client.download(f"actions/artifacts/{artifact.id}/zip"), folder.baseline)
        if not files.read(folder.baseline).tests:
            raise MemleakError("it has no tests")
    except MemleakError as error:
        folder.baseline.unlink(missing_ok=True)
        reason = quoted(str(error).removeprefix(f"report {folder.baseline}: "))
        commit = quoted(text.short_commit(artifact.origin.head_sha))
        folder.note(f"The report of {commit} cannot be used: {reason}.", "warning")
        return False
    return True


def _extract(content: bytes, target: Path) -> None:
    """Takes the one file that is needed, so no name in the archive becomes a path."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open("report.json") as file:
            if archive.getinfo("report.json").file_size > files.MAX_BYTES:
                raise MemleakError(f"report.json is over {files.MAX_BYTES // 10**6} MB")
            target.write_bytes(file.read(files.MAX_BYTES))
    except KeyError:
        raise MemleakError("the artifact has no report.json") from None
    except MemleakError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise MemleakError(f"the artifact cannot be unpacked: {error}") from None


def _which(commit: str, change: Change) -> str:
    branch, base = quoted(change.base_branch), quoted(text.short_commit(change.base_commit))
    if commit == change.base_commit:
        return f"The baseline is the report of the base commit, {base} on {branch}."
    return (
        f"The baseline is the newest usable report of {branch}, that of "
        f"{quoted(text.short_commit(commit))}. None was found for the base commit, {base}."
    )
