"""A job with every habit that watching could disturb, and one of many leaks.

At each step it writes all that it can observe of itself into a diary, which no leak changes.
Usage: awkward.py FOLDER WAY COMPANY STEPS LEAK ...
"""

import collections
import copyreg
import ctypes
import gc
import hashlib
import lzma
import mmap
import multiprocessing
import os
import random
import signal
import socket
import sqlite3
import sys
import tempfile
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
from torch import nn

libc = ctypes.CDLL(None)
torch.set_num_threads(1)
SIZE = 40_000  # bytes that a leak keeps at each step


class Diary:
    """Notes each event in a file, with the step in which it came."""

    def __init__(self, folder):
        self.step, self._file = 0, os.open(folder / "diary", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def note(self, *what):
        if self._file:
            os.write(self._file, f"{self.step} {' '.join(map(str, what))}\n".encode())

    def close(self):
        self._file = os.close(self._file)

    def mortal(self, name, value=None):
        value = Thing() if value is None else value
        weakref.finalize(value, self.note, "died:", name).atexit = False
        return value


class Thing:
    pass


def spies(diary):
    """Returns objects that note every call of their methods, and a count of torch's calls."""

    def spy(name):
        def method(self, *_):
            diary.note("called:", name)
            raise AttributeError(name)

        return method

    names = ("getattr", "len", "iter", "getitem", "sizeof", "repr", "eq", "bool", "array", "dir")
    methods = {f"__{name}__": spy(name) for name in names}
    methods |= {"__class__": property(spy("class")), "nbytes": property(spy("nbytes"))}
    calls = collections.Counter()

    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls[getattr(function, "__name__", "")] += 1
            return super().__torch_function__(function, types, args, kwargs)

    made = [type("Spy", (base,), dict(methods))() for base in (object, list, dict)]
    return [*made, torch.ones(4).as_subclass(Counted)], calls


class Leaking(nn.Module):
    def forward(self, x):
        libc.malloc(SIZE)
        return x


def leaks(model, kept):
    """Returns what leaks at each step, by name. Each starts another search."""
    ring, table, never = [], [None] * 5000, threading.Event()
    total = torch.zeros(())

    def graph():
        nonlocal total
        total = total + torch.ones(SIZE // 4, requires_grad=True).sin().sum()

    def bounded():
        ring.append(torch.ones(SIZE // 4))
        if len(ring) > 5000:
            del ring[0]

    def by_index():
        table[len(kept)] = bytes(SIZE)
        kept.append(None)

    def garbage():
        gc.disable()
        thing = Thing()
        thing.itself, thing.ballast = thing, bytes(SIZE)

    def in_c(value):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

    def retained():
        thing = Thing()
        thing.ballast = bytes(SIZE)
        in_c(thing)

    def opaque():
        kept.append(lzma.LZMADecompressor())
        kept[-1].decompress(COMPRESSED)

    def module():
        if not isinstance(model[-1], Leaking):
            model.append(Leaking())

    return {
        "none": bool,
        "container": lambda: kept.append(torch.ones(SIZE // 4)),
        "library": lambda: copyreg._extension_cache.update({object(): bytes(SIZE)}),
        "graph": graph,
        "bounded": bounded,
        "by_index": by_index,
        "garbage": garbage,
        "retained": retained,
        "tensor_in_c": lambda: in_c(torch.ones(SIZE // 4)),
        "bytes_in_c": lambda: in_c(bytes(SIZE)),
        "opaque": opaque,
        "native": lambda: libc.malloc(SIZE),
        "module": module,
        "descriptors": lambda: os.open(os.devnull, os.O_RDONLY),
        "threads": lambda: threading.Thread(target=never.wait, daemon=True).start(),
    }


COMPRESSED = lzma.compress(bytes(100_000), preset=0)[:-20]


def compiled(diary):
    """Returns a function with a graph break, on each side of which it calls a module."""
    layer = nn.Tanh()

    def backend(graph, _):
        diary.note("compiled:", *(node.op for node in graph.graph.nodes))
        return graph.forward

    def function(x):
        x = layer(x.sin())
        if x.isnan().any():
            raise ValueError
        return layer(x) + 1

    return torch.compile(function, backend=backend)


def start_company(diary):
    """Starts threads that allocate without the interpreter lock, and that drop what they make."""
    blob, over = lzma.compress(os.urandom(20_000), preset=0), threading.Event()

    def work():
        try:
            while not over.wait(0.001):
                lzma.decompress(blob)
                tuple(Thing() for _ in range(50))
                buffer = bytearray(100)
                buffer += blob
        except Exception as error:
            diary.note("a thread failed:", repr(error))

    for _ in range(2):
        threading.Thread(target=work, daemon=True).start()
    return over


def train(folder, leak, company, steps=(), drive=None, rate=0.01):
    """Takes a step for each of `steps`, or gives the step to `drive`."""
    config = locals()
    folder.mkdir(parents=True)
    (folder / "status").touch()
    diary = Diary(folder)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer, fast = torch.optim.SGD(model.parameters(), lr=rate), compiled(diary)
    keep = leaks(model, [])[leak]
    spied, torch_calls = spies(diary)
    over = start_company(diary) if company == "threads" else threading.Event()
    os.register_at_fork(before=lambda: diary.note("forked"))

    # What a copy of the process could reach.
    database = sqlite3.connect(folder / "runs.db")
    database.executescript("pragma synchronous=off; create table t(n); insert into t values(0)")
    shared = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    near, far = socket.socketpair()

    # What dies, one at a step: old objects, old cycles, and each step's own.
    old = {number: [diary.mortal(f"old {number}")] for number in range(0, 2000, 3)}
    cycles = {number: [diary.mortal(f"cycle {number}")] for number in (50, 330)}
    for cycle in cycles.values():
        cycle.append(cycle)
    del cycle
    state = {}

    def batches():
        while True:
            batch = {"x": diary.mortal("in a generator", torch.randn(4, 8))}
            yield batch["x"]

    stream, asked, answered, lost = batches(), False, 0, 0

    def files():
        return sorted(os.listdir(folder)), (folder / "status").read_text()

    def on_signal(*_):
        nonlocal asked, answered
        asked, answered = True, answered + 1

    def step():
        nonlocal asked, answered, lost
        diary.step += 1
        old.pop(diary.step, None)
        state["batch"] = [diary.mortal("batch", torch.ones(100))]
        state["graph"] = diary.mortal("saved", torch.ones(2, requires_grad=True)).sin()
        if cycles.pop(diary.step, None):
            gc.collect()
        database.execute("update t set n = n + 1")
        if diary.step % 10 == 8:
            database.commit()
        shared[0] += 1
        near.send(b".")
        diary.note(far.recv(100), shared[0], *database.execute("select n from t"), *files())
        diary.note(spied[-1].sum().item(), dict(torch_calls), random.random(), np.random.rand())
        if answered:
            lost += not asked
            asked, answered = False, 0
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        keep()
        optimizer.zero_grad()
        # The compiler leaves its argument in a cycle, whose end any allocation can move.
        model(fast(next(stream).clone())).square().mean().backward()
        optimizer.step()
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        diary.note(hashlib.sha256(weights).hexdigest(), "signals lost:", lost)
        diary.note(sys.getswitchinterval(), gc.isenabled() or leak == "garbage")

    signal.signal(signal.SIGALRM, on_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    teacher = diary.mortal("teacher")
    try:
        for number in steps:
            local = diary.mortal("local")
            status = open(folder / "status", "r+")  # noqa: SIM115 - the next one closes it
            status.write(f"step {number:5}")
            step()
            del local
            if number in (310, 700):
                del teacher
                teacher = diary.mortal("teacher")
            if number % 50 == 49:
                diary.note(config["rate"], sorted(config))
        if drive:
            drive(step)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        over.set()
        diary.close()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        (folder / "left").write_text(f"{blocked} {tracemalloc.is_tracing()}")
        (folder / "tempdir").write_text(str(tempfile.tempdir))
        database.commit()


def main(folder, way, company, steps, *names):
    """Each leak has a process of its own."""

    def drive(step):
        for _ in range(int(steps)):
            step()

    how = {"drive": drive} if way == "function" else {"steps": range(int(steps))}
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # imports for all of them

    def in_a_fork(leak):
        # torch remakes its pool after a fork, and aborts if autograd's threads do so together.
        torch.set_num_threads(1)
        train(Path(folder, leak), leak, company, **how)

    for leak in names:
        process = multiprocessing.get_context("fork").Process(target=in_a_fork, args=[leak])
        process.start()
        process.join()
        print(leak, "ended with", process.exitcode, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
