"""What a job can do on a simulated GPU. Most bodies assert their own values."""

import ctypes
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import net
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

MB = 10**6
pytestmark = pytest.mark.memleak(simulate="T4")
briefly = pytest.mark.memleak(steps=4, warmup=1, max_mb_per_1k=float("inf"))
on_an_h100 = pytest.mark.memleak(simulate="h100")
on_two = pytest.mark.memleak(ranks=2)


def block(count):
    return torch.empty(int(count), dtype=torch.uint8, device="cuda")


def made_up(*shape):
    return torch.ones(*shape, 2, device="cuda") @ torch.ones(2, device="cuda")


def test_clean(memleak):
    assert torch.cuda.get_device_capability() == (7, 5)
    assert os.environ["WANDB_MODE"] == "disabled"
    memleak.train(net(), batch=torch.ones(8, 16))


@pytest.mark.memleak(max_steps=600)
def test_kept_values_are_not_host_memory(memleak):
    kept = []
    memleak(lambda: kept.append(torch.ones(12_800, device="cuda")))  # culprit: kept


@pytest.mark.memleak(max_steps=400)
def test_a_small_leak_outside_the_allocator(memleak):
    pointer, malloc = ctypes.c_void_p(), ctypes.CDLL("libcudart.so").cudaMalloc
    block(1)
    memleak(lambda: malloc(ctypes.byref(pointer), ctypes.c_size_t(8000)))


@briefly
def test_values(memleak):
    def results(device):
        numbers = torch.tensor([3, 1, 0, 3, 2, 0]).to(device)
        table = torch.zeros(3, 4, device=device)
        table[:, 1] = 5
        table[1:, ::2] += numbers[:2]
        inverse = torch.empty_like(order := numbers.argsort(stable=True))
        inverse.scatter_(0, order, torch.arange(6, device=device))
        return [
            *(2 * numbers + 1, 1 - numbers, numbers / 2, numbers % 2 == 1, table, table.T.half()),
            *(numbers[numbers > 0], numbers.nonzero(), *numbers.unique(return_counts=True)),
            *(numbers.bincount(), numbers.repeat_interleave(numbers), F.one_hot(numbers), inverse),
            *(numbers.cumsum(0), torch.where(numbers > 1, 1.5, numbers), numbers.bool().all()),
            *(torch.cat([numbers, numbers.flip(0)]), table.tril(), F.pad(numbers, (1, 2))),
            *(2**numbers, torch.isin(2, numbers), numbers.cummax(0).values),
            torch.tensor([numbers.equal(numbers + 1), numbers.equal(numbers * 1)]),
            pickle.loads(pickle.dumps(numbers)),
        ]

    for simulated, real in zip(results("cuda"), results("cpu"), strict=True):
        torch.testing.assert_close(simulated.cpu(), real)
    memleak(lambda: None)


@briefly
def test_random_values(memleak):
    def draw(seed):
        torch.cuda.manual_seed(seed)
        return [torch.randperm(50, device="cuda").tolist() for _ in range(2)]

    state = torch.get_rng_state()
    first, second = draw(1)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert draw(1) == [first, second] != draw(2)
    assert torch.equal(state, torch.get_rng_state())
    memleak(lambda: None)


@briefly
def test_a_reused_block_has_no_old_values(memleak):
    for _ in memleak.steps():
        torch.zeros(100, device="cuda")
        assert len(made_up(100).nonzero()) == 100  # culprit: shape


@briefly
def test_a_sparse_gradient(memleak):
    table = nn.Embedding(1000, 8, sparse=True).cuda()
    for _ in memleak.steps():
        table.zero_grad()
        table(torch.arange(3, device="cuda")).sum().backward()
        table.weight.grad.coalesce()


@briefly
def test_a_branch(memleak):
    for _ in memleak.steps():
        loss = made_up(10).mean()
        print(loss, loss.item())  # culprit: read
        if loss > 100:  # culprit: branch
            raise AssertionError


@briefly
@pytest.mark.parametrize("count", [10, 100_000, 2_000_000])
def test_made_up_values_look_healthy(memleak, count):
    values = made_up(count)
    assert values.isfinite().all() and not values.isnan().any() and not (~values.isfinite()).any()
    assert len(values[values > 7]) == (values > 7).sum() == count
    assert 2 < values.argmax() < count - 2
    assert len(set(values.topk(5).indices.tolist())) == 5
    memleak(lambda: None)


@pytest.mark.parametrize("form", ["test", "break", "variable"])
def test_a_loop_that_waits_for_a_value(memleak, form):
    error, is_done = made_up(1), False
    while form == "test" and error > 0.001:  # culprit: test
        pass
    while form == "break":  # culprit: break
        if error.item() < 0.001:
            break
    while not is_done:  # culprit: variable
        is_done = error.item() < 0.001
    memleak(lambda: None)


@briefly
@pytest.mark.parametrize("is_caught", [False, True])
def test_a_missing_call(memleak, is_caught):
    try:
        torch.linalg.svd(made_up(40, 40))
    except RuntimeError:
        if not is_caught:
            raise
    memleak(lambda: None)


@briefly
@pytest.mark.parametrize("spare_mb", [1000, 100, -100])
def test_a_full_gpu(memleak, spare_mb):
    free = torch.cuda.mem_get_info()[0]
    memleak(lambda: block(free - spare_mb * MB))


