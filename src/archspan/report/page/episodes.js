// The episodes of a step, of a search, or of one prompt over time.
const GROUPS_AT_ONCE = 12;
const DARKEST = { logprobs: 5, gaps: 0.3 };
const SHADES = [["logprobs", "log-prob"], ["gaps", "sampler-trainer gap"]];
const ENDINGS = { length: "cut off at max_new_tokens", max_turns: "ended at max_turns" };
const FILTERS = {
  "": ["all", () => true],
  better: ["positive advantage", (response) => response.advantage > 0],
  worse: ["negative advantage", (response) => response.advantage < 0],
  length: ["cut off", (response) => response.ending === "length"],
  max_turns: ["out of turns", (response) => response.ending === "max_turns"],
  tool_error: ["with a tool's error", (response) => response.tool_errors.length],
  reward_error: ["with a failed reward", (response) => response.reward_error],
};

const textOf = (response) => response.turns.map((turn) => turn.text ?? turn.tokens.join("")).join("");
const episodesIn = (groups) => groups.reduce((sum, group) => sum + group.responses.length, 0);
const count = (value) => value.toLocaleString("en");

function drawEpisodes(run, chosen) {
  const view = fillControls(run, chosen);
  const steps = view.step === "all" ? stepsOf(run, view.kind) : [+view.step];
  const inPage = view.kind ? steps.flatMap((step) => run.groups[view.kind][step].map((group) => ({ ...group, step }))) : [];
  const matches = matching(inPage, view);
  $("count").textContent = view.kind ? describe(run, view, chosen, inPage, matches) : "This run has no saved episodes.";
  if (view.row !== undefined) add($("count"), "a", "", "Show every prompt").href = address({ ...chosen, row: "" });
  $("groups").replaceChildren();
  $("more").onclick = () => {
    const drawn = $("groups").children.length;
    for (const group of matches.slice(drawn, drawn + GROUPS_AT_ONCE)) drawGroup(run, view, group);
    $("more").hidden = $("groups").children.length === matches.length;
  };
  $("more").onclick();
}

// Gives what the controls then say, which is the nearest to the address that the page holds.
function fillControls(run, chosen) {
  const same = (value) => [value, value];
  const kind = fill($("kind"), kindsOf(run).map(same), chosen.kind);
  const steps = kind ? stepsOf(run, kind) : [];
  const wanted = chosen.step === "all" ? "all" : nearest(steps, parseInt(chosen.step));
  const sources = new Set(Object.values(run.groups[kind] ?? {}).flat().map((group) => group.source));
  // A source that the sample lacks must show nothing, rather than everything.
  if (chosen.source) sources.add(chosen.source);
  sources.delete("");
  if ($("search").value !== (chosen.search ?? "")) $("search").value = chosen.search ?? "";
  return {
    kind,
    row: chosen.row,
    search: $("search").value.toLowerCase(),
    step: fill($("step"), [...steps.map(same), same("all")], wanted),
    source: fill($("source"), [["", "all"], ...[...sources].sort().map(same)], chosen.source),
    only: fill($("only"), Object.entries(FILTERS).map(([name, [label]]) => [name, label]), chosen.only),
    shade: fill($("shade"), SHADES, chosen.shade),
  };
}

function matching(groups, { row, source, only, search }) {
  const [, passes] = FILTERS[only];
  const has = (text) => text.toLowerCase().includes(search);
  return groups
    .filter((group) => (row === undefined || String(group.row) === row) && (!source || group.source === source))
    .map((group) => {
      const isFound = (response) => has(group.prompt) || has(textOf(response));
      return { ...group, responses: group.responses.filter((response) => passes(response) && isFound(response)) };
    })
    .filter((group) => group.responses.length);
}

function describe(run, { kind, step, row }, chosen, inPage, matches) {
  const held = episodesIn(inPage);
  const sentences = [];
  if (step === "all") {
    sentences.push(`The page holds ${count(held)} ${kind} episodes, from ${count(stepsOf(run, kind).length)} steps.`);
  } else {
    const saved = run.saved[kind][step];
    const played = kind === "training" ? run.played[step] : saved;
    if (chosen.step && chosen.step !== step) sentences.push(`The page has no ${kind} episodes of step ${chosen.step}.`);
    const share = held < saved ? `a random sample of ${count(held)} of the` : "all";
    sentences.push(`Step ${step}: ${share} ${count(saved)} saved ${kind} episodes.`);
    if (played > saved) sentences.push(`The step sampled ${count(played)}.`);
  }
  if (row !== undefined) sentences.push(`Following row ${row}.`);
  if (episodesIn(matches) < held) sentences.push(`Matching: ${count(episodesIn(matches))}.`);
  return `${sentences.join(" ")} `;
}

function drawGroup(run, view, group) {
  const card = add($("groups"), "div", "card group");
  const facts = add(card, "div", "facts", [`Step ${group.step}`, group.source, `row ${group.row} `].filter(Boolean).join(" · "));
  if (view.row === undefined) {
    const link = add(facts, "a", "", "Follow this prompt");
    const target = { run: run.name, kind: view.kind, step: "all", row: group.row, shade: view.shade };
    link.href = address(target);
    link.onclick = () => goTo(target);
  }
  add(card, "div", "text prompt", group.prompt);
  drawImages(card, run, group.images, "An image of the prompt");
  const responses = add(card, "div", "responses");
  for (const response of group.responses) drawResponse(responses, run, response, view.shade);
}

function drawImages(parent, run, names, alt) {
  for (const name of names) Object.assign(add(parent, "img"), { src: run.images[name], alt });
}

function drawResponse(parent, run, response, shade) {
  const { reward, advantage, components, ending, turns, reward_error: error } = response;
  const card = add(parent, "div", "card response");
  if (advantage) card.classList.add(advantage > 0 ? "better" : "worse");
  const notes = [`reward ${number(reward)}`];
  for (const [name, value] of Object.entries(components)) notes.push(`${name} ${number(value)}`);
  if (advantage !== null) notes.push(`advantage ${number(advantage)}`);
  if (response.tool_calls) notes.push(`tool calls ${response.tool_calls}, failed ${response.tool_errors.length}`);
  if (ENDINGS[ending]) notes.push(ENDINGS[ending]);
  if (shade === "gaps" && !turns.some((turn) => turn.gaps)) notes.push("not scored by the trainer");
  add(card, "div", "facts", notes.join(" · "));
  let modelTurns = 0;
  for (const turn of turns) {
    const speaker = turn.tokens ? `Model, turn ${++modelTurns}` : "Tool or environment";
    if (turn.is_rewritten) add(card, "div", "speaker", "The agent rewrote the context");
    if (turns.length > 1) add(card, "div", "speaker", speaker);
    if (turn.tokens) drawTokens(add(card, "div", "text"), turn, shade);
    else add(card, "div", "text tool", turn.text);
    drawImages(card, run, turn.images, "An image that the model was shown");
  }
  if (error) add(card, "div", "text facts", error);
}

function drawTokens(parent, turn, shade) {
  turn.tokens.forEach((token, index) => {
    const span = add(parent, "span", "token", token);
    const strength = Math.min(1, Math.abs(turn[shade]?.[index] ?? 0) / DARKEST[shade]);
    span.style.background = `rgba(235, 140, 20, ${0.75 * strength})`;
    span.title = `log-prob ${turn.logprobs?.[index] ?? "unknown"}, gap ${turn.gaps?.[index] ?? "unknown"}`;
  });
}
