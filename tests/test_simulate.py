"""Tests and commands on a simulated GPU, over a real CUDA build of torch."""

import pytest
from harness import SUITES, Watched, marked_line, needs_a_cuda_build, slow

pytestmark = [pytest.mark.cuda, needs_a_cuda_build]
CHECK = "made-up-values"


def line(tag):
    return f"test_simulated.py:{marked_line(SUITES / 'simulated.py', tag)}"


@pytest.fixture(scope="module")
def suite(run_suite):
    return run_suite("simulated", "--memleak-report", env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    "name",
    [
        *("clean", "values", "random_values", "a_graph_and_a_transform", "collectives"),
        *("convolutions[single]", "convolutions[brain]", "recurrent_layers"),
        *("a_full_gpu[1000]", "a_cache_that_fills_the_gpu", "a_workspace[260]"),
    ],
)
def test_it_passes_with_nothing_made_up(suite, name):
    suite[name].assert_passed()
    assert suite[name].checks == {}


@pytest.mark.parametrize(
    "name",
    [
        *map("made_up_values_look_healthy[{}]".format, (10, 100_000, 2_000_000)),
        *map("a_scaler_lets_the_optimizer_step[{}]".format, (False, True)),
    ],
)
def test_it_passes(suite, name):
    suite[name].assert_passed()


def test_every_output_says_simulated(suite):
    assert {case.entry["simulated"] for case in suite.cases.values()} == {"t4", "h100"}
    assert suite["clean"].properties["memleak_simulated"] == "t4"
    for case in suite.cases.values():
        assert case.entry["message"].partition("\n")[0].endswith(" (simulated t4)") == (
            case.verdict != "pass"
        )
    assert "This ran on a simulated t4." in suite.stdout
    assert "(simulated h100)" in (suite.folder / "memleak-report/index.html").read_text()


def test_a_leak_has_its_line_and_leaves_the_host_alone(suite):
    case = suite["kept_values_are_not_host_memory"]
    case.assert_failed("leak", "^CUDA memory on rank 0", line("kept"))
    assert case.entry["cuda_mb_per_1k"] == pytest.approx(51.2, rel=0.01)
    assert case.entry["host_mb_per_1k"] < 2


def test_the_driver_is_exact_so_a_short_run_is_enough(suite):
    assert suite["clean"].entry["steps"] < 400
    case = suite["a_small_leak_outside_the_allocator"]
    case.assert_failed("leak", "outside torch's allocator")
    assert case.entry["cuda_mb_per_1k"] == pytest.approx(8, rel=0.02)


def test_a_made_up_shape_is_the_largest_and_is_named(suite):
    case = suite["a_reused_block_has_no_old_values"]
    case.assert_passed()
    assert f"A shape at {line('shape')} " in case.checks[CHECK]


def test_a_size_that_a_kernel_reads_back_is_not_silent(suite):
    assert "was given zeros" in suite["a_sparse_gradient"].checks[CHECK]


def test_a_branch_is_named_and_printing_is_none(suite):
    case = suite["a_branch"]
    case.assert_passed()
    assert f"next at {line('branch')} depends" in case.checks[CHECK]
    assert line("read") not in case.checks[CHECK]
    assert line("read") in case.entry["ranks"][0]["notes"][-1]


@pytest.mark.parametrize("form", ["test", "break", "variable"])
def test_a_made_up_value_makes_no_hang(suite, form):
    suite[f"a_loop_that_waits_for_a_value[{form}]"].assert_failed(
        "error", f"loop at .*{line(form)} "
    )


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_missing_call_is_an_error_that_names_it(suite, is_caught):
    case = suite[f"a_missing_call[{is_caught}]"]
    case.assert_failed("error")
    assert case.entry["message"].startswith("The job called cusolverDnCreate")


def test_a_job_inside_the_margin_is_inconclusive(suite):
    suite["a_full_gpu[100]"].assert_failed("inconclusive", "fits GPU 0, but with less than 315 MB")
    suite["a_workspace[230]"].assert_failed("inconclusive", "within the margin", "cuDNN")
    suite["a_workspace[200]"].assert_failed("over_peak", "cuDNN")


def test_a_job_that_does_not_fit(suite):
    suite["a_full_gpu[-100]"].assert_failed("error", "doesn't fit")
    assert suite["a_full_gpu[-100]"].entry["out_of_memory"]["cause"] == "does-not-fit"
    suite["the_model_does_not_fit"].assert_failed("error", "out of memory")


