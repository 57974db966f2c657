"""Make a test's whole body the step."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .. import pytest_private, text
from ..errors import MemleakError
from ..lazy import refuse_unrun
from ..recording import Setup
from ..run.run import Work
from ..settings import Settings
from ..unpatched import time
from ..verdict.plan import Plan
from . import options
from .fixture import Memleak

_STEP_IS = "a run of the test's body"
_FAIR_TRIAL = 0.05  # of max_seconds, before a body's pace is believed


@contextlib.contextmanager
def repeated(item: pytest.Item, fixture: Memleak, settings: Settings) -> Iterator[None]:
    if not isinstance(item, pytest.Function) or "memleak" in item.fixturenames:
        yield
        return
    body = item.obj
    each = _unmarked(item, settings) if options.UNMARKED in item.stash else contextlib.nullcontext

    @functools.wraps(body)
    def repeat(*arguments: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True

        def step() -> None:
            __tracebackhide__ = True
            with each(fixtures) as given:
                refuse_unrun(body(*arguments, **given))

        roots = {"step": functools.partial(body, *arguments, **fixtures)}
        fixture._drive(step, Work(_STEP_IS, dict(roots)))

    @functools.wraps(body)
    async def repeat_async(*arguments: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True
        for _ in fixture._loop(Work(_STEP_IS, dict(fixtures))):
            with each(fixtures) as given:
                await body(*arguments, **given)

    item.obj = repeat_async if inspect.iscoroutinefunction(body) else repeat
    try:
        yield
    finally:
        item.obj = body


def _unmarked(item: pytest.Item, settings: Settings) -> Callable[[dict[str, Any]], Any]:
    """For a body that was not written to be repeated, and may be too slow for it."""
    plan = Plan.of(settings, Setup())
    needed, runs, since = plan.warmup + plan.least, 0, time.monotonic()

    to_undo = 0

    @contextlib.contextmanager
    def once(fixtures: dict[str, Any]) -> Iterator[dict[str, Any]]:
        nonlocal runs, since, to_undo
        __tracebackhide__ = True
        spent = time.monotonic() - since
        if runs == 1:  # which may have imported or compiled
            since, to_undo = since + spent, pytest_private.things_to_undo(item)
        elif runs == 2 and pytest_private.things_to_undo(item) > to_undo:
            raise MemleakError("each run adds to what its teardown has to undo")
        takes = spent / (runs - 1) * needed if 1 < runs < needed else 0
        if takes > settings.max_seconds and spent > _FAIR_TRIAL * settings.max_seconds:
            raise MemleakError(
                f"it is too slow: {needed:,} runs would take about {text.duration(takes)}, "
                f"and max_seconds is {settings.max_seconds:g}"
            )
        runs += 1
        # These keep all that they have replaced until the test ends, so each run has its own.
        with contextlib.ExitStack() as stack:
            fresh: dict[str, Any] = {}
            if type(fixtures.get("monkeypatch")) is pytest.MonkeyPatch:
                fresh["monkeypatch"] = stack.enter_context(pytest.MonkeyPatch.context())
            kind: Any = type(fixtures.get("mocker"))
            if kind.__name__ == "MockerFixture":
                fresh["mocker"] = kind(item.config)
                stack.callback(fresh["mocker"].stopall)
            yield fixtures | fresh

    return once
