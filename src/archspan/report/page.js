// Text from a run enters the page only through textContent, and never goes to the chart library.
const { titles, runs } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563c9", "#d9730d", "#2b8a57", "#a23fb3", "#c4473d", "#0e8f9c", "#7a6a53", "#5b6675"];
const DARKEST = { logprobs: 5, gaps: 0.3 };
const $ = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const number = (value) => (typeof value === "number" ? String(+value.toPrecision(3)) : "none");

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function chart(title, traces, layout = {}) {
  const card = add($("charts"), "div", "card");
  add(card, "h3", "", title);
  const plot = add(card, "div", "chart");
  const frame = { margin: { l: 46, r: 12, t: 8, b: 26 }, showlegend: false, hovermode: "x", font: { size: 11 } };
  requestAnimationFrame(async () => {
    await Plotly.newPlot(plot, traces, { ...frame, ...layout }, { displayModeBar: false, responsive: true });
    plot.on("plotly_click", ({ points, event }) => {
      const height = event.clientY - plot.getBoundingClientRect().top - frame.margin.t;
      const distance = (point) => Math.abs(point.yaxis.l2p(point.y) - height);
      const point = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      select(point.data.meta, point.x);
      $("episodes").scrollIntoView({ behavior: "smooth" });
    });
  });
}

function drawCharts() {
  for (const [key, title] of Object.entries(titles)) {
    const traces = runs.flatMap((run, index) => {
      const curve = run.curves[key];
      if (!curve || (key === "actor/loss" && run.curves["reward/mean"])) return [];
      const mode = curve.x.length > 60 ? "lines" : "lines+markers";
      const style = { mode, line: { color: colour(index), width: 1.5 }, marker: { size: 4 } };
      return [{ ...curve, ...style, meta: index, hovertemplate: "%{y}<extra></extra>" }];
    });
    if (traces.length) chart(title, traces);
  }
  runs.forEach((run, index) => {
    const traces = Object.keys(run.curves).filter((key) => key.startsWith("timing_s/")).map((key, phase) => ({
      ...run.curves[key], name: key.slice(9), stackgroup: "time", meta: index, line: { width: 0.5, color: colour(phase) },
    }));
    if (traces.length) chart(`Seconds by phase: ${run.name}`, traces, { showlegend: true });
  });
}

function select(index, wanted) {
  const steps = Object.keys(runs[index].steps).map(Number);
  const step = steps.reduce((a, b) => (Math.abs(b - wanted) < Math.abs(a - wanted) ? b : a), steps[0]);
  $("run").value = index;
  $("step").replaceChildren(...steps.map((one) => new Option(one, one, false, one === step)));
  $("nearest").textContent = !steps.length ? "This run has no saved episodes."
    : step === wanted ? "" : `Step ${wanted} is not in this page; this is the nearest that is.`;
  drawGroups();
}

function drawGroups() {
  const run = runs[$("run").value];
  $("groups").replaceChildren();
  for (const group of run.steps[$("step").value] ?? []) {
    const card = add($("groups"), "div", "card group");
    add(card, "div", "facts", `Row ${group.row}`);
    add(card, "div", "text prompt", group.prompt);
    for (const name of group.images) Object.assign(add(card, "img"), { src: run.images[name], alt: "An image of the prompt" });
    const row = add(card, "div", "responses");
    for (const response of group.responses) drawResponse(row, response);
  }
}

function drawResponse(parent, response) {
  const { reward, advantage, finish_reason: ending, reward_error: error } = response;
  const card = add(parent, "div", `card response ${advantage > 0 ? "better" : advantage < 0 ? "worse" : ""}`);
  const shade = $("shade").value;
  const notes = [`reward ${number(reward)}`, `advantage ${number(advantage)}`];
  if (ending === "length") notes.push("cut off");
  if (!response[shade]) notes.push("not scored by the trainer");
  add(card, "div", "facts", notes.join(" · "));
  const text = add(card, "div", "text");
  response.tokens.forEach((token, index) => {
    const isTool = response.logprobs[index] === null;
    const span = add(text, "span", isTool ? "tool" : "token", token);
    if (isTool) return;
    const strength = Math.min(1, Math.abs(response[shade]?.[index] ?? 0) / DARKEST[shade]);
    span.style.background = `rgba(235, 140, 20, ${0.75 * strength})`;
    span.title = `log-prob ${response.logprobs[index]}, gap ${response.gaps?.[index] ?? "unknown"}`;
  });
  for (const name of response.images) {
    Object.assign(add(card, "img"), { src: runs[$("run").value].images[name], alt: "An image that the model was shown" });
  }
  if (error) add(card, "div", "text facts", error);
}

const lastStep = (index) => Math.max(0, ...Object.keys(runs[index].steps).map(Number));

runs.forEach((run, index) => {
  add($("title"), "span", "", run.name).style.color = colour(index);
  $("run").add(new Option(run.name, index));
  for (const { what, remedy } of run.findings) {
    const line = add($("findings"), "p", "card");
    add(line, "strong", "", runs.length > 1 ? `${run.name}: ${what} ` : `${what} `);
    add(line, "span", "", remedy);
  }
});
if (!$("findings").children.length) add($("findings"), "div", "hint", "None of the usual problems was found.");
$("run").onchange = () => select(+$("run").value, lastStep($("run").value));
$("step").onchange = () => select(+$("run").value, +$("step").value);
$("shade").onchange = drawGroups;
drawCharts();
select(0, lastStep(0));
