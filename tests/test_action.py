"""The GitHub Action, against a mock of GitHub."""

import json
import re
import shutil
import subprocess
import venv

import mock_github
import pytest
import samples
from markdown_it import MarkdownIt
from mock_github import BASE, DENIED, FORK_ID, NAME, NOT_FOUND, ROOT, SILENCE, TOKEN, Job, zipped

from pytest_memleak.action import client
from pytest_memleak.report import files

MARKER = f"<!-- pytest-memleak: {NAME} -->"
EXAMPLE = ROOT / "examples/ci/github.yml"
LIMITED = 403, {"message": "API rate limit exceeded"}, {"X-RateLimit-Remaining": "0"}
SUITE = """
import os, pytest
kept = []

@pytest.mark.memleak(steps=60, warmup=10, max_mb_per_1k=1000, isolate=False, diagnose_seconds=0)
def test_step(memleak):
    assert not [value for value in os.environ.values() if value.startswith("ghs_made_up")]
    memleak(lambda: kept.append(bytearray(100_000)) if {grows} else None)

def test_that_measures_nothing():
    assert False
"""


@pytest.fixture
def github(monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 0))
    github = mock_github.GitHub()
    yield github
    github.close()


@pytest.fixture
def new_job(github, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p memleak")
    return lambda **options: Job(github, tmp_path, **options)


@pytest.fixture
def archive(tmp_path):
    def make(*names):
        files.write_json(samples.report(*map(samples.result, names)), tmp_path / "made.json")
        return zipped({"report.json": (tmp_path / "made.json").read_bytes()})

    return make


def finish(job, *results, status=0):
    """Runs the job with these results in place of pytest's, and returns its summary."""
    assert job.step("prepare") == 0
    files.write_json(samples.report(*results or [samples.result()]), job.report / "report.json")
    job.values["steps.test.outputs.exit-code"] = str(status)
    assert job.step("publish") == 0
    assert TOKEN not in job.log + job.summary
    return job.summary


def baseline_of(job):
    path = job.report.parent / "baseline.json"
    return files.read(path).tests[0].nodeid if path.exists() else None


def test_a_push_keeps_the_report_that_fails_a_pull_request(github, new_job, tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    # The plugin ignores an old torch, and importing the real one would take most of the time.
    (project / "torch.py").write_text("__version__ = '1.0.0'")
    (project / "test_it.py").write_text(SUITE.format(grows=False))
    inputs = {"working-directory": "my project", "args": "-o 'cache_dir=$(touch expanded)'\n-q"}
    push = new_job(kind="push", **inputs)
    for step in ("install", "prepare", "test", "publish"):
        assert push.step(step, shell=step in ("install", "test")) == 0, push.log
    push.upload()
    assert push.summary.count("## Memory: no failures") == 1
    assert not github.requests and not [*tmp_path.rglob("expanded")]

    (project / "test_it.py").write_text(SUITE.format(grows=True))
    pull = new_job(**inputs)
    assert [pull.step(s, shell=True) for s in ("prepare", "test", "publish")] == [0, 1, 0], pull.log
    (comment,) = github.comments
    assert comment["body"] == f"{MARKER}\n{pull.summary}"
    assert pull.summary.startswith("## Memory: 1 of 1 tests failed")
    assert "**regression**" in pull.summary and "report of the base commit" in pull.summary
    assert (pull.report / "index.html").exists() and TOKEN not in push.log + pull.log


@pytest.mark.parametrize(
    ("conftest", "status", "words"),
    [
        ("", 5, "It found no memory tests."),
        ("import os; os.kill(os.getpid(), 9)", 137, "SIGKILL"),
        (
            "import os, time\ndef pytest_collection(): os.kill(os.getppid(), 2); time.sleep(60)",
            2,
            "It was interrupted",
        ),
    ],
    ids=["no tests", "killed", "cancelled"],
)
def test_a_run_without_results_fails_and_posts_no_earlier_report(
    github, new_job, tmp_path, conftest, status, words
):
    files.write_folder(samples.report(samples.result("stale")), None, tmp_path / "memleak-report")
    finish(new_job(), samples.result("stale"))
    (tmp_path / "conftest.py").write_text(conftest)
    job = new_job()
    assert [job.step("prepare"), job.step("test", shell=True), job.step("publish")] == [
        0,
        status,
        0,
    ]
    assert job.summary.startswith("## Memory: pytest failed") and words in job.summary
    assert "stale" not in job.summary + github.comments[0]["body"]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"args": "-k 'open"}, "No closing quotation"),
        ({"args": "--memleak-dir=other"}, "sets --memleak-dir itself"),
        ({"args": "--memleak-baseline b.json"}, "sets --memleak-baseline itself"),
        ({"working-directory": "absent"}, "absent"),
    ],
)
def test_a_bad_input_fails_the_step_and_is_named(new_job, inputs, words):
    job = new_job(**inputs)
    assert [job.step(step) for step in ("prepare", "test", "publish")] == [0, 4, 0]
    assert words in job.summary and "::error::The input" in job.log


