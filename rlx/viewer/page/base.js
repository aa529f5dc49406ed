// The page's data, its state, and small helpers. view.py joins all the scripts into one, with this one first.
"use strict";

const $ = (id) => document.getElementById(id);
const DATA = JSON.parse($("data").textContent);
for (const run of DATA.runs) run.options = new Map(run.options);
DATA.lines.forEach((line, place) => (line.runs = DATA.runs.filter((run) => run.line === place)));

/** Make an element. Strings among `children` become text nodes, so nothing from a run is ever read as markup. */
function el(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  if (classes.length) element.classList.add(...classes);
  fill(element, children);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
}

const unpacked = new Map();

/** Read what packing.py wrote, once. */
function unpack(packed) {
  if (!unpacked.has(packed)) {
    const text = atob(packed);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    unpacked.set(packed, new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json());
  }
  return unpacked.get(packed);
}

function number(value, signed = false) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  const digits = size >= 100 ? size.toFixed(0) : String(Number(size.toPrecision(3)));
  const text = size >= 1e6 || (size && size < 1e-3) ? size.toExponential(1) : digits;
  return (value < 0 ? "−" : signed && value > 0 ? "+" : "") + text;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const notice = (...text) => el("p.notice", {}, text);
const colourName = (line) => (line.colour === null ? "--grey" : `--line-${line.colour}`);

/** Return the place of the entry that is nearest to `target`, or -1 if there are none. */
function nearest(values, target) {
  const distance = (place) => Math.abs(values[place] - target);
  return values.reduce((best, _, place) => (best < 0 || distance(place) < distance(best) ? place : best), -1);
}

function swatch(line) {
  const mark = el("span.swatch");
  let end = 0;
  const stops = line.dashes.map((length, at) => `${at % 2 ? "transparent" : "currentColor"} 0 ${(end += length)}px`);
  mark.style.color = `var(${colourName(line)})`;
  if (stops.length) mark.style.background = `repeating-linear-gradient(90deg, ${stops})`;
  return mark;
}

/** Show `content` beside the pointer, or hide the tooltip if there is none. */
function tip(event, ...content) {
  const box = $("tip");
  box.hidden = !content.length;
  if (box.hidden) return;
  fill(box, content);
  const fitsRight = event.clientX + box.offsetWidth + 24 < innerWidth;
  box.style.left = `${Math.max(4, event.clientX + (fitsRight ? 16 : -16 - box.offsetWidth))}px`;
  box.style.top = `${Math.max(4, Math.min(event.clientY + 16, innerHeight - box.offsetHeight - 8))}px`;
}

// Everything that the reader chooses is in `state`, and the address holds a copy after its "#".
const FILTERS = ["search", "outcome", "by", "min", "max"];
const TEXT_FIELDS = ["tab", "prompt", "shade", ...FILTERS];
const state = {};

function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  // An address cannot hold half of a surrogate pair, which a name can.
  const named = (items, key, name) => items.find((item) => item[key].toWellFormed() === name);
  const all = (items, names) => [...new Set(names.map((name) => named(items, "name", name)).filter(Boolean))];
  for (const field of TEXT_FIELDS) state[field] = asked.get(field) ?? "";
  const withRollouts = DATA.runs.find((run) => run.rollouts.steps.length);
  state.run = named(DATA.runs, "id", asked.get("run")) ?? withRollouts ?? DATA.runs.find((r) => r.last) ?? DATA.runs[0];
  state.step = /^\d+$/.test(asked.get("step"))
    ? +asked.get("step")
    : (state.run.rollouts.steps.at(-1) ?? state.run.last);
  state.metrics = all(DATA.metrics, asked.has("metric") ? asked.getAll("metric") : DATA.shown);
  state.hidden = all(DATA.lines, asked.getAll("hide"));
  if (!["rollouts", "held-out", "options"].includes(state.tab)) {
    state.tab = withRollouts ? "rollouts" : state.run.samples.steps.length ? "held-out" : "options";
  }
}

function writeAddress() {
  const fields = [
    ["run", state.run.id],
    ["step", state.step],
    ...TEXT_FIELDS.filter((field) => state[field]).map((field) => [field, state[field]]),
    ...state.metrics.map((metric) => ["metric", metric.name]),
    ...state.hidden.map((line) => ["hide", line.name]),
  ];
  history.replaceState(null, "", `#${String(new URLSearchParams(fields)).replace(/%2F|%40|%3D/g, decodeURIComponent)}`);
}

/** Say which part of a run's log the page lacks, if any. */
function leftOut(log, what) {
  const remedy = DATA.runs.length > 1 ? " Give this run alone to rlx view for more." : "";
  if (log.logged === null) return notice(`To bound its size, this page holds none of this run's ${what}.${remedy}`);
  if (log.steps.length === log.logged) return null;
  const share = `${log.steps.length.toLocaleString("en")} of the ${counted(log.logged, "logged step")}`;
  return notice(`To bound its size, this page holds the ${what} of ${share}.${remedy}`);
}
