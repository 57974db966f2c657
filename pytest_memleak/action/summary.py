"""Words the result, for the step summary and for the comment."""

from ..report import files, markdown
from ..report.model import fails
from ..support import text
from ..support.errors import MemleakError
from .runner import Folder, quoted

MAX_CHARACTERS = 65_000  # GitHub refuses a comment of over 65,536.
_MEANINGS = {
    2: "It was interrupted, or could not collect the tests.",
    4: "Its arguments or settings cannot be used.",
    5: "It found no memory tests.",
}


def render(folder: Folder, status: int | None, about: str) -> str:
    """Returns the report under the notes. It never looks like a pass if pytest failed."""
    notes, failed = [about, *folder.notes()], False
    try:
        report = files.read(folder.report / "report.json")
        earlier = files.read(folder.baseline) if folder.baseline.exists() else None
        title, _, body = markdown.render(report, earlier).partition("\n")
        failed = any(map(fails, report.tests))
    except MemleakError as error:
        title, body = "## Memory: no report", ""
        reason = str(error).removeprefix(f"report {folder.report / 'report.json'}: ")
        notes.append(f"There is no report of this run: {quoted(reason)}.")
    if status != 0 and not (status == 1 and failed):
        title = title if failed else "## Memory: pytest failed"
        notes.insert(0, _ending(status))
    head = "\n\n".join([title, *notes]) + "\n"
    if len(head) + len(body) > MAX_CHARACTERS:
        # This comes first, since the cut may leave a code block open. No code span is split.
        head += "\nThe text below is cut short. The artifact has the whole report.\n"
        body = body[: MAX_CHARACTERS - len(head)].rpartition("\n")[0] + "\n"
    return head + body


def _ending(status: int | None) -> str:
    if status is None:
        return "**pytest did not finish.** See the job's log."
    meaning = _MEANINGS.get(status, "See the job's log.")
    return f"**pytest {text.ending(status)}.** {meaning}"
