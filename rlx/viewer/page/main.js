// Connect the controls to the state, and draw the page again whenever the state changes.

const TABS = { rollouts: showRollouts, "held-out": showHeldOut, options: showOptions };
const SCALES = { "": ["0", "likelihood", `−${DARKEST_NATS}`], advantage: ["−2", "advantage", "+2"] };

let stops = []; // The steps that the open tab has something for.
let drawn = {};
let isDrawing = false;
let isStale = false;
let addressTimer;

function choose(changes) {
  Object.assign(state, changes);
  state.step = Math.max(0, Math.min(Math.round(state.step) || 0, LAST_STEP));
  document.body.ariaBusy = isStale = true;
  if (!isDrawing) drawUntilFresh();
}

/** Draw one state at a time. Those that pass while the slider is dragged are skipped. */
async function drawUntilFresh() {
  isDrawing = true;
  try {
    while (isStale) {
      isStale = false;
      await draw();
    }
  } catch (error) {
    fill($("failure"), `Part of this page could not be drawn: ${error}`);
    $("failure").hidden = false;
    reportError(error);
  }
  document.body.ariaBusy = isDrawing = false;
  // A browser ignores a page that changes its address too often.
  clearTimeout(addressTimer);
  addressTimer = setTimeout(writeAddress, 100);
}

async function draw() {
  const [before, now] = [drawn, { ...state }];
  const changed = (...fields) => fields.some((field) => before[field] !== now[field]);
  drawn = now;
  showControls();
  if (changed("run", "hidden")) showLines();
  if (changed("run")) $("lines").querySelector(".chosen").scrollIntoView({ block: "nearest" });
  if (changed("run")) showEvents();
  if (changed("run", "metrics")) showMetricChoice();
  if (changed("run", "step", ...TEXT_FIELDS)) {
    fill($("count"));
    fill($("matches"));
    stops = (await TABS[now.tab]()) ?? [];
    if (changed("tab") || now.tab === "rollouts") $("list").scrollTop = 0;
    if (!changed("tab", "prompt")) $("list").querySelector(".sample.chosen")?.scrollIntoView({ block: "nearest" });
  }
  await showCharts();
}

function showControls() {
  const { run, tab } = state;
  for (const button of document.querySelectorAll("[data-tab]")) button.ariaPressed = button.dataset.tab === tab;
  fill($("chosen"), swatch(DATA.lines[run.line]), run.id);
  $("chosen").title = progress(run);
  $("slider").max = $("step").max = run.last;
  for (const [id, value] of [
    ["slider", state.step],
    ["step", state.step],
    ...[...FILTERS, "shade"].map((id) => [id, state[id]]),
  ]) {
    if ($(id).value !== String(value)) $(id).value = value;
  }
  $("filters").hidden = $("shading").hidden = tab !== "rollouts" || !run.rollouts.steps.length;
  $("about").hidden = tab === "options";
  const [low, kind, high] = Object.hasOwn(SCALES, state.shade) ? SCALES[state.shade] : [];
  fill($("scale"), kind && [low, el(`span.ramp.${kind}`), high]);
}

/** Go `count` steps on or back, among those that have something to show. */
function move(count) {
  if (!stops.length) return choose({ step: Math.min(state.step + count, state.run.last) });
  const ahead =
    count > 0 ? stops.filter((step) => step > state.step) : stops.filter((step) => step < state.step).reverse();
  if (ahead.length) choose({ step: ahead[Math.min(Math.abs(count), ahead.length) - 1] });
}

function pressKey(event) {
  const isTyping = event.target.matches("input:not([type=range])");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const nextRun = (by) => choose({ run: DATA.runs.at((DATA.runs.indexOf(state.run) + by) % DATA.runs.length) });
  const action = {
    ArrowLeft: () => move(event.shiftKey ? -10 : -1),
    ArrowRight: () => move(event.shiftKey ? 10 : 1),
    "[": () => nextRun(-1),
    "]": () => nextRun(1),
    "/": () => $("search").focus(),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

function openAddress() {
  readAddress();
  choose({});
}

for (const button of document.querySelectorAll("[data-tab]"))
  button.onclick = () => choose({ tab: button.dataset.tab });
for (const id of [...FILTERS, "shade"]) $(id).oninput = $(id).onchange = () => choose({ [id]: $(id).value });
$("slider").oninput = $("step").onchange = (event) => choose({ step: +event.target.value });
$("earlier").onclick = () => move(-1);
$("later").onclick = () => move(1);
$("add-metric").onchange = ({ target }) => choose({ metrics: [...state.metrics, DATA.metrics[target.value]] });
$("list").onpointermove = $("list").onpointerleave = describeToken;
addEventListener("keydown", pressKey);
addEventListener("hashchange", openAddress);
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  dropCharts(() => true); // A canvas does not follow the style sheet.
  choose({});
};
showHeader();
openAddress();
