function traces(signal, warmup) {
  const scale = signal.counted ? 1 : 1000;
  const line = (name, x, y, style, extra) => ({ name, x, y, mode: "lines", line: style, ...extra });
  const [steps, raw] = signal.points;
  const values = raw.map((value) => value / scale);
  const drawn = [];
  if (signal.fit) {
    const [level, rate, low, high] = signal.fit;
    const ends = [warmup, steps.at(-1)];
    const half = (ends[1] - ends[0]) / 2000;
    const middle = level / (scale * scale) - rate * half;
    const through = (slope) => [middle - slope * half, middle + slope * half];
    const band = { fill: "toself", fillcolor: colour("fit") + "40", hoverinfo: "skip" };
    drawn.push(line("99% interval", [...ends, ends[1], ends[0]], [...through(low), ...through(high).reverse()], { width: 0 }, band));
    drawn.push(line("fit", ends, through(rate), { color: colour("fit"), width: signal.main ? 5 : 3 }));
    if (signal.budget !== null) {
      const start = through(rate)[0];
      drawn.push(line("budget", ends, [start, start + 2 * signal.budget * half], { color: colour("bad"), dash: "dash", width: 1.5 }));
    }
  }
  if (signal.baseline) {
    // Moved to the same height at the end of the warm-up, so that the slopes can be compared.
    const [oldSteps, old] = signal.baseline;
    const meet = Math.min(warmup, oldSteps.at(-1));
    const at = (xs, ys) => ys[Math.max(xs.findLastIndex((x) => x <= meet), 0)];
    const shift = at(steps, raw) - at(oldSteps, old);
    drawn.push(line("baseline", oldSteps, old.map((value) => (value + shift) / scale), { color: colour("muted"), dash: "dot" }));
  }
  drawn.push(line("measured", steps, values, { color: colour("line"), width: 1.5 }));
  return drawn;
}

const frame = () => ({
  margin: { l: 10, r: 10, t: 8, b: 10 },
  paper_bgcolor: colour("page"),
  plot_bgcolor: colour("page"),
  font: { color: colour("muted"), size: 11 },
});

const axis = (text) => ({ title: { text }, gridcolor: colour("rule"), zeroline: false, automargin: true, exponentformat: "none" });

function plot(grid, signal, warmup) {
  const figure = add(grid, "figure", signal.main ? "main" : "");
  const caption = add(figure, "figcaption", "");
  add(caption, "b", "", signal.name === "live" ? "live host memory" : signal.name.replace("_", " "));
  if (signal.fit) {
    const rate = signal.fit[1].toLocaleString("en", { maximumFractionDigits: 2, signDisplay: "exceptZero" });
    add(caption, "span", "muted", ` ${rate}${signal.counted ? "" : " MB"} per 1,000 steps`);
  }
  const titled = (title) => axis(signal.main ? title : "");
  const shade = { type: "rect", x0: 0, x1: warmup, yref: "paper", y0: 0, y1: 1, layer: "below", line: { width: 0 }, fillcolor: colour("muted") + "26" };
  const label = { text: "warm-up", x: 0, xanchor: "left", yref: "paper", y: 1, yanchor: "top", showarrow: false };
  const layout = {
    ...frame(),
    xaxis: titled("step"),
    yaxis: titled(signal.counted ? "count" : "MB"),
    shapes: [shade],
    annotations: signal.main && warmup ? [label] : [],
    showlegend: signal.main,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom", traceorder: "reversed" },
  };
  return () => Plotly.newPlot(add(figure, "div", "plot"), traces(signal, warmup), layout, { displayModeBar: false, responsive: true });
}

function stack(holder, { seconds, sides, phases }, side) {
  const figure = add(holder, "figure", "main timeline");
  const caption = add(figure, "figcaption", "");
  add(caption, "b", "", `${side} memory of the job's processes`);
  add(caption, "span", "muted", phases.length ? " The bar above the chart shows the phases." : "");
  const units = [[3600, "hours"], [60, "minutes"], [1, "seconds"]];
  const [scale, unit] = units.find(([size]) => seconds.at(-1) >= 3 * size) ?? units.at(-1);
  const x = seconds.map((second) => second / scale);
  // Plotly reads a name as markup.
  const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%{", "% {");
  const layers = sides[side].map(([name, y]) => ({ name: asText(name), x, y, stackgroup: "job", mode: "lines", line: { width: 0.5 } }));
  const colours = { train: "good", eval: "fit", other: "muted" };
  const bars = Object.entries(colours).map(([kind, name]) => {
    const ends = phases.filter(([one]) => one === kind).flatMap(([, start, end]) => [start / scale, end / scale, null]);
    const y = ends.map((end) => (end === null ? null : 0));
    return { name: kind, x: ends, y, yaxis: "y2", mode: "lines", line: { width: 12, color: colour(name) }, hoverinfo: "name" };
  });
  const layout = {
    ...frame(),
    xaxis: axis(unit),
    yaxis: { ...axis("MB"), domain: [0, 0.9] },
    yaxis2: { domain: [0.92, 1], visible: false, fixedrange: true },
    showlegend: true,
    legend: { orientation: "h", y: -0.2, yanchor: "top", traceorder: "normal" },
  };
  const drawn = [...layers, ...bars.filter((bar) => bar.x.length)];
  return () => Plotly.newPlot(add(figure, "div", "plot"), drawn, layout, { displayModeBar: false, responsive: true });
}

function throughAStep(holder, { side, rank, layers }) {
  const figure = add(holder, "figure", "main one-step");
  add(add(figure, "figcaption", ""), "b", "", `${side} memory through one step, on rank ${rank}`);
  const drawn = layers.map(([name, y]) => ({ name, y, stackgroup: "step", mode: "lines", line: { width: 0.5 } }));
  const layout = {
    ...frame(),
    xaxis: { ...axis("from the step's start to its end"), showticklabels: false, showgrid: false },
    yaxis: axis("MB"),
    hovermode: "x",
    showlegend: true,
    legend: { orientation: "h", y: -0.2, yanchor: "top", traceorder: "normal" },
  };
  return () => Plotly.newPlot(add(figure, "div", "plot"), drawn, layout, { displayModeBar: false, responsive: true });
}

async function draw(test) {
  const { ranks, timeline, step } = (await charts)[test.dataset.index];
  const holder = test.querySelector(".charts");
  if (!test.open || holder.childElementCount) return;
  const stacks = Object.keys(timeline?.sides ?? {}).map((side) => stack(holder, timeline, side));
  if (step) stacks.push(throughAStep(holder, step));
  const pending = ranks.flatMap(({ rank, warmup, signals }) => {
    if (ranks.length > 1) add(holder, "h2", "", `Rank ${rank}`);
    const grid = add(holder, "div", "grid");
    return signals.toSorted((a, b) => b.main - a.main).map((signal) => plot(grid, signal, warmup));
  });
  [...stacks, ...pending].forEach((start) => start()); // only now is the grid laid out
}