def test_a_peak_in_the_optimizer_is_not_helped_by_a_smaller_batch(suite):
    case = suite["what_would_help[2]"]
    case.assert_failed("over_peak", "the optimizer's temporaries and the rest 2", "fused=True")
    assert "Use a batch" not in case.text


def test_a_peak_of_activations_has_its_line_and_its_curve(suite):
    case = suite["what_would_help[200]"]
    case.assert_failed("over_peak", r"Use a batch of about \d\d%", line("wide"), "`Wide`")
    curve = case.entry["ranks"][0]["step_peak"]["curve"]
    layers = (curve[f"{name}_mb"] for name in ("gradients", "activations", "temporaries"))
    highest = curve["start_mb"] + max(map(sum, zip(*layers, strict=True)))
    assert highest == pytest.approx(case.entry["peak_mb"], rel=0.01)
    assert max(curve["gradients_mb"]) == pytest.approx(100, abs=0.1)


def test_an_out_of_memory_error_names_what_holds_the_memory(suite):
    said = "first step adds 200 MB", "far under", "have room for 16.5 GB: v100-32gb", line("wide")
    suite["what_would_help[2000]"].assert_failed("error", *said, r"`Wide` 8(\.0\d)? GB")


def test_only_plain_attention_keeps_its_scores(suite):
    scores_mb = 2 * 8 * 4096**2 * 4 / 1e6
    for kind in ("MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"):
        (case := suite[f"attention[{kind}]"]).assert_passed()
        assert (case.entry["peak_cuda_mb"] > scores_mb) == (kind == "MATH")


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_sharding_halves_what_ddp_needs(suite, kind):
    whole, sharded = suite["sharding[ddp]"], suite[f"sharding[{kind}]"]
    whole.assert_passed()
    sharded.assert_passed()
    # Weights, gradients, buckets, two moments and the optimizer's temporary each have 268 MB.
    assert whole.entry["peak_cuda_mb"] == pytest.approx(6 * 268.6, rel=0.03)
    assert sharded.entry["peak_cuda_mb"] == pytest.approx(5 * 268.6 / 2, rel=0.1)


JOB = """
import os, torch, torch.distributed as dist
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000).cuda())
optimizer, kept = torch.optim.SGD(model.parameters()), []
torch.save(model.state_dict(), "weights.pt")
while True:
    loss = model(torch.ones(8, 1000, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    kept.append(torch.empty(100_000 * rank, device="cuda", dtype=torch.uint8))
"""


def test_a_command_is_stopped_and_saves_nothing(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "weights.pt").write_text("real")
    torchrun = ["torchrun", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    done = Watched(tmp_path, "--simulate=2xL4", "--set=max_steps=400", *torchrun, "job.py").wait()
    done.assert_ended(1, "leak", r"CUDA memory on rank 1 .*\(simulated l4\)", "job.py:13")
    assert (tmp_path / "weights.pt").read_text() == "real"
    assert "Traceback" not in done.stderr and "death signal" not in done.stderr
    assert sum(bool(process["gpu_mb"]) for process in done.entry["timeline"]) == 2


@pytest.mark.parametrize(("options", "is_kept"), [(["--keep-writes"], True), slow([], False)])
def test_writes_can_be_kept(tmp_path, options, is_kept):
    done = Watched(tmp_path, "--simulate=t4", *options, "sh", "-c", "echo made up >weights").wait()
    assert done.entry["simulated"] == "t4"
    assert (tmp_path / "weights").exists() == is_kept


def test_a_missing_compiler_gets_one_sentence(tmp_path):
    env = {"CC": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    done = Watched(tmp_path, "--simulate=t4", "true", env=env).wait()
    assert (done.code, done.stderr.count("\n")) == (2, 1)
    assert "`no-such-compiler` was not found; install gcc" in done.stderr


def test_two_first_uses_at_once_leave_one_whole_library(tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path / "a cache")}
    probe = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    runs = []
    for name in "ab":
        (tmp_path / name).mkdir()
        runs.append(Watched(tmp_path / name, "--simulate=t4", "python", "-c", probe, env=env))
    assert [run.wait().stdout for run in runs] == ["0\n", "0\n"]
    (built,) = (tmp_path / "a cache/pytest-memleak").iterdir()
    assert all(path.name.startswith("lib") for path in built.iterdir())
