"""Every kind of host memory is seen, bounded growth is not failed, and limits are respected."""

import ctypes.util
import json
import os
import subprocess
import sys

import pytest
from harness import slow

from pytest_memleak.probes import limits
from pytest_memleak.probes.children import Children
from pytest_memleak.recording import Room

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and glibc")


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("host_memory", slow=["tiny_budget[200]"])


@pytest.mark.parametrize(
    ("name", "rate", "said"),
    [
        ("malloc", 10, "The growth is in the heap"),
        ("small_objects", 10.2, "small Python objects"),
        ("mmap", 82, "outside malloc, from mmap"),
        ("shared", 12.3, "shared memory"),
        ("worker", 20.2, r"DataLoader worker 1 \(pid \d+\)"),
        ("parent_leak_is_not_counted_twice", 20.4, "the heap"),
        ("fragmentation", 82, "heap fragmentation"),
        slow("tiny_budget[200]", 0.2, "The budget is 0.1"),
        ("fast_leak_under_a_limit", 500_000, "limit is reached"),
        ("sudden_fast_leak", 300_000, "limit is reached"),
    ],
)
def test_leaks(suite, name, rate, said):
    suite[name].assert_failed("leak", said)
    assert suite[name].entry["host_mb_per_1k"] == pytest.approx(rate, rel=0.1)
    assert suite[name].entry["confirmed"]


@pytest.mark.parametrize(
    "name",
    [
        "workers_restart",
        "first_pass_over_a_fixed_buffer",
        "one_huge_jump",
        "garbage_is_collected_between_samples",
        "tiny_budget[0]",
        "a_huge_buffer_fills_during_the_warmup",
    ],
)
def test_no_false_alarm(suite, name):
    suite[name].assert_passed()


def test_what_begins_between_samples_is_judged_in_time(suite):
    suite["descriptors_after_a_calm_start"].assert_failed(
        "leak", "open descriptors on rank 0 grows"
    )
    suite["untouched_memory_after_a_calm_start"].assert_failed(
        "leak", "Host memory on rank 0 grows"
    )
    suite["does_not_fit_between_samples"].assert_failed(
        "error", "in step 70, because it doesn't fit"
    )


def test_handles_stop_the_run_before_they_run_out(suite):
    suite["descriptors"].assert_failed(
        "leak", "open descriptors on rank 0 grows by 1,000", "of 256"
    )
    assert suite["descriptors"].entry["steps"] < 200
    suite["threads"].assert_failed("leak", "threads on rank 0 grows by 1,000")


def test_bounded_growth_is_reported(suite):
    suite["buffer_fills"].assert_passed()
    note, _ = (n for n in suite["buffer_fills"].entry["ranks"][0]["notes"] if "/dev/shm" not in n)
    assert note.startswith(("Host memory grew 11.", "Host memory grew 12"))
    assert "until step 304, then levelled off" in note


def test_copy_on_write_warns_and_passes(suite):
    suite["copy_on_write"].assert_passed()
    warning = suite["copy_on_write"].checks["copy-on-write"]
    assert all(part in warning for part in ("MB per 1,000 steps", "at most", "numpy arrays"))
    assert not suite["worker"].checks


def test_the_clock_leaves_a_leak_unconfirmed(suite):
    suite["clock"].assert_failed("leak", "Not confirmed: max_seconds ran out")
    assert not suite["clock"].entry["confirmed"]


def test_out_of_memory_on_the_cpu(suite):
    suite["does_not_fit"].assert_failed(
        "error", r"torch.empty\(2\*\*50", "doesn't fit", "request for 1,126 TB", "parameters"
    )
    grown = suite["out_of_memory_by_growth"]
    grown.assert_failed(
        "leak", "can't allocate memory", "in step 20, because of growth", "10,00\\d MB"
    )
    assert grown.entry["ranks"][0]["signals"][0]["steps"][-1] >= 16


UNDER_ANOTHER_ALLOCATOR = """
import json, sys, torch, pytest_memleak
from pytest_memleak.probes import heap
if sys.argv[1] == "unknown":  # as where torch has a private allocator and malloc no statistics
    heap._candidates = lambda: iter(())
model, kept = torch.nn.Linear(16, 2560), []
def step():
    return model(torch.ones(16)).detach()
clean = pytest_memleak.measure(step)
leak = pytest_memleak.measure(lambda: kept.append(step()), max_steps=1200, diagnose_seconds=0)
figures = clean.verdict, leak.verdict, leak.host_mb_per_1k, leak.environment, leak.message
print(json.dumps(figures))
"""


@pytest.mark.parametrize(
    ("allocator", "library"),
    [
        ("jemalloc", "jemalloc"),
        slow("tcmalloc", "tcmalloc_minimal"),
        ("glibc", None),
        ("unknown", None),
    ],
)
def test_other_allocators(allocator, library):
    env = {"PYTHONMALLOC": "malloc"} if allocator == "glibc" else {}
    if library:
        env["LD_PRELOAD"] = ctypes.util.find_library(library) or pytest.skip(f"no {library}")
    command = [sys.executable, "-c", UNDER_ANOTHER_ALLOCATOR, allocator]
    output = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, check=True)
    clean, leak, rate, environment, message = json.loads(output.stdout)
    assert (clean, leak, environment["allocator"]) == ("pass", "leak", allocator)
    assert rate == pytest.approx(10.6, rel=0.1)
    assert ("No allocator statistics" in message) == (allocator == "unknown")


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/outside/the/container",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_cgroup_limits(tmp_path, line, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"7:cpu:/\n{line}\n")
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "step").mkdir(parents=True)
    (group / "step/memory.max").write_text("max\n")
    (group / files[0]).write_text("4000\n")
    (group / files[1]).write_text("3000\n")
    (group / "memory.stat").write_text(
        f"anon 5\n{files[2]} 300\n{files[2].replace('inactive', 'active')} 200\n"
    )
    assert list(limits.cgroup_rooms(tmp_path)) == [Room(free=1500, limit=4000)]


@pytest.mark.parametrize(
    ("script", "counted"),
    [("torch/_inductor/compile_worker/__main__.py", 0), ("compile_worker/train.py", 1)],
)
def test_only_torchs_own_compile_pool_is_left_out(tmp_path, script, counted):
    path = tmp_path / script
    path.parent.mkdir(parents=True)
    path.write_text("import sys; print(flush=True); sys.stdin.read()")
    children = Children()
    before = children.read(0).processes
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, path], **pipes) as child:
        child.stdout.readline()
        assert children.read(1).processes - before == counted
