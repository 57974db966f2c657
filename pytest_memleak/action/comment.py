"""Writes this job's comment on the pull request, or updates it."""

from msgspec import Struct

from .client import ApiError, Client
from .job import Change
from .runner import Folder, quoted

_AUTHOR = "github-actions[bot]"  # It writes whatever is sent with a job's token.
_MAX_PAGES = 30


class _User(Struct):
    login: str


class _Comment(Struct):
    id: int
    user: _User | None = None
    body: str = ""


class _Head(Struct):
    sha: str


class _PullRequest(Struct):
    head: _Head


def write(client: Client, name: str, change: Change, markdown: str, folder: Folder) -> None:
    """Leaves a note on why, if it writes nothing."""
    marker = f"<!-- pytest-memleak: {name} -->"
    comments, content = f"issues/{change.number}/comments", {"body": f"{marker}\n{markdown}"}
    try:
        earlier = _find(client, comments, marker)
        if earlier is None:
            client.send("POST", comments, content)
        elif client.get(f"pulls/{change.number}", _PullRequest).head.sha == change.head_commit:
            client.send("PATCH", f"issues/comments/{earlier}", content)
        else:
            folder.note("The comment was left as it is, since the pull request has a newer commit.")
    except ApiError as error:
        if error.denied and change.from_a_fork:
            folder.note("No comment was written, since a fork's run may only read.", "notice")
        else:
            advice = " The job needs the permission `pull-requests: write`." if error.denied else ""
            folder.note(f"The comment could not be written: {quoted(error)}.{advice}", "warning")


def _find(client: Client, path: str, marker: str) -> int | None:
    for page in client.pages(path, list[_Comment], _MAX_PAGES):
        for comment in page:
            if comment.user and comment.user.login == _AUTHOR and comment.body.startswith(marker):
                return comment.id
    return None
