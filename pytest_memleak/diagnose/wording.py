"""The one place where what the searches found becomes sentences."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..result import Finding
from ..support import text
from .diagnosis import Bound, Diagnosis, Growth

_AT_MOST = 3  # times the measured rate, for a weight to be believed
_GAINS = ", and gains {rate} a step"
_GRAPH = "{holder} holds an autograd graph that gains {nodes} nodes a step"
_KEPT = ": {rate} a step ({example})"
_NATIVE_FIX = (
    "Free it in the extension, or update that; until then, call it in a process that you restart."
)
# For each cause: what it holds, and the fix.
_CAUSES = {
    "container": ("{holder} {contents}" + _GAINS, "{remedy}"),
    "opaque": (
        "{holder} keeps gaining {noun}s, whose native memory Python cannot weigh",
        "Let each go once it has been used.",
    ),
    "chain": (
        "{holder} leads to a chain in which each {link} keeps the one before" + _GAINS,
        "Cut the link to objects that you are done with.",
    ),
    "optimizer": (
        "{holder} has state for {count:,} parameters, as this line brings ever new ones" + _GAINS,
        "Update the parameter in place, or delete the old one from the optimizer's `state`.",
    ),
    "graph": (
        _GRAPH,
        "Detach it as you store it, or run under torch.no_grad() if nothing is trained.",
    ),
    "sum": (_GRAPH, "Add `{added}.item()` or `{added}.detach()` instead."),
    "grad": (
        _GRAPH,
        "It hangs from `.grad`: set that to None each step, or use torch.autograd.grad.",
    ),
    "growing-tensor": (
        "{holder} is one {itself} that gets longer and gains {rate} a step",
        "Keep a running total or a window of fixed length, or reset it each epoch.",
    ),
    "buffer": (
        "{holder} is a {value[type]} that gains {rate} a step",
        "Empty it before you write again, or write to a file.",
    ),
    "tasks": (
        "{holder} keeps gaining asyncio tasks, with all that they refer to: {rate} a step",
        "Await each task, as with gather or a TaskGroup, or cancel it, and keep none that is done.",
    ),
    "traceback": (
        "{holder} is an exception whose traceback keeps gaining frames, with their variables: "
        "{rate} a step",
        "Raise a new exception each time, or raise `error.with_traceback(None)`.",
    ),
    "retained": (
        "From this line on, {type} is kept, with {rate} a step. No way to it was found from your "
        "variables",
        "Unregister or clear each one when you are done with it, or do this only once.",
    ),
    "retained-opaque": (
        "From this line on, {type} is kept. It may own native memory, which Python cannot weigh",
        "Close or unregister each one when you are done with it.",
    ),
    "hooks": (
        "{holder} holds {count:,} hooks, with all that they refer to" + _GAINS,
        "Register the hook once, or call `.remove()` on the handle that you get.",
    ),
    "garbage": (
        "This line closes a reference cycle through a {type}, and the collector is off, so {rate} "
        "of garbage a step is never freed",
        "Break the cycle or use weakref, or call gc.collect() every so many steps.",
    ),
    "returned": (
        "This callback hands a tensor to autograd, and the two then keep each other alive in a "
        "cycle that only C++ holds" + _KEPT,
        "Return `tensor.detach()` instead.",
    ),
    "hooked": (
        "This line hooks a tensor that then never dies, as when the hook refers to the tensor"
        + _KEPT,
        "Do not use the tensor inside its own hook, or remove the hook after backward.",
    ),
    "cast": (
        "autocast takes this line's input for a weight, and caches its cast until the block ends"
        + _KEPT,
        "Enter autocast once a step, not around the loop, or pass it cache_enabled=False.",
    ),
    "kept": (
        "This line takes a reference to a tensor that is then held out of Python's reach, as in "
        "a cycle through `ctx` or by an extension" + _KEPT,
        "Use ctx.save_for_backward(...), store a `.detach()`, or release the reference.",
    ),
    "passed": (
        "This line hands a tensor to compiled code, and the tensor then never dies" + _KEPT,
        "Do this once, outside the step, or release what it makes or caches.",
    ),
    "made": (
        "A tensor allocated here is never freed, though no Python object was found to keep it"
        + _KEPT,
        "Look at the extension, hook or autograd Function that it is passed to.",
    ),
    "handles": ("This line leaves {handles} behind per 1,000 steps", "{remedy}"),
    "process-group": (
        "This line makes process groups and destroys none: {handles} per 1,000 steps",
        "Make the group once and reuse it, or call dist.destroy_process_group(group).",
    ),
    "ram-file": (
        "This line leaves {rate} a step in shared memory or /dev/shm, which is RAM",
        "Unlink each segment or file once it has been read, as closing it frees nothing.",
    ),
    "profiler": (
        "torch's profiler records at every step, and keeps all its events in native memory",
        "Stop it after a few steps, or give it a `schedule`.",
    ),
    "python-allocation": (
        "Python objects allocated here stay alive, {rate} a step, though nothing was found to "
        "keep them",
        "Look at what they are passed to: an extension may be missing a Py_DECREF.",
    ),
    "cuda-allocation": (
        "CUDA blocks allocated here stay in use, {rate} a step",
        "Follow the tensors that this line makes to where they are kept.",
    ),
    "cuda-outside": (
        "This line takes {rate} a step from the driver, past torch's allocator, and none is freed",
        "Free it in the extension that is called here, or make it once outside the step.",
    ),
    "module": (
        "{holder} leaks {per_call} a call; {others}. The memory is native{function}",
        _NATIVE_FIX,
    ),
    "allocation": (
        "Memory allocated here is never freed: {rate} a step. With other threads running, it "
        "could not be told whether that is native memory or Python objects",
        "Look at the extension that this line calls, and at what it makes or is passed.",
    ),
    "native": (
        "Native memory allocated here{function} is never freed: {rate} a step",
        _NATIVE_FIX,
    ),
}
# A finding's kind is its cause, but for these.
_KINDS = {"opaque": "container", "sum": "graph", "grad": "graph", "retained-opaque": "retained"}
_KINDS |= dict.fromkeys(("returned", "hooked", "cast", "kept", "passed", "made"), "unreachable")
_HANDLE_FIXES = {
    "descriptors": "Close each one, or open it once outside the step.",
    "threads": "Join them or shut their pool down, or start them once outside the step.",
    "processes": "Join them, or start them once outside the step.",
}
_RULED_OUT = {
    "at-rest": "a container or graph that your code can reach",
    "worker": "a holder or a native leak in the DataLoader workers",
    "garbage": "uncollected garbage",
    "holders": "a container, tensor or graph that grows",
    "survivors": "tensors and objects that compiled code keeps",
    "python": "Python objects held by an extension",
    "native": "a single line or module that leaks natively",
}
_REMARKS = {
    "stopped": "The diagnosis stopped because {limit}.",
    "line-stopped": "The search for the line stopped because {limit}.",
    "failed": "The diagnosis itself failed: {error}",
    "step-raised": "The diagnosis ended early, as a further step raised {error}.",
    "no-room": "No steps could be traced, as they would take too much memory.",
    "no-steps": "No steps were left to trace. In a longer loop the line can be found.",
    "other-child": "No line was found in the child process that grows. Only DataLoader workers "
    "that start during the test can be looked into. Watch any other program by itself, with "
    "`pytest-memleak run --step MODULE:FUNCTION -- COMMAND`.",
    "unweighed": "`{holder}` is allowed, but its growth could not be weighed to subtract it.",
    "overran": "The run went on past what looked like a limit of `{holder}`, and it grew on.",
    "cudnn": "If the inputs' shapes vary, this may be cuDNN, which keeps a plan in host memory for "
    "each shape. Pad them to a few shapes, or try `torch.backends.cudnn.enabled = False` to see.",
    "no-snapshot": "No CUDA snapshot was saved: {error}",
    "snapshot": "Open {file} at https://pytorch.org/memory_viz",
}


def remarks(case: Diagnosis) -> tuple[str, ...]:
    limits = {
        "time": f"its time ran out (diagnose_seconds={case.seconds:g})",
        "memory": "further steps would take too much memory",
    }
    ruled_out = "; ".join(_RULED_OUT[search] for search in case.ruled_out if not case.growths)
    said = [f"No cause was found. These were looked for: {ruled_out}."] * bool(ruled_out)
    for about, facts in case.remarks:
        said.append(
            _REMARKS[about].format_map(facts | {"limit": limits.get(facts.get("limit", ""))})
        )
    return tuple(said)


def findings(case: Diagnosis, root: Path, rank: int) -> tuple[Finding, ...]:
    """Files under `root` are named relative to it."""
    made, doubt = [], ""
    for growth in case.growths:
        source = growth.source
        # Where new items lead to old ones, a walk charges them with both.
        too_heavy = (growth.rate or 0) > _AT_MOST * case.leak.rate and not case.leak.fragmented
        words = _words(replace(growth, rate=case.leak.rate) if too_heavy else growth, source)
        kind = _KINDS.get(growth.cause, growth.cause)
        holds, fix = (part.format_map(words) for part in _CAUSES[growth.cause])
        if growth.bound and growth.path not in case.overran:
            fix = _beyond_its_bound(growth.bound, case) or fix
        if "worker" in words:
            holds = f"In DataLoader worker {words['worker']}: {holds}"
        if case.leak.fragmented and "value" in words:
            kind = "fragmentation"
            holds += ": small allocations, each of which can pin the free space around it"
            fix = "Write them into one tensor allocated beforehand, or keep plain Python numbers."
        fix = fix if growth.path else doubt + fix
        if growth.cause == "opaque":
            doubt = f"{words['holder']} may be what keeps it. If not: "
        name = file_name(growth.place[0], root) if growth.place else None
        line = growth.place[1] if growth.place else None
        known = growth.rate is not None and not case.leak.fragmented
        share = round(min((growth.rate or 0) / case.leak.rate, 1.0), 2) if known else None
        path, holds, fix = (text.printable(part) for part in (growth.path or "", holds, fix))
        made.append(Finding(kind, name, line, source, path or None, holds, fix, share, rank))
    return tuple(made)


def file_name(file: str, root: Path) -> str:
    path = Path(file)
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _beyond_its_bound(bound: Bound, case: Diagnosis) -> str | None:
    if bound.shown is False:
        return (
            f"Filled up to its limit, {bound.limit}, it went on growing: let go of old items there."
        )
    if bound.size > case.terms.most_bytes:
        return (
            f"Its limit, {bound.limit}, lets it reach about {text.size(bound.size)}. Lower that, "
            "or raise `max_bounded_mb` if you have the memory."
        )
    return None


def _words(growth: Growth, source: str) -> dict[str, Any]:
    facts, path = growth.facts, growth.path or ""
    example, count, others = facts.get("example"), facts.get("count"), facts.get("others")
    handles = facts.get("handles", {})
    words = {
        "holder": f"`{path}`",
        "rate": text.size(growth.rate or 0),
        "per_call": text.size(facts.get("per_call", 0)),
        "nodes": text.number(facts.get("nodes", 0)),
        "function": f", in {facts['function']}()" if facts.get("function") else "",
        "others": f"so do `{'`, `'.join(others)}`" if others else "its children and siblings don't",
        "handles": " and ".join(f"{text.number(1000 * r)} {name}" for name, r in handles.items()),
        "remedy": _HANDLE_FIXES[next(iter(handles))] if handles else _remedy(growth, source),
        "example": example and _details(example),
    }
    if value := facts.get("value"):
        noun = _noun(example or value)
        contents = (
            f"is a {value['type']}" if count is None else f"holds {text.plural(count, 'item')}"
        )
        if example:
            contents += (
                " that holds"
                if count is None
                else ", with such things as"
                if facts["nested"]
                else ", such as"
            )
            contents += f" {'an' if noun[0].lower() in 'aeio' else 'a'} {noun}"
        words |= {"noun": noun, "itself": _noun(value), "contents": contents}
    return facts | words


def _remedy(growth: Growth, source: str) -> str:
    """For a container."""
    facts = growth.facts | (growth.facts.get("example") or {})
    facts["is_cache"] = facts.get("is_dict") or "cache" in f"{growth.path}{source}".lower()
    remedies = {
        "graph": "Store `.item()` or `.detach()`, or run under torch.no_grad(); and clear it.",
        "pins": "Store a `.clone()`, which lets go of the storage behind the view.",
        "shared": "A worker's batch holds shared memory and a descriptor: keep less, as a "
        "`.clone()`.",
        "swells": "Its length stays the same, and its items get larger: see what goes into them.",
        "fed_elsewhere": "It grew only while other threads ran. If one of them fills it faster "
        "than it is read, make that thread wait, as a bounded queue or a semaphore does.",
        "in_library": "This line feeds it: do it once, outside the step, or release what it "
        "returns.",
        "inside": f"The {facts.get('inside')} object keeps these by itself: use it in a way that "
        "does not, or make a new one now and then.",
        "is_cache": "Bound the cache, as with functools.lru_cache(maxsize=...), or evict old "
        "entries.",
    }
    usual = "Clear it each epoch, bound it with deque(maxlen=...), or keep a running figure."
    return next((remedy for fact, remedy in remedies.items() if facts.get(fact)), usual)


def _noun(specimen: dict[str, Any]) -> str:
    details = _details(specimen)
    return f"{specimen['type']} ({details})" if details else f"{specimen['type']} object"


def _details(specimen: dict[str, Any]) -> str:
    said = [str(specimen[name]) for name in ("shape", "dtype", "device") if name in specimen]
    marks = {
        "sparse": "sparse",
        "pins": f"a view that pins {text.size(specimen.get('pins', 0))}",
        "shared": "in shared memory",
        "graph": "with its autograd graph",
    }
    return ", ".join(said + [mark for fact, mark in marks.items() if specimen.get(fact)])
