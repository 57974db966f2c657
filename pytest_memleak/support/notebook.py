"""Draws a result in Jupyter. The drawing needs no script, so it shows in a saved notebook too."""

from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from . import text

_WIDTH, _HEIGHT = 480, 110
# The chart spans at least this many bytes, or jitter would look like growth.
_LEAST_RANGE = 1_000_000
_TEMPLATE = """<div>
<p><b style="color:#fff;background:{{ '#1a7f37' if passed else '#c4222e' }};padding:1px 8px;\
border-radius:9px">{{ verdict }}</b> <code>{{ name }}</code></p>
{% if points %}<svg viewBox="-90 -8 590 142" width="590" style="max-width:100%" role="img" \
font-size="11" fill="currentColor"><title>{{ signal }}</title>
<path d="M0 0V110H480" fill="none" stroke="currentColor" opacity=".4"/>
<polyline points="{{ points }}" fill="none" stroke="#2f81f7" stroke-width="2"/>
<g text-anchor="end"><text x="-6" y="8">+{{ height }}</text><text x="-6" y="110">{{ low }}</text>
<text x="480" y="126">step {{ last }}</text></g><text y="126">{{ signal }}</text></svg>{% endif %}
<pre style="white-space:pre-wrap">{{ message }}</pre></div>"""


class Trace(NamedTuple):
    """The samples of one signal."""

    signal: str
    steps: Sequence[int]
    values: Sequence[int]


def render(name: str, verdict: str, passed: bool, message: str, trace: Trace | None) -> str:
    chart = _chart(trace) if trace and len(trace.steps) > 1 else {}
    template = jinja2.Environment(autoescape=True).from_string(_TEMPLATE)
    return template.render(chart, name=name, verdict=verdict, passed=passed, message=message)


def _chart(trace: Trace) -> dict[str, str]:
    """Returns the template's variables for the chart."""
    low, last = min(trace.values), max(trace.steps[-1], 1)
    height = max(max(trace.values) - low, _LEAST_RANGE)
    points = " ".join(
        f"{_WIDTH * step / last:.1f},{_HEIGHT * (1 - (value - low) / height):.1f}"
        for step, value in zip(trace.steps, trace.values, strict=True)
    )
    labels = {"last": f"{last:,}", "low": text.size(low), "height": text.size(height)}
    return {"signal": trace.signal, "points": points, **labels}
