"""What each private name of torch, pytest and Python must do. An upgrade fails here first."""

import ctypes
import gc
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from pytest_memleak import MemleakError
from pytest_memleak.compat import kernels_private, pytest_private, python_private, torch_private
from pytest_memleak.distributed.collectives import gloo_group


@pytest.mark.parametrize("module", [torch_private, pytest_private, python_private, kernels_private])
def test_every_name_has_a_contract(module):
    names = re.findall(
        r"^(?:def )?([a-zA-Z]\w+)(?:\(| = )", inspect.getsource(module), re.MULTILINE
    )
    here = Path(__file__).read_text()
    assert not [
        name for name in names if f"{module.__name__.rpartition('.')[2]}.{name}" not in here
    ]


def test_a_feature_that_needs_torch_says_so(monkeypatch):
    assert torch_private.is_installed()
    assert torch_private.require("it") is torch_private.load_if_usable() is torch
    monkeypatch.setattr(torch, "__version__", "1.13.1+cu117")
    assert torch_private.load_if_usable() is None
    oldest = "{}.{}".format(*torch_private.OLDEST_SUPPORTED)
    with pytest.raises(MemleakError, match=f"^it needs torch {oldest} or newer, but torch 1.13.1"):
        torch_private.require("it")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert torch_private.load_if_usable() is None
    with pytest.raises(MemleakError, match=r"^it needs torch, which is not installed"):
        torch_private.require("it")


def test_classes_and_files():
    assert torch_private.loaded() is torch
    assert torch_private.is_torch(torch.nn.Linear, "nn.Module")
    assert (Path(torch.__file__).parents[1] / torch_private.COMPILE_POOL).is_file()
    assert set(torch_private.MODULE_TABLES) <= vars(torch.nn.Module()).keys()
    assert not torch_private.has_a_private_backend()
    if importlib.util.find_spec("torch._lazy"):  # torch 2.16 has none
        assert importlib.util.find_spec(torch_private.LAZY_BACKEND)


def test_the_functions_that_modules_and_backward_pass_through():
    names, layer = set(), torch.nn.Linear(1, 1)

    def note(*_):
        names.update(frame.function for frame in inspect.stack(0))

    layer.register_forward_hook(note)
    layer.weight.register_hook(note)
    layer(torch.ones(1)).backward()
    assert {torch_private.MODULE_CALL, torch_private.BACKWARD_CALL} <= names


def test_what_the_compiler_leaves_alone():
    graphs = []

    def inner(x):
        return x.cos()

    def skipped(x):
        return x.sin()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch_private.never_compile(skipped)
    for function in (skipped, torch_private.without_compiler(inner)):
        torch.compile(function, backend=backend)(torch.ones(1))
    assert not graphs
    torch.compile(inner, backend=backend)(torch.ones(1))
    assert len(graphs) == 1


def test_operators_are_kept_at_exit_and_other_finalizers_run():
    library = torch.library.Library("aten", "IMPL")
    mine = weakref.finalize(library, int)
    torch_private.keep_operators_at_exit()
    finalizers = [f for f in weakref.finalize._registry if (f.peek() or [None])[0] is library]
    assert [(f is mine, f.atexit) for f in finalizers] == [(False, False), (True, True)]


def test_tensors():
    tensor = torch.ones(4, requires_grad=True)
    address = torch_private.storage_address
    assert address(tensor.untyped_storage()) == address(tensor[1:].untyped_storage())
    tensor.register_hook(print)
    assert len(torch_private.backward_hooks(tensor)) == 1
    before = torch_private.owners_in_cpp(tensor)
    view = tensor[1:]
    assert torch_private.owners_in_cpp(view._base) > before
    assert (
        torch_private.owners_of_storage(torch.ones(2)) == 1 < torch_private.owners_of_storage(view)
    )
    assert torch_private.local_part(torch.eye(3).to_sparse()).tolist() == [1, 1, 1]


def test_operators():
    operator = torch.ops.aten.add.out
    assert kernels_private.name(operator) == "add"
    assert torch.ops.aten.copy_.default in kernels_private.cuda_operators()
    assert [*kernels_private.parameters(operator)][2:] == [
        ("alpha", 1, False, False, False),
        ("out", None, True, True, True),
    ]
    assert kernels_private.TENSOR_PRINTER in sys.modules
    with torch.device("meta"), kernels_private.without_python_overrides():
        assert torch.ones(1).is_cpu
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), kernels_private.Unobserved():
        product = weight @ weight
    assert (product.dtype, product.requires_grad) == (torch.float32, False)


