// Where one step's time went. A run records each phase's total, so the bars are laid end to end in the loop's order.
const WORKERS = {
  probe: "samplers",
  sample: "samplers",
  reward: "rewards and tools",
  data: "controller",
  advantages: "controller",
  other: "controller",
};

function valuesAt(runIndex, parts, step) {
  const curves = charts.find((chart) => chart.parts === parts && chart.curves[0].run === runIndex)?.curves ?? [];
  return curves
    .map((curve) => ({ ...curve, value: curve.y[curve.x.indexOf(step)] }))
    .filter(({ value }) => value !== undefined);
}

function drawTimeline(run, chosen) {
  const index = runs.indexOf(run);
  const timed = charts.find((chart) => chart.parts === "phases" && chart.curves[0].run === index);
  $("lanes").replaceChildren();
  $("lanes").hidden = !timed;
  $("timeline-note").textContent = "This run has no timed step yet.";
  if (!timed) return;
  const step = nearest(timed.curves.at(-1).x, parseInt(chosen.step));
  $("timeline").querySelector("input").value = step;
  const phases = valuesAt(index, "phases", step);
  const total = phases.reduce((sum, { value }) => sum + value, 0);
  const idle = valuesAt(index, "sides", step).map(({ name, value }) => ` The ${name} was idle for ${Math.round(100 * value)}%.`);
  $("timeline-note").textContent = `Step ${step} took ${number(total)} s.${idle.join("")}`;
  let start = 0;
  for (const phase of phases) {
    add($("lanes"), "div", "phase", `${WORKERS[phase.name] ?? "ranks"}: ${phase.name}, ${number(phase.value)} s`);
    Object.assign(add(add($("lanes"), "div", "track"), "div", "bar").style, {
      marginLeft: `${(100 * start) / total}%`,
      width: `${(100 * phase.value) / total}%`,
      background: colour(phase.colour),
    });
    start += phase.value;
  }
}