def test_a_switch_is_true_or_false(github, new_job):
    job = new_job(comment="no")
    assert job.step("prepare") == 1 and "`comment` must be true or false" in job.log
    assert "no failures" in finish(new_job(comment="False")) and not github.comments


def test_the_base_commit_is_preferred_even_on_a_later_page(github, new_job, archive):
    newer = archive("newer")
    github.keep(archive("base"))
    for number in range(230):
        github.keep(newer, f"{number:040}")
    job = new_job()
    assert f"the base commit, `{BASE[:12]}` on `main`" in finish(job)
    assert baseline_of(job) == "base"


def test_otherwise_the_newest_run_is_taken_and_named(github, new_job, archive):
    github.keep(archive("base"), expired=True)
    github.keep(archive("newest"), "d" * 40)
    github.keep(archive("an old run, run again"), "e" * 40, id=3)
    job = new_job()
    assert f"newest usable report of `main`, that of `{'d' * 12}`" in finish(job)
    assert baseline_of(job) == "newest"


@pytest.mark.parametrize(
    "origin",
    [
        {"head_repository_id": FORK_ID},
        {"head_repository_id": None},
        {"head_branch": "other"},
        {"name": "memleak-other"},
        {"event": "pull_request"},
        {"event": "workflow_run"},
    ],
    ids=str,
)
def test_only_a_run_of_the_base_branch_itself_is_a_baseline(github, new_job, archive, origin):
    github.keep(archive("foreign"), **origin)
    github.keep(archive("of no run"))["workflow_run"] = None
    job = new_job()
    assert "There is no baseline" in finish(job)
    assert baseline_of(job) is None and not github.storage_headers


def test_a_missing_baseline_is_told_from_an_expired_one(github, new_job, archive):
    job = new_job()
    assert f"no baseline, because no run on `main` has kept `{NAME}`" in finish(job)
    assert "::warning::There is no baseline" in job.log
    assert "Only the budgets are enforced." in github.comments[0]["body"]
    github.keep(archive("old"), expired=True)
    assert "because the reports of `main` have expired" in finish(new_job())


@pytest.mark.parametrize(
    ("kind", "taken"), [("merge_group", "base"), ("pull_request_target", None)]
)
def test_other_events_get_no_comment(github, new_job, archive, kind, taken):
    github.keep(archive("base"))
    job = new_job(kind=kind)
    assert "no failures" in finish(job)
    assert baseline_of(job) == taken and not github.comments


def test_the_token_stays_with_the_api(github, new_job, archive):
    github.keep(archive("base"))
    finish(new_job())
    link = {"Link": f'<{github.storage.url}/1>; rel="next"'}
    github.fail("artifacts", (200, {"artifacts": []}, link))
    assert "next page is on another host" in finish(new_job())
    (headers,) = github.storage_headers
    assert TOKEN not in str(headers)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"no zip", "cannot be unpacked"),
        (zipped({"report.json": "x" * 99}).replace(b"\xab", b"\xff"), "cannot be unpacked"),
        (zipped({"../report.json": "{}"}), "has no report.json"),
        (zipped({"report.json": '{"schema": 1, "tes'}), "cut off"),
        (zipped({"report.json": '{"schema": 99, "tests": []}'}), "newer schema"),
        (zipped({"report.json": '{"schema": 1, "tests": []}'}), "it has no tests"),
        (zipped({"report.json": " " * 2_000_000}), "report.json is over 1 MB"),
        (bytes(2_000_000), "the answer is over 1 MB"),
    ],
    ids=range(8),
)
def test_an_unusable_artifact_gives_way_to_the_next(
    github, new_job, archive, monkeypatch, content, words
):
    monkeypatch.setattr(files, "MAX_BYTES", 10**6)
    monkeypatch.setattr(client, "MAX_BYTES", 10**6)
    github.keep(archive("older"), "d" * 40)
    github.keep(content)
    job = new_job()
    assert words in finish(job) and baseline_of(job) == "older"


def test_a_huge_artifact_is_not_downloaded(github, new_job, archive):
    github.keep(archive("base"))["size_in_bytes"] = 10**10
    assert "the artifact is over 256 MB" in finish(new_job()) and not github.storage_headers


