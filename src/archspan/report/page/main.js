// Controls write to the address, and the address draws the page.
const hasEpisodes = runs.some((run) => kindsOf(run).length);

function drawChoice() {
  const chosen = choice();
  const run = runs.find(({ name }) => name === chosen.run) ?? runs[0];
  for (const select of document.getElementsByName("run")) {
    fill(select, runs.map(({ name }) => [name, name]), run.name);
    select.parentElement.hidden = runs.length === 1;
  }
  drawTimeline(run, chosen);
  if (hasEpisodes) drawEpisodes(run, chosen);
}

for (const control of document.querySelectorAll(".controls [name]")) {
  control.onchange = () => choose({ [control.name]: control.value });
}
// The step that is on show stays, even if it was never chosen.
for (const select of document.getElementsByName("run")) {
  select.onchange = () => {
    const shown = select.closest("section").querySelector("[name=step]").value;
    choose({ run: select.value, step: choice().step ?? shown });
  };
}
// Training and validation number their rows apart, and have their own sources.
$("kind").onchange = () => choose({ kind: $("kind").value, row: "", source: "" });
// Typing leaves no trail for Back.
$("search").oninput = () => location.replace(address({ ...choice(), search: $("search").value }));
addEventListener("hashchange", drawChoice);

$("episodes").hidden = $("click-hint").hidden = !hasEpisodes;
drawSummary();
drawCharts();
drawChoice();
