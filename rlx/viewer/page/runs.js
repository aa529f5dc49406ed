// Show the runs: the table that is the charts' legend, the advice, and the options.

const STATUS_MARKS = { diverged: " ✗", unfinished: " …", stopped: " ■" };
const EVENT_MARKS = { advice: "▼", fork: "↳", stopped: "■", diverged: "✗" };
const MOST_OPTIONS_IN_LEGEND = 2;
const MOST_SEEDS_IN_A_ROW = 5;

/** Choose a line's run: the one with the seed of the run that is chosen now, if it has started. */
function likeChosen(line) {
  const started = line.runs.filter((run) => run.status !== "not started");
  return started.find((run) => run.seed === state.run.seed) ?? started[0] ?? line.runs[0];
}

function progress(run) {
  const planned = run.options.get("steps");
  if (run.status === "not started") return run.status;
  if (run.status === "finished") return `finished, ${counted(run.last, "step")}`;
  return `${run.status} at step ${run.last}${planned ? ` of ${planned}` : ""}`;
}

/** Return the values that a line's runs give an option. Seeds can differ, as in the run that each was forked from. */
const valuesOf = (line, name) => [...new Set(line.runs.map((run) => run.options.get(name)).filter((v) => v != null))];

function showHeader() {
  document.title = `${DATA.title} · rlx`;
  fill($("title"), DATA.title);
  const shared = ["algorithm", "task", "env", "model"].filter((name) => !DATA.differing.includes(name));
  const values = shared.map((name) => DATA.runs.map((run) => run.options.get(name)).find(Boolean));
  const statuses = [...Map.groupBy(DATA.runs, (run) => run.status)].map(([status, runs]) => `${runs.length} ${status}`);
  const facts = values.filter((value) => value && value !== "null").map((value) => el("span.tag", {}, value));
  fill($("facts"), facts, DATA.runs.length > 1 ? statuses.join(", ") : progress(DATA.runs[0]));
  fill($("written"), `as of ${new Date(DATA.written).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`);
  fill(
    $("limits"),
    DATA.limits.map((text) => notice(text)),
  );
}

function finalResult({ final, runs }) {
  const spread = final.low !== null ? `${number(final.low)} to ${number(final.high)}` : "";
  const error = final.stderr !== null ? `± ${number(final.stderr)}` : "";
  const share = final.count && final.count < runs.length ? `(${final.count} of ${runs.length} seeds)` : "";
  const title = spread ? "The mean over seeds, and its 95% interval" : error ? "± one standard error" : "";
  return el(
    "td.final",
    { title },
    el("b", {}, number(final.value)),
    el("span.name", {}, ` ${spread}${error} ${share}`),
  );
}

function seedButton(run) {
  const hasAdvice = run.events.some((event) => event.kind === "advice");
  const button = el("button.seed", { title: `${run.id}: ${progress(run)}`, onclick: () => choose({ run }) });
  fill(button, `${run.seed}${STATUS_MARKS[run.status] ?? ""}`, hasAdvice && el("span.advised", {}, "▼"));
  button.dataset.status = run.status;
  button.ariaPressed = run === state.run;
  return button;
}

function showLines() {
  const rows = DATA.lines.map((line) => {
    const isShown = !state.hidden.includes(line);
    const toggle = () => choose({ hidden: isShown ? [...state.hidden, line] : state.hidden.filter((x) => x !== line) });
    const key = el(
      "button.key",
      { onclick: toggle, title: isShown ? "Hide this line" : "Show this line" },
      swatch(line),
    );
    const name = el("button.line", { onclick: () => choose({ run: likeChosen(line) }) }, line.name);
    // A sweep's lines are named by their options. Those of other runs are named by their folders.
    const unsaid = line.name.includes("=")
      ? []
      : DATA.differing.filter((option) => option !== "fork" && valuesOf(line, option).length === 1);
    const told = unsaid.slice(0, MOST_OPTIONS_IN_LEGEND).map((option) => `${option}=${valuesOf(line, option)}`);
    const detail = el("span.name", {}, ` ${told.join(" ")}${unsaid.length > told.length ? "…" : ""}`);
    const seeds = el(line.runs.length <= MOST_SEEDS_IN_A_ROW ? "td.few-seeds" : "td", {}, line.runs.map(seedButton));
    const cells = [el("td.setting", {}, key, name, detail), finalResult(line), seeds];
    return el(`tr${isShown ? "" : ".off"}${line.runs.includes(state.run) ? ".chosen" : ""}`, {}, cells);
  });
  const heads = ["run", `final ${DATA.score}`, "seed"].map((text) => el("th", {}, text));
  fill($("lines"), el("table", {}, el("thead", {}, el("tr", {}, heads)), el("tbody", {}, rows)));
}

function showEvents() {
  const entry = (run, { kind, step, text }) => {
    const place = `${EVENT_MARKS[kind]} ${run === state.run ? "" : `${run.id}, `}step ${step}`;
    const go = el("button.link", { onclick: () => choose({ run, step }) }, place);
    const words = kind === "stopped" || kind === "diverged" ? `${kind}: ${text}` : String(text);
    const withFlags = words.split(/((?<!\S)--[a-z][a-z-]*)/).map((part, at) => (at % 2 ? el("code", {}, part) : part));
    return el(`p.event.${kind}`, {}, go, " ", withFlags);
  };
  const elsewhere = DATA.runs
    .filter((run) => run !== state.run)
    .flatMap((run) => run.events.filter((event) => event.kind !== "fork").map((event) => entry(run, event)));
  const summary = el("summary", {}, `${counted(elsewhere.length, "note")} on other runs`);
  const open = $("events").querySelector("details")?.open ?? false;
  fill(
    $("events"),
    state.run.events.map((event) => entry(state.run, event)),
    elsewhere.length > 0 && el("details", { open }, summary, elsewhere),
  );
}

function showOptions() {
  const row = (name, values) =>
    el(
      "tr",
      {},
      el("th", {}, name),
      values.map((value) => el("td", {}, value)),
    );
  const table = (...rows) => el("div.options", {}, el("table", {}, rows));
  const heads = (names) =>
    el(
      "tr",
      {},
      el("th"),
      names.map((name) => el("th", {}, name)),
    );
  const label = (line) => [swatch(line), line.name];
  const cell = (line, name) => valuesOf(line, name).join("\n") || "–";
  const { lines, differing } = DATA;
  // Whichever there are more of run down the page.
  const comparison =
    lines.length > differing.length
      ? [
          heads(differing),
          lines.map((line) =>
            row(
              label(line),
              differing.map((name) => cell(line, name)),
            ),
          ),
        ]
      : [
          heads(lines.map(label)),
          differing.map((name) =>
            row(
              name,
              lines.map((line) => cell(line, name)),
            ),
          ),
        ];
  fill(
    $("list"),
    DATA.runs.length > 1 && [
      el("h3", {}, "Options that differ"),
      differing.length ? table(comparison) : el("p.name", {}, "The runs differ in no option but the seed."),
    ],
    el("h3", {}, `All options of ${state.run.id}`),
    table([...state.run.options].map(([name, value]) => row(name, [value]))),
  );
}
