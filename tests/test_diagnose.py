"""After a failure: the line, the holder, what it holds, and the limits of the search."""

import gc
import io
import pickle

import pytest
from harness import SUITES, marked_line, slow


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("diagnosis", slow=["forkserver"])


@pytest.mark.parametrize(
    ("name", "kind", "holder"),
    [
        ("history", "container", "history"),
        ("total", "graph", "total"),
        ("buffer", "graph", "model.norm.mean"),
        ("view", "container", "firsts"),
        ("longer", "growing-tensor", "seen"),
        ("hooks", "hooks", "model._forward_hooks"),
        ("cache", "container", "table"),
        ("small_objects", "container", "log"),
        ("library", "container", "logging.Logger.manager.loggerDict"),
        ("stairs", "container", "saved"),
        ("in_an_old_item", "container", "outputs[1234]"),
        ("batches", "container", "previews"),
        ("garbage", "garbage", None),
        ("cycle_in_cpp", "unreachable", None),
        ("descriptors", "handles", None),
        ("threads", "handles", None),
        ("groups", "process-group", None),
        ("native", "native", None),
        ("native_beside_a_cache", "native", None),
        ("extension_keeps_an_object", "python-allocation", None),
        ("module", "module", "1.1"),
        ("module_without_a_replay", "native", "1.1"),
        ("fragmentation", "fragmentation", "pins"),
        ("worker[fork]", "container", "dataset.decoded"),
        slow("worker[forkserver]", "container", "dataset.decoded"),
        ("opaque", "container", "pending"),
        ("optimizer", "optimizer", "optimizer.state"),
        ("profiler", "profiler", None),
        ("generator", "container", "seen"),
        ("chain", "chain", "latest"),
        ("handlers", "chain", "signal.getsignal(SIGUSR1)"),
        ("through_a_buffer", "growing-tensor", "keys"),
        ("stream", "buffer", "file"),
        ("autocast", "unreachable", None),
        ("slow_steps", "container", "kept"),
        ("mock", "container", "tracker._mock_mock_calls"),
        ("watched", "container", "outputs"),
        ("two_causes", "container", "large"),
    ],
)
def test_the_first_finding_is_the_cause(suite, name, kind, holder):
    tag = name.partition("[")[0]
    case, line = suite[name], marked_line(SUITES / "diagnosis.py", tag)
    case.assert_failed("leak", f"test_diagnosis.py:{line}   ")
    finding = case.entry["findings"][0]
    assert (finding["kind"], finding["line"], finding["holder"]) == (kind, line, holder), case.text
    assert finding["source"].endswith(f"# culprit: {tag}")


@pytest.mark.parametrize(
    ("name", "shares"),
    [("native", {None: 1}), ("module", {"1.1": 1}), ("two_causes", {"large": 0.75, "small": 0.25})],
)
def test_each_finding_has_its_share_of_the_growth(suite, name, shares):
    found = {finding["holder"]: finding["share"] for finding in suite[name].entry["findings"]}
    assert found == pytest.approx(shares, abs=0.05)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("history", r"\(\[64, 4\], float32, cpu, with its autograd graph\).*detach"),
        ("total", r"autograd graph that gains \d+ nodes a step.*Add `loss.item\(\)`"),
        ("view", "a view that pins 40 KB.*clone"),
        ("cache", "Bound the cache"),
        ("library", "This line feeds it"),
        ("cycle_in_cpp", "cycle that only C"),
        ("descriptors", "1,000 descriptors behind"),
        ("threads", "1,000 threads behind"),
        ("native", r"Native memory allocated here.* (19\.\d|20\S*) KB a step"),
        ("module", "`1.1` leaks 20(.1)? KB a call; its children and siblings don't"),
        ("fragmentation", "heap fragmentation.*can pin the free space"),
        ("worker[fork]", "In DataLoader worker 0"),
        ("opaque", "such as a Work object"),
        ("chain", "each Frame keeps the one before"),
        ("stream", "is a BytesIO"),
        ("autocast", "Enter autocast once a step"),
        ("watched", r"\[5000\], float32"),
        ("two_causes", r"7\d% of the growth.*`small`.*2\d% of the growth"),
    ],
)
def test_the_wording_says_more_than_the_kind(suite, name, said):
    suite[name].assert_failed("leak", said)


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