@pytest.mark.parametrize("request_", [r"artifacts\?", "runs/", "/zip"])
@pytest.mark.parametrize(
    ("answer", "words", "tries"),
    [
        ((401, {"message": f"Bad credentials {TOKEN}"}, {}), "HTTP 401: Bad credentials", 1),
        (DENIED, "HTTP 403: Resource not accessible", 1),
        (NOT_FOUND, "HTTP 404", 1),
        ((410, {"message": "Artifact has expired"}, {}), "HTTP 410", 1),
        (LIMITED, "rate limit exceeded", 1),
        ((429, {"message": "secondary rate limit"}, {"Retry-After": "900"}), "HTTP 429", 1),
        ((502, b"<html>", {}), "HTTP 502: Bad Gateway", 3),
        ((200, b"{", {"Content-Length": 9}), "the answer is cut off", 3),
        ((200, b"<html>", {}), "not the documented one|cannot be unpacked", 1),
    ],
)
def test_a_failed_request_is_named(github, new_job, archive, request_, answer, words, tries):
    github.keep(archive("base"))
    github.fail(request_, answer)
    summary = finish(new_job(), samples.result(rate=20), status=1)
    assert summary.startswith("## Memory: 1 of 1 tests failed")
    assert re.search(words, summary)
    assert "There is no baseline" in summary and "has kept" not in summary
    assert ("actions: read" in summary) == (answer in (DENIED, NOT_FOUND) and "?" in request_)
    assert sum(bool(re.search(request_, sent)) for sent in github.requests) == tries


def test_silence_ends_in_a_timeout(github, new_job, monkeypatch):
    monkeypatch.setattr(client, "_SILENCE_SECONDS", 0.05)
    github.fail("", SILENCE)
    summary = finish(new_job())
    assert summary.count("timed out") == 2 and "no failures" in summary


@pytest.mark.parametrize("answer", [(503, b"", {}), (429, {}, {"Retry-After": "0"})])
def test_a_passing_fault_is_waited_out(github, new_job, archive, answer):
    github.keep(archive("base"))
    github.fail("/zip", answer, times=2)
    job = new_job()
    finish(job)
    assert baseline_of(job) == "base" and "::warning" not in job.log


def test_a_list_without_end_is_left_and_what_it_had_is_used(github, new_job, archive):
    content = archive("newest")
    for _ in range(1001):
        github.keep(content, "d" * 40)
    job = new_job()
    assert "goes on after 10 pages" in finish(job) and baseline_of(job) == "newest"


def test_an_unforeseen_error_still_lets_the_tests_run(new_job, tmp_path):
    job = new_job()
    (tmp_path / "event.json").write_text("{}")
    assert job.step("prepare") == 0 and "no baseline, because the search failed" in job.log


def test_only_our_own_comment_is_updated(github, new_job):
    for login in ("a-user", "other[bot]", None):
        github.comment(f"{MARKER}\ncopied", login)
    for _ in range(120):
        github.comment(f"Another action quotes {MARKER}")
    others = json.dumps(github.comments)
    finish(new_job())
    finish(new_job(), samples.result(rate=20), status=1)
    assert json.dumps(github.comments[:-1]) == others
    assert "1 of 1 tests failed" in github.comments[-1]["body"]


def test_a_run_of_an_older_commit_leaves_the_comment(github, new_job):
    github.comment(f"{MARKER}\nnewer")
    github.head = "f" * 40
    assert "has a newer commit" in finish(new_job())
    assert [comment["body"] for comment in github.comments] == [f"{MARKER}\nnewer"]


def test_each_job_of_a_matrix_has_its_own_artifact_and_comment(github, new_job):
    matrices = [None, {"py": "3.10"}, {"py": "a/b"}, {"py": "a:b"}, {"py": {"x": "é" * 300}}]
    names = set()
    for matrix in matrices * 2:
        job = new_job(matrix=matrix, name="gpu")
        finish(job)
        names.add(job.values["steps.prepare.outputs.artifact-name"])
    assert len(names) == len(github.comments) == len(matrices)
    assert all(re.fullmatch(r"memleak-gpu[\w.-]{0,99}", name, re.ASCII) for name in names)


@pytest.mark.parametrize(
    ("fork", "words"), [(True, "a fork's run may only read"), (False, "`pull-requests: write`")]
)
def test_without_write_permission_the_summary_has_it_all(github, new_job, archive, fork, words):
    github.keep(archive("base"))
    github.may_write = False
    job = new_job(fork=fork)
    summary = finish(job, samples.result(rate=20), status=1)
    assert words in summary and "**leak**" in summary and baseline_of(job) == "base"
    assert ("::warning" in job.log) != fork


@pytest.mark.parametrize(("request_", "posts"), [("GET issues", 0), ("POST", 1)])
def test_a_fault_never_makes_a_second_comment(github, new_job, request_, posts):
    github.fail(request_, (500, b"", {}))
    assert "The comment could not be written: `HTTP 500" in finish(new_job())
    assert sum(sent.startswith("POST") for sent in github.requests) == posts