def test_graphs():
    before = torch_private.graph_nodes_made()
    tensor = torch.ones(4, requires_grad=True)
    node = tensor.sin().grad_fn
    assert torch_private.node_number(node) == before == torch_private.graph_nodes_made() - 1
    assert [saved.data_ptr() for saved in torch_private.saved_for_backward(node)] == [
        tensor.data_ptr()
    ]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        assert torch_private.pack_hooks() in ((torch.clone,), None)


@pytest.mark.filterwarnings("ignore")
def test_modes():
    class Raising(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: 1 / 0)

    tensor, seen = torch.ones(1).as_subclass(Raising), []
    with torch_private.without_overrides():
        assert tensor.is_leaf
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        torch.jit.trace(lambda x: seen.append(torch_private.jit_is_tracing()) or x, torch.ones(1))
        assert seen[0]
    assert not torch_private.jit_is_tracing()
    with torch.autograd.profiler.profile():
        assert torch_private.profiler_records()
    assert not torch_private.profiler_records()


def test_compiled_wrappers():
    model = torch.nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    assert torch_private.COMPILER in sys.modules
    found = [o for o in gc.get_objects() if torch_private.is_compiled_wrapper(o, model)]
    assert found == [compiled]


def test_cuda_names():
    """A CPU build lacks the compiled ones, but its stubs or its Python code name them."""
    home = Path(torch.__file__).parent
    sources = [home / "_C/__init__.pyi", *home.glob("_dynamo/*.py")]
    assert callable(torch.cuda._get_nvml_device_index) and torch_private.nvml_index
    assert torch_private.PEAK_RESETS[0] in inspect.getsource(torch.cuda.reset_peak_memory_stats)
    # tests/test_cuda_device.py tries these on a CUDA build.
    assert torch_private.before_peak_resets and torch_private.abort_nccl
    functions = [torch_private.cuda_has_context, torch_private.cuda_history_is_on]
    for function in functions + [torch_private.cuda_counts_bytes] * (torch.__version__ >= "2.6"):
        (name,) = re.findall(r"_cuda_\w+", inspect.getsource(function))
        assert hasattr(torch._C, name) or any(name in file.read_text("utf-8") for file in sources)
    for function in (torch_private.record_cuda_history, torch_private.cuda_snapshot):
        (name,) = re.findall(r"memory\.(_\w+)", inspect.getsource(function))
        assert callable(getattr(torch.cuda.memory, name))
    (name,) = re.findall(r"cuda\.(_\w+)", inspect.getsource(torch_private.when_cuda_starts))
    assert "callable" in inspect.signature(getattr(torch.cuda, name)).parameters


