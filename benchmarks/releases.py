"""Real leaks in real releases, which pip installs into a temporary folder.

Each file in suites/releases names the release that leaks, one that is fixed, and the public report.
"""

import ast
import subprocess
import sys
import tempfile

from .common import SUITES, run, show


def main():
    cases = sorted((SUITES / "releases").glob("*.py"))
    wrong, lines, packages, calls = 0, 0, 0, 0
    for case in cases:
        facts = constants(case)
        test = measured(case, facts["LEAKS"], facts["NEEDS"])
        first = next(iter(test["findings"]), {})
        wrong += test["verdict"] != "leak"
        if facts["FIXED"]:
            wrong += measured(case, facts["FIXED"], facts["NEEDS"])["verdict"] != "pass"
        lines += first.get("source", "").endswith("# culprit")
        packages += f"{first.get('package')}=={first.get('version')}" == facts["LEAKS"]
        calls += bool(first.get("call"))
        print(f"{facts['LEAKS']:24}{test['verdict']:8}{first.get('call')}", flush=True)
    show("wrong verdicts, on the leaking releases and the fixed ones", wrong, most=0)
    for name, count in (("line", lines), ("package and version", packages)):
        show(
            f"share of {len(cases)} leaks whose {name} is named first",
            count / len(cases),
            least=0.9,
        )
    show("  and whose call is", calls / len(cases))


def constants(case):
    assignments = (
        node for node in ast.parse(case.read_text()).body if isinstance(node, ast.Assign)
    )
    return {node.targets[0].id: ast.literal_eval(node.value) for node in assignments}


def measured(case, release, needs):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--no-compile"]
        subprocess.run([*pip, "--target", folder, release, *needs], check=True, capture_output=True)
        return run("release", env={"PYTHONPATH": folder, "CASE": case.stem}).tests["release"]
