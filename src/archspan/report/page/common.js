// What every part of the page uses. Text from a run enters the page only as text nodes.
const { runs, charts, differences } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = [
  "#2563c9", "#d9730d", "#2b8a57", "#a23fb3", "#c4473d", "#0e8f9c", "#7a6a53", "#d45a9c",
  "#5b6675", "#8a9a12", "#1b2f6b", "#e0b000", "#6fb1e8", "#6b1d1d", "#7fcf9a", "#b79ce8",
];
const $ = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const number = (value) => (typeof value === "number" ? String(+value.toPrecision(3)) : "none");
const stepsOf = (run, kind) => Object.keys(run.groups[kind]).map(Number);
const kindsOf = (run) => Object.keys(run.groups).filter((kind) => stepsOf(run, kind).length);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Without a number to go by, it is the last.
function nearest(steps, wanted) {
  if (!Number.isFinite(wanted)) return steps.at(-1);
  return steps.reduce((a, b) => (Math.abs(b - wanted) < Math.abs(a - wanted) ? b : a), steps[0]);
}

// `options` are pairs of a value and its label.
function fill(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  select.value = chosen;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
  return select.value;
}

// The address holds every choice, and the page is drawn from it alone. So Back, Forward and a reload agree.
const choice = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value !== ""))}`;

function choose(changes) {
  location.hash = address({ ...choice(), ...changes });
}

function goTo(values) {
  location.hash = address(values);
  const run = runs.find(({ name }) => name === values.run);
  if (values.at === "timeline") $("timeline").scrollIntoView();
  else if (kindsOf(run).length) $("episodes").scrollIntoView();
}