def test_groups(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        (group,) = torch_private.process_groups()
        before = torch_private.collectives_started(group)
        dist.all_reduce(torch.ones(1))
        assert torch_private.collectives_started(group) == before + 1
        assert [*torch_private.recording_backends(group)] == ["gloo"]
        depths = torch_private.recorded_stack_depths("gloo", with_stacks=True)
        assert all(depths) and (depths or torch.__version__ < "2.9")
        gloo_group(dist.HashStore(), 0, 1, 60).allreduce([torch.ones(1)]).wait()
        more = len(torch_private.recorded_stack_depths("gloo", with_stacks=False)) - len(depths)
        assert more == bool(depths and torch_private.records_unregistered_groups())
    finally:
        dist.destroy_process_group()


class Stream(IterableDataset):
    def __iter__(self):
        return iter([1, 2])


@pytest.mark.parametrize("data", [[1, 2], Stream()])
def test_loaders(data):
    seen = []

    def spy(original):
        return lambda self, *rest: (seen.append(self), original(self, *rest))[1]

    with torch_private.patched_loader("batch", spy), torch_private.patched_loader("fetch", spy):
        next(iter(DataLoader(data)))
    next(iter(DataLoader(data)))
    loader, fetcher = seen
    assert torch_private.loader_dataset(loader) is fetcher.dataset is data
    assert torch_private.loader_batch_sampler(loader).batch_size == 1
    assert torch_private.is_loader_iterator(loader)
    before = torch_private.loader_position(loader)
    next(loader)
    assert torch_private.loader_position(loader) == before + 1
    ((owner, name),) = torch_private.loader_parts()["worker"]
    assert f"worker.{name}" in inspect.getsource(torch.utils.data.dataloader)
    assert callable(getattr(owner, name))


def test_python(tmp_path):
    assert isinstance(ctypes.pythonapi.Py_IsInitialized, python_private.C_FUNCTION)
    with warnings.catch_warnings(record=True) as recorded:
        assert python_private.recorded_warnings() is recorded
    script = """
import atexit, multiprocessing.util, os, sys
from pytest_memleak.compat import python_private

python_private.set_multiprocessing_folder(sys.argv[1])
atexit.register(print, *python_private.interpreter_flags(), multiprocessing.util.get_temp_dir())
python_private.run_exit_functions()
os._exit(0)
"""
    command = [sys.executable, "-u", "-s", "-c", script, tmp_path]
    *flags, folder = subprocess.check_output(command, text=True).split()
    assert "-s" in flags
    assert folder == str(tmp_path)


def test_pytest(pytester):
    pytester.makeini("[pytest]\nmemleak_steps = 7")
    pytester.makepyfile(
        """
        import os, sys, pytest
        from pytest_memleak.compat import pytest_private

        events = []

        @pytest.fixture
        def resource(request):
            assert len([*pytest_private.pending_fixtures(request.node)]) == 1
            yield
            events.append("closed")

        def test_fixtures(resource, request):
            assert not pytest_private.marked_to_skip(request.node)
            request.node.add_marker("skip")
            assert pytest_private.marked_to_skip(request.node)
            pytest_private.tear_down_until(request.node, None)
            assert events == ["closed"]

        @pytest.fixture(scope="module")
        def lasting():
            return []

        @pytest.fixture
        def fresh(lasting):
            yield len(lasting)
            lasting.append(None)

        def test_another_run(request, fresh, lasting):
            item = request.node
            assert pytest_private.lasting_fixtures(item)["lasting"] is lasting
            if not fresh:
                pytest_private.tear_down_for_another_run(item)
                pytest_private.set_up(item)
                pytest_private.run_test(item)
                assert item.funcargs["fresh"] == 1

        def test_configuration(pytestconfig, tmp_path):
            assert pytest_private.kept_folder(pytestconfig).parent == tmp_path.parent
            assert pytest_private.ini_as_written(pytestconfig, "memleak_steps") == "7"
            assert pytest_private.coverage_file(pytestconfig).endswith(".coverage")
            pytest_private.discard_junit_file(pytestconfig)
            hook, plugin = pytestconfig.hook.pytest_cmdline_main, sys.modules["_pytest.helpconfig"]
            pytest_private.remove_from_hook(hook, plugin)
            assert plugin not in [each.plugin for each in hook.get_hookimpls()]

        def test_capture(pytestconfig, capsys):
            print("said")
            assert pytest_private.capture_buffer(sys.stdout).getvalue() == b"said\\n"

        def test_capture_into(pytestconfig, tmp_path):
            capture = pytestconfig.pluginmanager.get_plugin("capturemanager")
            with open(tmp_path / "err", "w") as file:
                pytest_private.capture_into(pytestconfig, "stderr", file.fileno(), lambda: "taken")
            sys.stderr.write("said")
            assert (tmp_path / "err").read_text() == "said"
            assert capture.read_global_capture().err == "taken"

        def helper():
            raise pytest_private.skip_at_the_test("why")

        def test_skip():
            helper()
        """
    )
    pytester.makeconftest(
        """
        from pytest_memleak.compat import pytest_private

        def pytest_runtest_protocol(item, nextitem):
            if item.name == "test_skip":
                reports = pytest_private.run_unreported(item, nextitem)
                assert [report.outcome for report in reports] == ["passed", "skipped", "passed"]
        """
    )
    result = pytester.runpytest_subprocess("--cov=.", "--junitxml=out.xml", "-rs", "-pno:randomly")
    result.assert_outcomes(passed=5, skipped=1)
    line = (pytester.path / "test_pytest.py").read_text().splitlines().index("def test_skip():")
    result.stdout.fnmatch_lines([f"SKIPPED * test_pytest.py:{line + 1}: why"])
    assert not os.path.exists("out.xml")