def test_a_failed_upload_is_said(new_job):
    job = new_job()
    job.values["steps.upload.outcome"] = "failure"
    assert "could not be kept as an artifact" in finish(job)


def test_a_long_report_fits_into_a_comment(github, new_job):
    results = [samples.result(f"{n}{'`' * 999}", 20, message="`" * 3000) for n in range(12)]
    finish(new_job(), *results, status=1)
    (comment,) = github.comments
    assert "12 of 12 tests failed" in comment["body"] and "is cut short" in comment["body"]


def test_users_text_stays_text(github, new_job):
    hostile = f"{samples.HOSTILE} ##[error]boom @someone [a](b) --> `"
    github.fail("artifacts", (400, {"message": hostile}, {}), times=1)
    for _ in range(2):  # The first summary has the server's message, and the second the branch.
        job = new_job(branch=hostile, name=hostile, matrix={"os": hostile})
        html = MarkdownIt().enable("table").render(finish(job, samples.hostile(), status=1))
        assert "@someone" in html
        outside_code = re.sub(r"(?s)<code.*?</code>", "", html)
        assert not re.search("<img|@someone|boom|href=.b", outside_code)
        assert all(line.startswith("::warning::") for line in job.log.splitlines())
        assert "##[" not in job.log and "%0A" not in job.log
    assert len(github.comments) == 1


@pytest.mark.parametrize("has", ["pip", "uv", "nothing", "pytest_memleak"])
def test_a_python_without_the_package_gets_the_actions_own(new_job, tmp_path, has):
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,), scripts = tmp_path.glob("venv/lib/*/site-packages"), tmp_path / "venv/bin"
    (scripts / "bash").symlink_to(shutil.which("bash"))
    if has == "uv":
        (scripts / "uv").write_text('#!/bin/sh\necho "$@"')
        (scripts / "uv").chmod(0o755)
    elif has != "nothing":
        (packages / has).mkdir()
        (packages / has / "__init__.py").touch()
        (packages / has / "__main__.py").write_text("import sys; print(*sys.argv[1:])")
    job = new_job(python="python")
    job.env |= {"PATH": str(scripts), "PYTHONPATH": ""}
    status, words = {
        "pip": (0, f"install {ROOT.resolve()}\n"),
        "uv": (0, f"pip install --python {scripts / 'python'} {ROOT.resolve()}\n"),
        "nothing": (1, "no pip or uv"),
        "pytest_memleak": (1, "too old"),
    }[has]
    assert job.step("install", shell=True) == status and words in job.log


def test_only_the_tests_decide_and_no_script_has_an_expression():
    *early, test, upload, publish = mock_github.action()["runs"]["steps"]
    assert all("${{" not in step["run"] for step in (*early, test, publish))
    assert "token" not in str(test).lower() and "continue-on-error" not in test
    assert all(s["continue-on-error"] and "!cancelled()" in s["if"] for s in (upload, publish))


def test_the_example_publishes_to_pages_only_when_asked():
    jobs = pytest.importorskip("yaml").safe_load(EXAMPLE.read_text())["jobs"]
    assert "vars.MEMLEAK_PAGES == 'true'" in jobs["history"]["if"]
    assert "pages" not in f"{jobs['memory']}{mock_github.action()}".lower()
    wanted = [step["with"]["name"] for step in jobs["history"]["steps"] if "download" in str(step)]
    assert wanted == [NAME]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_action_and_the_workflows(tmp_path):
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    page = (ROOT / "docs/how-to/gate-pull-requests.md").read_text()
    workflow = page.partition("```yaml")[2].partition("```")[0]
    for name, text in {"example": EXAMPLE.read_text(), "page": workflow}.items():
        (workflows / f"{name}.yml").write_text(text.replace("OWNER/pytest-memleak@REF", "./"))
    # actionlint does not look into an action's steps, so they are also given to it as a job.
    metadata = mock_github.action()
    inputs = {name: {"type": "string"} for name in metadata["inputs"]}
    job = {"runs-on": "ubuntu-latest", "strategy": {"matrix": {"n": [1]}}}
    job["outputs"] = {name: output["value"] for name, output in metadata["outputs"].items()}
    jobs = {"steps": job | {"steps": metadata["runs"]["steps"]}}
    workflow = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": jobs}
    (workflows / "steps.yml").write_text(json.dumps(workflow, indent=1))
    # GitHub documents `concurrency.queue`, which actionlint 1.7.12 does not know.
    command = ["actionlint", "-ignore", 'unexpected key "queue"']
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
