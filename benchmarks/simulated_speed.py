"""A step on the simulated GPU against one on the CPU, and the cost of a large model's verdict."""

import importlib.util
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .common import SUITES, show

SCRIPT = str(SUITES / "language_model.py")
BATCH = 8
IN_FAKEGPU = (
    "import fakegpu, runpy, sys; fakegpu.init(runtime='fakecuda', profile='a100'); "
    "sys.argv.pop(0); runpy.run_path(sys.argv[0])"
)


def main():
    # These come first, since the peak is the highest of any child so far.
    large_model("a100-40gb", "error")  # It runs out of memory.
    large_model("h200", "pass")
    _, seconds = simulated("a100-80gb", "gpt2")
    ours = statistics.median(seconds)
    show("GPT-2 small, 8 x 1,024: a simulated step, ms", 1000 * ours)
    # The whole batch would take over 24 GB on the CPU, where time is proportional to the batch.
    on_the_cpu = BATCH * second_step(SCRIPT, "gpt2-one", "cpu", "2")
    show("  a step on the CPU, as a multiple of that", on_the_cpu / ours, least=200)
    if importlib.util.find_spec("fakegpu"):
        theirs = BATCH * second_step("-c", IN_FAKEGPU, SCRIPT, "gpt2-one", "cuda", "2")
        show("  a step in FakeGPU, as a multiple of that", theirs / ours)


def large_model(gpu, verdict):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result, _ = simulated(gpu, "llama-7b")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    show(f"Llama 7B on {gpu}: the verdict is {verdict}", result["verdict"] == verdict, least=1)
    show(f"  CPU seconds until that verdict, after {result['steps']} steps", seconds, most=60)
    show("  the rank's resident peak, GB", after.ru_maxrss * 1024 / 1e9, most=1.5)


def simulated(gpu, model):
    ours = [sys.executable, "-m", "pytest_memleak", "run", "--json=out.json", f"--simulate={gpu}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*ours, sys.executable, SCRIPT, model, "cuda", "100000"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
        (result,) = json.loads(Path(folder, "out.json").read_text())["tests"]
    return result, list(map(float, said.split()))


def second_step(*arguments):
    return float(subprocess.check_output([sys.executable, *arguments]).split()[-1])
