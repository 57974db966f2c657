// Plotly reads some HTML in its labels.
const inert = (words) => words.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const MARKS = { step: ["bad", "solid"], creep: ["fit", "dash"], change: ["muted", "dot"] };

function lines(figure, test, labels) {
  return Object.entries(test[figure]).flatMap(([name, values], index) => {
    const color = colour(index ? "good" : "line");
    const line = { name, x: test.at, text: test.at.map((at) => labels[at]), hovertemplate: "%{text}: %{y}" };
    Object.assign(line, { mode: test.at.length > 60 ? "lines" : "lines+markers", line: { color, width: 1.5 } });
    if (figure === "peak") return [{ ...line, y: values }];
    const known = values.flatMap((value, i) => (value ? [[test.at[i], ...value]] : []));
    const outline = [...known.map(([x, , low]) => [x, low]), ...known.map(([x, , , high]) => [x, high]).reverse()];
    const band = { x: outline.map(([x]) => x), y: outline.map(([, y]) => y), mode: "none", fill: "toself" };
    Object.assign(band, { fillcolor: color + "33", name: "99% interval", hoverinfo: "skip" });
    return [band, { ...line, y: values.map((value) => value?.[0]) }];
  });
}

async function draw(section) {
  const { commits, dates, tests } = await charts;
  const [test, holder] = [tests[section.dataset.index], section.querySelector(".charts")];
  if (!section.open || holder.childElementCount) return;
  const labels = commits.map((commit, at) => inert(`${commit} ${dates[at]}`));
  const ticks = [...commits.keys()].filter((at) => at % Math.ceil(commits.length / 5) === 0);
  const grid = add(holder, "div", "pair");
  const titles = { rate: "Rate, in MB per 1,000 steps", peak: "Peak, in MB" };
  const plots = Object.entries(titles).map(([figure, title]) => {
    const frame = add(grid, "figure", figure);
    add(add(frame, "figcaption", ""), "b", "", title);
    return [figure, add(frame, "div", "plot")];
  });
  for (const [figure, plot] of plots) {
    const marks = test.marks.filter(([, , of]) => of === figure || !of);
    const axis = { gridcolor: colour("rule"), zeroline: false, automargin: true };
    Plotly.newPlot(plot, lines(figure, test, labels), {
      margin: { l: 10, r: 10, t: 8, b: 10 },
      paper_bgcolor: colour("page"),
      plot_bgcolor: colour("page"),
      font: { color: colour("muted"), size: 11 },
      xaxis: { ...axis, range: [-0.5, commits.length - 0.5], tickvals: ticks, ticktext: ticks.map((at) => inert(commits[at])) },
      yaxis: { ...axis, rangemode: "tozero", autorangeoptions: { include: 1 } },
      shapes: marks.map(([at, kind]) => {
        const line = { color: colour(MARKS[kind][0]), dash: MARKS[kind][1], width: 1.5 };
        return { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line };
      }),
      showlegend: true,
      legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    }, { displayModeBar: false, responsive: true });
  }
}
