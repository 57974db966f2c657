"""After a failure: the line, the holder, what it holds, and the limits of the search."""

import collections
import gc
import io
import pickle

import pytest
from harness import SUITES, marked_line, slow

from pytest_memleak.diagnose.diagnosis import Budget, Diagnosis, Leak
from pytest_memleak.diagnose.heap_diff import blame
from pytest_memleak.diagnose.heap_diff.holder import Contents, Gain, Holder, Location
from pytest_memleak.diagnose.heap_diff.routes import Route
from pytest_memleak.signals import LIVE


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("diagnosis", slow=["forkserver"])


@pytest.mark.parametrize(
    ("name", "holder", "said"),
    [
        ("history", "history", r"\(\[64, 4\], float32, cpu, with its autograd graph\).*detach"),
        ("total", "total", r"autograd graph that gains \d+ nodes a step.*Add `loss.item\(\)`"),
        ("buffer", "model.norm.mean", "autograd graph"),
        ("view", "firsts", "a view that pins 40 KB.*clone"),
        ("longer", "seen", "gets longer"),
        ("hooks", "model._forward_hooks", r"\.remove\(\)"),
        ("cache", "table", "Bound the cache"),
        ("small_objects", "log", "items"),
        ("library", "logging.Logger.manager.loggerDict", "This line feeds it"),
        ("stairs", "saved", "items"),
        ("garbage", None, "closes a reference cycle.*collector is off"),
        ("cycle_in_cpp", None, "cycle that only C"),
        ("descriptors", None, "1,000 descriptors behind"),
        ("threads", None, "1,000 threads behind"),
        ("groups", None, "process groups"),
        ("native", None, r"Native memory allocated here.* (19\.\d|20\S*) KB a step"),
        ("extension_keeps_an_object", None, "Py_DECREF"),
        ("module", "1.1", "`1.1` leaks 20(.1)? KB a call; its children and siblings don't"),
        ("fragmentation", "pins", "heap fragmentation.*can pin the free space"),
        ("worker[fork]", "dataset.decoded", "In DataLoader worker 0"),
        slow("worker[forkserver]", "dataset.decoded", "In DataLoader worker 0"),
        ("opaque", "pending", "such as a Work object"),
        ("optimizer", "optimizer.state", "brings ever new ones"),
        ("profiler", None, "give it a `schedule`"),
        ("generator", "seen", "items"),
        ("chain", "latest", "each Frame keeps the one before"),
        ("handlers", "signal.getsignal(SIGUSR1)", "chain"),
        ("through_a_buffer", "keys", "gets longer"),
        ("stream", "file", "is a BytesIO"),
        ("autocast", None, "Enter autocast once a step"),
        ("slow_steps", "kept", "items"),
        ("mock", "tracker._mock_mock_calls", "items"),
        ("watched", "outputs", r"\[5000\], float32"),
        ("two_causes", "large", r"7\d% of the growth.*`small`.*2\d% of the growth"),
    ],
)
def test_the_first_finding_is_the_cause(suite, name, holder, said):
    tag = name.partition("[")[0]
    case, line = suite[name], marked_line(SUITES / "diagnosis.py", tag)
    case.assert_failed("leak", said, f"test_diagnosis.py:{line}   ")
    finding = case.entry["findings"][0]
    assert (finding["line"], finding["holder"]) == (line, holder), case.text
    assert finding["source"].endswith(f"# culprit: {tag}")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("nothing_to_find", "No cause was found. These were looked for: a container"),
        ("out_of_time", r"its time ran out \(diagnose_seconds=0.2\)"),
        ("a_further_step_raises", "a further step raised StopIteration"),
        ("own_error", r"\n  The diagnosis itself failed: TypeError[^\n]*$"),
    ],
)
def test_a_search_that_finds_nothing_leaves_the_verdict(suite, name, said):
    suite[name].assert_failed("leak", "^Host memory on rank 0 grows 20", said)
    assert not suite[name].entry["findings"]


def test_a_compiled_holder(suite):
    pickler, record = pickle.Pickler(io.BytesIO()), []
    pickler.dump(record)
    # Older Pythons hide the memo from the collector, which leaves only the allocation to name.
    visible = any(part is record for part in gc.get_referents(pickler))
    findings = {f["line"]: f["holder"] for f in suite["pickler"].entry["findings"]}
    assert findings[marked_line(SUITES / "diagnosis.py", "pickler")] == (
        "pickler" if visible else None
    )


def test_another_tracer_is_put_back(suite):
    assert "tracer restored: True" in suite["under_a_tracer"].text


def test_a_search_for_the_line_says_when_its_time_ran_out():
    kept = collections.deque()
    diagnosis = Diagnosis(Leak(LIVE, 1000), Budget(seconds=2, deadline=0), roots={})
    location = Location("kept", Route.to(kept), [Route.to(kept)])
    holder = Holder("kept", location, Contents.of(kept), Gain())
    assert list(blame.find_lines(diagnosis, [holder], gap=4)) == []
    assert diagnosis.remarks == [
        "The search for the line stopped because its time ran out (diagnose_seconds=2)."
    ]
