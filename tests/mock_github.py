"""A GitHub on loopback that follows the documented REST API, and a runner for `action.yml`."""

import io
import json
import os
import re
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from pytest_memleak.action.__main__ import main

ROOT = Path(__file__).parents[1]
TOKEN = "ghs_made_up_for_the_tests"
BASE, HEAD = "b" * 40, "c" * 40
NAME = "memleak-memory"
REPOSITORY_ID, FORK_ID = 1, 2
BOT = "github-actions[bot]"
PREFIX = "/api/v3/repos/owner/repo/"  # GitHub Enterprise Server has its API under a path.
SILENCE = "silence"
DENIED = 403, {"message": "Resource not accessible by integration"}, {}
NOT_FOUND = 404, {"message": "Not Found"}, {}


def action():
    return pytest.importorskip("yaml").safe_load((ROOT / "action.yml").read_text())


def zipped(contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(self.command, self.path, self.headers, sent)
        if answer == SILENCE:
            self.rfile.read(1)  # This returns when the client gives up.
            return
        status, body, headers = answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass


def serve(answer):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.answer, server.url = answer, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
    return server


class GitHub:
    def __init__(self):
        self.artifacts, self.comments, self.zips, self.events = [], [], {}, {}
        self.requests, self.storage_headers, self.faults = [], [], {}
        self.may_write, self.head = True, HEAD
        self.api, self.storage = serve(self._answer), serve(self._stored)

    def close(self):
        for server in (self.api, self.storage):
            server.shutdown()
            server.server_close()

    def keep(self, content, commit=BASE, name=NAME, event="push", expired=False, **origin):
        """Adds an artifact, which is newer than all before it."""
        number = len(self.artifacts) + 1
        run = {"id": 1000 + number, "head_branch": "main", "head_sha": commit}
        run |= {"repository_id": REPOSITORY_ID, "head_repository_id": REPOSITORY_ID} | origin
        artifact = {"id": number, "name": name, "size_in_bytes": len(content), "expired": expired}
        self.artifacts.insert(0, artifact | {"workflow_run": run})
        self.zips[number], self.events[run["id"]] = content, event
        return self.artifacts[0]

    def comment(self, body, login=BOT):
        user = login and {"login": login, "type": "Bot" if "[bot]" in login else "User"}
        self.comments.append({"id": len(self.comments) + 1, "user": user, "body": body})
        return self.comments[-1]

    def fail(self, pattern, answer, times=99):
        self.faults[pattern] = [answer] * times

    def _stored(self, method, path, headers, sent):
        self.storage_headers.append(dict(headers))
        return 200, self.zips[int(urlsplit(path).path[1:])], {}

    def _answer(self, method, url, headers, sent):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        self.requests.append(f"{method} {url.removeprefix(PREFIX)}")
        for pattern, answers in self.faults.items():
            if answers and re.search(pattern, self.requests[-1]):
                return answers.pop()
        if headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"message": "Bad credentials"}, {}
        if method == "GET":
            return self._get(path, query)
        return self._write(method, path.removeprefix(PREFIX), json.loads(sent)["body"])

    def _get(self, path, query):
        match path.removeprefix(PREFIX).split("/"):
            case ["actions", "artifacts"]:
                named = [a for a in self.artifacts if a["name"] == query.get("name", a["name"])]
                page, links = self._page(named, path, query)
                return 200, {"total_count": len(named), "artifacts": page}, links
            case ["actions", "artifacts", number, "zip"]:
                if self.artifacts[-int(number)]["expired"]:
                    return 410, {"message": "Artifact has expired"}, {}
                return 302, b"", {"Location": f"{self.storage.url}/{number}?sig=signed"}
            case ["actions", "runs", number]:
                return 200, {"id": int(number), "event": self.events[int(number)]}, {}
            case ["issues", "7", "comments"]:
                return 200, *self._page(self.comments, path, query)
            case ["pulls", "7"]:
                return 200, {"number": 7, "head": {"sha": self.head}}, {}
        return NOT_FOUND

    def _page(self, items, path, query):
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        last = -(-len(items) // size)
        pages = {"prev": page - 1} if page > 1 else {}
        pages |= {"next": page + 1, "last": last} if page < last else {}
        links = ", ".join(
            f'<{self.api.url}{path}?{urlencode(query | {"page": number})}>; rel="{rel}"'
            for rel, number in pages.items()
        )
        return items[(page - 1) * size : page * size], {"Link": links} if links else {}

    def _write(self, method, path, body):
        if not self.may_write:
            return DENIED
        if len(body) > 65_536:
            return 422, {"message": "Validation Failed"}, {}
        match method, *path.split("/"):
            case "POST", "issues", "7", "comments":
                return 201, self.comment(body), {}
            case "PATCH", "issues", "comments", number:
                self.comments[int(number) - 1]["body"] = body
                return 200, self.comments[int(number) - 1], {}
        return NOT_FOUND


class Job:
    """Runs the steps of `action.yml`, each with the variables that the file gives it."""

    def __init__(self, github, folder, kind="pull_request", branch="main", fork=False, **values):
        self.github, self.folder, self.log = github, folder, ""
        metadata = action()
        self.steps = {step.get("id"): step for step in metadata["runs"]["steps"]}
        self.steps |= {"install": metadata["runs"]["steps"][0], "publish": self.steps[None]}
        inputs = {name: given["default"] for name, given in metadata["inputs"].items()}
        inputs |= {"python": sys.executable} | values
        self.values = {f"inputs.{name}": value for name, value in inputs.items()}
        self.values["github.token"] = TOKEN
        self.values["toJSON(matrix)"] = json.dumps(values.get("matrix"), indent=2)
        head = {"sha": HEAD, "repo": {"id": FORK_ID if fork else REPOSITORY_ID}}
        base = {"sha": BASE, "ref": branch, "repo": {"id": REPOSITORY_ID}}
        group = {"base_sha": BASE, "base_ref": f"refs/heads/{branch}", "head_sha": HEAD}
        event = {"pull_request": {"number": 7, "base": base, "head": head}, "merge_group": group}
        (folder / "event.json").write_text(json.dumps(event))
        (folder / "summary").write_text("")
        self.env = {
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_API_URL": f"{github.api.url}/api/v3",
            "GITHUB_EVENT_NAME": kind,
            "GITHUB_EVENT_PATH": str(folder / "event.json"),
            "GITHUB_JOB": "memory",
            "GITHUB_OUTPUT": str(folder / "output"),
            "GITHUB_REPOSITORY": "owner/repo",
            "GITHUB_RUN_ID": "5",
            "GITHUB_SERVER_URL": github.api.url,
            "GITHUB_SHA": BASE,
            "GITHUB_STEP_SUMMARY": str(folder / "summary"),
            "RUNNER_TEMP": str(folder),
            "no_proxy": "127.0.0.1",
        }

    @property
    def summary(self):
        return (self.folder / "summary").read_text("utf-8")

    @property
    def report(self):
        return Path(self.values["steps.prepare.outputs.report-dir"])

    def _expand(self, value):
        return re.sub(r"\$\{\{ (.+?) \}\}", lambda found: self.values.get(found[1], ""), value)

    def step(self, name, shell=False):
        """Returns the step's exit status. Without `shell` it runs in this process, for speed."""
        step, output = self.steps[name], self.folder / "output"
        env = self.env | {key: self._expand(value) for key, value in step["env"].items()}
        output.write_text("")
        if shell:
            bash = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(bash, cwd=self.folder, env=os.environ | env, timeout=120, **pipes)
            status, log = done.returncode, done.stdout
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "stdout", io.StringIO())
                for key, value in env.items():
                    patch.setenv(key, value)
                status, log = main(step["run"].split()[-1:]), sys.stdout.getvalue()
        self.log += log
        for line in output.read_text().splitlines():
            key, _, value = line.partition("=")
            self.values[f"steps.{name}.outputs.{key}"] = value
        return status

    def upload(self, **origin):
        given = {key: self._expand(str(v)) for key, v in self.steps["upload"]["with"].items()}
        contents = {file.name: file.read_bytes() for file in Path(given["path"]).iterdir()}
        self.github.keep(zipped(contents), name=given["name"], **origin)
