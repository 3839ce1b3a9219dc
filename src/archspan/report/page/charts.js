// The curves. A chart is plotted when it first comes near the window, so a long run opens quickly.
const DOUBLE_CLICK_MS = 400;
const MARGIN = { l: 56, r: 12, t: 8, b: 38 };
const TICKS = 6;
const TIMING_PARTS = ["phases", "sides", "plan"]; // a click on these leads to the timeline

// The chart library reads a few tags in a name.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function drawCharts() {
  for (const chart of charts) {
    const card = add($("charts"), "div", "card");
    add(card, "h3", "", chart.title);
    const plot = add(card, "div", "chart");
    Object.assign(plot, { role: "img", ariaLabel: `${chart.title}, by step` });
    if (chart.parts || runs.length > 1) drawLegend(card, chart.curves);
    const observer = new IntersectionObserver((entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      drawPlot(plot, chart);
    }, { rootMargin: "100px" });
    observer.observe(plot);
  }
}

function drawLegend(card, curves) {
  const legend = add(card, "div", "legend");
  for (const curve of curves) {
    const entry = add(legend, "span");
    add(entry, "span", "swatch").style.background = colour(curve.colour);
    entry.append(curve.name);
  }
}

function traceOf(curve, isStacked) {
  const trace = {
    x: curve.x,
    y: curve.y,
    name: escaped(curve.name),
    mode: isStacked || curve.x.length > 60 ? "lines" : "lines+markers",
    line: { color: colour(curve.colour), width: isStacked ? 0.5 : 1.5 },
    marker: { size: 4 },
    hovertemplate: "%{fullData.name}: %{y}<extra></extra>",
  };
  return isStacked ? { ...trace, stackgroup: "time" } : trace;
}

// Over a short range, automatic ticks would fall between steps.
const tickModeFor = ([first, last]) => (last - first < TICKS ? "linear" : "auto");

async function drawPlot(plot, chart) {
  const range = [Math.min(...chart.curves.map(({ x }) => x[0])), Math.max(...chart.curves.map(({ x }) => x.at(-1)))];
  const layout = {
    margin: MARGIN,
    showlegend: false,
    hovermode: "x",
    font: { size: 11 },
    xaxis: { title: { text: "step", standoff: 4 }, tickmode: tickModeFor(range), dtick: 1, nticks: TICKS },
    yaxis: { title: { text: chart.unit, standoff: 4 }, automargin: true, exponentformat: "e" },
  };
  if (chart.unit.startsWith("share")) layout.yaxis.autorangeoptions = { clipmin: -0.03, clipmax: 1.03 };
  if (chart.parts === "plan") layout.yaxis.rangemode = "tozero";
  const config = {
    displayModeBar: false, showTips: false, responsive: true, doubleClick: "autosize", doubleClickDelay: DOUBLE_CLICK_MS,
  };
  await Plotly.newPlot(plot, chart.curves.map((curve) => traceOf(curve, chart.parts === "phases")), layout, config);
  plot.on("plotly_relayout", () => {
    const tickmode = tickModeFor(plot.layout.xaxis.range);
    if (tickmode !== plot.layout.xaxis.tickmode) Plotly.relayout(plot, { "xaxis.tickmode": tickmode, "xaxis.dtick": 1 });
  });
  // The library never hears of a touch, so a swipe scrolls the page. A tap still comes as a click.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  onSingleClick(plot, (point) => {
    const curve = chart.curves[point.curveNumber];
    const source = chart.parts === "sources" ? curve.name : "";
    const at = TIMING_PARTS.includes(chart.parts) ? "timeline" : "";
    goTo({ run: runs[curve.run].name, kind: chart.kind, step: point.x, source, at, shade: choice().shade ?? "" });
  });
}

// A click acts only once it can no longer be the first half of a double click.
function onSingleClick(plot, act) {
  let pending;
  let isDouble = false;
  plot.addEventListener("mousedown", () => {
    clearTimeout(pending);
    isDouble = false;
  }, { capture: true });
  plot.on("plotly_doubleclick", () => (isDouble = true));
  plot.on("plotly_click", ({ points, event }) => {
    const height = event.clientY - plot.getBoundingClientRect().top - MARGIN.t;
    const distance = (point) => Math.abs(point.yaxis.l2p(point.y) - height);
    const point = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    pending = setTimeout(() => isDouble || act(point), DOUBLE_CLICK_MS);
  });
}
