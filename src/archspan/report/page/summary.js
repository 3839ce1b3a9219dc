// The top of the page: whether each run learned, its findings, and how the configs differ.
function drawSummary() {
  document.title = `${runs.map((run) => run.name).join(", ")} · Archspan report`;
  runs.forEach((run, index) => {
    add($("title"), "span", "", run.name).style.color = colour(index);
    const label = runs.length > 1 ? `${run.name}: ` : "";
    const line = add($("findings"), "p", `card verdict ${run.verdict.outcome}`);
    add(line, "strong", "", `${label}${run.verdict.text} `);
    if (run.last_step < run.planned_steps) line.append(`It had done ${run.last_step} of ${run.planned_steps} steps. `);
    if (!run.findings.length) line.append("None of the usual problems was found.");
    for (const finding of run.findings) drawFinding(run, label, finding);
  });
  if (runs.length > 1) drawDifferences();
}

function drawFinding(run, label, { what, step, evidence, remedy, shows }) {
  const line = add($("findings"), "p", "card finding");
  const heading = add(line, "strong", "", `${label}${what}, from `);
  const link = add(heading, "a", "", `step ${step}`);
  const target = { run: run.name, step, ...shows };
  link.href = address(target);
  link.onclick = () => goTo(target);
  line.append(`. ${evidence} ${remedy}`);
}

function drawDifferences() {
  $("differences").hidden = false;
  const table = $("differences").querySelector("table");
  if (!Object.keys(differences).length) return add(table, "caption", "", "They are the same.");
  const head = add(table, "tr");
  add(head, "th", "", "Setting");
  runs.forEach((run, index) => (add(head, "th", "", run.name).style.color = colour(index)));
  for (const [key, values] of Object.entries(differences)) {
    const row = add(table, "tr");
    for (const text of [key, ...values]) add(row, "td", "", text);
  }
}
