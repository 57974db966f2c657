"""A result in Jupyter. It needs no script, so it shows in a saved notebook too."""

from collections.abc import Sequence

import jinja2

from . import text

Trace = tuple[str, Sequence[int], Sequence[int]]

_WIDTH, _HEIGHT, _LEAST_RANGE = 480, 110, 1_000_000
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


def render(name: str, verdict: str, passed: bool, message: str, trace: Trace | None) -> str:
    words = {"name": name, "verdict": verdict, "passed": passed, "message": message}
    if trace and len(trace[1]) > 1:
        signal, steps, values = trace
        low, last = min(values), max(steps[-1], 1)
        height = max(max(values) - low, _LEAST_RANGE)  # or jitter would look like growth
        points = " ".join(
            f"{_WIDTH * step / last:.1f},{_HEIGHT * (1 - (value - low) / height):.1f}"
            for step, value in zip(steps, values, strict=True)
        )
        words |= {"signal": signal, "points": points, "last": f"{last:,}"}
        words |= {"low": text.size(low), "height": text.size(height)}
    return jinja2.Environment(autoescape=True).from_string(_TEMPLATE).render(words)