@briefly
def test_a_cache_that_fills_the_gpu(memleak):
    free = torch.cuda.mem_get_info()[0]
    memleak(lambda: [block(size).numel() for size in (free / 2 - 60 * MB, free / 2 - 40 * MB)])


def convolutions():
    return nn.Sequential(
        nn.Conv2d(4, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.Conv2d(64, 64, 3, groups=8),
        nn.ConvTranspose2d(64, 4, 3),
    )


@briefly
@pytest.mark.parametrize(
    "budget",
    [pytest.param(mb, marks=pytest.mark.memleak(max_peak_cuda_mb=mb)) for mb in (200, 230, 260)],
)
def test_a_workspace(memleak, budget):
    """Its input has 6.6 MB and its output 105, and cuDNN copies both."""
    memleak.forward(nn.Conv2d(4, 64, 3, padding=1, bias=False), batch=torch.ones(100, 4, 64, 64))


@briefly
@on_an_h100
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=["single", "brain"])
def test_convolutions(memleak, kind):
    torch.backends.cudnn.benchmark = True
    memleak.train(convolutions().to(kind), batch=torch.ones(8, 4, 64, 64, dtype=kind))


@briefly
def test_recurrent_layers(memleak):
    layers = nn.LSTM(32, 64, 2, bidirectional=True, dropout=0.1, proj_size=16), nn.GRU(32, 64)
    lengths = torch.tensor([3, 5])
    for _ in memleak.steps():
        for layer in layers:
            packed = nn.utils.rnn.pack_padded_sequence(
                made_up(5, 2, 32), lengths, enforce_sorted=False
            )
            padded, again = nn.utils.rnn.pad_packed_sequence(layer.cuda()(packed)[0])
            padded.sum().backward()
            assert torch.equal(again, lengths)


@briefly
@on_an_h100
@pytest.mark.parametrize(
    "kind", ["MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"]
)
def test_attention(memleak, kind):
    query = torch.ones(2, 8, 4096, 64, device="cuda", dtype=torch.half, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, kind)):
        memleak(lambda: F.scaled_dot_product_attention(query, query, query).sum().backward())


@briefly
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_lets_the_optimizer_step(memleak, fused):
    model, scaler = net().cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for _ in memleak.steps():
        with torch.autocast("cuda"):
            loss = checkpoint(model, made_up(8, 16), use_reentrant=False).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**16
    assert all(state["step"] >= 5 for state in optimizer.state.values()) and optimizer.state


@briefly
def test_a_graph_and_a_transform(memleak):
    graph, signal = torch.cuda.CUDAGraph(), made_up(4, 16_000)
    with torch.cuda.graph(graph):
        doubled = 2 * signal
    memleak(lambda: (graph.replay(), torch.fft.rfft(doubled)))


@briefly
@on_two
def test_collectives(memleak):
    rank, device = memleak.rank, memleak.device
    assert (dist.get_backend(), torch.cuda.device_count()) == ("nccl", 2)

    def own():
        return torch.tensor([rank + 1.0, 10.0 * (rank + 1)], device=device)

    gathered = [None, None]
    dist.all_gather_object(gathered, "x" * 2_000_000 * rank)
    assert [len(one) for one in gathered] == [0, 2_000_000]
    for operation, expected in (("SUM", 3), ("MAX", 2), ("MIN", 1), ("AVG", 1.5)):
        dist.all_reduce(value := own(), getattr(dist.ReduceOp, operation))
        assert value[0] == expected
    dist.broadcast(value := own(), 1)
    assert value.tolist() == [2, 20]
    dist.reduce_scatter(part := own()[:1], list(own().split(1)))
    assert part == [3, 30][rank]
    dist.all_to_all_single(value, own())
    assert value.tolist() == [[1, 2], [10, 20]][rank]
    exchange = [dist.P2POp(dist.irecv, value, 1 - rank), dist.P2POp(dist.isend, own(), 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert value[0] == 2 - rank
    memleak(dist.barrier)


@briefly
@on_two
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp2"])
def test_sharding(memleak, kind):
    """The model has 268 MB."""
    from torch.distributed import fsdp

    with memleak.device:
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
    if kind == "fsdp":
        policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
        model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy)
    elif kind == "fsdp2":
        for module in (*model, model):
            fsdp.fully_shard(module)
    memleak.train(model, batch=torch.ones(2, 2048))


@briefly
def test_the_model_does_not_fit(memleak):
    with torch.device("cuda"):
        model = nn.Linear(100_000, 100_000)
    memleak.forward(model, batch=torch.ones(100_000))


class Wide(nn.Linear):
    def forward(self, x):
        return super().forward(x).repeat(1, 1000).sin()  # culprit: wide


@briefly
@pytest.mark.memleak(max_peak_cuda_mb=1000)
@pytest.mark.parametrize("rows", [2, 200, 2000])
def test_what_would_help(memleak, rows):
    """The model has 100 MB, or for two rows 240. Each row takes 4 MB, several times over."""
    with torch.device("cuda"):
        model = Wide(60_000 if rows == 2 else 25_000, 1000)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in memleak.steps():
        model(torch.ones(rows, model.in_features, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
