// Where one step's time went: a lane for the controller, and for each server, rollout worker and rank.
const PASSES_COLOUR = "#10151c";
const LANES_HINT =
  "Grey is idle. A rank's bars include its waits for other ranks, so compare the ranks' forward passes, " +
  "the arithmetic that each one's replica was given, and each device's matmul rate.";

// A phase has the colour of its curve. What only ranks or workers do gets the next ones.
const phaseColours = new Map(
  charts.filter(({ parts }) => parts === "phases").flatMap(({ curves }) => curves.map((curve) => [curve.name, curve.colour])),
);
for (const name of ["forward", "tools", "reward"]) {
  if (!phaseColours.has(name)) phaseColours.set(name, phaseColours.size);
}
const colourOfActivity = (name) => (name === "passes" ? PASSES_COLOUR : colour(phaseColours.get(name) ?? phaseColours.size));

const curvesOf = (runIndex, parts) =>
  charts.find((chart) => chart.parts === parts && chart.curves[0].run === runIndex)?.curves ?? [];

function valuesAt(curves, step) {
  return curves
    .map(({ name, x, y }) => ({ name, value: y[x.indexOf(step)] }))
    .filter(({ value }) => value !== undefined);
}

function drawTimeline(run, chosen) {
  const index = runs.indexOf(run);
  const timed = curvesOf(index, "phases");
  for (const id of ["lanes", "phases", "timeline-hint"]) $(id).replaceChildren();
  $("lanes").hidden = !timed.length;
  $("timeline-note").textContent = "This run has no timed step yet.";
  if (!timed.length) return;

  const step = nearest(timed.at(-1).x, parseInt(chosen.step));
  $("timeline").querySelector("input").value = step;
  const phases = valuesAt(timed, step);
  const timeline = run.timelines[step] ?? endToEnd(phases);
  const idle = valuesAt(curvesOf(index, "sides"), step).map(({ name, value }) => ` The ${name} was idle for ${Math.round(100 * value)}%.`);
  $("timeline-note").textContent = `Step ${step} took ${duration(timeline.seconds, timeline.modelled.step)}.${idle.join("")}`;
  drawPhases(phases, timeline);
  drawAxis(timeline.seconds);
  for (const lane of timeline.lanes) drawLane(lane, timeline).classList.toggle("named", lane.name === chosen.lane);
  const named = $("lanes").querySelector(".named");
  if (named) $("lanes").scrollTop = named.offsetTop - $("lanes").clientHeight / 2;
  if (run.timelines[step]) $("timeline-hint").append(LANES_HINT);
  else explainTotals(run, step, chosen);
}

const duration = (seconds, modelled) => `${number(seconds)} s${modelled === undefined ? "" : ` (modelled: ${number(modelled)} s)`}`;

function flops(tera) {
  const [prefix, size] = [["P", 1e3], ["T", 1], ["G", 1e-3]].find(([, size]) => tera >= size) ?? ["M", 1e-6];
  return `${number(tera / size)} ${prefix}FLOP`;
}

// For a step of which the page has only each phase's total.
function endToEnd(phases) {
  const busy = {};
  let seconds = 0;
  for (const { name, value } of phases) {
    busy[name] = [seconds, seconds + value];
    seconds += value;
  }
  return { seconds, parts: seconds, modelled: {}, lanes: [{ name: "controller", busy }] };
}

function explainTotals(run, step, chosen) {
  const other = nearest(Object.keys(run.timelines).map(Number), step);
  const hint = $("timeline-hint");
  hint.append("These are the phases' totals, laid end to end. ");
  if (other === undefined) return hint.append("The run has no record of its ranks' times.");
  hint.append("The nearest step for which the page has every lane is ");
  add(hint, "a", "", `step ${other}`).href = address({ ...chosen, step: other });
  hint.append(".");
}

function drawPhases(phases, { lanes, modelled }) {
  const labels = new Map(phases.map(({ name, value }) => [name, `${name} ${duration(value, modelled[name])}`]));
  const further = { forward: "forward only", passes: "the model's forward passes" };
  for (const name of lanes.flatMap(({ busy }) => Object.keys(busy))) {
    if (!labels.has(name)) labels.set(name, further[name] ?? name);
  }
  for (const [name, label] of labels) {
    const entry = add($("phases"), "span", "phase");
    add(entry, "span", "swatch").style.background = colourOfActivity(name);
    entry.append(label);
  }
}

function drawAxis(seconds) {
  const axis = add($("lanes"), "div", "lane axis");
  add(axis, "div");
  const ticks = add(axis, "div", "ticks hint");
  for (const share of [0, 0.5, 1]) add(ticks, "span", "", `${number(share * seconds)} s`);
}

function drawLane(lane, { seconds, parts }) {
  const row = add($("lanes"), "div", "lane");
  add(row, "div", "name", lane.name);
  const track = add(row, "div", "track");
  // These go on during the lane's other work, and are drawn over its lower half.
  const lower = lane.name.startsWith("rollout") && lane.busy.tools ? "reward" : "passes";
  for (const [name, edges] of Object.entries(lane.busy)) {
    for (let index = 0; index < edges.length; index += 2) {
      const [start, end] = [edges[index] / parts, edges[index + 1] / parts];
      const bar = add(track, "div", name === lower ? "bar lower" : "bar");
      bar.title = `${name}, from ${number(start * seconds)} to ${number(end * seconds)} s`;
      Object.assign(bar.style, { left: `${100 * start}%`, width: `${100 * (end - start)}%`, background: colourOfActivity(name) });
    }
  }
  if (lane.group) describeRank(row, lane);
  return row;
}

function describeRank(row, lane) {
  const facts = [`passes ${number(lane.passes_s)} s`, flops(lane.replica_tflop)];
  if (lane.matmul_tflop_per_s) facts.push(`matmul ${flops(lane.matmul_tflop_per_s)}/s`);
  add(row, "div", "facts", facts.join(" · "));
  row.querySelector(".name").title = `replica ${lane.replica}, pipeline stage ${lane.stage}`;
}
